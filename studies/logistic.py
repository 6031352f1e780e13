"""Corollary 1 of the paper, printed and corrected, against the true gap on Gaussian classes.

Two equally likely classes are N((R, -1), I) and N((R, 1), I), so R is an offset that the inputs
share. The corollary claims to hold for every posterior at once, and two are tried. One is trained
on the ELBO. The other is the prior moved by one standard deviation toward the class that is more
frequent in the sample, at a KL of 1.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import pyro_pacbnn as pb
from studies.coverage_problems import DELTA, QUANTILES, gaussian_outputs, linear, stream
from studies.runner import Cell, Plot, Preset, Result, Table, cell, measured, new_figure

SIZE, SIGMA = 1000, 0.1
OFFSETS = (1, 20, 100)
POSTERIORS = ("trained", "majority")
BOUNDS = ("printed", "corrected", "any-prior", "certificate", "Theorem 2 corrected")


def _inputs(noise: Tensor, y: Tensor, offset: float) -> Tensor:
    return noise + torch.stack([torch.full_like(y, offset), 2 * y - 1], 1)


def _gibbs_nll(bnn: pb.BNN, x: Tensor, y: Tensor) -> Tensor:
    mean, deviation = gaussian_outputs(bnn, x)
    wrong_lead = (mean[:, 0] - mean[:, 1]) * (2 * y - 1)
    leads = wrong_lead[:, None] + deviation.norm(dim=1, keepdim=True) * QUANTILES
    return nn.functional.softplus(leads).mean(1)


def _true_nll(bnn: pb.BNN, offset: float) -> float:
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(12))
    noise, chances = torch.cartesian_prod(nodes, nodes), torch.outer(weights, weights).flatten()
    labels = (torch.full((len(noise),), label) for label in (0, 1))
    losses = sum(_gibbs_nll(bnn, _inputs(noise, y, offset), y) for y in labels)
    return float((losses * chances).sum() / chances.sum() / 2)


def _posterior(kind: str, data: tuple[Tensor, Tensor], offset: float, seed: int) -> pb.BNN:
    lean = SIGMA * (1 if data[1].float().mean() > 0.5 else -1) * (kind == "majority")
    # So wide that it clips fewer than one input in 10^10, and the classes stay Gaussian.
    net = nn.Sequential(pb.NormClip(offset + 8), linear(torch.tensor([[-lean, 0], [lean, 0]])))
    start = SIGMA if kind == "majority" else SIGMA / (3 * offset)
    bnn = pb.BNN(net, pb.priors.Gaussian(SIGMA), init_scale=start)
    if kind == "trained":
        pb.fit(
            bnn,
            data,
            epochs=4,
            warmup=0,
            batch_size=100,
            lr=0.05,
            device="cpu",
            seed=seed,
            progress=False,
        )
    return bnn


def logistic_gaps(*, offset: int, posterior: str, trials: int, seed: int) -> Result:
    gaps = defaultdict(list)
    for trial_seed in range(100_000 * seed, 100_000 * seed + trials):
        generator = stream(trial_seed)
        y = torch.randint(2, (SIZE,), generator=generator)
        data = _inputs(torch.randn(SIZE, 2, generator=generator), y, offset), y
        bnn = _posterior(posterior, data, offset, trial_seed)
        gaps["true"].append(_true_nll(bnn, offset) - float(_gibbs_nll(bnn, *data).mean()))
        for name, form in zip(BOUNDS, ("paper", "corrected", "any-prior"), strict=False):
            gaps[name].append(pb.logistic_bound(bnn, data, form=form, delta=DELTA).gap)
        gaps["certificate"].append(pb.certify_logistic(bnn, data, delta=DELTA).gap)
        theorem = pb.gradient_bound(
            bnn, data, form="corrected", draws=8, delta=DELTA, seed=trial_seed
        )
        gaps["Theorem 2 corrected"].append(theorem.gap)
    return {
        "failures": {name: int(np.greater(gaps["true"], gaps[name]).sum()) for name in BOUNDS},
        "gaps": {
            "true, 95th percentile": np.quantile(gaps["true"], 0.95),
            **{name: np.mean(gaps[name]) for name in BOUNDS},
        },
    }


def _trials(preset: Preset) -> int:
    return preset.pick(smoke=1, cpu=100, paper=5000)


def cells(preset: Preset) -> dict[Any, Cell]:
    return {
        (posterior, offset): cell(
            logistic_gaps,
            offset=offset,
            posterior=posterior,
            trials=_trials(preset),
            seed=preset.seed,
        )
        for posterior in POSTERIORS
        for offset in preset.pick(smoke=OFFSETS[-1:], cpu=OFFSETS[:], paper=OFFSETS[:])
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table | Plot]:
    def rows(part: str, columns: tuple[str, ...]) -> list[dict[str, Any]]:
        return [
            {"posterior": posterior, "R": offset, "c0": offset**2 + 3}
            | measured(results.get((posterior, offset), {}).get(part), columns)
            for posterior in POSTERIORS
            for offset in OFFSETS
        ]

    notes = [
        f"{_trials(preset)} training sets of {SIZE} examples; prior N(0, {SIGMA}^2); no bias; "
        f"delta {DELTA}. The paper has no experiment on the corollary.",
        "c0 = 2 s^2 + the squared norm of a class's mean. The printed form is proven for c0 <= 6.",
        "The estimates take their constants from the training set. The certificate's radius is "
        "R + 8. The true gap is computed by quadrature.",
    ]
    title = f"Trials of {_trials(preset)} in which the true gap exceeds the bound"
    yield Table("failures", title, rows("failures", BOUNDS), notes)
    columns = ("true, 95th percentile", *BOUNDS)
    yield Table("gaps", "The true gap and the mean bounds, in nats", rows("gaps", columns))

    figure, axes = new_figure(1, 2, panel=(4.2, 3.4))
    for ax, posterior in zip(axes, POSTERIORS, strict=True):
        offsets = [offset for offset in OFFSETS if (posterior, offset) in results]
        for column in columns:
            values = [results[posterior, offset]["gaps"][column] for offset in offsets]
            ax.plot(offsets, values, "o-" if column in BOUNDS else "kx--", label=column)
        ax.set(title=f"{posterior} posterior", xlabel="offset R", ylabel="gap (nats)")
        ax.set_xscale("symlog", linthresh=1)
        ax.set_yscale("symlog", linthresh=1e-3)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    yield Plot("gaps", "Bounds against the offset of the inputs", figure)
