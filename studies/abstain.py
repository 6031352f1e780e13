"""The experiment of Linjun Huang's slides "Bayesian Neural Network": a Flipout network against
its plain twin on MNIST, the digits to which it says "I don't know", and a regression with bands.
"""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

import pyro_pacbnn as pb
from studies.common.data import Data, load
from studies.common.exports import exported, posteriors
from studies.common.models import on_best_device, packed, unpacked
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

THRESHOLD = 0.2
NOISE = 0.1
SHOWN = 8
SOURCE = {
    "plain": {"one-draw acc. %": "98.00", "one-draw loss": "0.078"},
    "gaussian": {
        "one-draw acc. %": "96.89",
        "declined": "4",
        "answered acc. %": "97.47",
        "declined acc. %": "25",
    },
    "scale-mixture": {},
}
COLUMNS = ["one-draw acc. %", "one-draw loss", "average acc. %", "average loss", "KL"]
COLUMNS += ["declined", "answered acc. %", "declined acc. %", "declined at 0.5"]


def _build(prior: str | OwnPrior, seed: int) -> pb.BNN:
    net = pb.nets.slides_mlp(seed=seed)
    if prior == "plain":
        return pb.baselines.maximum_likelihood(net)
    mixture = pb.priors.ScaleMixture(0.5, 1.0, math.exp(-6))
    named: dict[str, Any] = {"gaussian": pb.priors.Gaussian(1.0), "scale-mixture": mixture}
    chosen = prior.load() if isinstance(prior, OwnPrior) else named[prior]
    # The slides' parameter counts show that only these weights are random.
    priors = {f"{i}.weight": chosen for i, layer in enumerate(net) if isinstance(layer, nn.Linear)}
    return pb.BNN(net, prior={**priors, "*": None}, init_scale=0.05, seed=seed)


def train_slides(*, prior: str | OwnPrior, data: Data, epochs: int, scratch: Path) -> Result:
    bnn = _build(prior, data.seed)
    pb.fit(
        bnn,
        load(data).train,
        epochs=epochs,
        warmup=0,
        estimator="weights" if prior == "plain" else "flipout",
        optimizer="adam",
        lr=1e-3,
        schedule="constant",
        checkpoint=scratch / "checkpoint",
        resume=True,
        seed=data.seed,
        progress=False,
    )
    return {"state": packed(bnn)}


def decline(*, prior: str | OwnPrior, data: Data, trained: Result, draws: int) -> Result:
    bnn = on_best_device(unpacked(_build(prior, data.seed), trained["state"]))
    x, y = load(data).test
    prediction = pb.predict(bnn, x, draws=1 if prior == "plain" else draws, seed=data.seed)
    declined = prediction.abstain(THRESHOLD)
    correct = 100 * (prediction.labels == y).double()
    least_sure = prediction.median_confidence.argsort()[:SHOWN]
    # That of the random weights. The trained biases and batch norms make the whole KL infinite.
    shares = pb.kl(bnn, draws=5, seed=data.seed).by_site
    return {
        "one-draw acc. %": 100 * (prediction.draw_probs.argmax(-1) == y).double().mean(),
        "one-draw loss": -prediction.log_likelihood(y).mean(),
        "average acc. %": correct.mean(),
        "average loss": pb.metrics.nll(prediction.probs, y),
        "KL": None if prior == "plain" else sum(shares.values()),
        "declined": declined.sum(),
        "answered acc. %": None if declined.all() else correct[~declined].mean(),
        "declined acc. %": correct[declined].mean() if declined.any() else None,
        "declined at 0.5": prediction.abstain(0.5).sum(),
        "images": (255 * x[least_sure, 0]).byte(),
        "rows": torch.stack([least_sure, y[least_sure]], 1),
        "medians": prediction.median_confidence[least_sure],
        **exported(bnn, (x, y), data.seed, data.stand_in),
    }


def _curve(x: torch.Tensor) -> torch.Tensor:
    return torch.sin(3 * x[:, 0]) + 0.3 * x[:, 0]


