"""Populations on which the truth of each claim is known, and one trial of each kind of claim.

A trial returns {kind: (bound, what it bounds)}, both as rates of failure. Each certificate gets
DELTA for each of its bounds, so that an exact one should fail at close to DELTA.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from studies.coverage_problems import DELTA, Trial, linear, stream

SAMPLE_SIZE = 1000
IDENTITY = linear(torch.ones(1, 1))


@dataclass(frozen=True)
class Population:
    """Logits of two classes, and the chance of each logit together with each class."""

    x: Tensor
    chances: np.ndarray

    @classmethod
    def of(cls, points: int, rare: float) -> "Population":
        x = torch.linspace(-8, 6, points)
        chances = stats.norm.pdf(x[:, None], [-3, 1], 2)
        return cls(x[:, None], chances / chances.sum(0) * [1 - rare, rare])

    def sample(self, size: int, seed: int) -> tuple[Tensor, Tensor]:
        chances = torch.from_numpy(self.chances).flatten()
        drawn = torch.multinomial(chances, size, replacement=True, generator=stream(seed))
        return self.x[drawn // 2], drawn % 2

    def rate(self, failed: np.ndarray, among: Any = True) -> float:
        weights = self.chances * among
        return float((weights * failed).sum() / weights.sum()) if weights.any() else 0.0

    def truths(self, certificate: pb.Certificate) -> dict[str, float]:
        table, y = certificate.decide(self.x), np.arange(2)
        prediction, answered = (table[[name]].to_numpy() for name in ("prediction", "answered"))
        wrong, is_high = prediction != y, self.x.numpy() > 0
        sets = table.get("set", pd.Series([()] * len(table)))
        return {
            "error": self.rate(wrong),
            "recall:1": self.rate(wrong, y == 1),
            "precision:1": self.rate(wrong, prediction == 1),
            "answered-error": self.rate(wrong, answered),
            "answered-share": self.rate(~answered),
            "coverage": self.rate(np.array([[0 not in s, 1 not in s] for s in sets])),
            "error:high=True": self.rate(wrong, is_high),
            "error:high=False": self.rate(wrong, ~is_high),
        }


SMOOTH, RARE, TIED = Population.of(400, 0.3), Population.of(400, 0.04), Population.of(12, 0.3)


def failure_bounds(certificate: pb.Certificate) -> dict[str, float]:
    stated = {c.name: 1 - c.bound if c.is_lower else c.bound for c in certificate.claims}
    return {"error": certificate.bound, **stated}


def held_out(
    data: Any, *asked: Any, bounds: int, each: float = DELTA, **options: Any
) -> pb.Certificate:
    certificate = pb.certify(
        IDENTITY,
        data,
        held_out=True,
        claims=asked,
        delta=bounds * each,
        independent=True,
        **options,
    )
    assert 1 + len(certificate.proof.stored()["claims"]) == bounds
    return certificate


def _outcomes(case: str, certificate: pb.Certificate, population: Population) -> Trial:
    truths = population.truths(certificate)
    return {f"{case}: {k}": (b, truths[k]) for k, b in failure_bounds(certificate).items()}


def of_classes(seed: int) -> Trial:
    smooth, rare, tied = (p.sample(SAMPLE_SIZE, seed) for p in (SMOOTH, RARE, TIED))
    groups = claims.GroupError(smooth[0][:, 0] > 0, name="high")
    plain = claims.Recall(1), claims.Precision(1), claims.AnsweredError(threshold=0.9), groups
    free = claims.Recall(1, at_least=0.8), claims.Coverage(0.95)
    on_grids = claims.Precision(1, at_least=0.8), claims.AnsweredError(at_most=0.1)
    cases = {
        "no target": (held_out(smooth, *plain, bounds=7, seed=seed), SMOOTH),
        "free targets": (held_out(smooth, *free, bounds=3), SMOOTH),
        "a class of 4%": (held_out(rare, free[0], claims.Precision(1), bounds=3), RARE),
        "12 tied scores": (held_out(tied, *free, bounds=3), TIED),
        "targets on grids": (held_out(smooth, *on_grids, bounds=4, seed=seed), SMOOTH),
    }
    return {k: v for case, parts in cases.items() for k, v in _outcomes(case, *parts).items()}


def of_intervals(seed: int) -> Trial:
    """The noise is skewed, and grows with the input."""
    x = torch.linspace(-2, 2, 2000)[:, None]
    y = x[:, 0] + (1.2 + x[:, 0] / 2) * torch.rand(2000, generator=stream(0)) ** 4
    rows = torch.randint(2000, (400,), generator=stream(seed))
    loss = pb.losses.Tolerance(0.5)
    certificate = held_out((x[rows], y[rows]), claims.Coverage(0.9), bounds=2, loss=loss)
    table, bounds = certificate.decide(x).assign(y=y.numpy()), failure_bounds(certificate)
    return {
        "regression: error": (bounds["error"], ((table.y - table.prediction).abs() > 0.5).mean()),
        "regression: coverage": (
            bounds["coverage"],
            1 - table.y.between(table.low, table.high).mean(),
        ),
    }


def of_prices(seed: int) -> Trial:
    """The default's whole path, and a function. A few prices are 0, and one in 200 is below."""
    random = np.random.default_rng(0)
    x = random.normal(size=(2000, 2))
    y = random.lognormal(3 + x[:, 0], 0.2 * np.exp(x[:, 1] / 2))
    y *= random.choice([1, 0, -1], len(y), p=[0.975, 0.02, 0.005])
    rows = np.random.default_rng(seed).integers(len(y), size=400)
    options: dict[str, Any] = {"claims": [claims.Coverage(0.9)], "independent": True}
    options["delta"] = 2 * DELTA
    model = pb.BNNRegressor(
        tolerance="50%", net="committee:2,4", epochs=4, random_state=seed, **options
    )
    with warnings.catch_warnings(action="ignore"):  # So few epochs are enough here.
        model.fit(x[rows], y[rows])
    of_a_function = pb.certify(
        lambda x: np.exp(3 + np.asarray(x)[:, 0]),
        (x[rows], y[rows]),
        held_out=True,
        loss=pb.losses.RelativeTolerance(0.5),
        **options,
    )
    trial = Trial()
    for name, certificate in (("committee", model.certificate_), ("function", of_a_function)):
        table = certificate.decide(x)
        truths = {
            "error": np.mean(abs(table.prediction - y) > 0.5 * abs(y)),
            "coverage": np.mean((y < table.low) | (table.high < y)),
        }
        for kind, bound in failure_bounds(certificate).items():
            trial[f"prices, {name}: {kind}"] = bound, float(truths[kind])
    return trial


