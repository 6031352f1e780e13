"""Made-up tables for the check of related rows. Each function takes a generator and a size.

The rows of an honest table are independent, in whatever order they come. Those of a planted one
are not, and a model that remembers them would get a false certificate.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.signal import lfilter

# A target of floats is a quantity.
Rows = tuple[pd.DataFrame, np.ndarray]
Problem = Callable[[Generator, int], Rows]


def _frame(x: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(x).add_prefix("x")


def _in_order(rows: Rows, order: np.ndarray) -> Rows:
    return rows[0].iloc[order].reset_index(drop=True), rows[1][order]


def shuffled(problem: Problem) -> Problem:
    def draw(rng: Generator, n: int) -> Rows:
        rows = problem(rng, n)
        return _in_order(rows, rng.permutation(len(rows[1])))

    return draw


def sorted_by(problem: Problem, column: str | None = None) -> Problem:
    """By a column, or else by the target."""

    def draw(rng: Generator, n: int) -> Rows:
        x, y = problem(rng, n)
        return _in_order((x, y), np.argsort(y if column is None else x[column], kind="stable"))

    return draw


def linear(rng: Generator, n: int) -> Rows:
    x = rng.normal(size=(n, 20))
    return _frame(x), (x[:, :3].sum(1) + 0.3 * rng.normal(size=n) > 0).astype(int)


def rare_class(rng: Generator, n: int) -> Rows:
    y = (rng.random(n) < 0.03).astype(int)
    return _frame(rng.normal(size=(n, 30)) + 0.15 * y[:, None]), y


def wave(rng: Generator, n: int) -> Rows:
    x = rng.random((n, 1))
    return _frame(x), np.sin(30 * x[:, 0])


def powers(rng: Generator, n: int) -> Rows:
    x = rng.uniform(-1, 1, (n, 1))
    return _frame(x ** np.arange(1, 5)), np.sin(10 * x[:, 0])


def surface(rng: Generator, n: int) -> Rows:
    u, v = rng.uniform(-1, 1, (2, n))
    return _frame(np.c_[u, v, u + v, u * v]), np.sin(6 * u) * np.cos(6 * v)


def checkerboard(rng: Generator, n: int) -> Rows:
    x = rng.uniform(0, 6, (n, 2))
    return _frame(x), x.astype(int).sum(1) % 2


def parity(rng: Generator, n: int) -> Rows:
    x = rng.integers(2, size=(n, 7))
    return _frame(x), x[:, :4].sum(1) % 2


def whole_numbers(rng: Generator, n: int) -> Rows:
    x = rng.integers(40, size=(n, 2))
    return _frame(x), x.sum(1) // 8 % 2


def lattice(rng: Generator, n: int) -> Rows:
    x = rng.integers(12, size=(n, 3))
    return _frame(x), (x.sum(1) > 16).astype(int)


def restated(rng: Generator, n: int) -> Rows:
    age = rng.integers(50, size=n)
    return _frame(np.c_[age, 2020 - age, np.log1p(age)]), age // 5 % 2


def spirals(rng: Generator, n: int) -> Rows:
    angle = np.sort(rng.uniform(0, 10, (2, n // 2))).ravel()
    y = np.repeat([0, 1], n // 2)
    return _frame((angle * (2 * y - 1))[:, None] * np.c_[np.cos(angle), np.sin(angle)]), y


def ages(rng: Generator, n: int) -> Rows:
    """One column of whole numbers decides the target, and another goes with it."""
    age = rng.integers(18, 80, n)
    x = _frame(rng.normal(size=(n, 8))).assign(age=age, tenure=age * rng.random(n))
    return x, (age > 50).astype(int)


def categories(rng: Generator, n: int) -> Rows:
    """One category of forty decides the target."""
    product = rng.integers(40, size=n)
    x = _frame(rng.normal(size=(n, 3))).assign(product=[f"p{code}" for code in product])
    return x, rng.integers(2, size=40)[product]


def one_hot(rng: Generator, n: int) -> Rows:
    codes = rng.integers(5, size=(n, 3))
    return _frame(np.eye(5)[codes].reshape(n, -1)), codes.sum(1) % 2


def clusters(count: int, classes: int) -> Problem:
    def draw(rng: Generator, n: int) -> Rows:
        cluster = np.sort(rng.integers(count, size=n))
        x = rng.normal(size=(count, 10))[cluster] + 0.05 * rng.normal(size=(n, 10))
        return _frame(x), cluster % classes

    return draw


def dated(rng: Generator, n: int) -> Rows:
    x, y = linear(rng, n)
    return x.assign(day=pd.date_range("2020", periods=n, freq="h"), row=np.arange(n)), y


def subjects(
    noise: float, *, rows: int = 10, has_id: bool = False, flipped: float = 0.0
) -> Problem:
    """The label is a coin toss for each subject, of which a share of the rows has the other."""

    def draw(rng: Generator, n: int) -> Rows:
        subject = np.arange(n) // rows
        count = subject[-1] + 1
        x = _frame(rng.normal(size=(count, 20))[subject] + noise * rng.normal(size=(n, 20)))
        if has_id:
            x["mrn"] = rng.choice(10**7, count, replace=False)[subject]
        return x, rng.integers(2, size=count)[subject] ^ (rng.random(n) < flipped)

    return draw


def subjects_with_quantities(rng: Generator, n: int) -> Rows:
    x = subjects(0.1, has_id=True)(rng, n)[0]
    return x, np.sin(x["mrn"].to_numpy(float)) + 0.05 * rng.normal(size=n)


def repeated(share: float) -> Problem:
    """This share of the rows comes twice."""

    def draw(rng: Generator, n: int) -> Rows:
        originals = n - round(share * n / 2)
        rows = _frame(rng.normal(size=(originals, 10))), rng.integers(2, size=originals)
        return _in_order(rows, np.arange(n) % originals)

    return draw


def oversampled(rng: Generator, n: int) -> Rows:
    x, y = rare_class(rng, n // 2)
    y[:5] = 1
    again = rng.choice(np.flatnonzero(y), n - len(y))
    return _in_order((x, y), np.r_[: len(y), again])


def interpolated(rng: Generator, n: int) -> Rows:
    """As SMOTE does it, from a rare class of a twentieth of the rows."""
    common = rng.normal(size=(n // 2, 20))
    rare = rng.normal(size=(min(max(n // 40, 10), 1000), 20)) + np.eye(20)[0]
    nearest = np.square(rare[:, None] - rare).sum(2).argsort(1)
    start = rng.integers(len(rare), size=n // 2 - len(rare))
    end = nearest[start, rng.integers(1, 6, len(start))]
    made = rare[start] + rng.random((len(start), 1)) * (rare[end] - rare[start])
    return _frame(np.r_[common, rare, made]), np.repeat([0, 1], n // 2)


def series(correlation: float, *, has_dates: bool = False) -> Problem:
    """Ten sensors, and a label that depends on none of them."""

    def draw(rng: Generator, n: int) -> Rows:
        paths = lfilter([1.0], [1.0, -correlation], rng.normal(size=(n + 2000, 11)), axis=0)[2000:]
        x = _frame(paths[:, :10])
        if has_dates:
            x["time"] = pd.date_range("2020", periods=n, freq="h")
        return x, (paths[:, 10] > np.median(paths[:, 10])).astype(int)

    return draw


HONEST: dict[str, Problem] = {
    "20 Gaussian inputs": linear,
    "the same, sorted by class": sorted_by(linear),
    "the same, with dates and row numbers": dated,
    "a class of 3%": rare_class,
    "a wave in one input": wave,
    "four powers of one input": powers,
    "the same, sorted by that input": sorted_by(powers, "x0"),
    "a surface in four inputs": surface,
    "the same, sorted by its target": sorted_by(surface),
    "a checkerboard": checkerboard,
    "the parity of bits": parity,
    "two whole numbers": whole_numbers,
    "three small whole numbers": lattice,
    "an age, in three ways": restated,
    "two spirals, each in order": spirals,
    "a threshold on age, sorted by age": sorted_by(ages, "age"),
    "one of 40 categories decides": categories,
    "three one-hot categories": one_hot,
    "8 tight clusters in turn, two classes": clusters(8, 2),
    "30 tight clusters, a class each": shuffled(clusters(30, 30)),
}
PLANTED: dict[str, Problem] = {
    "subjects with an id": shuffled(subjects(0.1, has_id=True)),
    "subjects with an id, and a quantity as the target": shuffled(subjects_with_quantities),
    "subjects with an id, and 10% of labels flipped": shuffled(
        subjects(0.1, has_id=True, flipped=0.1)
    ),
    "subjects with an id, and 25% of labels flipped": shuffled(
        subjects(0.1, has_id=True, flipped=0.25)
    ),
    "subjects with an id, and noise of 1.5": shuffled(subjects(1.5, has_id=True)),
    "subjects without an id": shuffled(subjects(0.1)),
    "subjects without an id, with two rows each": shuffled(subjects(0.1, rows=2)),
    "subjects without an id, and noise of 0.5": shuffled(subjects(0.5)),
    "subjects without an id, and noise of 0.7": shuffled(subjects(0.7)),
    "subjects without an id, and noise of 1": shuffled(subjects(1.0)),
    "subjects without an id, and noise of 1, in turn": subjects(1.0),
    "every row twice": shuffled(repeated(1.0)),
    "a fifth of the rows twice": shuffled(repeated(0.2)),
    "a rare class, oversampled": shuffled(oversampled),
    "a rare class, interpolated": shuffled(interpolated),
    "a series with correlation 0.9975": series(0.9975),
    "a series with correlation 0.9975, shuffled, with dates": shuffled(
        series(0.9975, has_dates=True)
    ),
    "a series with correlation 0.9975, shuffled, without": shuffled(series(0.9975)),
    "a series with correlation 0.95": series(0.95),
    "a series with correlation 0.8": series(0.8),
}
