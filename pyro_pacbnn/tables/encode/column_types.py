"""Telling from a column's cells whether it holds numbers, dates or categories, or is no input."""

import re
from dataclasses import replace
from enum import Enum, auto

import numpy as np
from scipy.special import bdtr

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.columns import CategoryColumn, NumberColumn, moments, other_readings
from pyro_pacbnn.tables.encode.kinds import as_kind, kind_of
from pyro_pacbnn.tables.encode.labels import Labels
from pyro_pacbnn.tables.encode.matching import nan_share
from pyro_pacbnn.tables.encode.spellings import (
    has_exact_labels,
    mixes_truth_values,
    refuse_doubtful_spellings,
    taken_literally,
)
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.dates import holds_dates, read_days
from pyro_pacbnn.tables.read.durations import holds_durations
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import UNNAMED_INDEX, Table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution, Placeholder, listed, shown

Column = NumberColumn | CategoryColumn

_INDEX_NAME = rf"{re.escape(UNNAMED_INDEX)}|Unnamed: ?0(\.\d+)?|__index_level_\d+__"
IDENTIFIER_NAME = re.compile(
    rf"{_INDEX_NAME}|(?i:#|(.*[ _.-])?(id|idx)|index|row|n[or]\.?)|.*[a-z]I[dD]"
)
_QUANTITY = r"[<>~≤≥]?=? ?[-+]?\d[\d., ]*[^\d]{0,12}"
# "PC 17599" and "a12", "7735-OJIQF", and "85123A". Not "about 12", "12 kg", "12K" or "12-Jan".
_CODE = re.compile(
    r"(?:[A-Z][A-Z\d./ _-]*|[A-Za-z][\w./-]*)\d[\w./-]*|\d{3,}[-_/][A-Za-z][\w./-]*|\d{5,}[A-Z]+"
)
_MANY = 12
# The chance below which drawn numbers would not have so few ties.
_IMPLAUSIBLE = 1e-4


class LeftOut(Enum):
    """Why a column is no input."""

    DROPPED = auto()
    CONSTANT = auto()
    ROW_NUMBER = auto()
    FREE_TEXT = auto()

    def note(self, names: list[str]) -> str:
        """What the user is told. It is a caution where the reason is a guess."""
        start = f"Left out {listed(names)}"
        column = Placeholder("COLUMN")
        if self is LeftOut.DROPPED:
            return f"{start}: as {setting('drop')} asks."
        if self is LeftOut.CONSTANT:
            return f"{start}: constant or empty in the prior's rows."
        if self is LeftOut.ROW_NUMBER:
            return Caution(
                f"{start}: a row number or identifier; {setting('numeric', column)} keeps it."
            )
        return Caution(
            f"{start}: text that hardly repeats, like names or codes; "
            f"{setting('categorical', column)} keeps it, and {setting('text', column)} reads it "
            "as sentences."
        )


def fit_column(
    table: Table, name: str, rows: np.ndarray, asked: str | None, options: ReadOptions
) -> Column | LeftOut:
    """The column's encoding, fitted on `rows`, or the reason to leave it out.

    `asked` is the option that names the column, if one does.
    """
    if asked == "drop":
        return LeftOut.DROPPED
    whole = table.find(name)
    cells = whole.take(rows)
    if asked == "categorical":
        return _fit_categories(whole, rows, options)
    if asked == "numeric":
        return _fit_numbers(whole, rows, options, lenient=True)
    if re.fullmatch(_INDEX_NAME, cells.name):
        return LeftOut.ROW_NUMBER
    if cells.is_category and not hardly_repeats(cells):
        return _fit_categories(whole, rows, options)
    if holds_durations(cells) or (mixes_truth_values(cells) and not options.is_first_edition):
        return _fit_numbers(whole, rows, options)
    is_dates = holds_dates(cells)
    if not is_dates:
        is_codes = _holds_codes(cells)
        if is_codes or not holds_numbers(cells):
            if not is_codes:
                refuse_quantities(cells, other_readings(cells.name))
            return (
                LeftOut.FREE_TEXT
                if hardly_repeats(cells)
                else _fit_categories(whole, rows, options)
            )
    if IDENTIFIER_NAME.fullmatch(cells.name) and _all_differ(cells):
        return LeftOut.ROW_NUMBER
    column = _fit_numbers(whole, rows, options, dates=is_dates)
    if not is_dates and _all_differ(cells) and _counts_rows(cells, table, options):
        return LeftOut.ROW_NUMBER  # In a file sorted by class, it would give the label away.
    return column


def _fit_categories(
    whole: Cells, rows: np.ndarray, options: ReadOptions
) -> CategoryColumn | LeftOut:
    refuse_doubtful_spellings(whole, options)
    cells = whole.take(rows)
    kind = kind_of(cells, as_numbers=False)
    cells = as_kind(cells, kind)
    if cells.is_category:
        cells = taken_literally(cells, options)
    # Numbers, dates and durations have no spellings to keep apart.
    labels = Labels.fit(cells, exact=has_exact_labels(cells, options) and cells.stored_type is None)
    if len(labels.keys) <= 1:
        return LeftOut.CONSTANT
    return CategoryColumn(cells.name, labels, kind=kind, nan_share=nan_share(cells))


