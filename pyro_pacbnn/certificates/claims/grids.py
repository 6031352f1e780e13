"""The fixed grids from which thresholds are chosen. A bound pays for the size of each it reads."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from pyro_pacbnn.certificates.claims.rates import Rate

# Changing a grid changes every stored certificate that has a target. The shift keeps its points
# off round scores, and the ends lie beyond every log-probability.
_SHIFT = 1e-4 * math.pi
_END = 200.0
NO_LIMIT = 1e30
_FINE_STEPS = np.concatenate([np.arange(241) / 20, 12 * 1.05 ** np.arange(1, 44), [_END]])
FINE_OFFSETS = (np.union1d(-_FINE_STEPS, _FINE_STEPS) + _SHIFT).tolist()
COARSE_STEPS = [*(np.arange(38) / 8).tolist(), *(5 * 1.3 ** np.arange(12)).tolist()]
_CONFIDENT_LOGITS = np.concatenate([0.3 * np.arange(21), 6 * 1.19 ** np.arange(1, 11)])
CONFIDENCES = [0.0, *(1 / (1 + np.exp(-_SHIFT - _CONFIDENT_LOGITS))).tolist()]
LIMITS = [*(1e-3 * 1.025 ** np.arange(660)).tolist(), NO_LIMIT]
_MOST_RULES = 256


def price(size: int, is_unmoved: bool) -> int:
    """What a level is divided by for one rule of a grid: the least moved has half, the rest share.

    A target that is met as it is then costs the other claims log 2, whatever the grid's size.
    """
    return 2 if is_unmoved else 2 * (size - 1)


def offset_grid(
    targets: Sequence[Rate], moved: Sequence[int], classes: int, is_free: bool
) -> list[tuple[float, ...]]:
    """The offsets of all the classes, for each rule that may be tried.

    Args:
        targets: The recalls, precisions and F1 scores that are to be met.
        moved: The classes whose offsets may differ from 0.
        classes: The number of classes.
        is_free: Whether the targets pay nothing for the grid, which can then be fine.
    """
    if is_free:
        choices: list[tuple[float, ...]] = [(offset,) for offset in FINE_OFFSETS]
    elif len(moved) == 1:
        choices = _of_one_class(targets, moved[0])
    else:
        choices = _of_several_classes(len(moved))
    grid = []
    for choice in choices:
        offset_of = dict(zip(moved, choice, strict=True))
        grid.append(tuple(offset_of.get(label, 0.0) for label in range(classes)))
    return grid


def _of_one_class(targets: Sequence[Rate], moved: int) -> list[tuple[float, ...]]:
    """A recall raises its class and a precision lowers it. A side that none needs is not paid."""
    signs = {1 if rate.is_monotone == (rate.label == moved) else -1 for rate in targets}
    if any(rate.measure == "f1" for rate in targets):
        signs = {-1, 1}
    return sorted({(sign * step + _SHIFT,) for sign in signs for step in COARSE_STEPS})


def _of_several_classes(count: int) -> list[tuple[float, ...]]:
    """Every mix of a few offsets, or if that makes too many rules, one class at a time."""
    steps_each_way = (int(_MOST_RULES ** (1 / count)) - 1) // 2
    if steps_each_way:
        steps = np.arange(-steps_each_way, steps_each_way + 1) * min(1.0, 3.5 / steps_each_way)
        return list(product(steps.tolist(), repeat=count))
    one_at_a_time = np.kron(np.eye(count), np.array([[-2.0], [-1.0], [1.0], [2.0]]))
    return [(0.0,) * count, *map(tuple, one_at_a_time.tolist())]
