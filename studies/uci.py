"""Regression on five UCI and DELVE tables with one hidden layer of 50 units, over the 20 standard
splits: `fit` with all its defaults, and a mixture of posteriors that is tuned within each split's
training rows.
"""

import math
import time
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.distributions import StudentT

import pyro_pacbnn as pb
from pyro_pacbnn.model.bnn import DEFAULT_PRIOR
from studies.common.tables import standard_split
from studies.runner import Cell, OwnPrior, Preset, Result, Table, cell, measured, repeated

# MC dropout, tuned on each split: github.com/yaringal/DropoutUncertaintyExps.
PUBLISHED = {
    "boston": {"RMSE": "2.90", "log-likelihood": "-2.40"},
    "concrete": {"RMSE": "4.82", "log-likelihood": "-2.93"},
    "energy": {"RMSE": "0.54", "log-likelihood": "-1.21"},
    "kin8nm": {"RMSE": "0.08", "log-likelihood": "1.14"},
    "power": {"RMSE": "4.01", "log-likelihood": "-2.80"},
}
COLUMNS = ["RMSE", "log-likelihood"]
HIDDEN, DRAWS = 50, 100
MEMBERS, MEMBER_SHARE, MEMBER_STEPS, BATCH_SIZE = 3, 0.85, 2500, 128
# Degrees of freedom, and the logarithm of the factor on the learned noise.
NOISES = [*product([3.0, 5.0, 10.0, 30.0, 100.0], torch.linspace(-1, 1, 21).tolist())]


def defaults(*, name: str, split: int, prior: OwnPrior | None, smoke: bool, seed: int) -> Result:
    data, began = standard_split(name, split, smoke), time.process_time()
    net = pb.nets.mlp(data.train[0].shape[1], 1, hidden=(HIDDEN,), seed=seed)
    bnn = pb.BNN(
        net, prior.load() if prior else DEFAULT_PRIOR, likelihood=pb.likelihoods.Gaussian("learned")
    )
    pb.fit(bnn, data.train, epochs=2 if smoke else None, seed=seed, progress=False)
    x, y = data.test
    prediction = pb.predict(bnn, x, draws=DRAWS, seed=seed)
    scores = _scores(prediction.mean - y, prediction.log_likelihood(y), data.unit)
    return scores | {"seconds": time.process_time() - began}


def mixture(*, name: str, split: int, prior: OwnPrior | None, smoke: bool, seed: int) -> Result:
    data, began = standard_split(name, split, smoke), time.process_time()
    (x, y), kl_weight = data.train, None
    net = pb.nets.mlp(x.shape[1], 1, hidden=(HIDDEN,))
    epochs = 2 if smoke else round(MEMBER_STEPS / math.ceil(MEMBER_SHARE * len(y) / BATCH_SIZE))
    held_back, tested, noises = [], [], []
    for member in range(MEMBERS * seed, MEMBERS * (seed + 1)):
        posterior = pb.fit_prior(
            net,
            data.train,
            fraction=MEMBER_SHARE,
            bayesian=True,
            prior=prior.load() if prior else None,
            kl_weight=kl_weight,
            likelihood=pb.likelihoods.Gaussian("learned"),
            epochs=epochs,
            batch_size=BATCH_SIZE,
            seed=member,
            progress=False,
        )
        assert posterior.history is not None
        kl_weight = float(posterior.history["kl_weight"].iloc[-1])
        predict = partial(pb.predict, pb.BNN(net, posterior), draws=DRAWS // MEMBERS, seed=member)
        rows = pb.split_indices(len(y), MEMBER_SHARE, member)[1]
        held_back.append(predict(x[rows]).draw_means - y[rows])
        tested.append(predict(data.test[0]).draw_means - data.test[1])
        noises.append(float(held_back[-1].mean(0).square().mean().sqrt()))

    def log_likelihoods(residuals: Tensor, df: float, shift: float) -> Tensor:
        return StudentT(df, 0.0, math.exp(shift) * sum(noises) / MEMBERS).log_prob(residuals)

    validation, residuals = torch.cat(held_back, 1), torch.cat(tested)
    noise = max(NOISES, key=lambda n: float(log_likelihoods(validation, *n).logsumexp(0).sum()))
    scores = _scores(residuals.mean(0), log_likelihoods(residuals, *noise), data.unit)
    return scores | {"seconds": time.process_time() - began}


def _scores(residuals: Tensor, log_likelihoods: Tensor, unit: float) -> Result:
    average = log_likelihoods.logsumexp(0).mean() - math.log(len(log_likelihoods))
    return {
        "RMSE": unit * float(residuals.square().mean().sqrt()),
        "log-likelihood": float(average) - math.log(unit),
    }


METHODS = {"defaults": defaults, "mixture": mixture}


def _splits(preset: Preset) -> int:
    return preset.pick(smoke=2, cpu=20, paper=20)


def cells(preset: Preset) -> dict[Any, Cell]:
    smoke = preset.name == "smoke"
    settings = {"prior": preset.prior, "smoke": smoke}
    return {
        (name, method): repeated(
            [
                cell(function, name=name, split=split, seed=100 * preset.seed + split, **settings)  # type: ignore[arg-type]
                for split in range(_splits(preset))
            ]
        )
        for name in [*PUBLISHED][: 1 if smoke else None]
        for method, function in METHODS.items()
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    rows = []
    for name, method in product(PUBLISHED, METHODS):
        result = results.get((name, method))
        errors = result and {
            f"{column} s.e.": result["spread"][column] / math.sqrt(result["runs"])
            for column in COLUMNS
        }
        rows.append(
            {"data": name, "method": method}
            | measured(result, COLUMNS, PUBLISHED[name])
            | measured(errors, [f"{column} s.e." for column in COLUMNS])
            | measured(result, ["seconds"])
        )
    notes = [
        f"Means over {_splits(preset)} splits, in the target's units, with their standard errors "
        "(s.e.) and the processor time of one split. The source is MC dropout with a grid search "
        "on each split (Gal's DropoutUncertaintyExps). Columns are standardised on the training "
        "rows.",
        f'Defaults: `BNN(net, likelihood=Gaussian("learned"))`, `fit`, and {DRAWS} draws.',
        f"Mixture: {MEMBERS} posteriors from `fit_prior(bayesian=True)`, each on a random "
        f"{MEMBER_SHARE:.0%} of the training rows for about {MEMBER_STEPS:,} steps. The first "
        "chooses the KL weight for all. Their noise is replaced by a Student-t, whose scale and "
        "degrees of freedom are chosen on the training rows that each one left out. The source's "
        "noise is Gaussian.",
        "Boston's column B encodes a racial assumption, and is kept only for the comparison.",
    ]
    yield Table("uci", "Test RMSE and log-likelihood", rows, notes)
