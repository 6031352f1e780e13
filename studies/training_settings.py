"""The grids behind the rules by which `fit` trains: how often spreads move, how long Adam
remembers, the learning rates of the horseshoe and of convolutions, and the stages of
`kl_weight="auto"`.

Each grid sets the default beside its rivals, with one seed, and reads no test set.
"""

import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.bnn import DEFAULT_PRIOR
from pyro_pacbnn.training import loop, tempering
from pyro_pacbnn.training.defaults import Pace, choose_pace
from pyro_pacbnn.training.optimisers import Optimiser
from pyro_pacbnn.training.whitening import SPREAD_BETAS, Piece, Whitening
from studies.common.compared import sparse_data
from studies.common.data import Data, Pair, load, subset
from studies.common.tables import standard_split
from studies.runner import Cell, Preset, Result, Table, cell, measured

TABLES = ("boston", "energy", "concrete")
MOST_VALIDATION_ROWS = 4000


@dataclass(frozen=True)
class Problem:
    """What is trained. `rows` limits the training images."""

    data: str
    epochs: int | None = None
    rows: int | None = None
    batch_size: int = 128
    schedule: str = "one-cycle"
    kl_weight: float | str = 1.0


@dataclass(frozen=True)
class Change:
    """A departure from the defaults, in settings that `fit` chooses for itself.

    Attributes:
        pace: Fields of the run's `Pace`.
        stride: A factor on the step of the spreads.
        has_short_memory: Whether Adam forgets quickly, for all parameters alike.
        stages: The epochs of the first stage, of each later trial, and of the last stage.
    """

    pace: Mapping[str, Any] | None = None
    stride: float = 1.0
    has_short_memory: bool | None = None
    stages: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Grid:
    title: str
    problems: Mapping[str, Problem]
    changes: Mapping[str, Change]
    columns: tuple[str, ...]
    note: str


GRIDS = {
    "resting": Grid(
        "How often the spreads move",
        {
            "4 epochs": Problem("mnist", 4),
            "12 epochs": Problem("mnist", 12),
            "8 epochs at a constant rate": Problem("mnist", 8, schedule="constant"),
        },
        {
            "default: every 4th step, 4 times as far": Change(),
            "every step": Change({"spread_interval": 1}),
            "every 4th step, twice as far": Change(stride=0.5),
            "every 8th step, 8 times as far": Change({"spread_interval": 8}),
        },
        ("-ELBO/n", "validation NLL", "seconds"),
        "784-300-10 on 50,000 MNIST images.",
    ),
    "memory": Grid(
        "Adam's memory",
        {name: Problem(name) for name in TABLES},
        {
            "default: short for the spreads": Change(),
            "long for all": Change(has_short_memory=False),
            "short for all": Change(has_short_memory=True),
        },
        ("-ELBO/n", "validation NLL"),
        "50 hidden units on three quarters of the first standard split's training rows, in "
        "standard deviations of the target. A long memory is 1,000 steps, and a short one 30.",
    ),
    "horseshoe": Grid(
        "The horseshoe's learning rate",
        {"sparse": Problem("sparse", 700)},
        {
            "default: 0.02": Change(),
            "0.05": Change({"rate": 0.05}),
            "0.01": Change({"rate": 0.01}),
        },
        ("-ELBO/n", "validation NLL"),
        "700 epochs on the sparse data of the `priors` study.",
    ),
    "convolutions": Grid(
        "The learning rate of tempered convolutions",
        {
            "Fashion-MNIST, 1,440 steps": Problem(
                "fashion-mnist", 12, 30_000, 250, kl_weight="auto"
            ),
            "CIFAR-10, 4,500 steps": Problem("cifar10", 10, 45_000, 100, kl_weight="auto"),
        },
        {
            "default: 1.5 over the root of the steps": Change(),
            "0.05": Change({"rate": 0.05}),
        },
        ("validation NLL", "validation error"),
        "The paper's network for Fashion-MNIST, and three small convolutions for CIFAR-10.",
    ),
    "stages": Grid(
        "The stages of a short tempered run",
        {"CIFAR-10": Problem("cifar10", 12, 12_000, kl_weight="auto")},
        {
            "default: 6, 1 and the rest": Change(),
            "6, 2, 2": Change(stages=(6, 2, 2)),
            "4, 1, 8": Change(stages=(4, 1, 8)),
        },
        ("validation NLL", "validation error"),
        "The epochs of the first stage, of each later trial and of the last stage, under "
        "`epochs=12`. Three small convolutions on 12,000 images.",
    ),
}


