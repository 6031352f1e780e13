"""Precautions for losses in time order: how long they remember, and whether they drift."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

_STANDARD_ERRORS = 3
_FEWEST_PAIRS = 3


def spacing(deviations: np.ndarray) -> int:
    """How far apart two values must be to pass for independent. Their mean must be 0.

    It is 1 unless neighbours are clearly correlated. Otherwise it is ceil(2 (1 + 2 sum rho)),
    where rho are the autocorrelations up to the first that is not positive.
    """
    size = len(deviations)
    if size < 2 or np.ptp(deviations) < 1e-12:
        return 1
    spectrum = np.abs(np.fft.rfft(deviations, 2 * size)) ** 2
    covariances = np.fft.irfft(spectrum)[:size]
    rho = covariances[1:] / covariances[0]
    if rho[0] < _STANDARD_ERRORS / math.sqrt(size):
        return 1
    # Among rare failures, one or two chance pairs of neighbours would pass for a correlation.
    products = deviations[1:] * deviations[:-1]
    if products.sum() ** 2 < (_FEWEST_PAIRS - 0.5) * np.square(products).sum():
        return 1
    positive = rho[: np.argmax(np.append(rho, 0.0) <= 0)]
    return math.ceil(2 * (1 + 2 * positive.sum()))


def clearly_rises(values: np.ndarray) -> bool:
    """Whether the later half of independent values has a clearly higher mean than the earlier."""
    if len(values) < 2:
        return False
    earlier, later = np.array_split(values, 2)
    error = values.std() * math.sqrt(1 / len(earlier) + 1 / len(later))
    return bool(later.mean() - earlier.mean() > _STANDARD_ERRORS * error + 1e-12)


def block_bound(means: Sequence[float], level: float) -> float:
    """Student's one-sided upper bound on a rate, from its means in consecutive blocks.

    A slow drift hides under noisy losses, and shows as a spread among the blocks.
    """
    if len(means) < 2:
        return 0.0
    quantile = -special.stdtrit(len(means) - 1, level)
    error = np.std(means, ddof=1) / math.sqrt(len(means))
    return float(np.clip(np.mean(means) + quantile * error, 0.0, 1.0))
