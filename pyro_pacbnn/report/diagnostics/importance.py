"""Pareto-smoothed importance sampling: is the guide near the posterior, and can LOO be trusted?"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy.special import logsumexp
from torch import Tensor

from pyro_pacbnn._arviz import FEWEST_DRAWS, pareto_k, psis
from pyro_pacbnn._checks import require_count
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.data.examples import Data, as_examples
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, prepare
from pyro_pacbnn.sampling.density import scored_draws
from pyro_pacbnn.sampling.draws import Values, weight_draws
from pyro_pacbnn.uncertainty.arrays import as_array
from pyro_pacbnn.uncertainty.evaluation import Labelled
from pyro_pacbnn.uncertainty.predicting import (
    Prediction,
    Samples,
    draw_count,
    run_labelled,
    samples_of,
)
from pyro_pacbnn.uncertainty.regression import RegressionPrediction

DRAWS = 400
_MOST_DIVERGENCE = 1.0  # In nats.


@dataclass(frozen=True)
class GuideCheck:
    """How well the guide covers the Bayesian posterior.

    Attributes:
        k: The Pareto shape of the ratios p(data, z)/q(z); inf if a few outweigh all the rest,
            and nan if the guide or the prior has no density.
        limit: The most that k may be: min(0.7, 1 - 1/log10(draws)).
        draws: The number of draws.
        divergence: An estimate of KL(guide || posterior) from the same ratios, which may be 1 at
            most. k reads only the largest ratios, so it misses draws that the posterior rules out.
    """

    k: float
    limit: float
    draws: int
    divergence: float

    @property
    def reliable(self) -> bool:
        """Whether k and the divergence are within their limits."""
        return self.k <= self.limit and self.divergence <= _MOST_DIVERGENCE

    @property
    def _objection(self) -> str:
        if math.isnan(self.k):
            return "no density"
        if self.k > self.limit:
            return f"k = {self.k:.2f}, above {self.limit:.2f}"
        return f"a divergence of {self.divergence:.1f} nats, above {_MOST_DIVERGENCE:g}"

    @property
    def verdict(self) -> str:
        """The result in plain words."""
        if math.isnan(self.k):
            return "The guide cannot be checked: it is a point, or it or the prior has no density."
        if self.reliable:
            return (
                f"The guide is close to the Bayesian posterior (k = {self.k:.2f}, within "
                f"{self.limit:.2f}), as far as its draws reach: k cannot see a mode that they miss."
            )
        return (
            f"The guide is not close to the Bayesian posterior ({self._objection}). That is usual "
            "for a network, and does not weaken a certificate."
        )

    def __str__(self) -> str:
        return self.verdict


@dataclass(frozen=True, eq=False)
class LeaveOneOut:
    """PSIS leave-one-out cross-validation.

    Attributes:
        elpd: The estimate of sum_i log p(y_i | x_i, the other examples).
        se: Its standard error.
        p: The effective number of parameters.
        k: The Pareto shape for each example; -inf where its weights are all equal.
        limit: The most that a k may be: min(0.7, 1 - 1/log10(draws)).
        guide: The guide's own check, or None for MCMC samples.
    """

    elpd: float
    se: float
    p: float
    k: NDArray[np.float64] = field(repr=False)
    limit: float
    guide: GuideCheck | None

    @property
    def reliable(self) -> bool:
        """Whether every k is within the limit, the guide's included."""
        return not self._objections()

    @property
    def verdict(self) -> str:
        """Whether to trust `elpd`, in plain words."""
        if objections := self._objections():
            return f"Do not trust it: {', and '.join(objections)}. Measure on held-out data."
        proviso = ", if the chains have converged" if self.guide is None else ""
        return f"It can be trusted{proviso}: every k is within {self.limit:.2f}."

    def _objections(self) -> list[str]:
        objections = []
        high = int((~(self.k <= self.limit)).sum())  # A k of nan counts as high.
        if high:
            objections.append(f"{high:,} of {len(self.k):,} examples have k above {self.limit:.2f}")
        # A guide that is too narrow has small k on every example, and gives the training fit.
        if self.guide is not None and not self.guide.reliable:
            found = self.guide._objection
            objections.append(f"the draws are not from the Bayesian posterior (guide: {found})")
        return objections

    def __str__(self) -> str:
        return f"LOO elpd {self.elpd:,.1f} ± {self.se:,.1f}, p {self.p:,.1f}. {self.verdict}"


@in_full_precision()
def guide_k(bnn: BNN, train: Data, *, draws: int = DRAWS, seed: int = 0) -> GuideCheck:
    """The Pareto k of log p(train | z) + log p(z) - log q(z), over draws z from the guide.

    `train` must be all the training data. It costs a pass over them for each draw.
    """
    return WeighedDraws.of(bnn, train, draw_count(bnn, draws, None, DRAWS), seed).guide_check()