def bands(*, epochs: int, seed: int) -> Result:
    generator = torch.Generator().manual_seed(seed)
    x = 2 * torch.rand(1200, 1, generator=generator) - 1
    y = _curve(x) + NOISE * torch.randn(1200, generator=generator)
    bnn = pb.BNN(
        pb.nets.mlp(1, 1, hidden=(50,), seed=seed),
        prior=pb.priors.Gaussian(1.0),
        likelihood=pb.likelihoods.Gaussian(NOISE),
        init_scale=0.01,
        seed=seed,
    )
    options: dict[str, Any] = {"optimizer": "adam", "lr": 0.03, "seed": seed, "progress": False}
    pb.fit(bnn, (x[:200], y[:200]), epochs=epochs, warmup=0, batch_size=200, **options)
    grid = torch.linspace(-2.5, 2.5, 101)
    held_out, drawn = (pb.predict(bnn, at, draws=100, seed=seed) for at in (x[200:], grid[:, None]))
    low, high = held_out.interval(0.9)
    spread = drawn.epistemic_variance.sqrt()
    return {
        "RMSE": pb.metrics.rmse(held_out.mean, y[200:]),
        "coverage of 90% intervals": pb.metrics.coverage(low, high, y[200:]),
        "epistemic std., |x| < 1": spread[grid.abs() < 1].mean(),
        "epistemic std., |x| > 2": spread[grid.abs() > 2].mean(),
        "points": [x[:200, 0], y[:200]],
        "band": [grid, drawn.mean, *drawn.interval(0.9), _curve(grid[:, None])],
    }


def _epochs(preset: Preset) -> int:
    return preset.pick(smoke=1, cpu=4, paper=50)


def cells(preset: Preset) -> dict[Any, Cell]:
    data = Data(name="mnist", stand_in=preset.name == "smoke", seed=preset.seed)
    steps = preset.pick(smoke=5, cpu=3000, paper=3000)
    planned = {"bands": cell(bands, epochs=steps, seed=preset.seed)}
    for name in list(SOURCE)[: preset.pick(smoke=2, cpu=None, paper=None)]:
        prior = preset.prior if preset.prior and name == "gaussian" else name
        trained = cell(train_slides, prior=prior, data=data, epochs=_epochs(preset))
        draws = preset.pick(smoke=2, cpu=100, paper=100)
        planned[name] = cell(decline, stage=2, prior=prior, data=data, trained=trained, draws=draws)
    return planned


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Part]:
    rows = [
        {"model": "bnn" if preset.prior and m == "gaussian" else m}
        | measured(results.get(m), COLUMNS, SOURCE[m])
        for m in SOURCE
    ]
    notes = [
        f"A digit is declined if no class has a median probability of {THRESHOLD} over 100 draws. "
        "We answer with the average's top class; the slides take the first class over the "
        "threshold. The slides' loss of 8.13 for the BNN includes its KL term, so it is left out.",
        "The KL is that of the random weights alone. Biases and batch norms are point estimates.",
        f"The slides give no training settings. Ours: {_epochs(preset)} epochs of Adam at 0.001, "
        "batches of 128, dropout 0.2, pixels in [0, 1], initial scale 0.05.",
        "The priors are N(0, 1) and 0.5 N(0, 1) + 0.5 N(0, exp(-6)^2). Biases and batch norm are "
        "fitted without a prior, so no certificate applies.",
    ]
    yield Table("abstain", "The Flipout network and its plain twin", rows, notes)
    if result := results.get("gaussian"):
        figure, axes = new_figure(1, SHOWN, panel=(1.25, 1.9))
        shown = zip(axes, result["images"], result["rows"], result["medians"], strict=True)
        for ax, image, (row, label), median in shown:
            answer = "I don't know" if median < THRESHOLD else "answered"
            ax.imshow(image, cmap="gray_r")
            ax.set_title(f"no. {row}: a {label}\nmedian {median:.2f}\n{answer}", fontsize="medium")
            ax.set_axis_off()
        yield Plot("declined", "The digits of which the Gaussian BNN is least sure", figure)

    columns = ["RMSE", "coverage of 90% intervals"]
    columns += ["epistemic std., |x| < 1", "epistemic std., |x| > 2"]
    note = (
        f"Our own problem: 200 points of sin(3x) + 0.3x on [-1, 1] with known noise {NOISE}, 50 "
        "hidden units, prior N(0, 1). RMSE and coverage are on 1,000 new points."
    )
    yield Table("regression", "Regression", [measured(results.get("bands"), columns)], [note])
    if result := results.get("bands"):
        figure, (ax,) = new_figure(panel=(5.6, 3.2))
        grid, mean, low, high, truth = result["band"]
        ax.fill_between(grid, low, high, alpha=0.3, label="90% interval")
        ax.plot(grid, mean, label="mean")
        ax.plot(grid, truth, ":", color="grey", label="truth")
        ax.scatter(*result["points"], s=4, color="black", label="training data")
        ax.set(xlabel="x", ylabel="y")
        ax.legend()
        yield Plot("bands", "Uncertainty away from the data", figure)
    yield from posteriors({name: results.get(name) for name in SOURCE})
