"""Keep parameters out of Pyro's global store, where two models would share them by name."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import pyro
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.nn import PyroModule
from pyro.poutine.runtime import effectful
from torch import Tensor, nn
from torch.distributions import constraints, transform_to

from pyro_pacbnn._private_names import (
    Handler,
    PyroModuleContext,
    TraceSite,
    active_handlers,
    parameter_slots,
    set_context,
    set_site_prefix,
)

# The attribute in which a parameter keeps the name of its `param` site.
_NAME = "pacbnn_site_name"
_ON_SHELF = "param:"


def module_local_params() -> AbstractContextManager[Any]:
    """A PyroModule keeps its parameters only if this is on when it is built and at each call."""
    return pyro.settings.context(module_local_params=True)


class _LocalContext(PyroModuleContext):
    """Pyro's own swaps the global store out and in, which breaks the parameters that it holds."""

    def __init__(self) -> None:
        super().__init__()
        self.param_state: dict[str, Any] = {"params": {}, "constraints": {}}

    def __enter__(self) -> None:
        self.active += 1
        self.used = True

    def __exit__(self, *_: object) -> None:
        self.active -= 1
        if not self.active:
            self.cache.clear()


class InertContext(_LocalContext):
    """Under it a PyroModule acts as a plain module."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        pass


def keep_params_local(net: nn.Module) -> PyroModuleContext:
    """Give its PyroModules one new context, for use under `module_local_params`."""
    context = _LocalContext()
    for path, module in net.named_modules():
        if isinstance(module, PyroModule):
            set_site_prefix(module, path)
            set_context(module, context)
    return context


def initialisers() -> list[Callable[..., Tensor]]:
    """The functions that choose first values, if this run only sets up a guide or `Predictive`."""
    return [handler.init_fn for handler in active_handlers() if isinstance(handler, InitMessenger)]


def announce_param(name: str, parameter: Tensor) -> Tensor:
    """Emit a `param` site, so that stock SVI trains a tensor that the store never sees."""
    value = _linked(parameter.view_as(parameter), parameter)
    _name_for_optimisers(parameter, name)
    return effectful(lambda *_, **__: value, type="param")(name, name=name)


def announce_params(module: nn.Module, prefix: str) -> None:
    """`announce_param` for each trainable parameter of a module, or of a shelf in it."""
    for name, parameter in module.named_parameters(prefix):
        if parameter.requires_grad:
            announce_param(name.replace(f"shelf.{_ON_SHELF}", ""), parameter)


def _name_for_optimisers(parameter: Tensor, name: str) -> None:
    """`pyro.optim` asks the store for a tensor's name, to key its state and its arguments.

    The name stays on the tensor, and the store is only taught to read it there. So the store holds
    nothing of any model, and clearing it loses nothing.
    """
    setattr(parameter, _NAME, name)
    store = pyro.get_param_store()
    vars(store).setdefault("param_name", param_name)


def param_name(parameter: Tensor) -> str | None:
    """The name of the `param` site that last gave this tensor."""
    store = pyro.get_param_store()
    return getattr(parameter, _NAME, None) or type(store).param_name(store, parameter)


def _linked(value: Tensor, unconstrained: Tensor) -> Tensor:
    """SVI finds the tensor that it should train through this attribute of a `param` site."""
    value.unconstrained = weakref.ref(unconstrained)  # type: ignore[attr-defined]
    return value


class ParamShelf(nn.Module):
    """Holds what a user's function asks for with `pyro.param`."""

    def __init__(self) -> None:
        super().__init__()
        self.constraints: dict[str, constraints.Constraint] = {}

    def serving(self) -> Handler:
        """A handler that answers each `pyro.param` inside it from this shelf."""
        return _ServeParams(self)

    def serve(self, site: TraceSite) -> None:
        """Answer a `pyro.param` statement from this shelf, in place of the global store."""
        if getattr(site["fn"], "__self__", None) is pyro.get_param_store():
            initial = site["args"][1] if len(site["args"]) > 1 else None
            constraint = site["kwargs"].get("constraint", constraints.real)
            site["value"] = self.fetch(site["name"], initial, constraint)
            site["done"] = True
            value = site["value"]
        else:
            value = site["fn"](*site["args"], **site["kwargs"])
            if isinstance(value, nn.Parameter):
                # With local parameters Pyro emits these bare, and SVI then fails on them.
                _linked(value, value)
        if not site["stop"] and hasattr(value, "unconstrained"):
            _name_for_optimisers(value.unconstrained(), site["name"])

    def fetch(self, name: str, initial: Any, constraint: Any) -> Tensor:
        """The constrained value of a parameter, which is created when it is first asked for."""
        key = _ON_SHELF + name.replace(".", "/")
        if key not in parameter_slots(self):
            if initial is None:
                initial = pyro.get_param_store()[name]
            initial = initial() if callable(initial) else initial
            if not (isinstance(initial, nn.Parameter) and constraint is constraints.real):
                initial = nn.Parameter(transform_to(constraint).inv(initial.detach()).clone())
            self.register_parameter(key, initial)
            self.constraints[key] = constraint
        parameter = self.get_parameter(key)
        value = transform_to(self.constraints[key])(parameter.view_as(parameter))
        return _linked(value, parameter)


class _ServeParams(Handler):
    def __init__(self, shelf: ParamShelf) -> None:
        self.shelf = shelf

    def on_param(self, site: TraceSite) -> None:
        self.shelf.serve(site)
