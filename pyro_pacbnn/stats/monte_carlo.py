"""From sampled losses to an upper bound on the Gibbs empirical risk.

Both bounds take independent values in [0, 1] whose expectations *average* to that risk; they need
not be identically distributed. The number of values and the method must be fixed beforehand.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.stats import scalars
from pyro_pacbnn.stats.inequalities import kl_inverse

# Fixed for ever: bets tuned on the values would void the bound, and stored certificates use these.
_BETS = np.array([2.0**-k for k in range(1, 11)] + [1 - 2.0**-k for k in range(2, 8)])


def kl_upper(mean: float, draws: int, delta_mc: float) -> float:
    """Chernoff's bound, kl_inverse(mean, log(1/delta_mc) / draws).

    `draws` counts independent weight draws. Examples that share a draw count once.
    """
    cost = -math.log(scalars.probability("delta_mc", delta_mc))
    return kl_inverse(mean, scalars.round_up(cost / scalars.count("draws", draws)))


def betting_upper(values: ArrayLike, counts: ArrayLike, delta_mc: float) -> float:
    """The u at which mean_c prod_t (1 - c + c (1 - Z_t)/(1 - u)) reaches 1/delta_mc.

    The Z_t are `values`, each repeated `counts` times, and c runs over 16 fixed bets. At the true
    mean each product has expectation at most 1 (AM-GM) and it grows with u, so Markov's inequality
    gives the bound. It beats `kl_upper` when the values vary little, as batch means do.
    """
    return betting_upper_at(values, counts, math.log(scalars.probability("delta_mc", delta_mc)))


def betting_upper_at(values: ArrayLike, counts: ArrayLike, log_level: float) -> float:
    """`betting_upper`, at a level that may be too small for a float."""
    threshold = math.log(len(_BETS)) - log_level
    losses, repeats = _checked(values, counts)

    def is_excluded(u: float) -> bool:
        log_wealth = np.log1p(_BETS[:, None] * ((u - losses) / (1 - u))) @ repeats
        return bool(logsumexp(log_wealth) > scalars.round_up(threshold))

    return scalars.upper_root(is_excluded, min(1.0, float(losses @ repeats / repeats.sum())))


def _checked(values: ArrayLike, counts: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    losses = np.asarray(values, dtype=np.float64)
    repeats = np.asarray(counts, dtype=np.float64)
    if losses.ndim != 1 or losses.shape != repeats.shape:
        raise CertificateError(
            f"values and counts must be two lists of one length, not of shapes {losses.shape} "
            f"and {repeats.shape}."
        )
    if not np.all((losses >= 0) & (losses <= 1)):
        raise CertificateError("Every value must lie in [0, 1]. Rescale the loss to that range.")
    whole = np.isfinite(repeats) & (repeats >= 0) & (repeats == np.floor(repeats))
    if not whole.all() or repeats.sum() == 0:
        raise CertificateError("counts must be whole numbers, none negative and not all zero.")
    return losses, repeats
