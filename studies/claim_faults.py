"""Mistakes that are easy to make with claims, each beside the library's result on the same trial.

Each population is built to show its fault.
"""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from scipy import stats

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from pyro_pacbnn.certificates.claims.rates import Scope
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows, Search
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.predictors.base import Scores
from pyro_pacbnn.predictors.rule import Rule
from studies.claim_problems import IDENTITY, SMOOTH, failure_bounds, held_out, visits
from studies.coverage_faults import LIKELIHOOD, coin_flips
from studies.coverage_problems import DELTA, Trial, linear, stream


def _upper(failed: Any, level: float = DELTA) -> float:
    count, n = int(failed.sum()), len(failed)
    return 1.0 if count == n else float(stats.beta.isf(level, count + 1, n - count))


def reading_the_guides_mean(seed: int) -> Trial:
    """The fault declines where the member disagrees with the mean, which has learned the labels."""
    (x, y), fitting = coin_flips(seed)
    bnn = pb.BNN(linear(fitting / 100), pb.priors.Gaussian(1.0), LIKELIHOOD, init_scale=1.0)
    asked = [claims.AnsweredError(threshold=0.5)]
    sound = pb.certify(bnn, (x, y), claims=asked, delta=3 * DELTA, seed=seed)
    member, j = sound.decide(x).prediction.to_numpy(), max(0, math.ceil(sound.kl))
    agrees = member == (x @ fitting[0] > 0).numpy()
    faulty = _upper((member != y.numpy())[agrees], DELTA / math.exp(j) / (j + 1) / (j + 2))
    return {"sound": (sound.claims[0].bound, 0.5), "faulty": (faulty, 0.5)}


def best_of_five_ensembles(seed: int) -> Trial:
    (x, y), _ = coin_flips(seed)
    prior = pb.priors.Gaussian(1.0)
    bnn = pb.BNN(linear(torch.zeros(1, x.shape[1])), prior, LIKELIHOOD, init_scale=1.0)
    sound = pb.certify(bnn, (x, y), members=1, candidates=5, delta=DELTA, seed=seed)
    assert sound.is_hold_out
    wrong = sound.decide(x).prediction != y.numpy()
    return {"sound": (sound.bound, 0.5), "faulty": (_upper(wrong), 0.5)}


def declined_counted_as_right(seed: int) -> Trial:
    x, y = SMOOTH.sample(1000, seed)
    sound = held_out((x, y), claims.Recall(1), claims.AnsweredError(threshold=0.85), bounds=4)
    ill, truth = sound.decide(x[y == 1]), SMOOTH.truths(sound)["recall:1"]
    faulty = _upper((ill.prediction != 1) & ill.answered)
    return {"sound": (failure_bounds(sound)["recall:1"], truth), "faulty": (faulty, truth)}


def plain_quantile(seed: int) -> Trial:
    """The targets are uniform, so an interval's true coverage is its half-width."""
    x, y = torch.zeros(400, 1), torch.rand(400, generator=stream(seed))
    sound = held_out((x, y), claims.Coverage(0.9), bounds=2, loss=pb.losses.Tolerance(0.5))
    truth = 1 - float(sound.decide(x[:1]).high[0])
    faulty = 0.1, 1 - float(y.quantile(0.9))
    return {"sound": (failure_bounds(sound)["coverage"], truth), "faulty": faulty}


def count_left_by_ties(seed: int) -> Trial:
    """The fault is small and needs many trials, so this calls the search without `certify`."""
    rng, size = np.random.default_rng(seed), 200
    # Each true rate lies just above the bound of a count (0, 11 and 12), where the fault is worst.
    steps = np.array([0.0, 0.015, 0.09, 0.096, 1.0])
    y = torch.from_numpy(np.searchsorted(-steps[::-1], -rng.random(size))).double()
    zeros = torch.zeros(size, dtype=torch.float64)
    sample = ScoredRows(Scores(zeros, zeros + 1, zeros), y)
    rates = claims.Coverage(0.9).rates(Scope((), False, Split.undivided(as_examples((zeros, y)))))
    search = Search(rates, sample, Rule(), math.log(DELTA))
    (proven,), limit = search.claims(), int(search.rule.limit or 0)
    truth = float(steps[::-1][limit])
    faulty = _upper(np.arange(size) < proven.count)
    return {"sound": (1 - proven.bound, truth), "faulty": (faulty, truth)}


def unpaid_thresholds(seed: int) -> Trial:
    """Confidence says nothing here: at every threshold 10.1% of the answers are wrong."""
    generator = stream(seed)
    x = 9 * torch.rand(1000, 1, generator=generator) ** 3
    y = (torch.rand(1000, generator=generator) > 0.101).long()
    sound = held_out((x, y), claims.AnsweredError(at_most=0.1), bounds=3)
    faulty = min(_upper(y[x[:, 0] > least] == 0) for least in np.linspace(0, 8, 20))
    return {"sound": (sound.claims[0].bound, 0.101), "faulty": (faulty, 0.101)}


def rows_counted_as_subjects(seed: int) -> Trial:
    data, ids = visits(seed)
    sound, faulty = held_out(data, bounds=1, groups=ids, seed=seed), held_out(data, bounds=1)
    truth = SMOOTH.truths(sound)["error"]
    return {"sound": (sound.bound, truth), "faulty": (faulty.bound, truth)}


def prior_split_by_rows(seed: int) -> Trial:
    """The fault counts one row of each subject, whose other rows the prior has learned."""
    (x, y), _ = coin_flips(seed)
    ids, net = np.repeat(np.arange(len(y)), 6), linear(torch.zeros(1, x.shape[1]))
    data = x[ids], y[ids]
    options: dict[str, Any] = {"scale": 1e-3, "epochs": 3, "lr": 0.05, "device": "cpu"}
    prior = pb.fit_prior(net, data, likelihood=LIKELIHOOD, seed=seed, progress=False, **options)
    bnn, sound = pb.BNN(net, prior), 1.0
    with suppress(pb.CertificateError):
        sound = pb.certify(bnn, data, members=1, groups=ids, delta=DELTA).bound
    faulty = _upper((bnn.network()(x)[:, 0] > 0) != y)
    return {"sound": (sound, 0.5), "faulty": (faulty, 0.5)}


def rate_averaged_within_subjects(seed: int) -> Trial:
    """Half are ill at all four visits, and never found. Half are ill once, and always found."""
    is_chronic = torch.rand(400, 1, generator=stream(seed)) < 0.5
    y = (is_chronic | (torch.arange(4) == 0)).long()
    x = torch.where(is_chronic | (y == 0), -1.0, 1.0)
    data, ids = (x.view(-1, 1), y.view(-1)), np.repeat(np.arange(400), 4)
    sound = held_out(data, claims.Recall(1), bounds=2, groups=ids, seed=seed)
    missed = ((IDENTITY(x[..., None])[..., 0] < 0) & (y == 1)).sum(1) / y.sum(1)
    faulty = pb.inequalities.kl_inverse(float(missed.mean()), -math.log(DELTA) / 400)
    return {"sound": (failure_bounds(sound)["recall:1"], 0.8), "faulty": (faulty, 0.8)}
