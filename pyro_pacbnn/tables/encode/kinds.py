"""Columns that formats store in different ways, brought to the form that training had.

A duration is a count of ticks in Parquet and "0 days 01:00:00" in CSV. A truth value is True,
true or 1. An encoder's column records its kind, so that every format gives the same numbers.
"""

from dataclasses import replace
from typing import Literal

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.durations import holds_durations, in_seconds
from pyro_pacbnn.tables.read.numerals import matches
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import shown

# An encoder that did not record the kind has None, and reads each file's cells as they stand.
Kind = Literal["plain", "booleans", "durations", "periods"]


def kind_of(cells: Cells, *, as_numbers: bool) -> Kind:
    """The kind of a column in training. Only a column of numbers needs "booleans"."""
    if holds_durations(cells):
        return "durations"
    if cells.stored_type == "periods":
        return "periods"
    if as_numbers and np.isin(_with_truth_values(cells).numbers[cells.filled], (0, 1)).all():
        return "booleans"
    return "plain"


def as_kind(cells: Cells, kind: Kind | None) -> Cells:
    """The cells, with durations as seconds and truth values as 1 and 0 if that is the kind.

    Raises:
        DataError: The cells are of another kind, or in a unit that cannot be compared.
    """
    if not cells.filled.any():
        return cells
    column = f"Column {shown(cells.name)}"
    if kind is None:
        if cells.stored_type == "durations" and cells.from_frame:
            raise DataError(
                f"{column} holds durations, and this model did not record the unit that it was "
                "trained with. Predict from a file like the training file, or train again."
            )
        return cells
    if (cells.stored_type == "periods") != (kind == "periods"):
        when = "in training, and does not now" if kind == "periods" else "now, and not in training"
        raise DataError(
            f"{column} comes as Parquet's counts of pandas periods {when}. Convert it with "
            ".dt.to_timestamp() in both tables, and train again."
        )
    if kind == "durations":
        _refuse_bare_numbers(cells)
        return in_seconds(cells)
    if cells.stored_type == "durations":
        raise DataError(
            f"{column} holds durations, and did not in training, so their unit is not known. "
            "Convert it to what it was then."
        )
    return _with_truth_values(cells) if kind == "booleans" else cells


def _refuse_bare_numbers(cells: Cells) -> None:
    is_number = ~np.isnan(cells.numbers)
    if cells.stored_type != "durations" and is_number.any():
        as_missing = setting("missing", cells.text(int(is_number.argmax())))
        raise DataError(
            f"{cells.cite(is_number)}, a number without a unit in a column of durations. Write it "
            f"like '0 days 01:30:00', or pass {as_missing} if it means no value."
        )


def _with_truth_values(cells: Cells) -> Cells:
    values = cells.values.copy()
    values[matches(cells.texts, "true") & ~cells.is_missing] = 1.0
    values[matches(cells.texts, "false") & ~cells.is_missing] = 0.0
    return replace(cells, values=values)
