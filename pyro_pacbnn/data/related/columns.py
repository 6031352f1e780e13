"""Inputs of any kind as columns of numbers, with no regard to their names."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.dates import holds_dates, read_days
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.tables.read.typed import frame_table

_MOST_COLUMNS = 128
_COLUMNS_AT_EACH_END = 16
_SUMS_OF_A_SPARSE_ROW = 64
_CHARACTERS_READ = 200
_TEXTS_TRIED = 100
_VALUES_IN_A_BATCH = 2**21
_UNIX_SECONDS = 1e8  # A whole number of this size is a time since 1973, or a long id.


@dataclass(frozen=True, eq=False)
class Column:
    """One value for each row, or NaN.

    Attributes:
        name: The user's name for it, if it has one.
        values: Its numbers, its dates as numbers, or a code for each of its texts.
        kind: Which of those. "pieces" are parts of an image, a text or a sparse row.
        is_input: Whether a model may read it.
    """

    name: str | None
    values: np.ndarray
    kind: Literal["numbers", "dates", "codes", "pieces"]
    is_input: bool = True

    @cached_property
    def levels(self) -> np.ndarray:
        """Its distinct values, in order."""
        return np.unique(self.values[~np.isnan(self.values)])

    @property
    def is_whole(self) -> bool:
        return bool((self.levels == self.levels.round()).all())

    def numbers_the_rows(self, rows: int) -> bool:
        """Whether each row has a name of its own, or one of the numbers that count `rows`."""
        if self.kind not in ("numbers", "codes") or len(self.levels) < len(self.values):
            return False
        return self.is_whole and np.ptp(self.levels) < 2 * rows

    def may_be_time(self, rows: int) -> bool:
        """Whether it holds dates, a count of the rows, or a clock's seconds."""
        if self.kind != "numbers" or not len(self.levels):
            return self.kind == "dates"
        return self.numbers_the_rows(rows) or self.levels[0] > _UNIX_SECONDS


def columns_of(x: Any, rows: np.ndarray, unused: Collection[str] = ()) -> list[Column]:
    """Those of some rows of a table, an array, a sparse matrix or a list.

    Of wide inputs they are a fixed selection, which keeps the distances in proportion. `unused`
    names the columns that are no inputs.
    """
    if hasattr(x, "to_pandas"):  # Polars
        return columns_of(x[rows].to_pandas(), np.arange(len(rows)), unused)
    if sparse.issparse(x):
        return _summed(x[rows])
    if isinstance(x, Table):
        read = (columns_of_cells(x.columns[at].take(rows)) for at in _chosen(len(x.columns)))
    elif isinstance(x, pd.DataFrame):
        read = (columns_of_series(x.iloc[:, at].iloc[rows]) for at in _chosen(x.shape[1]))
    elif isinstance(x, pd.Series):
        return list(columns_of_series(x.iloc[rows]))
    else:
        return _of_entries(x, rows)
    columns = chain.from_iterable(read)
    return [replace(c, is_input=False) if c.name in unused else c for c in columns]


def columns_of_cells(cells: Cells) -> Iterator[Column]:
    """One column, or for sentences several."""
    filled = cells.filled
    numbers = cells.numbers
    is_number = ~np.isnan(numbers)
    # A long id loses its last digits as a number.
    if 2 * is_number.sum() > filled.sum() and np.abs(numbers[is_number]).max() < 2**53:
        yield Column(cells.name, numbers, "numbers")
        return
    if holds_dates(cells):
        try:
            days = read_days(cells, None)[0]
        except DataError:  # No day is beyond the 12th, so either order keeps close dates close.
            days = read_days(cells, "dmy")[0]
        yield Column(cells.name, days, "dates")
        return
    codes = np.where(filled, pd.factorize(cells.codes)[0], np.nan)
    tried = set(cells.strings(np.flatnonzero(filled)[:_TEXTS_TRIED]))
    are_sentences = 2 * sum(text.count(" ") >= 3 for text in tried) > len(tried)
    yield Column(cells.name, codes, "codes", is_input=not are_sentences)
    if are_sentences:
        yield from (replace(piece, name=cells.name) for piece in _words(cells.strings()))


def columns_of_series(series: pd.Series) -> Iterator[Column]:
    name = str(series.name)
    if series.dtype.kind in "biuf":
        numbers = series.to_numpy(np.float64, na_value=np.nan)
        if series.dtype.kind == "f" or not (np.abs(numbers) >= 2**53).any():
            yield Column(name, np.where(np.isfinite(numbers), numbers, np.nan), "numbers")
            return
    if series.dtype.kind == "M":
        seconds = (series - series.min()).dt.total_seconds()
        yield Column(name, seconds.to_numpy(np.float64, na_value=np.nan), "dates")
        return
    cells = frame_table(series.astype("string").to_frame(), ReadOptions()).columns[0]
    yield from columns_of_cells(replace(cells, name=name))


