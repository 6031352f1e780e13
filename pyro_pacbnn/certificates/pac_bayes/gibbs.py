"""The Gibbs proof: a Monte Carlo bound on the empirical risk, then a PAC-Bayes inequality."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar, Self

from torch import nn

from pyro_pacbnn.certificates.pac_bayes.gibbs_variants import VARIANTS, FreshWeights
from pyro_pacbnn.certificates.pac_bayes.proof import PacBayes
from pyro_pacbnn.certificates.pac_bayes.risks import Risks
from pyro_pacbnn.certificates.proof import Terms
from pyro_pacbnn.certificates.rechecking import (
    is_same_platform,
    require_close,
    require_positive_counts,
)
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.predictors.base import platform_of
from pyro_pacbnn.sampling.kl import certifiable_kl
from pyro_pacbnn.stats.inequalities import risk_bound
from pyro_pacbnn.stats.monte_carlo import betting_upper, kl_upper
from pyro_pacbnn.stats.scalars import round_up

MC_METHODS = ("per-example", "shared-betting", "shared-kl")
MONTE_CARLO_SHARE = 2 / 7  # The literature's 0.01 of 0.035. The bound barely depends on it.
# How often a true certificate may fail the check when its draws cannot be repeated exactly.
_FALSE_ALARM = 1e-6


@dataclass(frozen=True, kw_only=True)
class Gibbs(PacBayes):
    """With kl^-1(r, c) the largest p whose Bernoulli KL from r is at most c, by default

        r     = kl^-1(measured risk, log(1/delta_mc) / draws)
        bound = kl^-1(r, (KL + log(2 choices sqrt(n) / (delta - delta_mc))) / n)

    `Certificate` explains each field.
    """

    kind: ClassVar[str] = "gibbs"
    predictors: ClassVar[tuple[str, ...]] = tuple(VARIANTS)

    delta_mc: float
    mc_method: str
    empirical_risk_bound: float = field(default=math.nan, repr=False)
    passes: int = field(repr=False)
    batch_size: int = field(repr=False)
    batch_risks: tuple[tuple[float, int], ...] = field(repr=False)

    @classmethod
    def measured(
        cls, risks: Risks, predictor: str, inequality: str, delta: float, passes: int, method: str
    ) -> Self:
        """Sample the empirical risk. `with_monte_carlo_bound` completes the record."""
        kl = certifiable_kl(risks.bnn)
        variant = VARIANTS[predictor]
        sampled = partial(variant.statistic, risks), passes, variant.draws_at_once
        plan = "not asked for" if "shared" in method else risks.plan(method == "per-example")
        means: dict[float, int] = {}
        if not isinstance(plan, str):
            method = "per-example"
            size = 1
            risk = risks.per_example(plan, *sampled)
        elif method == "per-example":
            raise CertificateError(
                f'this network cannot have a draw for each example: {plan}. Use mc_method="auto"'
            )
        else:
            method = "shared-betting" if method == "auto" else method
            size, means = risks.shared(*sampled)
            total = size * math.fsum(mean * count for mean, count in means.items())
            risk = min(1.0, total / (passes * len(risks)))
        low, high = risks.limits
        return cls(
            predictor=predictor,
            empirical_risk=low + (high - low) * risk,
            inequality=inequality,
            kl=kl,
            draws=passes * math.ceil(len(risks) / size),
            delta_mc=delta * MONTE_CARLO_SHARE,
            mc_method=method,
            passes=passes,
            batch_size=size,
            batch_risks=tuple(sorted(means.items())),
        )

    @property
    def variant(self) -> FreshWeights:
        return VARIANTS[self.predictor]

    def with_monte_carlo_bound(self, terms: Terms) -> Self:
        return replace(self, empirical_risk_bound=terms.in_units(self._after_monte_carlo(terms)))

    def with_assumptions(self, terms: Terms) -> Terms:
        return replace(terms, assumptions=(*terms.assumptions, *self.variant.assumptions))

    def bound(self, terms: Terms) -> float:
        risk = self._after_monte_carlo(terms)
        kl = self.variant.draws_at_once * self.kl
        delta = terms.delta - self.delta_mc
        bound = risk_bound(self.inequality, risk, kl, terms.n, delta, terms.choices)
        return terms.in_units(bound * self.variant.factor(terms.loss))

    def subject(self, terms: Terms) -> str:
        return self.variant.subject

    def figures(self) -> dict[str, str]:
        own = {"KL": f"{self.kl:,.1f} nats", "draws": f"{self.draws:,} ({self.mc_method})"}
        return own | super().figures()

    def _recheck_price(self, terms: Terms, bnn: BNN, network: nn.Module | None, stream: int) -> str:
        require_positive_counts(self.passes, self.batch_size, self.draws)
        require_close("delta_mc", self.delta_mc, terms.delta * MONTE_CARLO_SHARE, 1e-12)
        self.variant.require_loss(terms.loss)
        if self.mc_method not in MC_METHODS:
            raise CertificateError(f"the method {self.mc_method!r} does not fit {self.predictor!r}")
        batches = math.ceil(terms.n / self.batch_size)
        require_close("number of draws", self.draws, self.passes * batches)
        if self.mc_method != "per-example":
            require_close("number of draws", self.draws, sum(n for _, n in self.batch_risks))
            risk = self._padded_mean() * self._padding(terms)
            require_close("empirical risk", terms.scaled(self.empirical_risk), risk, 1e-9, 1e-12)
        require_close("KL", self.kl, certifiable_kl(bnn), 1e-6, 1e-3)
        found = self.with_monte_carlo_bound(terms).empirical_risk_bound
        require_close("empirical_risk_bound", self.empirical_risk_bound, found, 1e-9)
        return "the KL matches the model"

    def _measured_again(self, terms: Terms, risks: Risks) -> Self:
        options = self.predictor, self.inequality, terms.delta, self.passes, self.mc_method
        return self.measured(risks, *options).with_monte_carlo_bound(terms)

    def _measured_figures(self) -> dict[str, float]:
        return super()._measured_figures() | {"empirical_risk_bound": self.empirical_risk_bound}

    def _is_repeatable(self, terms: Terms, bnn: BNN) -> bool:
        # Shared draws of format 1 did not come from `Predictive`.
        is_replaced = terms.format == 1 and self.mc_method.startswith("shared")
        return not is_replaced and is_same_platform(terms, platform_of(bnn.device, bnn.dtype))

    def _is_within_sampling_error(self, terms: Terms, found: PacBayes) -> bool:
        lesser, greater = sorted(terms.scaled(proof.empirical_risk) for proof in (self, found))
        return sum(kl_upper(risk, self.draws, _FALSE_ALARM) for risk in (lesser, 1 - greater)) >= 1

    def _after_monte_carlo(self, terms: Terms) -> float:
        """An upper bound on the Gibbs empirical risk, scaled to [0, 1]."""
        if self.mc_method == "per-example":
            return kl_upper(terms.scaled(self.empirical_risk), self.draws, self.delta_mc)
        if self.mc_method == "shared-betting":
            means, counts = zip(*self.batch_risks, strict=True)
            padded = betting_upper(means, counts, self.delta_mc)
        else:
            padded = kl_upper(min(1.0, self._padded_mean()), self.draws, self.delta_mc)
        return min(1.0, round_up(padded * self._padding(terms)))

    def _padded_mean(self) -> float:
        return math.fsum(mean * count for mean, count in self.batch_risks) / self.draws

    def _padding(self, terms: Terms) -> float:
        """The padded size of the data over its true size."""
        return math.ceil(terms.n / self.batch_size) * self.batch_size / terms.n
