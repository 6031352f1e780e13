"""A table's columns as the inputs of a network."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.column_types import (
    Column,
    LeftOut,
    fit_column,
    refuse_a_possible_row_number,
)
from pyro_pacbnn.tables.encode.columns import (
    CategoryColumn,
    NumberColumn,
    knots,
    moments_of_the_bulk,
)
from pyro_pacbnn.tables.encode.declining import Declined
from pyro_pacbnn.tables.encode.features import TextColumn
from pyro_pacbnn.tables.encode.spellings import doubtful_matches
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table, nearest
from pyro_pacbnn.vocabulary import is_offered, setting
from pyro_pacbnn.wording import counted, listed, shown

# The table network divides each column of numbers into bins, and embeds wide categories.
MOST_BINS = 128
MOST_BINS_IN_ALL = 768
ROWS_IN_BIN = 32
MOST_ONE_HOT = 64


@dataclass(frozen=True)
class TableInputs:
    """The columns that a model takes, in the order of its inputs. Columns of text come last.

    Attributes:
        identifiers: Columns that were left out as naming the rows. Predictions repeat them.
        missing: The further spellings of a missing value that training had.
        not_missing: The spellings that training took as real values.
        merge_labels: Whether the user said that spellings such as AA and Aa are one category.
        edition: That of the reading rules in training. The first leaves no row unanswered.
    """

    columns: tuple[Column | TextColumn, ...]
    identifiers: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    merge_labels: bool = False
    edition: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(column.width for column in self.columns),)

    @property
    def required(self) -> list[str]:
        """The columns in which training had no missing value."""
        return [column.name for column in self.columns if column.is_complete]

    def with_spellings(self, options: ReadOptions) -> ReadOptions:
        """The options, with the spellings of missing and the reading rules that training had."""
        return replace(
            options,
            missing=(*self.missing, *options.missing),
            not_missing=(*self.not_missing, *options.not_missing),
            edition=self.edition,
        )

    def match(self, table: Table) -> list[Cells]:
        """The table's column for each of the model's."""
        names = {column.name for column in self.columns}

        def lacks(name: str) -> bool:
            # "x" must not stand in for "X" where the model has both.
            return not any(c.name == name or c.name not in names for c in table.named(name))

        absent = [column.name for column in self.columns if lacks(column.name)]
        if not absent:
            return [table.find(column.name) for column in self.columns]
        if len(absent) == len(names):
            hint = table.suggestion(absent[0])
        else:
            spare = [name for name in table.names if name not in names]
            hint = nearest(absent[0], spare) or (
                "Empty cells will do for a prediction, but may leave its row unanswered."
            )
        holder = "file" if is_offered("header") else "table"
        raise DataError(
            f"The {holder} lacks {counted(len(absent), 'column')} that the model needs: "
            f"{listed(absent)}. {hint}"
        )

    def check_size(self, rows: int) -> None:
        """Refuse a table that would be too large once it is encoded."""
        widest = max(self.columns, key=lambda column: column.width)
        way_out = (
            f"The widest column gives {widest.width:,} of them: pass "
            f"{setting('drop', widest.name)}, or use fewer rows."
        )
        limits.check_encoded(rows, self.shape[0], way_out)

    def encode(self, source: Source) -> tuple[np.ndarray, list[str], Declined]:
        """Every row's inputs, notes on what was filled in or unseen, and the rows to decline."""
        if not isinstance(source.inputs, Table):
            names = listed([column.name for column in self.columns])
            raise DataError(f"The model takes a table with the columns {names}. Give it one.")
        self.check_size(len(source))
        x = np.zeros((len(source), *self.shape), np.float32)
        notes = []
        gaps = {}
        declined = Declined.none_of(len(source))
        start = 0
        for column, cells in zip(self.columns, self.match(source.inputs), strict=True):
            out = x[:, start : start + column.width]
            start += column.width
            if isinstance(column, CategoryColumn):
                cells, codes = column.read(cells)
                notes += column.fill(out, cells, codes)
                declined.for_a_gap(column.name, cells.missing & column.is_complete)
                if not self.merge_labels:
                    doubtful = doubtful_matches(column.labels, cells, codes)
                    declined.for_a_spelling(column.name, doubtful)
            elif isinstance(column, TextColumn):
                column.fill(out, source)
                declined.for_a_gap(column.name, cells.missing & column.is_complete)
            else:
                values = column.read(cells, source.options, training=source.target is not None)
                column.fill(out, values)
                notes += column.compare_units(cells, values)
                declined.for_a_gap(column.name, np.isnan(values) & column.is_complete)
                if np.isnan(values).any():
                    gaps[column.name] = int(np.isnan(values).sum())
        if gaps:
            total = counted(sum(gaps.values()), "missing value")
            notes.append(f"Filled {total} with the column's mean, in {listed(list(gaps))}.")
        return x, notes, declined


