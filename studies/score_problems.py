"""Trials of the claims that are no plain rate: F1, the AUC, a cost, gaps and another prevalence."""

from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from studies.claim_problems import SAMPLE_SIZE, SMOOTH, TIED, Population, held_out
from studies.coverage_problems import DELTA, Trial, stream

COSTS = np.array([[0.0, 1.0], [5.0, 0.0]])
RARE_SHARE = 0.02
_CLASSES = np.arange(2)


def _is_odd(population: Population, x: Tensor) -> np.ndarray:
    """One group has every other point below 0, and all those above 2."""
    place = torch.searchsorted(population.x[:, 0].contiguous(), x[:, 0].contiguous())
    return (((place % 2 == 1) & (x[:, 0] < 0)) | (x[:, 0] > 2)).numpy()


def _true_auc(population: Population) -> float:
    well, ill = (population.chances / population.chances.sum(0)).T
    return float(ill @ (well.cumsum() - well / 2))


def _true_failures(population: Population, certificate: pb.Certificate) -> dict[str, float]:
    """By name, each claim's true value as a failure from 0 to 1."""
    table = certificate.decide(population.x)
    prediction = table[["prediction"]].to_numpy()
    wrong = prediction != _CLASSES
    sets = table["set"] if "set" in table else [()] * len(table)
    events = {
        "recall:1": (wrong, _CLASSES == 1),
        "precision:1": (wrong, prediction == 1),
        "coverage": (np.array([[0 not in held, 1 not in held] for held in sets]), True),
    }
    truths = {
        "f1:1": population.rate(wrong, (_CLASSES == 1) | (prediction == 1)),
        "auc:1": 1 - _true_auc(population),
        "cost": population.rate(COSTS[_CLASSES, prediction]) / COSTS.max(),
    }
    is_odd = _is_odd(population, population.x)[:, None]
    for name, (failed, among) in events.items():
        odd, even = (population.rate(failed, among & group) for group in (is_odd, ~is_odd))
        truths |= {f"{name}:odd=True": odd, f"{name}:odd=False": even}
        truths[f"gap:{name}:odd"] = abs(odd - even)
    return truths


def _outcomes(case: str, population: Population, certificate: pb.Certificate) -> Trial:
    truths = _true_failures(population, certificate)
    known = (claim for claim in certificate.claims if claim.name in truths)
    return {f"{case}: {c.name}": (c.failure(c.bound), truths[c.name]) for c in known}


def of_scores(seed: int) -> Trial:
    smooth, tied = (population.sample(SAMPLE_SIZE, seed) for population in (SMOOTH, TIED))
    cost = claims.Cost(COSTS)
    cases = {
        "no target": (SMOOTH, held_out(smooth, claims.F1(1), claims.AUC(1), bounds=3)),
        "12 tied scores": (TIED, held_out(tied, claims.AUC(1), bounds=2)),
        "F1 target": (SMOOTH, held_out(smooth, claims.F1(1, at_least=0.69), bounds=2)),
        "least cost": (SMOOTH, held_out(smooth, cost, bounds=2)),
        "recall target": (SMOOTH, held_out(smooth, cost, claims.Recall(1, 0.9), bounds=3)),
    }
    return {k: v for case, parts in cases.items() for k, v in _outcomes(case, *parts).items()}


def of_groups(seed: int) -> Trial:
    data = SMOOTH.sample(SAMPLE_SIZE, seed)
    by: dict[str, Any] = {"by": _is_odd(SMOOTH, data[0]), "name": "odd"}
    cases: dict[str, tuple[list[Any], int]] = {
        "no target": ([claims.Precision(1, **by), claims.Gap(claims.Recall(1, **by))], 7),
        "target in groups": ([claims.Gap(claims.Recall(1, at_least=0.7, **by))], 7),
        "sets in groups": ([claims.Gap(claims.Coverage(0.9, **by))], 7),
    }
    trial = Trial()
    for case, (asked, bounds) in cases.items():
        trial |= _outcomes(case, SMOOTH, held_out(data, *asked, bounds=bounds, seed=seed))
    return trial


def of_another_prevalence(seed: int) -> Trial:
    """Two recalls are used, so their certificate gets half of DELTA for each."""
    certificate = held_out(
        SMOOTH.sample(SAMPLE_SIZE, seed), claims.Recall(), bounds=3, each=DELTA / 2
    )
    stated = certificate.at_prevalence({0: 1 - RARE_SHARE, 1: RARE_SHARE})
    truths = Population.of(len(SMOOTH.x), RARE_SHARE).truths(certificate)
    return {
        "a class of 2%: error": (stated.error, truths["error"]),
        "a class of 2%: precision:1": (1 - stated.precision[1], truths["precision:1"]),
    }


def pairs_counted_as_examples(seed: int) -> Trial:
    x, y = SMOOTH.sample(SAMPLE_SIZE, seed)
    (auc,) = held_out((x, y), claims.AUC(1), bounds=2).claims
    pairs = int((y == 1).sum() * (y == 0).sum())
    faulty = pb.inequalities.kl_inverse(1 - auc.measured, -np.log(DELTA) / pairs)
    truth = 1 - _true_auc(SMOOTH)
    return {"sound": (1 - auc.bound, truth), "faulty": (faulty, truth)}


def gap_between_upper_bounds(seed: int) -> Trial:
    """The fault takes the difference of the groups' upper bounds, with no lower one."""
    generator = stream(seed)
    is_worse = torch.rand(SAMPLE_SIZE, generator=generator) < 0.5
    y = (torch.rand(SAMPLE_SIZE, generator=generator) > 0.1 + 0.1 * is_worse).long()
    data = torch.ones(SAMPLE_SIZE, 1), y
    asked = claims.Gap(claims.GroupError(is_worse))
    (gap,) = held_out(data, asked, bounds=5, each=DELTA / 2, seed=seed).claims
    wrong = [(y == 0)[group].numpy() for group in (is_worse, ~is_worse)]
    uppers = [stats.beta.isf(DELTA, rows.sum() + 1, (~rows).sum()) for rows in wrong]
    return {"sound": (gap.bound, 0.1), "faulty": (float(np.ptp(uppers)), 0.1)}
