"""Evidence that a rate has risen above its bound, which may be read after every batch."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

# Fixed for ever: a stored monitor keeps its counts, and works out its evidence from them again.
_ODDS_RATIOS = np.array([1.2, 1.5, 2.0, 3.0, 5.0, 10.0])[:, None]


@dataclass(frozen=True, eq=False)
class Evidence:
    """A bet against each of several claims that a rate is at most p.

    For each odds ratio o, let q = o p / (1 - p + o p). Batch t, in which a of k rows fail, gives

        W_o <- (W_o + 1 / (t (t + 1))) (q / p)^a ((1 - q) / (1 - p))^(k - a)
        E    = mean_o W_o + 1 / (t + 1)

    While a claim holds, E is a supermartingale that starts at 1, so by Ville's inequality it ever
    reaches 1/alpha with probability at most alpha. The added terms are bets that start late, so
    that a long good record does not hide a new fault.

    Attributes:
        rates: p for each claim, strictly between 0 and 1.
        log_wealth: log W, with a row for each odds ratio.
        batches: t.
    """

    rates: np.ndarray
    log_wealth: np.ndarray
    batches: int = 0

    @classmethod
    def against(cls, rates: ArrayLike) -> "Evidence":
        """Before any batch."""
        p = np.asarray(rates, dtype=np.float64)
        return cls(p, np.full((len(_ODDS_RATIOS), len(p)), -np.inf))

    def after(self, failures: ArrayLike, rows: ArrayLike) -> "Evidence":
        """With one more batch, of which each claim is about `rows` and counts `failures`."""
        t = self.batches + 1
        staked = np.logaddexp(self.log_wealth, -math.log(t * (t + 1)))
        # q/p is o times (1 - q)/(1 - p), and that is 1 / (1 - p + o p).
        gain = np.log(_ODDS_RATIOS) * np.asarray(failures)
        loss = np.log1p((_ODDS_RATIOS - 1) * self.rates) * np.asarray(rows)
        return Evidence(self.rates, staked + gain - loss, t)

    @property
    def log_value(self) -> np.ndarray:
        """log E for each claim."""
        mean = np.logaddexp.reduce(self.log_wealth, axis=0) - math.log(len(_ODDS_RATIOS))
        return np.logaddexp(mean, -math.log(self.batches + 1))
