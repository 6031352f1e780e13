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

from pyro_pacbnn._private_names import parameter_slots, sample_slots, set_context
from pyro_pacbnn.model.local_params import InertContext, keep_params_local
from pyro_pacbnn.model.priors.program import PriorProgram
from pyro_pacbnn.model.tensors import full_name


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
        for name in dict.fromkeys([*sample_slots(module), *decorated]):
            if not isinstance(sample_slots(module).get(name), _ReadParameter):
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
        twin = object.__new__(DeclaredPriors)
        memo[id(self)] = twin
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        rebind_priors(twin.module, memo)
        return twin

    def sample_weights(self) -> dict[str, Tensor]:
        modules = dict(self.module.named_modules())
        with self.context:
            return {
                full_name(path, name): getattr(modules[path], name) for path, name in self.declared
            }


def is_hand_written(net: nn.Module) -> bool:
    """Whether the network brings its own priors.

    A `PyroModule` without any parameter does too: it samples its weights inside `forward`.
    """
    is_bare = isinstance(net, PyroModule) and next(net.parameters(), None) is None
    return is_bare or bool(declared_samples(net))


def rebind_priors(net: nn.Module, memo: dict[int, Any]) -> None:
    """Point the priors of a deep copy at the copy, given the `memo` that made it.

    Otherwise `lambda _: Normal(0, self.scale)` goes on reading the original `self`.
    """
    for _, module in _pyro_modules(net):
        for name, prior in sample_slots(module).items():
            sample_slots(module)[name] = _rebound(prior, memo)


def _rebound(prior: object, memo: dict[int, Any]) -> object:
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
        set_context(module, InertContext())
    return bool(modules)


def turn_samples_into_parameters(net: nn.Module, values: dict[str, Tensor]) -> None:
    """Make each of these `PyroSample`s read a parameter of the same name, with this value."""
    modules = dict(net.named_modules())
    for site, value in values.items():
        path, _, name = site.rpartition(".")
        module = modules[path]
        parameter_slots(module)[name] = nn.Parameter(value.detach().clone())
        sample_slots(module)[name] = _ReadParameter(name)


def _pyro_modules(net: nn.Module) -> list[tuple[str, PyroModule]]:
    return [(path, layer) for path, layer in net.named_modules() if isinstance(layer, PyroModule)]


class _ReadParameter:
    """Stands in for the prior of a `PyroSample`, and returns a parameter in place of a draw."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, module: nn.Module) -> Tensor | None:
        return parameter_slots(module)[self.name]
