"""Keep parameters out of Pyro's global store, where two models would share them by name."""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import pyro
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.nn.module import PyroModule, _Context
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK, effectful
from torch import Tensor, nn
from torch.distributions import constraints, transform_to


def module_local_params() -> AbstractContextManager[Any]:
    """A PyroModule keeps its parameters only if this is on when it is built and at each call."""
    return pyro.settings.context(module_local_params=True)


class _LocalContext(_Context):
    """Pyro's own swaps the global store out and in, which breaks the parameters that it holds."""

    def __init__(self) -> None:
        super().__init__()
        self.param_state: dict[str, Any] = {"params": {}, "constraints": {}}

    def __enter__(self) -> None:
        self.active += 1
        self.used = True

    def __exit__(self, *_: Any) -> None:
        self.active -= 1
        if not self.active:
            self.cache.clear()


class InertContext(_LocalContext):
    """Under it a PyroModule acts as a plain module."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        pass


def keep_params_local(net: nn.Module) -> Any:
    """Give its PyroModules one new context, for use under `module_local_params`."""
    context = _LocalContext()
    for path, module in net.named_modules():
        if isinstance(module, PyroModule):
            vars(module).update(_pyro_name=path, _pyro_context=context)
    return context


def initialisers() -> list[Any]:
    """The functions that choose first values, if this run only sets up a guide or `Predictive`."""
    return [handler.init_fn for handler in _PYRO_STACK if isinstance(handler, InitMessenger)]


def announce_param(name: str, parameter: Tensor) -> Tensor:
    """Emit a `param` site, so that stock SVI trains a tensor that the store never sees."""
    value = _linked(parameter.view_as(parameter), parameter)
    return effectful(lambda *_, **__: value, type="param")(name, name=name)


def _linked(value: Tensor, unconstrained: Tensor) -> Tensor:
    value.unconstrained = weakref.ref(unconstrained)  # type: ignore[attr-defined]
    return value


class ParamShelf(nn.Module):
    """Holds what a user's function asks for with `pyro.param`."""

    def __init__(self) -> None:
        super().__init__()
        self.constraints: dict[str, Any] = {}

    def serving(self) -> Messenger:
        return _ServeParams(self)

    def serve(self, msg: dict[str, Any]) -> None:
        if getattr(msg["fn"], "__self__", None) is pyro.get_param_store():
            initial = msg["args"][1] if len(msg["args"]) > 1 else None
            constraint = msg["kwargs"].get("constraint", constraints.real)
            msg["value"] = self.fetch(msg["name"], initial, constraint)
            msg["done"] = True
        elif isinstance(value := msg["fn"](*msg["args"], **msg["kwargs"]), nn.Parameter):
            # With local parameters Pyro emits these bare, and SVI then fails on them.
            _linked(value, value)

    def fetch(self, name: str, initial: Any, constraint: Any) -> Tensor:
        key = "param:" + name.replace(".", "/")
        if key not in self._parameters:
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


class _ServeParams(Messenger):
    def __init__(self, shelf: ParamShelf) -> None:
        self.shelf = shelf

    def _pyro_param(self, msg: dict[str, Any]) -> None:
        self.shelf.serve(msg)
