"""Shield a call from what surrounds it: other threads, autocast, TF32 and compilation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from pyro_pacbnn._private_names import is_compiler_loaded

P = ParamSpec("P")
T = TypeVar("T")

# Pyro's handlers and torch's generators belong to the whole process, so one lock serves all models.
LOCK = threading.RLock()
_IS_MEASURING = ContextVar("is_measuring", default=False)


def with_global_lock(function: Callable[P, T]) -> Callable[P, T]:
    """For a module's own methods, which leave the precision to their caller."""

    @wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        with LOCK:
            return function(*arguments, **keywords)

    return call


@contextmanager
def for_training() -> Iterator[None]:
    """Autocast would keep its cast of a weight from before the weight was updated."""
    with LOCK, ExitStack() as stack:
        for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            stack.enter_context(torch.autocast(device, enabled=False, cache_enabled=False))
        yield


@contextmanager
def in_full_precision() -> Iterator[None]:
    """Around every measurement, so that it is of one function whatever the caller has turned on."""
    with for_training(), ExitStack() as stack:
        backends = torch.backends
        # torch 2.9 added these. The older switches set them too, so they are put back last.
        parts = [(backends.cuda, "matmul"), (backends.cudnn, "conv"), (backends.cudnn, "rnn")]
        parts += [(backends.mkldnn, name) for name in ("matmul", "conv", "rnn")]
        found: list[Any] = [getattr(owner, name, None) for owner, name in parts]
        switches = [switch for switch in found if hasattr(switch, "fp32_precision")]
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with suppress(RuntimeError):  # An older switch cannot be read once a newer one is in use.
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        with suppress(RuntimeError):
            stack.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
            backends.cudnn.allow_tf32 = False
        for switch in switches:
            switch.fp32_precision = "ieee"
        stack.callback(_IS_MEASURING.reset, _IS_MEASURING.set(True))
        yield


def is_in_full_precision(device: torch.device) -> bool:
    """In training, a GPU may use TF32 for convolutions unasked, and any device if asked."""
    if _IS_MEASURING.get():
        return True
    with suppress(RuntimeError):
        return device.type == "cpu" and torch.get_float32_matmul_precision() == "highest"
    return False


class Watching(TorchFunctionMode):
    """A mode that sees each torch call. Compiled code would hide them, so it runs uncompiled."""

    def __enter__(self) -> Any:
        self._exits = ExitStack()
        if is_compiler_loaded():
            self._exits.enter_context(torch.compiler.set_stance("force_eager"))
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self._exits.close()
