"""Trials of rows in time order, from a stationary process on which the true error is known.

A trial returns {kind: (bound, what it bounds)}. A refusal states nothing, so its bound is 1.
"""

import math

import numpy as np
from scipy import special
from scipy.signal import lfilter

import pyro_pacbnn as pb
from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from studies.claim_problems import failure_bounds
from studies.coverage_problems import DELTA, Trial

ROWS = 1750
HIDDEN_SCALE = 0.5
# The reading and the label's cause are Gaussians at this angle. Each class is missed as often.
TRUE_ERROR = math.atan(HIDDEN_SCALE) / math.pi


def process(rng: np.random.Generator, correlation: float) -> np.ndarray:
    """Standard Gaussians, each with this correlation to the one before."""
    shocks = math.sqrt(1 - correlation**2) * rng.normal(size=ROWS)
    shocks[0] = rng.normal()
    return lfilter([1.0], [1.0, -correlation], shocks)


def readings(seed: int, correlation: float) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = process(rng, correlation)
    return x[:, None], (x + HIDDEN_SCALE * process(rng, correlation) > 0).astype(int)


def by_its_sign(x: np.ndarray) -> np.ndarray:
    return special.expit(3 * x[:, 0])


def in_time_order(
    data: tuple[np.ndarray, np.ndarray], *claims: ClaimSpec, seed: int
) -> pb.Certificate | None:
    """With `DELTA` for each bound, or None if it is refused."""
    delta = DELTA * (1 + len(claims))
    try:
        return pb.certify(
            by_its_sign,
            data,
            held_out=True,
            time="row-order",
            claims=claims,
            delta=delta,
            seed=seed,
            independent=True,  # The series has no subjects or copies to look for.
        )
    except pb.TimeOrderError:
        return None


def of_a_series(seed: int) -> Trial:
    """The error, and a recall whose target moves the threshold."""
    trial = Trial()
    for correlation in (0.0, 0.8):
        data = readings(seed, correlation)
        certificate = in_time_order(data, pb.claims.Recall(1, at_least=0.8), seed=seed)
        truths = {"error": TRUE_ERROR, "recall:1": TRUE_ERROR}
        bounds = dict.fromkeys(truths, 1.0)
        if certificate is not None:
            assert certificate.rule is not None
            truths = _truths(certificate.rule.offsets[0] - certificate.rule.offsets[1])
            bounds = failure_bounds(certificate)
        for kind, truth in truths.items():
            trial[f"in time order, correlation {correlation:g}: {kind}"] = bounds[kind], truth
    return trial


def series_counted_as_independent(seed: int) -> Trial:
    """The fault vouches for rows whose correlation is 0.95, and so counts them all."""
    data = readings(seed, 0.95)
    sound = in_time_order(data, seed=seed)
    faulty = pb.certify(by_its_sign, data, held_out=True, independent=True, delta=DELTA)
    return {
        "sound": (1.0 if sound is None else sound.bound, TRUE_ERROR),
        "faulty": (faulty.bound, TRUE_ERROR),
    }


def _truths(least_logit: float) -> dict[str, float]:
    """By the midpoint rule, over evenly spaced quantiles of the reading."""
    x = special.ndtri((np.arange(20_000) + 0.5) / 20_000)
    chance_of_one = special.ndtr(x / HIDDEN_SCALE)
    says_one = 3 * x > least_logit
    missed = float(np.mean(chance_of_one * ~says_one))
    return {
        "error": missed + float(np.mean((1 - chance_of_one) * says_one)),
        "recall:1": 2 * missed,
    }