def visits(seed: int) -> tuple[tuple[Tensor, Tensor], np.ndarray]:
    """Each of 300 subjects repeats one example from one to five times."""
    x, y = SMOOTH.sample(300, seed)
    ids = np.repeat(np.arange(300), np.random.default_rng(seed).integers(1, 6, 300))
    return (x[ids], y[ids]), ids


def of_subjects(seed: int) -> Trial:
    data, ids = visits(seed)
    certificate = held_out(data, claims.Recall(1, at_least=0.8), bounds=2, groups=ids, seed=seed)
    return _outcomes("by subject", certificate, SMOOTH)


def of_posteriors(seed: int) -> Trial:
    """The whole path: a posterior as the prior, before and after its update."""
    data, net, quiet = SMOOTH.sample(600, seed), torch.nn.Linear(1, 1), {"progress": False}
    options: dict[str, Any] = {"batch_size": 300, "device": "cpu", "seed": seed, **quiet}
    likelihood = pb.likelihoods.Bernoulli()
    prior = pb.fit_prior(
        net, data, bayesian=True, kl_weight=1.0, epochs=8, lr=0.3, likelihood=likelihood, **options
    )
    bnn, trial = pb.BNN(net, prior), Trial()
    for case in ("posterior as prior", "updated posterior"):
        asked = [claims.Recall(1, at_least=0.8)]
        certificate = pb.certify(bnn, data, claims=asked, members=3, delta=2 * DELTA, seed=seed)
        trial |= _outcomes(case, certificate, SMOOTH)
        pb.fit(bnn, data, epochs=2, **options)
    return trial
