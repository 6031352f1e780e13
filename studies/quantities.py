"""Prices, counts and durations: the default for tables, with and without its transform.

Each model is asked for intervals with a coverage of 90%, and is then measured on new rows. Their
quarters are by the true noise where the table is made up, and by the prediction where it is real.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes

import pyro_pacbnn as pb
from pyro_pacbnn.data.named import data_folder
from studies.runner import Cell, Preset, Result, Table, cell, measured, repeated

LEVEL = 0.9
NEW_ROWS = 8000
# Only tables on which the defaults were tuned, so that the others stay unseen.
REAL = ("college", "abalone", "concrete", "diabetes")
ARMS = {"default": "auto", "no transform": "none", "no transform, one noise": None}

Array = np.ndarray
# From a generator and four standard normal columns, the targets and what their noise grows with.
MADE_UP: dict[str, Callable[[np.random.Generator, Array], tuple[Array, Array]]] = {
    "prices": lambda r, x: (r.lognormal(5 + x[0] + x[1] / 2, 0.25), x[0] + x[1] / 2),
    "a heavy tail": lambda r, x: (r.lognormal(2.5 * x[0], 0.1), x[0]),
    "counts": lambda r, x: (r.poisson(np.exp(2 + x[0])), x[0]),
    "durations": lambda r, x: (r.gamma(2.0, np.exp(3 + x[0])), x[0]),
    "mostly zeros": lambda r, x: (r.lognormal(7 + x[0] / 2, 0.5) * (r.normal(x[1]) > 0.7), x[1]),
    "a few typing errors": lambda r, x: (
        r.normal(50 + 10 * x[0], 3) * np.where(r.random(len(x[0])) < 0.005, 1000, 1),
        x[0],
    ),
    "noise by another column": lambda r, x: (r.normal(3 * x[0], np.exp(0.7 * x[1])), x[1]),
    "a skewed effect, even noise": lambda r, x: (r.normal(20 + np.exp(x[0]), 2), x[0]),
    "even noise": lambda r, x: (r.normal(np.sin(2 * x[0]) + x[1], 0.3), x[1]),
}


def problem(name: str, rows: int, seed: int) -> tuple[pd.DataFrame, Array, Array | None, int]:
    """The inputs, the targets, what the noise grows with if that is known, and the rows to fit."""
    random = np.random.default_rng(seed)
    if name in MADE_UP:
        x = random.normal(size=(4, rows + NEW_ROWS))
        y, driver = MADE_UP[name](random, x)
        return pd.DataFrame(x.T).add_prefix("x"), y.astype(float), driver, rows
    if name == "diabetes":
        table = load_diabetes(as_frame=True).frame
    else:
        table = pd.read_csv(data_folder() / f"{name}.csv")
    table = table.sample(frac=1, random_state=seed)
    return table.drop(columns="target"), table["target"].to_numpy(), None, round(0.75 * len(table))


def fitted(*, name: str, arm: str, rows: int, epochs: int | None, seed: int) -> Result:
    x, y, driver, rows = problem(name, rows, seed)
    model = pb.BNNRegressor(
        [pb.claims.Coverage(LEVEL)],
        epochs=epochs,
        independent=True,
        options={"transform": ARMS[arm]},
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore"):
        found = model.fit(x[:rows], y[:rows]).decide(x[rows:])
    truth = y[rows:]
    misses = (found.prediction - truth).abs()
    is_held = (found.low <= truth) & (truth <= found.high)
    order = pd.Series(found.prediction if driver is None else driver[rows:], found.index)
    by_quarter = is_held.groupby(pd.qcut(order.rank(method="first"), 4, labels=False)).mean()
    return {
        "transformed %": 100 * any("logarithmic" in note for note in model.notes_),
        "median miss": misses.median(),
        "RMSE": (misses**2).mean() ** 0.5,
        "mean width": (found.high - found.low).mean(),
        "coverage %": 100 * is_held.mean(),
        "lowest quarter %": 100 * by_quarter.min(),
        "highest quarter %": 100 * by_quarter.max(),
    }


def cells(preset: Preset) -> dict[Any, Cell]:
    is_smoke = preset.name == "smoke"
    size = {"rows": 100, "epochs": 2} if is_smoke else {"rows": 1500, "epochs": None}
    seeds = [3 * preset.seed + run for run in range(preset.pick(smoke=1, cpu=2, paper=3))]
    return {
        (name, arm): repeated([cell(fitted, name=name, arm=arm, seed=s, **size) for s in seeds])
        for name in (["prices"] if is_smoke else [*MADE_UP, *REAL])
        for arm in ARMS
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    columns = [
        *("transformed %", "median miss", "RMSE", "mean width"),
        *("coverage %", "lowest quarter %", "highest quarter %"),
    ]
    rows = [
        {"target": name, "model": arm} | measured(results.get((name, arm)), columns)
        for name, arm in cells(preset)
    ]
    note = (
        f"A made-up table has 1,500 rows, and {NEW_ROWS:,} new ones. A real one keeps a quarter "
        "of its rows as new, so its quarters are noisy. Each figure is a mean over two seeds. "
        "The choice of the transform and the noise were designed on these tables."
    )
    yield Table("quantities", "Misses and intervals", rows, [note])
