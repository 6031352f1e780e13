"""A table's columns as inputs: the type of each, and which to leave out."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.columns import (
    CategoryColumn,
    NumberColumn,
    knots,
    moments,
    moments_of_the_bulk,
    other_readings,
)
from pyro_pacbnn.tables.encode.features import TextColumn
from pyro_pacbnn.tables.encode.labels import Labels
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.dates import DATE, read_days
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import UNNAMED_INDEX, Table, nearest
from pyro_pacbnn.vocabulary import is_offered, setting
from pyro_pacbnn.wording import Caution, Placeholder, counted, listed, shown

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
MOST_BINS, MOST_BINS_IN_ALL, ROWS_IN_BIN, MOST_ONE_HOT = 128, 768, 32, 64

_VOID = "and the certificate does not hold."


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


@dataclass(frozen=True)
class TableInputs:
    """Any columns of text come last."""

    columns: tuple[Column | TextColumn, ...]
    identifiers: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(column.width for column in self.columns),)

    def with_spellings(self, options: ReadOptions) -> ReadOptions:
        """The options, with the spellings of missing that training had."""
        return replace(
            options,
            missing=(*self.missing, *options.missing),
            not_missing=(*self.not_missing, *options.not_missing),
        )

    def match(self, table: Table) -> list[Cells]:
        """The table's column for each of the model's."""
        names = {column.name for column in self.columns}

        def lacks(name: str) -> bool:  # "x" must not stand in for "X" where the model has both
            return not any(c.name == name or c.name not in names for c in table.named(name))

        if absent := [column.name for column in self.columns if lacks(column.name)]:
            spare = [name for name in table.names if name not in names]
            hint = table.suggestion(absent[0]) if len(absent) == len(names) else None
            holder = "file" if is_offered("header") else "table"
            raise DataError(
                f"The {holder} lacks {counted(len(absent), 'column')} that the model needs: "
                f"{listed(absent)}. "
                f"{hint or nearest(absent[0], spare) or 'Empty cells will do, if need be.'}"
            )
        return [table.find(column.name) for column in self.columns]

    def check_size(self, rows: int) -> None:
        widest = max(self.columns, key=lambda column: column.width)
        way_out = (
            f"The widest column gives {widest.width:,} of them: pass "
            f"{setting('drop', widest.name)}, or use fewer rows."
        )
        limits.check_encoded(rows, self.shape[0], way_out)

    def encode(self, source: Source) -> tuple[np.ndarray, list[str]]:
        if not isinstance(source.inputs, Table):
            names = listed([column.name for column in self.columns])
            raise DataError(f"The model takes a table with the columns {names}. Give it one.")
        self.check_size(len(source))
        x = np.zeros((len(source), *self.shape), np.float32)
        notes, gaps, start = [], {}, 0
        for column, cells in zip(self.columns, self.match(source.inputs), strict=True):
            out = x[:, start : start + column.width]
            start += column.width
            if isinstance(column, CategoryColumn):
                notes += column.fill(out, cells)
                continue
            if isinstance(column, TextColumn):
                column.fill(out, source)
                continue
            values = column.read(cells, source.options.date_order, source.target is not None)
            column.fill(out, values)
            notes += column.compare_units(cells, values)
            if count := int(np.isnan(values).sum()):
                gaps[column.name] = count
        if gaps:
            total = counted(sum(gaps.values()), "missing value")
            notes.append(f"Filled {total} with the column's mean, in {listed(list(gaps))}.")
        return x, notes


def fit_table(source: Source, rows: np.ndarray, embedded: bool) -> tuple[TableInputs, list[str]]:
    table, options = source.inputs, source.options
    assert isinstance(table, Table) and source.target is not None
    asked = columns_by_option(table, options, source.target.name)
    columns: list[Column] = []
    left_out: dict[LeftOut, list[str]] = defaultdict(list)
    for name in dict.fromkeys(table.names):
        if name == source.target.name or asked.get(name) == "text":
            continue
        found: Column | LeftOut = LeftOut.DROPPED
        if asked.get(name) != "drop":
            found = _fit_column(table.find(name), rows, asked.get(name), table, options)
        if isinstance(found, LeftOut):
            left_out[found].append(name)
        else:
            columns.append(found)
    notes = [why.note(names) for why, names in left_out.items()]
    texts = [TextColumn.fit(name, source, rows) for name in asked if asked[name] == "text"]
    if not columns and not texts:
        if not notes and is_offered("delimiter"):
            notes = [f"If the file has more columns, pass {setting('delimiter')}."]
        raise DataError(" ".join(["No column is left to predict from.", *notes]))
    if categories := [c.name for c in columns if isinstance(c, CategoryColumn)]:
        notes.append(f"Read as categories: {listed(categories, 30)}.")
    if dates := [c.name for c in columns if isinstance(c, NumberColumn) and c.dates]:
        series = "If the rows form a time series they are not independent"
        notes.append(Caution(f"Read as dates: {listed(dates)}. {series}, {_VOID}"))
    if ids := [column.name for column in columns if is_like_an_id(table.find(column.name))]:
        kept = f"Kept {listed(ids)} as input ({setting('drop')} leaves it out)"
        subjects = "If it names subjects with several rows each, the rows are not independent"
        notes.append(Caution(f"{kept}. {subjects}, {_VOID}"))
    if embedded:
        numbers = sum(isinstance(column, NumberColumn) for column in columns)
        bins = min(MOST_BINS, MOST_BINS_IN_ALL // max(numbers, 1), len(rows) // ROWS_IN_BIN)
        columns = [_embedded(c, table.find(c.name), rows, bins, options) for c in columns]
    identifiers = (*left_out[LeftOut.ROW_NUMBER], *left_out[LeftOut.FREE_TEXT])
    inputs = TableInputs((*columns, *texts), identifiers, options.missing, options.not_missing)
    inputs.check_size(len(source))
    return inputs, notes


def _embedded(
    column: Column, whole: Cells, rows: np.ndarray, bins: int, options: ReadOptions
) -> Column:
    if isinstance(column, CategoryColumn):
        return replace(column, indexed=column.width > MOST_ONE_HOT)
    values = column.read(whole, options.date_order, training=True)[rows]
    mean, scale = moments_of_the_bulk(values)
    return replace(column, mean=mean, scale=scale, knots=knots((values - mean) / scale, bins))


def columns_by_option(table: Table, options: ReadOptions, target: str) -> dict[str, str]:
    """The option that names each column."""
    asked: dict[str, str] = {}
    for option in ("drop", "categorical", "numeric", "text"):
        for given in getattr(options, option):
            for name in [given] if table.named(given) else given.split(","):
                if not table.named(name):
                    raise DataError(
                        f"{setting(option, name)} names no column. {table.suggestion(name)}"
                    )
                for cells in table.named(name):
                    if cells.name == target:
                        raise DataError(
                            f"{setting(option, name)} names the target. "
                            f"{setting('task')} says how to read that."
                        )
                    if (other := asked.setdefault(cells.name, option)) != option:
                        raise DataError(
                            f"{shown(name)} is in {setting(other)} and {setting(option)}. Keep one."
                        )
    return asked


def _fit_column(
    whole: Cells, rows: np.ndarray, asked: str | None, table: Table, options: ReadOptions
) -> Column | LeftOut:
    """The column's encoding, or the reason to leave it out."""
    cells = whole.take(rows)
    name, filled = cells.name, cells.filled
    if asked is None and re.fullmatch(_INDEX_NAME, name):
        return LeftOut.ROW_NUMBER
    if asked is None and cells.is_category:
        asked = None if hardly_repeats(cells) else "categorical"
    dates = asked is None and 2 * (cells.matching(DATE) & filled).sum() > filled.sum()
    codes = asked is None and not dates and _holds_codes(cells)
    if asked == "categorical" or codes or not (asked or dates or holds_numbers(cells)):
        labels = Labels.fit(cells, exact=options.exact_labels)
        if asked is None and filled.any():
            if not codes:
                refuse_quantities(cells, other_readings(name))
            if hardly_repeats(cells):
                return LeftOut.FREE_TEXT
        return CategoryColumn(name, labels) if len(labels.keys) > 1 else LeftOut.CONSTANT
    if asked is None and IDENTIFIER_NAME.fullmatch(name) and _all_differ(cells):
        return LeftOut.ROW_NUMBER
    column = NumberColumn(name, 0.0, 1.0, lenient=asked == "numeric", dates=bool(dates))
    # The whole column is read for its faults and its notation, and nothing else.
    if dates:
        column = replace(column, date_order=read_days(whole, options.date_order)[1])
    else:
        column = replace(column, mark=whole.mark, percent=bool(whole.is_percent.any()))
    values = column.read(whole, options.date_order, training=True)[rows]
    present = values[~np.isnan(values)]
    if asked and len(present) == 0:
        raise DataError(f"{setting('numeric', name)}: the column has no numbers. Remove any units.")
    if asked is None and not dates and _all_differ(cells) and _counts_rows(present, table):
        return LeftOut.ROW_NUMBER  # in a file sorted by class, it would give the label away
    if len(present) == 0 or (len(present) == len(values) and np.ptp(present) == 0):
        return LeftOut.CONSTANT
    mean, scale = moments(values)
    return replace(column, mean=mean, scale=scale, flagged=len(present) < len(values))