def _fit_numbers(
    whole: Cells,
    rows: np.ndarray,
    options: ReadOptions,
    *,
    lenient: bool = False,
    dates: bool = False,
) -> NumberColumn | LeftOut:
    kind = kind_of(whole.take(rows), as_numbers=not dates)
    column = NumberColumn(whole.name, 0.0, 1.0, lenient=lenient, dates=dates, kind=kind)
    # The whole column is read for its faults and its notation, and nothing else.
    if dates:
        column = replace(column, date_order=read_days(whole, options.date_order)[1])
    elif kind != "durations":
        column = replace(column, mark=whole.mark, percent=bool(whole.is_percent.any()))
    values = column.read(whole, options, training=True)[rows]
    present = values[~np.isnan(values)]
    if lenient and len(present) == 0:
        raise DataError(
            f"{setting('numeric', whole.name)}: the column has no numbers. Remove any units."
        )
    has_gaps = len(present) < len(values)
    if len(present) == 0 or (not has_gaps and np.ptp(present) == 0):
        return LeftOut.CONSTANT
    mean, scale = moments(values)
    return replace(column, mean=mean, scale=scale, flagged=has_gaps)


def has_fractions(cells: Cells) -> bool:
    return bool((cells.numbers > np.floor(cells.numbers)).any())


def holds_numbers(cells: Cells) -> bool:
    """Whether numbers are too common here for the column to be read as categories unasked."""
    numbers = cells.numbers[~np.isnan(cells.numbers)]
    if len(numbers) == 0:
        return False
    return 2 * len(numbers) >= cells.filled.sum() or len(np.unique(numbers)) > _MANY


def hardly_repeats(cells: Cells) -> bool:
    """Whether nearly every filled cell has a text of its own, as names do."""
    texts = cells.strings(cells.filled)
    return len(texts) >= 10 and len(set(texts)) > 0.9 * len(texts)


def refuse_quantities(cells: Cells, other_ways: str) -> None:
    """Values like "12 kg" and "<5" are numbers, and must not pass as categories or names."""
    quantities = cells.matching(_QUANTITY) & cells.filled
    are_many = len(set(cells.strings(quantities))) > _MANY or hardly_repeats(cells)
    if (are_many or cells.doubt) and 2 * quantities.sum() > cells.filled.sum():
        raise DataError(
            cells.doubt
            or f"{cells.cite(quantities)} and more like it: numbers with a unit or sign. "
            f"Leave only the numbers in the cells.{other_ways}"
        )


def _holds_codes(cells: Cells) -> bool:
    """Whole numbers and codes such as "PC 17599", which a few slips among numbers are not."""
    texts = cells.strings(cells.filled & np.isnan(cells.numbers))
    codes = [text for text in texts if _CODE.fullmatch(text)]
    is_common = len(set(codes)) >= 3 and 20 * len(codes) >= cells.filled.sum()
    return is_common and 2 * len(codes) > len(texts) and not has_fractions(cells)


def refuse_a_possible_row_number(cells: Cells, target: Cells) -> None:
    """In a file in the order of a column and of its target, nothing shows which came first."""
    if not (_all_differ(cells) and _is_in_order(cells.numbers)):
        return
    labels = Labels.fit(target, exact=False)
    codes = labels.codes(target)
    is_in_blocks = np.count_nonzero(np.diff(codes)) < len(labels.keys) <= len(codes) / 2
    if is_in_blocks or _is_in_order(target.numbers):
        raise DataError(
            f"The rows are in the order of {shown(cells.name)} and of the target, so a row number "
            f"there would give the target away. Pass {setting('drop', cells.name)} if it only "
            f"numbers the rows, or {setting('numeric', cells.name)} if it measures something."
        )


def _is_in_order(values: np.ndarray) -> bool:
    steps = np.diff(values[~np.isnan(values)])
    return len(steps) > 0 and bool((steps >= 0).all() or (steps <= 0).all())


def _counts_rows(cells: Cells, table: Table, options: ReadOptions) -> bool:
    """Whether whole numbers were handed out and not measured, in whatever order the rows are.

    Among measured numbers a tie is half as likely as two neighbours, such as 41 and 42. Row numbers
    have many neighbours and no ties, also after most of the rows have been deleted.
    """
    values = cells.numbers[~np.isnan(cells.numbers)]
    if np.ptp(values) < table.rows_in_file:
        return True
    if options.is_first_edition:
        steps = np.diff(values)
        return bool((steps > 0).all() or (steps < 0).all())
    if not np.abs(values).max() < 2**53:
        return False
    gaps = np.diff(np.sort(values)).astype(np.int64)
    step = np.gcd.reduce(gaps)
    ties = int((gaps == 0).sum())
    neighbours = int((gaps == step).sum())
    is_dense = np.ptp(values) < step * table.rows_in_file
    return bool(is_dense or bdtr(ties, ties + neighbours, 1 / 3) < _IMPLAUSIBLE)


def _all_differ(cells: Cells) -> bool:
    """Whether most cells are filled, none has a fraction, and hardly any two are the same."""
    filled = cells.codes[cells.filled]
    if len(filled) < max(8, len(cells) / 2) or has_fractions(cells):
        return False
    return len(np.unique(filled)) >= 0.98 * len(filled)
