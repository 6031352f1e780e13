"""Table 6 of the paper: MNIST's digits 0-4 against 5-9, with one hidden layer of 300 units."""

from collections.abc import Iterator, Mapping
from typing import Any

from studies.common import convergence, protocol
from studies.common.measures import FIT_COLUMNS
from studies.common.published import published
from studies.runner import Cell, Part, Plot, Preset, Result, Table, measured, new_figure

NAME = "mnist-binary"
SOURCE = {(row["method"], float(row["rate"])): row for row in published("table6")}


def cells(preset: Preset) -> dict[Any, Cell]:
    planned: dict[Any, Cell] = {}
    for label in list(SOURCE)[preset.pick(smoke=slice(2, 4), cpu=slice(None), paper=slice(None))]:
        model = protocol.table5_model(preset, NAME, *label)
        planned |= protocol.measurements(preset, label, model, stage=2)
    return planned


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Part]:
    fits, bounds = [], []
    figure, (ax,) = new_figure(panel=(5.2, 3.0))
    for position, (label, source) in enumerate(SOURCE.items()):
        start = {"method": label[0], "rate": label[1]}
        result = results.get((*label, "score"))
        fits.append(start | measured(result, [*FIT_COLUMNS, "gen. acc. %"], source))
        if label[0] == "bnn":
            bounds.append(start | protocol.bound_columns(results, label, source))
        ax.barh(position + 0.2, float(source["gen. loss"]), 0.4, color="lightgrey")
        if result:
            ax.barh(position - 0.2, result["gen. loss"], 0.4, color="C0")
    notes = [
        "The rate is a softmax model's dropout rate, or the scale of a BNN's prior.",
        protocol.training_note(preset, protocol.table5_model(preset, NAME, "bnn", 0.1)),
        *protocol.baseline_notes(preset),
    ]
    yield Table("fit", "Table 6: loss and accuracy", fits, notes)
    yield Table("bounds", "Bounds of the BNNs", bounds, protocol.bound_notes(preset, [NAME]))
    bnns = [label for label in SOURCE if label[0] == "bnn"]
    yield from convergence.parts(preset, results, ["method", "rate"], bnns)
    ax.set_yticks(range(len(SOURCE)), [f"{method} ({rate})" for method, rate in SOURCE])
    ax.set(xlabel="test loss minus training loss (grey: the paper)")
    ax.invert_yaxis()
    yield Plot("gaps", "Generalisation gaps", figure)
    yield from protocol.posteriors(results)