@in_full_precision()
def loo(
    bnn: BNN,
    train: Data,
    *,
    draws: int | None = None,
    samples: Samples | None = None,
    seed: int = 0,
) -> LeaveOneOut:
    """Estimate the leave-one-out log score without refitting, and say whether to trust it.

    Example i weights the draws by 1/p(y_i | x_i, w), Pareto-smoothed. That is right only for
    draws from the Bayesian posterior given `train`, so a guide is checked as in `guide_k`.

    Args:
        bnn: The model.
        train: All the examples that it was fitted to.
        draws: The default is 400, or all of `samples`, which are treated as independent.
        samples: An `MCMC` that has run on `bnn.model`, or its samples, in place of the guide.
        seed: Seeds the draws.
    """
    samples = samples_of(samples)
    count = draw_count(bnn, draws, samples, DRAWS)
    if samples is None:
        return WeighedDraws.of(bnn, train, count, seed).leave_one_out()
    return _leave_one_out(_log_likelihood(bnn, train, count, samples, seed), None)


def _leave_one_out(log_likelihood: np.ndarray, guide: GuideCheck | None) -> LeaveOneOut:
    limit = _limit(len(log_likelihood))
    scores = np.empty(log_likelihood.shape[1])
    shapes = np.empty_like(scores)
    for example, values in enumerate(log_likelihood.T):
        log_weights, shapes[example] = psis(-values)
        scores[example] = logsumexp(log_weights + values)
    fit = logsumexp(log_likelihood, axis=0, b=1 / len(log_likelihood)).sum()
    se = math.sqrt(len(scores) * scores.var())
    return LeaveOneOut(float(scores.sum()), se, float(fit - scores.sum()), shapes, limit, guide)


def _limit(draws: int) -> float:
    """The largest Pareto k at which this many draws give a reliable estimate."""
    require_count("the number of draws", draws, least=FEWEST_DRAWS)
    return min(0.7, 1 - 1 / math.log10(draws))


@dataclass(frozen=True, eq=False)
class WeighedDraws:
    """Draws z from the guide, scored on the training data.

    Attributes:
        log_likelihood: log p(y_i | x_i, z), as [draws, examples].
        log_weights: log p(data, z) - log q(z), or None if the guide or the prior has no density.
    """

    log_likelihood: np.ndarray
    log_weights: np.ndarray | None

    @classmethod
    def of(cls, bnn: BNN, train: Data, count: int, seed: int) -> "WeighedDraws":
        prepare(bnn, as_examples(matched(bnn, train)).take(slice(8))[0])
        _limit(count)  # Before the work, it refuses too few draws.
        log_ratios = np.empty(count)

        def networks() -> Iterator[Values]:
            for index, draw in enumerate(scored_draws(bnn, count, seed, "diagnostics")):
                log_ratios[index] = draw.log_ratio
                yield draw.weights

        if bnn.latents:
            with suppress(CertificateError):  # Without a density the draws can still be scored.
                log_likelihood = _known(bnn, *run_labelled(bnn, train, networks, seed=seed))
                return cls(log_likelihood, log_likelihood.sum(1) - log_ratios)
        return cls(_log_likelihood(bnn, train, count, None, seed), None)

    def guide_check(self) -> GuideCheck:
        count = len(self.log_likelihood)
        log_weights = self.log_weights
        if log_weights is None:
            return GuideCheck(math.nan, _limit(count), count, math.nan)
        divergence = logsumexp(log_weights, b=1 / count) - log_weights.mean()
        return GuideCheck(pareto_k(log_weights), _limit(count), count, float(divergence))

    def leave_one_out(self) -> LeaveOneOut:
        return _leave_one_out(self.log_likelihood, self.guide_check())


def _log_likelihood(
    bnn: BNN, train: Data, count: int, samples: Samples | None, seed: int
) -> np.ndarray:
    def networks() -> Iterator[Values]:
        return weight_draws(bnn, count, seed, "diagnostics", samples=samples_of(samples))

    return _known(bnn, *run_labelled(bnn, train, networks, seed=seed))


def _known(bnn: BNN, prediction: Prediction, y: Tensor) -> np.ndarray:
    """The log-likelihoods, [draws, examples], of the examples that training does not skip."""
    if isinstance(prediction, RegressionPrediction):
        return as_array(prediction.log_likelihood(y))
    labelled = Labelled.of(bnn, prediction, y)
    if not labelled.known.any():
        raise DataError("no example has a known label")
    return as_array(labelled.log_likelihood())
