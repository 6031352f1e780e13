"""A target's cells in the form that every format gives: one unit, and no doubtful gaps."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pyarrow as pa

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.spellings import (
    mixes_truth_values,
    taken_literally,
    truth_values_like,
)
from pyro_pacbnn.tables.read.cells import Cells, Unit, tidy
from pyro_pacbnn.tables.read.dates import holds_dates, read_days
from pyro_pacbnn.tables.read.durations import holds_durations, in_seconds
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import counted, shown

# The spellings of missing that are also names, as NA is of North America.
_MAY_BE_A_CLASS = frozenset({"na", "n/a", "n.a.", "null", "nat"})
_HELD = {None: "plain numbers", "seconds": "durations", "days": "dates"}


def as_target(cells: Cells, options: ReadOptions) -> Cells:
    """The cells with what they mean as a target.

    Raises:
        DataError: A word such as NA could be a class or a missing value.
    """
    if options.is_first_edition:
        return cells
    if cells.stored_type == "periods":
        raise DataError(
            f"The target {shown(cells.name)} comes as Parquet's counts of pandas periods. Convert "
            "it with .dt.to_timestamp(), or to text for classes."
        )
    has_few_values = len(np.unique(cells.codes[cells.filled])) <= 2
    may_be_classes = cells.is_category or has_few_values
    is_quantity = options.task == "regression" if options.task else not may_be_classes
    if is_quantity and (unit := unit_of(cells)):
        return in_unit(cells, unit, options.date_order)
    if cells.ticks_per_second is not None:
        return _as_written(cells)
    if cells.is_category and not is_quantity:
        return taken_literally(cells, options)
    if mixes_truth_values(cells) and not options.exact_labels:
        return truth_values_like(cells, ("False", "True"))
    _refuse_a_possible_class(cells, options)
    return cells


def unit_of(cells: Cells) -> Unit | None:
    """The unit in which the column is read, if it holds durations or dates."""
    if holds_durations(cells):
        return "seconds"
    return "days" if holds_dates(cells) else None


def in_unit(cells: Cells, unit: Unit, date_order: str | None) -> Cells:
    """Durations as seconds, or dates as days since 1970. No other cell has a number."""
    if unit == "seconds":
        if cells.stored_type not in (None, "durations"):
            return replace(cells, values=np.full(len(cells.texts), np.nan), measured_in=unit)
        return replace(in_seconds(cells), measured_in=unit)
    days = np.full(len(cells.texts), np.nan)
    days[cells.codes] = read_days(cells, date_order)[0]
    days[cells.is_missing] = np.nan
    return replace(cells, values=days, doubt=None, guess=None, measured_in=unit)


def require_same_unit(predicted: Cells, unit: Unit | None) -> None:
    """Refuse predictions that are durations or dates where the target is not, or the reverse."""
    if predicted.filled.any() and unit_of(predicted) != unit:
        written = predicted.cite(predicted.filled)
        raise DataError(
            f"{written}, and the target holds {_HELD[unit]}, so the two have no unit in common. "
            "Give both as durations, both as dates, or both as numbers in one unit."
        )


def absent_targets(target: Cells) -> np.ndarray:
    """A word like None is missing among numbers, and a class beside Mild and Severe."""
    return ~target.filled if _holds_only_numbers(target) else target.missing


def _holds_only_numbers(cells: Cells) -> bool:
    return bool(cells.filled.any()) and not np.isnan(cells.numbers[cells.filled]).any()


def _as_written(cells: Cells) -> Cells:
    """Stored durations that are classes, by names that do not depend on the file's unit."""
    seconds = in_seconds(cells)
    names = ["" if np.isnan(value) else str(timedelta(seconds=value)) for value in seconds.values]
    return replace(seconds, texts=pa.array(names, cells.texts.type), is_category=True)


def _refuse_a_possible_class(cells: Cells, options: ReadOptions) -> None:
    """Among numbers, truth values and typed values, NA can only be a gap."""
    if cells.stored_type is not None or options.task == "regression" or not cells.filled.any():
        return
    if _holds_only_numbers(cells) or cells.matching("true|false")[cells.filled].all():
        return
    unsettled = _MAY_BE_A_CLASS - {tidy(text).lower() for text in options.missing}
    for word in dict.fromkeys(cells.strings(cells.missing)):
        if word.lower() in unsettled:
            rows = cells.spelled(frozenset({word}))
            raise DataError(
                f"The target {shown(cells.name)} is {shown(word)} in "
                f"{counted(int(rows.sum()), 'row')} (first: {cells.unit} {cells.lines[rows][0]}). "
                f"Pass {setting('not_missing', word)} if that is a class, or "
                f"{setting('missing', word)} if those rows have no target and are to be dropped."
            )
