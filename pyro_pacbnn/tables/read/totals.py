"""Rows of totals, which are known by their sums and not by their labels.

A row is tried as the sum of all the other rows, as the sum of the rows above it, and, if it is the
last, as the sum of the rows above a few lines such as "Average". Each column of numbers votes.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read.table import Table

_FOOTER = 3  # The most rows of other figures that may stand next to a total.
_ROUNDING = 1e-3  # A sheet adds up more digits than it shows.
_ROUNDING_OF_A_MEAN = 1e-2
# Small counts add up by chance. Two columns must agree unless one leaves no doubt.
_FEWEST_TERMS = 5
_LEAST_EXCESS = 3
_FEWEST_TERMS_ALONE = 20
_LEAST_EXCESS_ALONE = 5


@dataclass(frozen=True)
class Total:
    """A row that holds sums.

    Attributes:
        row: Its position.
        is_alone: Whether all the other rows are examples. Subtotals and a footer mean they are not.
    """

    row: int
    is_alone: bool


def without_total(table: Table) -> Table:
    """The table without its row of totals, and with a note on that.

    Raises:
        DataError: It has subtotals, or further figures beside its total.
    """
    rows = len(table.lines)
    total = find_total((cells.numbers for cells in table.columns), rows)
    if total is None:
        return table
    unit = table.columns[0].unit
    place = f"{unit} {table.lines[total.row]}"
    if not total.is_alone:
        raise DataError(
            f"The numbers at {place} are the sums of {unit}s above it, so the table has more than "
            f"examples in it. Delete the {unit}s of totals, subtotals and averages."
        )
    return replace(
        table.take(np.delete(np.arange(rows), total.row)),
        rows_in_file=table.rows_in_file - 1,
        notes=(*table.notes, f"Skipped 1 {unit} of totals ({place})."),
    )


def find_total(columns: Iterable[np.ndarray], rows: int) -> Total | None:
    """The first row of totals among columns of numbers, in which NaN is any other cell."""
    if rows <= _FEWEST_TERMS:
        return None
    every = np.arange(rows)
    tried = np.concatenate([every, every, np.full(_FOOTER, rows - 1)])
    sums = np.zeros(len(tried), np.int32)
    others = np.zeros(len(tried), np.int32)
    stands_out = np.zeros(len(tried), bool)
    is_beyond_doubt = np.zeros(len(tried), bool)
    for column in columns:
        is_filled = np.isfinite(column)
        if not is_filled.any():
            continue
        values = np.where(is_filled, column, 0.0)
        own = values[tried]
        size = np.abs(own)
        with np.errstate(over="ignore", invalid="ignore"):  # Huge values are refused later.
            total = _added(values)
            is_sum = np.abs(own - total) <= _ROUNDING * size
            mean = total / np.maximum(_added(is_filled), 1)
            is_mean = np.abs(own - mean) <= _ROUNDING_OF_A_MEAN * size
        others += is_filled[tried] & ~is_sum & ~is_mean
        is_sum &= size > 0
        if is_sum.any():
            terms = _added(values != 0)
            largest = _largest(np.abs(values))
            is_sum &= terms >= _FEWEST_TERMS
            sums += is_sum
            stands_out |= is_sum & (size / _LEAST_EXCESS >= largest)
            is_far = size / _LEAST_EXCESS_ALONE >= largest
            is_beyond_doubt |= is_sum & is_far & (terms >= _FEWEST_TERMS_ALONE)
    rows_below = rows - 1 - tried
    is_at_an_end = (tried == 0) | (rows_below <= _FOOTER)
    is_total = (stands_out & (sums >= 2) & (sums > others)) | (is_beyond_doubt & is_at_an_end)
    if not is_total.any():
        return None
    first = int(is_total.argmax())
    has_a_footer = 0 < rows_below[first] <= _FOOTER
    return Total(int(tried[first]), is_alone=first < rows and not has_a_footer)


def _added(values: np.ndarray) -> np.ndarray:
    """For each try, the sum over the rows that its row would be the total of."""
    running = np.cumsum(values, dtype=np.float64)
    above = running - values
    return np.concatenate([running[-1] - values, above, above[-1 - _FOOTER : -1]])


def _largest(sizes: np.ndarray) -> np.ndarray:
    """For each try, the largest among those rows."""
    above = np.maximum.accumulate(np.append(0.0, sizes[:-1]))
    below = np.maximum.accumulate(np.append(0.0, sizes[:0:-1]))[::-1]
    return np.concatenate([np.maximum(above, below), above, above[-1 - _FOOTER : -1]])
