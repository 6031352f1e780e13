"""From a certificate's measured parts to its bound. `certify` and `verify` share this."""

import math
from dataclasses import replace

from pyro_pacbnn.bounds.certificates.certificate import Certificate
from pyro_pacbnn.bounds.inequalities import risk_bound
from pyro_pacbnn.bounds.inequalities.monte_carlo import betting_upper, kl_upper
from pyro_pacbnn.bounds.inequalities.scalars import round_up


def with_bound(parts: Certificate) -> Certificate:
    """`parts`, with `empirical_risk_bound` and `bound` computed from its other fields."""
    low, high = parts.loss_range
    measured = min(1.0, max(0.0, (parts.empirical_risk - low) / (high - low)))
    risk = _after_monte_carlo(parts, measured)
    # Two independent draws are one draw from q x q, whose KL is twice as large.
    kl = 2 * parts.kl if parts.predictor == "tandem-vote" else parts.kl
    choices = parts.choices * (parts.draws if parts.predictor == "draw" else 1)
    gibbs = risk_bound(parts.inequality, risk, kl, parts.n, parts.delta - parts.delta_mc, choices)
    return replace(
        parts,
        empirical_risk_bound=in_units(risk, parts.loss_range),
        bound=in_units(_predictor_factor(parts) * gibbs, parts.loss_range),
    )


def in_units(unit_risk: float, limits: tuple[float, float]) -> float:
    low, high = limits
    if (low, high) == (0, 1):
        return min(1.0, unit_risk)
    return min(high, math.nextafter(low + round_up((high - low) * unit_risk), math.inf))


def _after_monte_carlo(parts: Certificate, measured: float) -> float:
    if parts.mc_method == "none":
        return measured
    if parts.mc_method == "per-example":
        return kl_upper(measured, parts.draws, parts.delta_mc)
    values, counts = zip(*parts.batch_risks, strict=True)
    if parts.mc_method == "shared-betting":
        padded = betting_upper(values, counts, parts.delta_mc)
    else:
        mean = math.fsum(value * count for value, count in parts.batch_risks) / parts.draws
        padded = kl_upper(min(1.0, mean), parts.draws, parts.delta_mc)
    return min(1.0, round_up(padded * padding_factor(parts)))


def padding_factor(parts: Certificate) -> float:
    """The padded size of the data over its true size."""
    return math.ceil(parts.n / parts.batch_size) * parts.batch_size / parts.n


def _predictor_factor(parts: Certificate) -> int:
    """A vote errs only where half the draws do, and an average only where p(y) <= 1/2."""
    if parts.loss != "zero-one":
        return 1
    return {"vote": 2, "average": 2, "tandem-vote": 4}.get(parts.predictor, 1)
