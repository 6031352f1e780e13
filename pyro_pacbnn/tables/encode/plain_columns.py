"""The columns of a small DataFrame that need no reading, encoded all at once.

Reading a column costs the same for one row as for hundreds, which is most of what a service
waits for. A column is plain if reading it could neither change a value nor give a note.
"""

import numpy as np
import pandas as pd
import pyarrow as pa

from pyro_pacbnn.tables.encode.columns import CategoryColumn, NumberColumn
from pyro_pacbnn.tables.encode.labels import label_key
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import MISSING, PLACEHOLDERS, tidy
from pyro_pacbnn.tables.read.numerals import read_numbers

_MOST_ROWS = 256


class PlainColumns:
    """Takes stored numbers without a gap, and categories that are words spelled as in training."""

    def __init__(self, inputs: TableInputs) -> None:
        self.inputs = inputs
        self.columns = inputs.columns
        self.widths = np.array([column.width for column in self.columns])
        self.starts = self.widths.cumsum() - self.widths
        spellings = sorted({tidy(text).lower() for text in inputs.missing})
        self.missing_numbers = read_numbers(pa.array(spellings, pa.large_string())).point
        self.numbers = {
            index: column
            for index, column in enumerate(self.columns)
            if isinstance(column, NumberColumn)
            and column.kind in (None, "plain", "booleans")
            and not (column.dates or column.percent)
        }
        no_words = {"", *MISSING, *PLACEHOLDERS, *spellings}
        self.words = {
            index: _words(column, no_words)
            for index, column in enumerate(self.columns)
            if isinstance(column, CategoryColumn) and column.kind in (None, "plain")
        }

    def encode(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray] | None:
        """The rows' inputs, and which columns are in them. None if that would save nothing."""
        names = frame.columns.tolist()
        places = {name: place for place, name in enumerate(names)}
        are_distinct = len({tidy(str(name)) for name in names}) == len(names)
        has_all = all(column.name in places for column in self.columns)
        if not (are_distinct and has_all and 0 < len(frame) <= _MOST_ROWS):
            return None
        x = np.zeros((len(frame), self.widths.sum()), np.float32)
        is_done = np.zeros(len(self.columns), bool)
        where = np.array([places[column.name] for column in self.columns])
        cells = frame.to_numpy(object)[:, where]
        types = frame.dtypes.to_numpy()[where]
        is_done[self._fill_numbers(x, cells, types)] = True
        for index, words in self.words.items():
            found = [
                words.get(cell) if type(cell) in (str, bool) else None for cell in cells[:, index]
            ]
            if None not in found:
                for row, (offset, value) in enumerate(filter(None, found)):
                    x[row, self.starts[index] + offset] = value
                is_done[index] = True
        return x, is_done

    def _fill_numbers(self, x: np.ndarray, cells: np.ndarray, types: np.ndarray) -> np.ndarray:
        """Returns the positions of the columns that it has filled."""
        stored = np.array([index for index in self.numbers if _is_number(types[index])], int)
        values = cells[:, stored].astype(np.float64)
        # Reading goes by the shortest text of a number, so a single 0.1 is the double 0.1.
        is_single = np.array([types[index].char == "f" for index in stored], bool)
        values[:, is_single] = values[:, is_single].astype(np.float32).astype(str).astype(float)
        means = np.array([self.numbers[index].mean for index in stored])
        scales = np.array([self.numbers[index].scale for index in stored])
        with np.errstate(over="ignore"):
            standard = ((values - means) / scales).astype(np.float32)
        is_plain = np.isfinite(standard) & (np.abs(values) <= limits.MAX_MAGNITUDE)
        is_done = (is_plain & ~np.isin(values, self.missing_numbers)).all(0)
        x[:, self.starts[stored[is_done]]] = standard[:, is_done]
        return stored[is_done]


def _is_number(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and (dtype.kind in "iu" or dtype.char in "fd")


def _words(column: CategoryColumn, no_words: set[str]) -> dict[str | bool, tuple[int, float]]:
    """For each name that can mean nothing but its category, its input and the value there."""
    labels = column.labels
    readings = read_numbers(pa.array(labels.names, pa.large_string()))
    is_text = np.isnan(readings.point) & np.isnan(readings.comma)
    indices = column.indices
    words: dict[str | bool, tuple[int, float]] = {
        name: (0, indices[code]) if column.indexed else (code, 1.0)
        for code, (name, key) in enumerate(zip(labels.names, labels.keys, strict=True))
        if is_text[code]
        and name == tidy(name)
        and name.lower() not in no_words
        and key == (name if labels.exact else label_key(name, np.nan))
    }
    if words.keys() == set(labels.names) == {"True", "False"}:
        words |= {True: words["True"], False: words["False"]}
    return words
