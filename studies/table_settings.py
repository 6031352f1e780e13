"""The grid on which the kinds of the default committee were chosen.

Each row changes one kind, or leaves it out. It uses splits that the `tables` study does not, and
none of the tables that are kept out of tuning.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import fmean, geometric_mean
from typing import Any

import torch
from torch.func import functional_call

from pyro_pacbnn._random import seeded
from pyro_pacbnn.nets.committee import KINDS, Bag
from pyro_pacbnn.training.committee import REGIMENS, draw_folds, stacking_shares, train_bag
from pyro_pacbnn.workflow.inputs import take
from pyro_pacbnn.workflow.networks import table_columns
from studies import tables
from studies.runner import Cell, Preset, Result, Table, cell, measured

MEMBERS = 5
DRAWS = 4
SEEDS = dict.fromkeys((*tables.TUNING, "concrete"), 2) | {"churn": 1, "abalone": 1}
# A kind, the changes to its architecture, and those to its training.
GRID: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "additive with gains": (
        "additive",
        {"ramp_height": 0.25, "gain_pace": 2.0},
        {"kl_weight": 0.9, "prior_scale": 2.5},
    ),
    "sparse with a lighter KL and smaller gains": (
        "sparse",
        {"most_gain": 6.0, "gain_pace": 8.0},
        {"kl_weight": 0.1},
    ),
    "fine with more and higher ramps": (
        "fine",
        {"ramps": 128, "ramp_height": 0.8},
        {"prior_scale": 2.0, "rate": 0.15},
    ),
    "smooth with a heavier KL and Student's t": ("smooth", {}, {"kl_weight": 0.15, "degrees": 4.0}),
}


def bag(*, name: str, choice: str, smoke: bool, seed: int) -> Result:
    """Its predictions of the rows that each member left out, and of all outside the first part."""
    kind, of_the_kind, of_the_regimen = GRID.get(choice, (choice, {}, {}))
    regimen = replace(REGIMENS[kind], **of_the_regimen)
    job = tables.default_job(tables.opened(name), seed, smoke)
    inputs = job.inputs
    encoder = inputs.encoder
    assert inputs.test is not None
    x, y = inputs.split.train.examples.tensors()
    held = take(inputs.train, inputs.split.held_rows)
    new, truth = (torch.cat(parts) for parts in zip(held, inputs.test, strict=True))
    tolerance = None
    if not encoder.classes:
        y, truth = ((part - encoder.target_mean) / encoder.target_scale for part in (y, truth))
        tolerance = job.losses[None].settings()["tolerance"] / encoder.target_scale
    epochs = math.ceil(job.settings.prior_training.epochs * regimen.length)
    options = {"epochs": epochs, "seed": seed, "progress": False, "device": "cpu"}
    folds = draw_folds(inputs.split.train, MEMBERS, seed)
    with seeded(seed, "bag"), warnings.catch_warnings(action="ignore"):
        columns = table_columns(encoder, "committee")
        members = Bag(replace(KINDS[kind], **of_the_kind), MEMBERS, *columns, encoder.outputs)
        trained = train_bag(members, regimen, (x, y), folds, folds >= 0, options)
        means = members.requires_grad_(False).state_dict()
        draws = (
            {n: torch.normal(means[n], scale) for n, scale in trained.scales.items()}
            for _ in range(DRAWS)
        )
        outputs = torch.cat([functional_call(members, weights, (new,)) for weights in draws])
    predicted = outputs.softmax(-1) if encoder.classes else outputs[..., 0]
    found = {"unseen": trained.unseen.mean(0), "y": y, "new": predicted.mean(0), "truth": truth}
    return {key: values.tolist() for key, values in found.items()} | {"tolerance": tolerance}


def errors(bags: list[Result]) -> tuple[float, float]:
    """The error and the squared error of the committee of these bags."""
    unseen, new = (torch.tensor([found[key] for found in bags]) for key in ("unseen", "new"))
    y, truth = (torch.tensor(bags[0][key]) for key in ("y", "truth"))
    predicted = torch.tensordot(stacking_shares(unseen, y).float(), new, 1)
    if predicted.ndim == 1:
        is_wrong = (predicted - truth).abs() > bags[0]["tolerance"]
        squares = (predicted - truth).square()
    else:
        is_wrong = predicted.argmax(1) != truth
        is_true = truth[:, None] == torch.arange(predicted.shape[1])
        squares = (predicted - is_true.float()).square().sum(1)
    return float(is_wrong.float().mean()), float(squares.mean())


def seeds_of(preset: Preset) -> dict[str, range]:
    counts = {"diabetes": 1} if preset.name == "smoke" else SEEDS
    first = 100 + 2 * preset.seed
    return {name: range(first, first + count) for name, count in counts.items()}


def cells(preset: Preset) -> dict[Any, Cell]:
    smoke = preset.name == "smoke"
    return {
        (name, seed, choice): cell(bag, name=name, choice=choice, smoke=smoke, seed=seed)
        for choice in (*KINDS, *GRID)
        for name, seeds in seeds_of(preset).items()
        for seed in seeds
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    def by_table(choices: list[str]) -> list[list[float]] | None:
        found = []
        for name, seeds in seeds_of(preset).items():
            if not all((name, seed, choice) in results for seed in seeds for choice in choices):
                return None
            runs = [errors([results[name, seed, choice] for choice in choices]) for seed in seeds]
            found.append([fmean(figures) for figures in zip(*runs, strict=True)])
        return found

    committees = {f"{kind} alone": [kind] for kind in KINDS}
    committees |= {f"without {kind}": [k for k in KINDS if k != kind] for kind in KINDS}
    committees |= {c: [c if k == kind else k for k in KINDS] for c, (kind, *_) in GRID.items()}
    default = by_table([*KINDS])
    columns = ["error", "squared error"]
    rows = []
    for label, choices in committees.items():
        ratios = None
        if default and (found := by_table(choices)):
            ratios = {
                column: geometric_mean(a[i] / b[i] for a, b in zip(found, default, strict=True))
                for i, column in enumerate(columns)
            }
        rows.append({"committee": label} | measured(ratios, columns))
    notes = [
        "Each figure is a ratio to the default committee's, as a geometric mean over "
        f"{', '.join(SEEDS)}. It is measured on all rows outside the first part, with two seeds, "
        "and one for churn and abalone. For classes, the squared error is the Brier score. "
        "Quantities are learned on their own scale, without the logarithm that a skewed one gets.",
        "The start of this grid came from about forty single trials on the same tables, of "
        "the KL's weight, the prior's scale, the rate, the gains, the ramps, the widths and the "
        "length. The wide member for large tables was tried on pendigits, letter and power, "
        "and on power the higher ramps did worse.",
    ]
    yield Table("grid", "Kinds of members", rows, notes)
