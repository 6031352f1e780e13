"""Table 2 and Figures 1a, 1b, 2a and 3 of the paper: one to five layers at a fixed number of
weights. The last table maps where "deeper is tighter" holds.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

import pyro_pacbnn as pb
from studies.common import convergence, protocol
from studies.common.data import Data, load, subset
from studies.common.measures import FIT_COLUMNS, Effort, score
from studies.common.models import Model, train
from studies.common.protocol import SIGMA
from studies.common.published import published
from studies.runner import (
    NOT_RUN,
    Cell,
    Part,
    Plot,
    Preset,
    Result,
    Table,
    cell,
    measured,
    new_figure,
)

IMAGES = ["mnist", "fashion-mnist"]
NAMES = [*IMAGES, "boston"]
DEPTHS = [1, 2, 3, 4, 5]
LENGTH_COLUMNS = ["objective", "KL", "test loss", "test acc. %"]
WIDTHS = [50, 100, 200, 400, 800]
# The models that are also trained for half and for twice as long.
RETRAINED = {
    ("mnist", 2): (0.5, 2),
    ("mnist", 5): (0.5, 2),
    ("fashion-mnist", 2): (0.5,),
    ("boston", 2): (0.5, 2),
}


def prior_gradient(*, data: Data, depth: int, width: int, effort: Effort) -> Result:
    net = pb.nets.mlp(784, 10, hidden=[width] * (depth - 1))
    estimate = pb.gradient_bound(
        pb.BNN(net, prior=pb.priors.Gaussian(SIGMA)),
        subset(load(data).test, effort.examples, data.seed),
        draws=effort.draws,
        seed=data.seed,
    )
    return {"squared gradient": estimate.gradient_norm}


def _map_effort(preset: Preset) -> Effort:
    return preset.pick(smoke=Effort(2, 10), cpu=Effort(20, 200), paper=Effort(200, None))


def cells(preset: Preset) -> dict[Any, Cell]:
    planned: dict[Any, Cell] = {}
    for depth in preset.pick(smoke=[1, 5], cpu=DEPTHS, paper=DEPTHS):
        for name, stage in zip(NAMES, (1, 4, 0), strict=True):
            model = protocol.budget_mlp(preset, name, depth)
            planned |= protocol.measurements(preset, (name, depth), model, stage=stage)
    retrained = [*RETRAINED.items()][preset.pick(smoke=-1, cpu=0, paper=0) :]
    for (name, depth), others in retrained * preset.is_converged:
        for times in (1, *others):
            model, effort = (
                _retrained(preset, name, depth, times),
                protocol.score_effort(preset, name),
            )
            planned["length", name, depth, times] = cell(
                score, stage=5, model=model, trained=cell(train, model=model), effort=effort
            )
    data = Data(name="mnist", stand_in=preset.name == "smoke", seed=preset.seed)
    for depth, width in product(DEPTHS, preset.pick(smoke=[50], cpu=WIDTHS, paper=WIDTHS)):
        planned["map", depth, width] = cell(
            prior_gradient, data=data, depth=depth, width=width, effort=_map_effort(preset)
        )
    return planned


def _retrained(preset: Preset, name: str, depth: int, times: float) -> Model:
    model = protocol.budget_mlp(preset, name, depth)
    seed, fold = protocol.seeds(preset, model)[0], 0 if name == "boston" else None
    data = replace(model.data, seed=seed, fold=fold)
    return replace(model, data=data, epochs=math.ceil(times * model.epochs))


def _at_small_kl(estimates: Result | None) -> float | str:
    if estimates is None:
        return NOT_RUN
    terms = zip(estimates["curve"]["lam"], estimates["curve"]["gradient_term"], strict=True)
    return min(term + (4500 + math.log(1 / 0.05)) / lam for lam, term in terms)


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Part]:
    fits, bounds = [], []
    for source in published("table2"):
        name, depth = label = source["data"], int(source["depth"])
        start = {"data": name, "depth": depth}
        fits.append(start | measured(results.get((*label, "score")), FIT_COLUMNS, source))
        estimates = results.get((*label, "estimates"))
        bounds.append(
            start
            | measured(estimates, ["squared gradient"])
            | protocol.bound_columns(results, label, source)
            | {"printed bound at KL 4,500": None if name == "boston" else _at_small_kl(estimates)}
        )
    notes = [protocol.training_note(preset, protocol.budget_mlp(preset, n, 5)) for n in NAMES]
    notes += [
        "The paper trains for 50 epochs and gives no widths. Ours are equal, for about 80,000 "
        "weights (MNIST), 800,000 (Fashion-MNIST) and 1,500 (Boston).",
        "Boston: a seed's figure is the mean over 5 folds. "
        "Losses and bounds are squared errors in the target's units; "
        "training standardises the target. Its column B encodes a racial assumption, and is kept "
        "only to compare with the paper.",
    ]
    yield Table("fit", "Table 2: loss and accuracy", fits, notes)
    notes = protocol.bound_notes(preset, NAMES)
    notes += [
        "The last column puts a KL like those of the paper's Tables 6 and 7 in place of ours. The "
        "printed bound depends on the posterior through nothing else.",
        "Boston has no certificate: its scaling is fitted to the training rows.",
    ]
    yield Table("bounds", "Table 2: bounds", bounds, notes)
    yield from convergence.parts(preset, results, ["data", "depth"], [*product(NAMES, DEPTHS)])
    if preset.is_converged:
        yield _lengths(preset, results)
    yield from _figures(results)
    yield from _gradient_map(preset, results)
    yield from protocol.posteriors(results)


def _lengths(preset: Preset, results: Mapping[Any, Result]) -> Table:
    rows = [
        {"data": name, "depth": depth, "epochs": _retrained(preset, name, depth, times).epochs}
        | measured(results.get(("length", name, depth, times)), LENGTH_COLUMNS)
        for (name, depth), others in RETRAINED.items()
        for times in sorted({1, *others})
    ]
    note = (
        "A falling learning rate flattens any curve, so these models are trained again for other "
        "lengths. One seed, and Boston's first fold."
    )
    return Table("lengths", "Convergence: other lengths of training", rows, [note])


def _figures(results: Mapping[Any, Result]) -> Iterator[Plot]:
    curves, (gradient_axes, *curve_axes) = new_figure(1, 3)
    layers, layer_axes = new_figure(1, 2)
    for name, curve_ax, layer_ax in zip(IMAGES, curve_axes, layer_axes, strict=True):
        runs = {
            d: results[name, d, "estimates"] for d in DEPTHS if (name, d, "estimates") in results
        }
        norms = [run["squared gradient"] for run in runs.values()]
        gradient_axes.plot(list(runs), norms, "o-", label=name)
        for depth, run in runs.items():
            colour, label = f"C{depth - 1}", f"depth {depth}"
            curve_ax.plot(run["curve"]["lam"], run["curve"]["gap"], color=colour, label=label)
            if depth >= 4:
                at = range(1, depth + 1)
                layer_ax.plot(at, run["layer scales"], "o-", color=colour, label=f"scale, {label}")
                layer_ax.plot(at, run["layer means"], "x--", color=colour, label=f"mean, {label}")
        curve_ax.set(
            title=name, xlabel="lambda", ylabel="printed bound", xscale="log", yscale="log"
        )
        layer_ax.axhline(SIGMA, color="grey", linestyle=":", label="the prior's scale")
        layer_ax.set(title=name, xlabel="layer", ylabel="average over the weights", xticks=DEPTHS)
    gradient_axes.set(xlabel="depth", ylabel="squared input gradient", yscale="log", xticks=DEPTHS)
    for ax in (gradient_axes, curve_axes[0], layer_axes[0]):
        ax.legend(fontsize="small")
    yield Plot("curves", "Figures 1a, 1b and 3: the prior's gradient, and the bound", curves)
    yield Plot("layers", "Figure 2a: the posterior by layer", layers)


def _gradient_map(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table | Plot]:
    figure, (ax,) = new_figure(panel=(5.2, 3.4))
    rows = []
    for width in WIDTHS:
        done = [depth for depth in DEPTHS if ("map", depth, width) in results]
        norms = {depth: results["map", depth, width]["squared gradient"] for depth in done}
        row = {"width": width, "width x sigma^2": width * SIGMA**2}
        rows.append(row | {f"depth {depth}": norms.get(depth, NOT_RUN) for depth in DEPTHS})
        ax.plot(done, list(norms.values()), "o-", label=f"{width * SIGMA**2:g}")
    ax.set(xlabel="depth", ylabel="squared input gradient", yscale="log", xticks=DEPTHS)
    ax.legend(title="width x sigma^2", fontsize="small")
    effort = _map_effort(preset)
    note = (
        f"Not in the paper. The mean over {effort.draws} draws from the prior (sigma = {SIGMA}) "
        f"and {effort} MNIST test images in [0, 1]. No training is involved. A hidden layer "
        "multiplies it by about width x sigma^2 / 2."
    )
    yield Table("gradient-map", "The prior's squared gradient by depth and width", rows, [note])
    yield Plot("gradient-map", "Depth shrinks the gradient only in narrow networks", figure)