def is_like_an_id(cells: Cells) -> bool:
    """A price index has such a name too, but it has fractions."""
    return bool(IDENTIFIER_NAME.fullmatch(cells.name)) and not _has_fractions(cells)


def _has_fractions(cells: Cells) -> bool:
    return bool((cells.numbers > np.floor(cells.numbers)).any())


def _holds_codes(cells: Cells) -> bool:
    """Whole numbers and codes such as "PC 17599", which a few slips among numbers are not."""
    texts = cells.strings(cells.filled & np.isnan(cells.numbers))
    codes = [text for text in texts if _CODE.fullmatch(text)]
    is_common = len({*codes}) >= 3 and 20 * len(codes) >= cells.filled.sum()
    return is_common and 2 * len(codes) > len(texts) and not _has_fractions(cells)


def holds_numbers(cells: Cells) -> bool:
    """Whether numbers are too common here for the column to be read as categories unasked."""
    numbers = cells.numbers[~np.isnan(cells.numbers)]
    return len(numbers) > 0 and (
        2 * len(numbers) >= cells.filled.sum() or len(np.unique(numbers)) > _MANY
    )


def hardly_repeats(cells: Cells) -> bool:
    texts = cells.strings(cells.filled)
    return len(texts) >= 10 and len(set(texts)) > 0.9 * len(texts)


def refuse_quantities(cells: Cells, other_ways: str) -> None:
    """Values like "12 kg" and "<5" are numbers, and must not pass as categories or names."""
    quantities = cells.matching(_QUANTITY) & cells.filled
    many = len(set(cells.strings(quantities))) > _MANY or hardly_repeats(cells)
    if (many or cells.doubt) and 2 * quantities.sum() > cells.filled.sum():
        raise DataError(
            cells.doubt
            or f"{cells.cite(quantities)} and more like it: numbers with a unit or sign. "
            f"Leave only the numbers in the cells.{other_ways}"
        )


def _counts_rows(values: np.ndarray, table: Table) -> bool:
    """Shuffled row numbers have no gaps, and those left after a deletion keep their order."""
    steps = np.diff(values)
    return bool(np.ptp(values) < table.rows_in_file or (steps > 0).all() or (steps < 0).all())


def _all_differ(cells: Cells) -> bool:
    """Whether most cells are filled, none has a fraction, and hardly any two are the same."""
    filled = cells.codes[cells.filled]
    if len(filled) < max(8, len(cells) / 2) or _has_fractions(cells):
        return False
    return len(np.unique(filled)) >= 0.98 * len(filled)
