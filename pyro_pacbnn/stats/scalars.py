"""Argument checks and upward rounding for the scalar formulas."""

import math
import operator
from collections.abc import Callable

from pyro_pacbnn.errors import CertificateError

# About 250 units in the last place: far more than any formula here loses to rounding.
_ROUNDING_MARGIN = 2.0**-44


def round_up(value: float) -> float:
    """`value`, raised by more than the rounding error of computing it."""
    return math.nextafter(value + abs(value) * _ROUNDING_MARGIN, math.inf)


def upper_root(is_excluded: Callable[[float], bool], low: float) -> float:
    """Where a monotone test turns true in [low, 1]: the upper end, never the midpoint."""
    high = 1.0
    middle = (low + high) / 2
    while low < middle < high:
        if is_excluded(middle):
            high = middle
        else:
            low = middle
        middle = (low + high) / 2
    return min(1.0, round_up(high))


def unit_interval(name: str, value: float) -> float:
    """The argument as a float, if it lies in [0, 1]."""
    if not 0 <= value <= 1:
        raise CertificateError(
            f"{name} must lie in [0, 1], not {value!r}. Rescale a bounded loss to that range."
        )
    return float(value)


def probability(name: str, value: float) -> float:
    """The argument as a float, if it lies strictly between 0 and 1."""
    if not 0 < value < 1:
        raise CertificateError(f"{name} must lie strictly between 0 and 1, not {value!r}.")
    return float(value)


def positive(name: str, value: float) -> float:
    """The argument as a float, if it is positive and finite."""
    if not 0 < value < math.inf:
        raise CertificateError(f"{name} must be positive and finite, not {value!r}.")
    return float(value)


def non_negative(name: str, value: float) -> float:
    """The argument as a float, if it is at least 0. It may be infinite."""
    if not value >= 0:
        raise CertificateError(f"{name} must be at least 0, not {value!r}.")
    return float(value)


def count(name: str, value: int, *, least: int = 1) -> int:
    """The argument as an int, if it is a whole number of at least `least` and no bool."""
    try:
        whole = operator.index(value)
    except TypeError:
        whole = None
    if whole is None or isinstance(value, bool) or whole < least:
        raise CertificateError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return whole


def confidence_cost(delta: float, choices: int = 1) -> float:
    """log(choices / delta). `choices` may be too large for a float."""
    return math.log(count("choices", choices)) - math.log(probability("delta", delta))


def in_range(unit_bound: float, low: float, high: float) -> float:
    """A bound in [0, 1] as one on a quantity in [low, high], rounded up."""
    if (low, high) == (0, 1):
        return min(1.0, unit_bound)
    return min(high, math.nextafter(low + round_up((high - low) * unit_bound), math.inf))