def without_restatements(columns: list[Column]) -> list[Column]:
    """A column that only restates another, as a year of birth does an age, is no second witness."""
    kept = []
    seen = set()
    for column in columns:
        count = len(column.levels)
        if column.kind == "numbers" and 2 * count <= len(column.values):
            ranks = np.searchsorted(column.levels, column.values)
            reversed_ranks = np.where(ranks < count, count - 1 - ranks, ranks)
            signature = column.is_input, min(ranks.tobytes(), reversed_ranks.tobytes())
            if signature in seen:
                continue
            seen.add(signature)
        kept.append(column)
    return kept


def columns_of_batches(batches: Iterable[np.ndarray], *, is_a_table: bool) -> list[Column]:
    """Each batch has a flat row of numbers for each example. Only some of them are kept."""
    positions = np.empty(0, int)
    kept: list[np.ndarray] = []
    for batch in batches:
        if not kept:
            positions = _varying_positions(batch)
        # Another batch may be padded to a shorter length.
        kept.append(batch.take(positions, 1, mode="clip") * (positions < batch.shape[1]))
    columns = _pieces(np.concatenate(kept))
    if not is_a_table:
        return columns
    return [Column(str(at), c.values, "numbers") for at, c in zip(positions, columns, strict=True)]


def batches_of(rows: np.ndarray, width: int) -> list[np.ndarray]:
    """The rows in batches of bounded memory, if each has `width` values."""
    return np.split(rows, range(0, len(rows), max(_VALUES_IN_A_BATCH // max(width, 1), 8))[1:])


def as_array(x: Any) -> np.ndarray:
    if not isinstance(x, Tensor):
        return np.asarray(x)
    x = x.detach().cpu()
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy()  # numpy has no bfloat16.


def _varying_positions(x: np.ndarray) -> np.ndarray:
    """Which columns of a wide array to read. An image's border, for one, says nothing."""
    if x.shape[1] <= _MOST_COLUMNS:
        return np.arange(x.shape[1])
    varying = np.flatnonzero((x != x[0]).any(0))
    return varying[_chosen(len(varying))]


def _pieces(values: np.ndarray) -> list[Column]:
    """The columns of an array in which none can be an id or a time."""
    finite = np.where(np.isfinite(values), values, np.nan).astype(np.float64)
    return [Column(None, column, "pieces") for column in np.ascontiguousarray(finite.T)]


def _of_entries(x: Any, rows: np.ndarray) -> list[Column]:
    """Of an array or a list, whose entries may be numbers of any shape, texts, or any objects."""
    with suppress(ValueError, TypeError):  # The entries may differ in shape.
        first = as_array(x[rows[0]])
        if first.dtype.kind in "biuf":
            batches = (_stacked(x, some) for some in batches_of(rows, first.size))
            return columns_of_batches(batches, is_a_table=first.ndim <= 1)
    if isinstance(x, np.ndarray):
        frame = pd.DataFrame(x[rows].reshape(len(rows), -1)).infer_objects()
    else:
        frame = pd.DataFrame([str(x[row]) for row in rows])
    return columns_of(frame, np.arange(len(rows)))


def _stacked(x: Any, rows: np.ndarray) -> np.ndarray:
    taken = x[rows] if isinstance(x, np.ndarray | Tensor) else [as_array(x[row]) for row in rows]
    return as_array(taken).reshape(len(rows), -1).astype(np.float64)


def _chosen(count: int) -> np.ndarray:
    """Ids and dates tend to stand at either end of a table."""
    if count <= _MOST_COLUMNS:
        return np.arange(count)
    ends = _COLUMNS_AT_EACH_END
    middle = np.random.default_rng(0).choice(count - 2 * ends, _MOST_COLUMNS - 2 * ends, False)
    return np.r_[:ends, np.sort(middle) + ends, count - ends : count]


def _words(texts: Sequence[str]) -> list[Column]:
    """A sketch of which words each text has, as a share of its length."""
    starts = pd.Series([text[:_CHARACTERS_READ].lower() for text in texts], dtype=object)
    words = starts.str.split().explode().dropna()
    codes, vocabulary = pd.factorize(words)
    rows = words.index.to_numpy()
    weights = np.bincount(rows)[rows] ** -0.5
    return _summed(sparse.csr_matrix((weights, (rows, codes)), (len(texts), len(vocabulary))))


def _summed(x: Any) -> list[Column]:
    """A count sketch: each column is added to one of a few sums, with a random weight."""
    rng = np.random.default_rng(0)
    width = x.shape[1]
    places = (np.arange(width), rng.integers(_SUMS_OF_A_SPARSE_ROW, size=width))
    shape = (width, _SUMS_OF_A_SPARSE_ROW)
    sketch = sparse.csr_matrix((rng.choice([-1.0, 1.0], width), places), shape)
    return _pieces((sparse.csr_matrix(x) @ sketch).toarray())
