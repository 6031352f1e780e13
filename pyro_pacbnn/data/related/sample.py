"""The rows that the check reads: a bounded number of them, as points with targets."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.bundles import parts_of
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.data.related.columns import (
    Column,
    as_array,
    batches_of,
    columns_of,
    columns_of_batches,
    without_restatements,
)

MOST_ROWS = 10_000
RUN_LENGTH = 25  # Rows are read in runs, since relatives often follow one another.
_MOST_ROWS_OF_A_DATASET = 2000
_MOST_VALUES_IN_MEMORY = 2**27
_MOST_VALUES_OF_A_DATASET = 2**25
_MOST_TARGETS = 32
_ROWS_PREDICTED = 1000
_ROWS_OF_A_CLASS = 300
_CLIP = 3.0


@dataclass(frozen=True, eq=False)
class Sample:
    """Rows in the order of the data.

    Attributes:
        columns: Their inputs, and any other columns of their table.
        y: A row of targets for each. A class is a code.
        classes: The label of each code. There are none for a regression.
        total: The number of rows from which these were taken.
    """

    columns: list[Column]
    y: np.ndarray
    classes: Sequence[object]
    total: int

    @classmethod
    def of(
        cls,
        x: Any,
        targets: Callable[[np.ndarray], Any],
        rows: np.ndarray,
        *,
        is_regression: bool,
        unused: Collection[str] = (),
    ) -> "Sample":
        """Of inputs in memory.

        Args:
            x: A table, an array, a sparse matrix or a list.
            targets: Gives the targets at some positions.
            rows: The positions of all the rows in question.
            is_regression: Whether the targets are quantities.
            unused: The names of the columns that are no inputs.
        """
        width = 1
        if isinstance(x, np.ndarray | Tensor | list | tuple):
            width = math.prod(getattr(x[rows[0]], "shape", ()))
        chosen = _in_runs(rows, min(MOST_ROWS, _MOST_VALUES_IN_MEMORY // max(width, 1)))
        columns = without_restatements(columns_of(x, chosen, unused))
        return cls(columns, *_targets(targets(chosen), is_regression), len(rows))

    @classmethod
    def of_examples(cls, examples: Examples, rows: np.ndarray, *, is_regression: bool) -> "Sample":
        """Of a network's tensors, which a Dataset may have to read from disk."""
        targets = []

        def inputs(batch: np.ndarray) -> np.ndarray:
            x, y = examples.take(torch.from_numpy(batch))
            targets.append(_some_targets(_flat(y)))
            return _flat(x)

        with seeded(0, "reading"):
            first = examples.take(rows[:1].tolist())[0]
            width = max(_flat(first).shape[1], 1)
            most = min(MOST_ROWS, _MOST_VALUES_IN_MEMORY // width)
            if not examples.in_memory:
                most = min(_MOST_ROWS_OF_A_DATASET, _MOST_VALUES_OF_A_DATASET // width)
            batches = map(inputs, batches_of(_in_runs(rows, most), width))
            is_a_table = isinstance(first, Tensor) and first.ndim <= 2
            columns = without_restatements(columns_of_batches(batches, is_a_table=is_a_table))
        return cls(columns, *_targets(np.concatenate(targets), is_regression), len(rows))

    def __len__(self) -> int:
        return len(self.y)

    @cached_property
    def inputs(self) -> list[Column]:
        """The columns that vary, and by which rows can be alike."""
        varying = (c for c in self.columns if len(c.levels) + np.isnan(c.values).any() > 1)
        return [c for c in varying if c.is_input and not c.numbers_the_rows(self.total)]

    def points(self, columns: Sequence[Column]) -> np.ndarray:
        """Each row's place by these inputs. Each weighs the same, and outliers are reined in."""
        blocks = [self._coordinates[column] for column in columns]
        return np.hstack([np.empty((len(self), 0)), *blocks])

    def wrong(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """The share of each row's targets that the other row's would miss."""
        return (np.abs(self.y[rows] - self.y[others]) > self._tolerance).mean(1)

    @cached_property
    def class_sizes(self) -> np.ndarray:
        """For each row, how many have its class. With a quantity or several labels, all do."""
        if self.labels is None:
            return np.full(len(self), len(self))
        return np.bincount(self.labels)[self.labels]

    @property
    def labels(self) -> np.ndarray | None:
        """The code of each row's class, if it has exactly one."""
        return self.y[:, 0].astype(int) if len(self.classes) and self.y.shape[1] == 1 else None

    def scopes(self) -> dict[str, np.ndarray]:
        """The sets of rows that are judged on their own, by the words that name them."""
        scopes = {"the rows": np.ones(len(self), bool)}
        if self.labels is not None and len(self.classes) == 2:
            for code, label in enumerate(self.classes):
                scopes[f"the rows of class {label!r}"] = self.labels == code
        return scopes

    def to_predict(self, among: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Some rows of each scope, of those that `among` marks."""
        order = self.shuffled if among is None else self.shuffled[among[self.shuffled]]
        return {
            words: order[is_in[order]][: _ROWS_PREDICTED if is_in.all() else _ROWS_OF_A_CLASS]
            for words, is_in in self.scopes().items()
        }

    @cached_property
    def shuffled(self) -> np.ndarray:
        """The check takes no seed of the user's, so that another cannot change its answer."""
        return np.random.default_rng(0).permutation(len(self))

    @cached_property
    def _tolerance(self) -> np.ndarray | float:
        return 0.0 if len(self.classes) else self.y.std(0) / 2

    @cached_property
    def _coordinates(self) -> dict[Column, np.ndarray]:
        rng = np.random.default_rng(0)
        categories = sum(column.kind == "codes" for column in self.inputs)
        width = 8 if categories <= 16 else 3
        coordinates = {}
        for column in self.inputs:
            if column.kind == "codes":  # Any two of them lie about as far apart.
                corners = rng.normal(size=(int(column.levels[-1]) + 2, width))
                corners /= np.linalg.norm(corners, axis=1, keepdims=True)
                coordinates[column] = corners[np.nan_to_num(column.values, nan=-1).astype(int)]
            else:
                coordinates[column] = clipped(standardised(column.values))[:, None]
        return coordinates


def standardised(values: np.ndarray) -> np.ndarray:
    """A missing value becomes the mean."""
    is_known = ~np.isnan(values)
    scaled = values / (np.abs(values[is_known]).max() or 1.0)  # Squares must not overflow.
    centred = np.where(is_known, scaled - scaled[is_known].mean(), 0.0)
    return centred / (centred.std() or 1.0)


def clipped(values: np.ndarray) -> np.ndarray:
    return _CLIP * np.arcsinh(values / _CLIP)


def _in_runs(rows: np.ndarray, most: int) -> np.ndarray:
    if len(rows) <= most:
        return rows
    count = max(most // RUN_LENGTH, 1)
    runs = np.random.default_rng(0).choice(max(len(rows) // RUN_LENGTH, 1), count, replace=False)
    places = (RUN_LENGTH * np.sort(runs)[:, None] + np.arange(RUN_LENGTH)).ravel()
    return rows[places[places < len(rows)]]


def _flat(x: Tensor) -> np.ndarray:
    arrays = [as_array(part).reshape(len(part), -1) for part in parts_of(x)]
    return arrays[0] if len(arrays) == 1 else np.hstack(arrays)


def _some_targets(y: np.ndarray) -> np.ndarray:
    return y[:, :: 1 + (y.shape[1] - 1) // _MOST_TARGETS]


def _targets(y: Any, is_regression: bool) -> tuple[np.ndarray, Sequence[object]]:
    y = as_array(y)
    y = _some_targets(y.reshape(len(y), -1))
    if is_regression:
        return np.nan_to_num(y.astype(np.float64)), ()
    codes, classes = pd.factorize(y.ravel(), use_na_sentinel=False)
    return codes.reshape(y.shape), np.asarray(classes).tolist()
