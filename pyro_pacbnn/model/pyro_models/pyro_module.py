"""Networks that users write as a `PyroModule` with `PyroSample` priors of their own.

Such a module is both a prior and a function. It is copied twice: one copy only ever evaluates
the priors, and in the other each `PyroSample` reads an ordinary parameter, so that everything
that serves plain modules serves it too.
"""

import copy
import types
from typing import Any

from pyro.nn import PyroModule, PyroSample
from torch import Tensor, nn

from pyro_pacbnn.model.local_params import InertContext, keep_params_local
from pyro_pacbnn.model.priors.program import PriorProgram

_InertContext = InertContext  # Its name in pickles of release 0.1.0.


def declared_samples(net: nn.Module) -> list[tuple[str, str]]:
    """(module path, attribute) of each `PyroSample` that is still random."""
    found = []
    for path, module in _pyro_modules(net):
        decorated = [
            name
            for cls in type(module).__mro__
            for name, value in vars(cls).items()
            if isinstance(value, PyroSample)
        ]
        for name in dict.fromkeys([*module._pyro_samples, *decorated]):
            if not isinstance(module._pyro_samples.get(name), _ReadParameter):
                found.append((path, name))
    return found


class DeclaredPriors(PriorProgram):
    """The program for a hand-written module. It shares the parameters of `net`."""

    def __init__(self, original: nn.Module, net: nn.Module, like: Tensor) -> None:
        super().__init__(like)
        pairs = zip(original.parameters(), net.parameters(), strict=True)
        memo: dict[int, Any] = {id(theirs): ours for theirs, ours in pairs}
        self.module = copy.deepcopy(original, memo)
        self.declared = declared_samples(self.module)
        self.context = keep_params_local(self.module)
        rebind_priors(self.module, memo)

    def __deepcopy__(self, memo: dict[int, Any]) -> "DeclaredPriors":
        twin = memo[id(self)] = object.__new__(DeclaredPriors)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        rebind_priors(twin.module, memo)
        return twin

    def sample_weights(self) -> dict[str, Tensor]:
        modules = dict(self.module.named_modules())
        with self.context:
            return {
                f"{path}.{name}".lstrip("."): getattr(modules[path], name)
                for path, name in self.declared
            }


def is_hand_written(net: nn.Module) -> bool:
    """One without any parameter samples all of its weights inside `forward`."""
    is_bare = isinstance(net, PyroModule) and next(net.parameters(), None) is None
    return is_bare or bool(declared_samples(net))


def rebind_priors(net: nn.Module, memo: dict[int, Any]) -> None:
    """A deep copy leaves `lambda _: Normal(0, self.scale)` reading the original `self`."""
    for _, module in _pyro_modules(net):
        for name, prior in module._pyro_samples.items():
            module._pyro_samples[name] = _rebound(prior, memo)


def _rebound(prior: Any, memo: dict[int, Any]) -> Any:
    if not isinstance(prior, types.FunctionType) or not prior.__closure__:
        return prior
    cells = tuple(
        types.CellType(memo[id(cell.cell_contents)]) if id(cell.cell_contents) in memo else cell
        for cell in prior.__closure__
    )
    return types.FunctionType(
        prior.__code__, prior.__globals__, prior.__name__, prior.__defaults__, cells
    )


def silence_pyro(net: nn.Module) -> bool:
    """Make each PyroModule in `net` act as a plain module. Returns whether there are any."""
    modules = _pyro_modules(net)
    for _, module in modules:
        vars(module)["_pyro_context"] = InertContext()
    return bool(modules)


def turn_samples_into_parameters(net: nn.Module, values: dict[str, Tensor]) -> None:
    modules = dict(net.named_modules())
    for full_name, value in values.items():
        path, _, name = full_name.rpartition(".")
        module: Any = modules[path]
        module._parameters[name] = nn.Parameter(value.detach().clone())
        module._pyro_samples[name] = _ReadParameter(name)


def _pyro_modules(net: nn.Module) -> list[tuple[str, Any]]:
    return [(path, m) for path, m in net.named_modules() if isinstance(m, PyroModule)]


class _ReadParameter:
    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, module: nn.Module) -> Tensor | None:
        return module._parameters[self.name]
