"""Table 1 of the paper: how the prior's scale changes a five-layer network and its bound."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from studies.common import convergence, protocol
from studies.common.measures import FIT_COLUMNS
from studies.common.published import published
from studies.runner import Cell, Plot, Preset, Result, Table, measured, new_figure

NAMES = ["mnist", "fashion-mnist"]
SIGMAS = [0.05, 0.1, 0.2, 0.3]


def cells(preset: Preset) -> dict[Any, Cell]:
    planned: dict[Any, Cell] = {}
    for name, stage in zip(NAMES, (3, 6), strict=True):
        for sigma in preset.pick(smoke=[0.1], cpu=SIGMAS, paper=SIGMAS):
            model = protocol.budget_mlp(preset, name, 5, sigma)
            planned |= protocol.measurements(preset, (name, sigma), model, stage=stage)
    return planned


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table | Plot]:
    fits, bounds = [], []
    for source in published("table1"):
        name, sigma = label = source["data"], float(source["sigma"])
        start = {"data": name, "sigma": sigma}
        fits.append(start | measured(results.get((*label, "score")), FIT_COLUMNS, source))
        bounds.append(start | protocol.bound_columns(results, label, source))
    notes = [protocol.training_note(preset, protocol.budget_mlp(preset, n, 5)) for n in NAMES]
    notes.append("The paper trains for 50 epochs. It gives no widths: ours are those of Table 2.")
    yield Table("fit", "Table 1: loss and accuracy", fits, notes)
    yield Table("bounds", "Table 1: bounds", bounds, protocol.bound_notes(preset, NAMES))
    yield from convergence.parts(preset, results, ["data", "sigma"], [*product(NAMES, SIGMAS)])

    figure, axes = new_figure(1, 2)
    for ax, name in zip(axes, NAMES, strict=True):
        sigmas = [sigma for sigma in SIGMAS if (name, sigma, "estimates") in results]
        for column in ("printed bound", "corrected estimate"):
            values = [results[name, sigma, "estimates"][column] for sigma in sigmas]
            ax.plot(sigmas, values, "o-", label=column)
        theirs = [float(row["printed bound"]) for row in published("table1") if row["data"] == name]
        ax.plot(SIGMAS, theirs, "x--", color="grey", label="the paper's table")
        ax.set(title=name, xlabel="prior scale", ylabel="bound on the gap (nats)", yscale="log")
    axes[0].legend()
    yield Plot("bounds", "The bound against the prior's scale", figure)
