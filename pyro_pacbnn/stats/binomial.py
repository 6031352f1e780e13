"""Exact binomial tails at levels too small for a float, which are kept as their logarithms.

Of `n` independent examples `count` fail. SciPy's own tails err on the unsafe side down there.
"""

import math
from bisect import bisect_left

import numpy as np
from scipy.special import gammaln, rel_entr

from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.stats import scalars


def log_level(delta: float, choices: int, log_ratio: float | None, n: int) -> float:
    """The level at which a hold-out test on a function of some draws fails with chance `delta`.

    With j = max(0, ceil(log_ratio)) it is delta / (choices e^j (j + 1)(j + 2)), where `log_ratio`
    sums log q - log p over the draws. None means that they come from the prior, and cost nothing.
    """
    level = -scalars.confidence_cost(delta, choices)
    if log_ratio is None:
        return level
    if not math.log(delta / (2 * math.sqrt(n))) <= log_ratio < math.inf:
        raise CertificateError(
            f"log q - log p is {log_ratio:.6g} at the draws, which honest ones almost never give: "
            "check that prior and guide are normalised densities over the same latents"
        )
    j = max(0, math.ceil(log_ratio))
    return level - j - math.log((j + 1) * (j + 2))


def rate_upper(count: int, n: int, log_level: float) -> float:
    """The largest p with P(Binomial(n, p) <= count) >= level. It is 1 if all of the n fail."""
    if count >= n:
        return 1.0
    tail = _LogTail(count, n)
    return scalars.upper_root(lambda p: tail(p) + tail.rounding < log_level, 0.0)


def proves(count: int, n: int, rate: float, log_level: float) -> bool:
    """Whether `rate_upper` would be at most `rate`."""
    if count >= n:
        return False
    tail = _LogTail(count, n)
    return tail(rate) + 10 * tail.rounding < log_level


def allowed_count(n: int, rate: float, log_level: float) -> int | None:
    """The most failures that still prove `rate`, or None if even none would not."""
    too_many = bisect_left(range(n), True, key=lambda c: not proves(c, n, rate, log_level))
    return too_many - 1 if too_many else None


def examples_needed(rate: float, log_level: float) -> int:
    """The fewest that can prove `rate`, if none of them fails."""
    return math.ceil(log_level / math.log1p(-rate))


def examples_for_power(rate: float, expected: float, level: float, power: float) -> int:
    """The fewest from which on `rate` is proven with chance `power`, if the truth is `expected`.

    That chance is a saw-tooth in the examples: it falls until one more failure is allowed. So the
    first number that reaches it is too small.
    """
    from scipy.stats import binom, nbinom  # Slow to import, and needed only here.

    # Chernoff's bound on both tails at the midpoint says how many are sure to be enough.
    middle = (rate + expected) / 2
    costs = {rate: -math.log(level), expected: -math.log1p(-power)}
    enough = max(c / (rel_entr(middle, p) + rel_entr(1 - middle, 1 - p)) for p, c in costs.items())
    failures = np.arange(math.ceil(rate * enough) + 2)
    # For each count of failures, the fewest examples among which it proves the rate.
    fewest = failures + 1 + nbinom.isf(level, failures + 1, rate)
    falls_short = binom.cdf(failures[:-1], fewest[1:] - 1, expected) < power
    return int(fewest[np.flatnonzero(falls_short).max(initial=-1) + 1])


class _LogTail:
    """log P(Binomial(n, p) <= count), as a function of p."""

    def __init__(self, count: int, n: int) -> None:
        self.n = n
        self.counts = np.arange(count + 1.0)
        self.log_ways = gammaln(n + 1) - gammaln(self.counts + 1) - gammaln(n - self.counts + 1)
        # A bound on the rounding error of a result, which callers add to stay on the safe side.
        self.rounding = 1e-14 * (100 + float(gammaln(n + 1)))

    def __call__(self, p: float) -> float:
        terms = self.log_ways + self.counts * math.log(p) + (self.n - self.counts) * math.log1p(-p)
        return float(terms.max() + np.log(np.exp(terms - terms.max()).sum()))
