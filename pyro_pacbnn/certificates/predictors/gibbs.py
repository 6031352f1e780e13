"""The Gibbs predictor: a Monte Carlo bound on its empirical risk, then a PAC-Bayes inequality."""

import math
from collections.abc import Iterator
from functools import partial

from torch import Tensor

from pyro_pacbnn.certificates.evidence import Effort, Evidence, Terms
from pyro_pacbnn.certificates.pac_bayes.risks import Risks, in_units
from pyro_pacbnn.certificates.predictors.base import Predictor, require_close, unit_risk
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.sampling.kl import certifiable_kl
from pyro_pacbnn.stats.inequalities import risk_bound
from pyro_pacbnn.stats.monte_carlo import betting_upper, kl_upper
from pyro_pacbnn.stats.scalars import round_up

MC_METHODS = ("per-example", "shared-betting", "shared-kl")


class Gibbs(Predictor):
    """Also the base of predictors whose risk is at most `factor` times a Gibbs risk."""

    name = "gibbs"
    subject = "the network with fresh weights drawn for each prediction"
    scored_as = "gibbs"
    monte_carlo_share = 2 / 7  # The literature's 0.01 of 0.035. The bound barely depends on it.
    draws_at_once = 1  # k independent draws are one draw from q x ... x q, with k times the KL.

    def statistic(self, risks: Risks, outputs: list[Tensor], targets: Tensor) -> Tensor:
        return risks.unit_loss(outputs, targets)

    def evidence(self, risks: Risks, effort: Effort) -> Iterator[Evidence]:
        kl, passes, method = certifiable_kl(risks.bnn), effort.passes, effort.mc_method
        sampled = partial(self.statistic, risks), passes, self.draws_at_once
        plan = "not asked for" if "shared" in method else risks.plan(method == "per-example")
        if not isinstance(plan, str):
            method, size, means = "per-example", 1, dict[float, int]()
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
        yield Evidence(
            empirical_risk=low + (high - low) * risk,
            kl=kl,
            draws=passes * math.ceil(len(risks) / size),
            mc_method=method,
            passes=passes,
            batch_size=size,
            batch_risks=tuple(sorted(means.items())),
        )

    def bounds(self, terms: Terms, evidence: Evidence) -> tuple[float, float]:
        risk, delta = _after_monte_carlo(terms, evidence), terms.delta - terms.delta_mc
        kl = self.draws_at_once * evidence.kl
        bound = risk_bound(terms.inequality, risk, kl, terms.n, delta, terms.choices)
        bound *= self.factor(terms.loss)
        return in_units(risk, terms.loss_range), in_units(bound, terms.loss_range)

    def check(self, terms: Terms, evidence: Evidence, bnn: BNN, stream: int) -> str:
        method, draws, size = evidence.mc_method, evidence.draws, evidence.batch_size
        if method not in MC_METHODS:
            raise CertificateError(f"the method {method!r} does not fit {self.name!r}")
        require_close("number of draws", draws, evidence.passes * math.ceil(terms.n / size))
        if method != "per-example":
            require_close("number of draws", draws, sum(count for _, count in evidence.batch_risks))
            risk = _padded_mean(evidence) * _padding(terms, evidence)
            require_close("empirical risk", unit_risk(terms, evidence), risk, 1e-9, 1e-12)
        require_close("KL", evidence.kl, certifiable_kl(bnn), 1e-6, 1e-3)
        return "the KL matches the model"


def _after_monte_carlo(terms: Terms, evidence: Evidence) -> float:
    if evidence.mc_method == "per-example":
        return kl_upper(unit_risk(terms, evidence), evidence.draws, terms.delta_mc)
    if evidence.mc_method == "shared-betting":
        means, counts = zip(*evidence.batch_risks, strict=True)
        padded = betting_upper(means, counts, terms.delta_mc)
    else:
        padded = kl_upper(min(1.0, _padded_mean(evidence)), evidence.draws, terms.delta_mc)
    return min(1.0, round_up(padded * _padding(terms, evidence)))


def _padded_mean(evidence: Evidence) -> float:
    return math.fsum(mean * count for mean, count in evidence.batch_risks) / evidence.draws


def _padding(terms: Terms, evidence: Evidence) -> float:
    """The padded size of the data over its true size."""
    return math.ceil(terms.n / evidence.batch_size) * evidence.batch_size / terms.n
