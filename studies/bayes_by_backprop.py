"""Bayes by Backprop (Blundell and others 2015, the source of the slides) on MNIST, with two hidden
layers of 400 units, and pruning by each weight's signal to noise.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import pyro_pacbnn as pb
from pyro_pacbnn.sampling.moments import weight_moments
from studies.common.data import Data, load
from studies.common.exports import exported, posteriors
from studies.runner import (
    Cell,
    OwnPrior,
    Part,
    Plot,
    Preset,
    Result,
    Table,
    cell,
    measured,
    new_figure,
)

PRIORS: dict[str, Any] = {
    "scale-mixture": pb.priors.ScaleMixture(0.5, math.exp(-1), math.exp(-6)),
    "gaussian": pb.priors.Gaussian(math.exp(-1)),
}
SOURCE = {"scale-mixture": {"error %": "1.36"}, "gaussian": {"error %": "1.82"}}
KL_WEIGHTS = (1.0, 0.1, 0.01)
PRUNED = (0.0, 0.5, 0.75, 0.9, 0.95, 0.98)
RATE, FIRST_SCALE, BATCH_SIZE, DRAWS = 2e-3, 0.02, 250, 20


def train(
    *, prior: str | OwnPrior, kl_weight: float, data: Data, epochs: int, scratch: Path
) -> Result:
    splits, seed = load(data), data.seed
    net = pb.nets.mlp(784, 10, hidden=(8, 8) if data.stand_in else (400, 400), seed=seed)
    chosen = prior.load() if isinstance(prior, OwnPrior) else PRIORS[prior]
    bnn = pb.BNN(net, chosen, init_scale=FIRST_SCALE, seed=seed)
    pb.fit(
        bnn,
        splits.train,
        epochs=epochs,
        warmup=0,
        batch_size=BATCH_SIZE,
        kl_weight=kl_weight,
        optimizer="adam",
        lr=RATE,
        checkpoint=scratch / "checkpoint",
        resume=True,
        seed=seed,
        progress=False,
    )
    x, y = splits.test
    probs = pb.predict(bnn, x, draws=DRAWS, seed=seed).probs
    return {
        "KL weight": kl_weight,
        "error %": 100 * (1 - pb.metrics.accuracy(probs, y)),
        "loss": pb.metrics.nll(probs, y),
        "KL": pb.kl(bnn, draws=2, seed=seed).value,
        **_pruned_errors(bnn, x, y, seed),
        **({} if data.validation else exported(bnn, splits.test, seed, data.stand_in)),
    }


def train_chosen(
    *, prior: str | OwnPrior, data: Data, epochs: int, scratch: Path, **candidates: Result
) -> Result:
    kl_weight = min(candidates.values(), key=lambda result: result["error %"])["KL weight"]
    return train(prior=prior, kl_weight=kl_weight, data=data, epochs=epochs, scratch=scratch)


@torch.no_grad()
def _pruned_errors(bnn: pb.BNN, x: torch.Tensor, y: torch.Tensor, seed: int) -> Result:
    """The network of posterior means, with the weights of least |mean| / scale set to zero."""
    moments = weight_moments(bnn, DRAWS, seed)
    ratios = {name: mean.abs() / scale for name, (mean, scale) in moments.items()}
    ordered = torch.cat([ratio.flatten() for ratio in ratios.values()]).sort().values
    errors = {}
    for share in PRUNED:
        least = ordered[int(share * len(ordered))]
        kept = {name: mean * (ratios[name] >= least) for name, (mean, _) in moments.items()}
        labels = bnn.network(kept)(bnn.place(x)).argmax(-1).cpu()
        errors[f"{share:.0%}"] = 100 * float((labels != y).double().mean())
    return errors


def _epochs(preset: Preset) -> tuple[int, int]:
    return preset.pick(smoke=(1, 1), cpu=(5, 40), paper=(100, 600))


def cells(preset: Preset) -> dict[Any, Cell]:
    data = Data(name="mnist", gain=2.0, stand_in=preset.name == "smoke", seed=preset.seed)
    (short, long), planned = _epochs(preset), dict[Any, Cell]()
    for name in PRIORS:
        prior = preset.prior if preset.prior and name == "scale-mixture" else name
        candidates: dict[str, Any] = {}
        for weight in KL_WEIGHTS:
            planned[name, weight] = candidates[f"weight {weight}"] = cell(
                train,
                prior=prior,
                kl_weight=weight,
                data=replace(data, validation=True),
                epochs=short,
            )
        planned[name] = cell(train_chosen, prior=prior, data=data, epochs=long, **candidates)
    return planned


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Part]:
    shown = {name: {"model": name} for name in PRIORS}
    if preset.prior:
        shown["scale-mixture"] = {"model": "bnn"}
    (short, long), columns = _epochs(preset), ["KL weight", "error %", "loss", "KL"]
    rows = [shown[n] | measured(results.get(n), columns, SOURCE[n]) for n in PRIORS]
    notes = [
        "The priors are 0.5 N(0, exp(-1)^2) + 0.5 N(0, exp(-6)^2), from the source's grid, and "
        f"N(0, exp(-1)^2). Predictions average {DRAWS} draws on the 10,000 test images.",
        f"{long} epochs of Adam, one cycle up to {RATE}, with local reparameterisation and batches "
        f"of {BATCH_SIZE}. Scales start at {FIRST_SCALE}, and pixels lie in [0, 2]. The rate and "
        "the first scale come from five short trials on the last 10,000 training images.",
        "The source trains for 600 epochs with the whole KL. We weight it, as chosen below. Its "
        "figures are second-hand.",
    ]
    yield Table("errors", "Test error", rows, notes)

    rows = [
        shown[name] | measured(results.get((name, weight)), columns)
        for name in PRIORS
        for weight in KL_WEIGHTS
    ]
    note = f"{short} epochs, scored on a sixth of the training set. The least error is chosen."
    yield Table("candidates", "The KL's weight, on validation images", rows, [note])

    shares = [f"{share:.0%}" for share in PRUNED]
    rows = [shown[name] | measured(results.get(name), shares) for name in PRIORS]
    note = "The network of posterior means, with that share of least |mean| / scale set to zero."
    yield Table("pruning", "Test error in per cent after pruning", rows, [note])
    figure, (ax,) = new_figure(panel=(5.2, 3.2))
    for name in PRIORS:
        if result := results.get(name):
            ax.plot(shares, [result[share] for share in shares], "o-", label=shown[name]["model"])
            ax.legend()
    ax.set(xlabel="weights removed", ylabel="test error (%)", yscale="log")
    yield Plot("pruning", "Pruning by signal to noise", figure)
    yield from posteriors({name: results.get(name) for name in PRIORS})