def fit_table(source: Source, rows: np.ndarray, embedded: bool) -> tuple[TableInputs, list[str]]:
    """The encoding of each column, fitted on `rows`, and notes on what was decided."""
    table = source.inputs
    options = source.options
    assert isinstance(table, Table) and source.target is not None
    asked = columns_by_option(table, options, source.target.name)
    columns: list[Column] = []
    left_out: dict[LeftOut, list[str]] = defaultdict(list)
    for name in dict.fromkeys(table.names):
        if name == source.target.name or asked.get(name) == "text":
            continue
        found = fit_column(table, name, rows, asked.get(name), options)
        if isinstance(found, LeftOut):
            left_out[found].append(name)
            continue
        if isinstance(found, NumberColumn) and name not in asked and not options.is_first_edition:
            refuse_a_possible_row_number(table.find(name), source.target)
        columns.append(found)
    notes = [why.note(names) for why, names in left_out.items()]
    texts = [TextColumn.fit(name, source, rows) for name in asked if asked[name] == "text"]
    if not columns and not texts:
        if not notes and is_offered("delimiter"):
            notes = [f"If the file has more columns, pass {setting('delimiter')}."]
        raise DataError(" ".join(["No column is left to predict from.", *notes]))
    notes += _notes_on_types(columns)
    if embedded:
        numbers = sum(isinstance(column, NumberColumn) for column in columns)
        bins = min(MOST_BINS, MOST_BINS_IN_ALL // max(numbers, 1), len(rows) // ROWS_IN_BIN)
        columns = [_embedded(c, table.find(c.name), rows, bins, options) for c in columns]
    identifiers = (*left_out[LeftOut.ROW_NUMBER], *left_out[LeftOut.FREE_TEXT])
    inputs = TableInputs(
        columns=(*columns, *texts),
        identifiers=identifiers,
        missing=options.missing,
        not_missing=options.not_missing,
        merge_labels=options.merge_labels,
        edition=options.edition,
    )
    inputs.check_size(len(source))
    return inputs, notes


def columns_by_option(table: Table, options: ReadOptions, target: str) -> dict[str, str]:
    """The option that names each column."""
    asked: dict[str, str] = {}
    for option, name in _named_columns(table, options):
        if not table.named(name):
            raise DataError(f"{setting(option, name)} names no column. {table.suggestion(name)}")
        for cells in table.named(name):
            if cells.name == target:
                raise DataError(
                    f"{setting(option, name)} names the target. "
                    f"{setting('task')} says how to read that."
                )
            other = asked.setdefault(cells.name, option)
            if other != option:
                raise DataError(
                    f"{shown(name)} is in {setting(other)} and {setting(option)}. Keep one."
                )
    return asked


def _named_columns(table: Table, options: ReadOptions) -> Iterator[tuple[str, str]]:
    """Each option with each name in it. Commas divide names, unless a column has them."""
    for option in ("drop", "categorical", "numeric", "text"):
        for given in getattr(options, option):
            for name in [given] if table.named(given) else given.split(","):
                yield option, name


def _notes_on_types(columns: list[Column]) -> list[str]:
    numbers = [column for column in columns if isinstance(column, NumberColumn)]
    categories = [column.name for column in columns if isinstance(column, CategoryColumn)]
    durations = [column.name for column in numbers if column.kind == "durations"]
    dates = [column.name for column in numbers if column.dates]
    notes = []
    if categories:
        notes.append(f"Read as categories: {listed(categories, 30)}.")
    if durations:
        notes.append(f"Read as durations, in seconds: {listed(durations)}.")
    if dates:
        notes.append(f"Read as dates: {listed(dates)}.")
    return notes


def _embedded(
    column: Column, whole: Cells, rows: np.ndarray, bins: int, options: ReadOptions
) -> Column:
    """The column as the table network takes it."""
    if isinstance(column, CategoryColumn):
        return replace(column, indexed=column.width > MOST_ONE_HOT)
    values = column.read(whole, options, training=True)[rows]
    mean, scale = moments_of_the_bulk(values)
    return replace(column, mean=mean, scale=scale, knots=knots((values - mean) / scale, bins))