def _applied(change: Change) -> ExitStack:
    """While it is open, `fit` follows the change."""
    scale_rates = Optimiser.scale_rates
    pieces = Whitening.pieces

    def other_pace(*arguments: Any) -> Pace:
        return replace(choose_pace(*arguments), **(change.pace or {}))

    def other_stride(optimiser: Optimiser, factor: float, of_spreads: float = 1.0) -> None:
        scale_rates(optimiser, factor, of_spreads * change.stride)

    def other_memory(whitening: Whitening) -> list[Piece]:
        betas = SPREAD_BETAS if change.has_short_memory else None
        return [piece._replace(betas=betas) for piece in pieces(whitening)]

    patches = ExitStack()
    patches.enter_context(mock.patch.object(loop, "choose_pace", other_pace))
    patches.enter_context(mock.patch.object(Optimiser, "scale_rates", other_stride))
    if change.has_short_memory is not None:
        patches.enter_context(mock.patch.object(Whitening, "pieces", other_memory))
    if change.stages:
        first, later, last = change.stages
        epochs = [first, *[later] * (len(tempering.KL_WEIGHTS) - 1), last]
        patches.enter_context(mock.patch.object(tempering, "_stage_epochs", return_value=epochs))
    return patches


def _training_and_validation(problem: Problem, smoke: bool, seed: int) -> tuple[Pair, Pair]:
    if problem.data == "sparse":
        return sparse_data(seed)
    if problem.data in TABLES:
        x, y = standard_split(problem.data, 0, smoke).train
        held = len(y) // 4
    else:
        centre = 0.5 if problem.data == "cifar10" else 0.0
        name = "mnist" if smoke else problem.data  # CIFAR-10's stand-in is too small for stages.
        everything = load(Data(name=name, gain=3.0, centre=centre, stand_in=smoke)).train
        x, y = subset(everything, len(everything[1]), seed)
        held = min(MOST_VALIDATION_ROWS, len(y) // 4)
    end = held + (problem.rows or 50_000)
    return (x[held:end], y[held:end]), (x[:held], y[:held])


def _model(problem: Problem, shape: tuple[int, ...], seed: int) -> pb.BNN:
    if problem.data == "mnist":
        return pb.BNN(pb.nets.paper_mnist(seed=seed), seed=seed)
    if problem.data == "fashion-mnist":
        return pb.BNN(pb.nets.paper_fashion_mnist(seed=seed), seed=seed)
    if problem.data == "cifar10":
        return pb.BNN(_three_convolutions(shape, seed), seed=seed)
    net = pb.nets.mlp(shape[0], 1, hidden=(50,), seed=seed)
    prior = pb.priors.Horseshoe() if problem.data == "sparse" else DEFAULT_PRIOR
    return pb.BNN(net, prior, pb.likelihoods.Gaussian("learned"), seed=seed)


def _three_convolutions(shape: tuple[int, ...], seed: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    with seeded(seed, "network"):
        for before, after in ((shape[0], 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(before, after, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * (shape[1] // 8) ** 2, 10))


def trained(*, problem: Problem, change: Change, smoke: bool, seed: int) -> Result:
    train, validation = _training_and_validation(problem, smoke, seed)
    bnn = _model(problem, tuple(train[0].shape[1:]), seed)
    began = time.process_time()
    with _applied(change), warnings.catch_warnings(action="ignore", category=pb.TrainingWarning):
        history = pb.fit(
            bnn,
            train,
            epochs=1 if smoke else problem.epochs,
            batch_size=len(train[1]) // 5 if smoke else problem.batch_size,
            schedule=problem.schedule,
            kl_weight=problem.kl_weight,  # type: ignore[arg-type]
            warmup=0 if smoke else None,
            seed=seed,
            progress=False,
        )
    seconds = time.process_time() - began
    table = pb.evaluate(bnn, validation, seed=seed)
    scores = table[table["predictor"] == "average"].set_index("metric")["value"]
    return {
        # A small table's epoch has few draws, so a long run's last ones are averaged.
        "-ELBO/n": history["loss"].tail(1 + len(history) // 50).mean(),
        "validation NLL": scores["nll"],
        "validation error": scores.get("error"),
        "seconds": seconds,
    }


def cells(preset: Preset) -> dict[Any, Cell]:
    smoke = preset.pick(smoke=True, cpu=False, paper=False)
    return {
        (name, label, setting): cell(
            trained, problem=problem, change=change, smoke=smoke, seed=preset.seed
        )
        for name, grid in GRIDS.items()
        for label, problem in [*grid.problems.items()][: 1 if smoke else None]
        for setting, change in grid.changes.items()
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    for name, grid in GRIDS.items():
        rows = [
            {"problem": label, "setting": setting}
            | measured(results.get((name, label, setting)), grid.columns)
            for label in grid.problems
            for setting in grid.changes
        ]
        yield Table(name, grid.title, rows, [grid.note])
