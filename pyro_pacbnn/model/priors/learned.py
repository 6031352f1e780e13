"""The numbers that a prior learns from the data, and what a bound pays for them.

A prior reads each of its parameters rounded to float16, in unconstrained form. With k such numbers
it is one of at most 2^(16 k) priors that could be listed before any data, so a bound that holds for
all of them at once costs 16 k log 2 nats more.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pyro_pacbnn._guard import Watching
from pyro_pacbnn.model.tensors import METADATA_FUNCTIONS

NATS_FOR_A_NUMBER = 16 * math.log(2)


def rounded(parameter: Tensor) -> Tensor:
    """The nearest float16 values, with the gradient of the parameter itself.

    A value that overflows stays as it is, so that it trains. A certificate refuses it.
    """
    exact = parameter.detach()
    nearest = exact.half().to(exact.dtype)
    return torch.where(nearest.isfinite(), nearest, exact) + (parameter - exact)


def overflows(parameter: Tensor) -> bool:
    """Whether float16 cannot hold one of its values."""
    return not bool(parameter.detach().half().isfinite().all())


def _probe(parameter: Tensor) -> Tensor:
    """Fixed values, which suit a scale, a share or a mean even if it has no constraint."""
    steps = torch.arange(parameter.numel(), dtype=torch.float64, device="cpu")
    values = (0.3 + 0.1 * steps.cos()).reshape(parameter.shape)
    return values.to(parameter.device, parameter.dtype)


class StandIns(Watching):
    """Each torch call gets `stand_in(parameter)` in place of a parameter that `is_learned`.

    It works on the calls, and not on Pyro's statements, because a `PyroModule` may hand its prior
    a plain `nn.Parameter`.

    Attributes:
        read: The ids of the parameters whose values were asked for.
    """

    def __init__(
        self, is_learned: Callable[[Tensor], bool], stand_in: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.is_learned = is_learned
        self.stand_in = stand_in
        self.read: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__set__" or name in METADATA_FUNCTIONS:
            result = func(*args, **kwargs)
            if not isinstance(result, Tensor):  # `.T` and `.data` are attributes too.
                return result
        return func(*self._replaced(args), **{k: self._replaced(v) for k, v in kwargs.items()})

    def _replaced(self, argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return type(argument)(map(self._replaced, argument))
        if isinstance(argument, nn.Parameter) and self.is_learned(argument):
            self.read.add(id(argument))
            return self.stand_in(argument)
        return argument


def rounding(parameters: Iterable[Tensor]) -> StandIns:
    """Inside it, these parameters read as their float16 values."""
    ids = set(map(id, parameters))
    return StandIns(lambda parameter: id(parameter) in ids, rounded)


def forgetting(parameters: Iterable[Tensor]) -> StandIns:
    """Inside it they read as constants, so that all else in a prior can be compared over time."""
    ids = set(map(id, parameters))
    return StandIns(lambda parameter: id(parameter) in ids, _probe)
