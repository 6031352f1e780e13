"""Several draws of the weights for one batch, as `num_particles` in Pyro's ELBOs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Figures(NamedTuple):
    """What a step measured, still on the device."""

    loss: Tensor
    kl: Tensor
    risk: Tensor


def averaged(particle: Callable[[], Figures], count: int, parameters: Sequence[Tensor]) -> Figures:
    """Run `count` particles in turn, and leave the mean of their gradients on `parameters`.

    Each frees its graph before the next begins, so their number costs no memory.
    """
    if count == 1:
        return particle()
    figures = []
    sums: dict[int, Tensor] = {}
    for _ in range(count):
        figures.append(particle())
        # The fast step overwrites a gradient where autograd would add to it.
        for index, parameter in enumerate(parameters):
            if parameter.grad is not None:
                sums[index] = parameter.grad + sums.get(index, 0.0)
                parameter.grad = None
    for index, total in sums.items():
        parameters[index].grad = total.div_(count)
    return Figures(*(torch.stack(column).mean() for column in zip(*figures, strict=True)))
