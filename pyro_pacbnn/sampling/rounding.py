"""Run a network with coarser rounding, or without noise, to tell those from a true difference."""

import re
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn._guard import Watching
from pyro_pacbnn._random import seeded

_PRODUCTS = re.compile(
    r"(bi)?linear|conv.*|_*r?matmul_*|b?mm|mv|b?addb?mm|einsum|tensordot|lstm.*|gru.*|rnn_.*"
    r"|.*attention.*"
)
# The bits of a float32 that are kept. Long sums lose a few; a GPU's TF32 keeps 11.
SUMMED_OTHERWISE = 19
ANY_PLATFORM = 8


class WithoutNoise(Watching):
    """Turns off the usual sources of noise in a layer. The generator shows if any other is left."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if "dropout" in name:
            return args[0]
        if name in ("randn", "randn_like", "rand", "rand_like"):
            with seeded(0, "quiet"):
                return func(*args, **kwargs).fill_(0.0 if "randn" in name else 0.5)
        return func(*args, **kwargs)


class CoarseRounding(Watching):
    """Rounds the operands of matrix products, on a grid that is shifted for each `attempt`."""

    def __init__(self, dtype: torch.dtype, bits: int, attempt: int) -> None:
        super().__init__()
        self.dtype = dtype
        self.shift = 0.5 + (0.309 * (attempt + 1)) % 0.5
        self.levels = 2.0 ** (bits if dtype == torch.float32 else 45)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _PRODUCTS.fullmatch(getattr(func, "__name__", "")):
            args = [self._rounded(argument) for argument in args]
        return func(*args, **(kwargs or {}))

    def _rounded(self, value: object) -> object:
        if not isinstance(value, Tensor) or value.dtype != self.dtype:
            return value
        steps = torch.frexp(value * self.shift).mantissa * self.levels
        return value * (steps.round() / steps).nan_to_num(1.0)
