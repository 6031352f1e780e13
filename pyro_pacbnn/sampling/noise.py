"""Cheap Gaussian noise for training. Certificates never use it."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16
_WORTHWHILE_SIZE = 2**15


def fill_with_noise(flat: Tensor) -> Tensor:
    """Fill a vector with standard normal noise, driven by torch's global generator.

    On a CPU, `normal_` runs on one core and costs more than the rest of the step's extra work.
    Large vectors instead look up 16 random bits in a table of 65,536 normal quantiles.
    """
    size = len(flat)
    if flat.device.type != "cpu" or size < _WORTHWHILE_SIZE:
        return flat.normal_()
    seed = torch.randint(2**62, (1,)).tolist()[0]
    words = np.random.SFC64(seed).random_raw((size + 3) // 4)  # Each word makes four numbers.
    levels = torch.from_numpy(words.view(np.uint16)[:size]).int()
    return torch.index_select(_quantiles(flat.dtype), 0, levels, out=flat)


@cache
def _quantiles(dtype: torch.dtype) -> Tensor:
    """Evenly spaced quantiles of a standard normal, scaled to a variance of exactly one."""
    quantiles = torch.special.ndtri((torch.arange(_LEVELS, dtype=torch.float64) + 0.5) / _LEVELS)
    return (quantiles / quantiles.square().mean().sqrt()).to(dtype)
