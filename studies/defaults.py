"""How well `fit` does with all its defaults, and the grid on which the default prior's width was
chosen. The grid reads validation rows only.
"""

import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.model.bnn import DEFAULT_PRIOR
from studies.common.data import Pair, subset
from studies.common.tables import standard_split
from studies.runner import Cell, Preset, Result, Table, cell, measured

GAINS = (1.41, 3.0, 6.0)
TUNED_ON = ("digits", "digits, 4 layers", "digits, convolutional", "concrete")
TESTED_ON = ("digits", "sine")


def _problem(name: str, seed: int, smoke: bool) -> tuple[nn.Module, Pair, Pair]:
    if name == "concrete":
        split = standard_split(name, 0, smoke)
        return pb.nets.mlp(split.train[0].shape[1], 1, seed=seed), split.train, split.test
    if name == "sine":
        x = 10 * torch.rand(1000, 1, generator=torch.Generator().manual_seed(seed))
        x, y = ((part - part.mean()) / part.std() for part in (x, x[:, 0].sin()))
        return pb.nets.mlp(1, 1, seed=seed), (x[:750], y[:750]), (x[750:], y[750:])
    digits = pb.load_dataset("digits")
    assert digits.train is not None and digits.test is not None
    net = pb.nets.mlp(64, 10, hidden=(100,) * (3 if "layers" in name else 1), seed=seed)
    if "convolutional" in name:
        net = nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *pb.nets.cnn((1, 8, 8), 10, seed=seed))
    return net, digits.train, digits.test


def default_fit(*, name: str, gain: float | None, epochs: int | None, seed: int) -> Result:
    """With a `gain`, a quarter of the training rows stands in for the test set."""
    net, train, test = _problem(name, seed, smoke=epochs == 1)
    if gain:
        (x, y), held = subset(train, len(train[1]), seed), len(train[1]) // 4
        train, test = (x[held:], y[held:]), (x[:held], y[:held])
    likelihood = pb.likelihoods.Gaussian("learned") if train[1].is_floating_point() else None
    prior = pb.priors.Gaussian(gain, fan_in=True) if gain else DEFAULT_PRIOR
    bnn, began = pb.BNN(net, prior, likelihood), time.process_time()
    pb.fit(bnn, train, epochs=epochs, seed=seed, progress=False)
    seconds, table = time.process_time() - began, pb.evaluate(bnn, test, seed=seed)
    scores = table[table["predictor"] == "average"].set_index("metric")["value"]
    return {**scores, "seconds": seconds}


def cells(preset: Preset) -> dict[Any, Cell]:
    tested = {(name, None): preset.pick(smoke=1, cpu=None, paper=None) for name in TESTED_ON}
    tuned = {
        (name, gain): preset.pick(smoke=1, cpu=200, paper=None)
        for name in TUNED_ON
        for gain in GAINS[: preset.pick(smoke=1, cpu=None, paper=None)]
    }
    return {
        (name, gain): cell(default_fit, name=name, gain=gain, epochs=epochs, seed=preset.seed)
        for (name, gain), epochs in (*tested.items(), *tuned.items())
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    columns = ["error", "rmse", "nll"]
    rows = [
        {"data": name} | measured(results.get((name, None)), [*columns, "seconds"])
        for name in TESTED_ON
    ]
    note = (
        "100 hidden units, and the average of 20 draws. The sine has 750 noiseless points on "
        "[0, 10], standardised. The `uci` study has five tables more."
    )
    yield Table("defaults", "All defaults, on test examples", rows, [note])
    rows = [
        {"data": name, "gain": gain} | measured(results.get((name, gain)), columns)
        for name in TUNED_ON
        for gain in GAINS
    ]
    note = (
        "The prior is N(0, gain^2 / fan-in), and the default gain is 3. Under `cpu` these fits "
        "take 200 epochs. Concrete's figures are in standard deviations of the target."
    )
    yield Table("gains", "The prior's width, on validation rows", rows, [note])
