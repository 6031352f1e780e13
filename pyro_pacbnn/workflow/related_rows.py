"""The check for related rows, and the removal of copies, for a run's data."""

from collections.abc import Collection
from dataclasses import replace
from typing import Protocol

import numpy as np

from pyro_pacbnn.data.related.check import require_unrelated
from pyro_pacbnn.data.related.copies import first_of_each, keys_of_cells, keys_of_user_rows
from pyro_pacbnn.data.related.of_splits import rows_to_check
from pyro_pacbnn.data.related.sample import Sample
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.tables.encode.table_inputs import columns_by_option
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.workflow.embedding import item_key

COPIES = "(copies)"  # A column beside the inputs, which has one value for equal rows.


class Declared(Protocol):
    """The settings that name a column of subjects or of times."""

    @property
    def group(self) -> str | None: ...

    @property
    def time(self) -> str | None: ...


def distinct_rows(opened: object, declared: Declared) -> np.ndarray:
    """The position of the first of each set of rows with equal inputs and targets."""
    if not isinstance(opened, Source):
        raise UsageError(f"{setting('distinct')} applies to files, not to a named set.")
    assert opened.target is not None
    inputs = opened.inputs
    if COPIES in opened.beside:
        return first_of_each(opened.beside[COPIES].codes)
    if isinstance(inputs, Table):
        # Equal readings at different times are separate observations.
        ignored = _dropped(opened) | _named(opened, [declared.group])
        compared = (c for c in _without_the_target(opened).columns if c.name not in ignored)
        return first_of_each(keys_of_cells(compared, opened.target))
    if isinstance(inputs, tuple):
        inputs = np.array([item_key(image).hex() for image in inputs])
    return first_of_each(keys_of_user_rows(inputs, opened.target.codes))


def note_on_copies(copies: int, rows: int) -> str:
    return f"Kept one of each set of equal rows, and dropped {copies:,} of {rows:,}."


def without_declared_columns(source: Source, declared: Declared) -> Source:
    """A subject's id says nothing about a new subject, nor a time about a later one."""
    table = source.inputs
    if not isinstance(table, Table):
        return source
    # One that is dropped as well must stay, for that option to find it.
    names = _named(source, [declared.group, declared.time]) - _dropped(source)
    kept = tuple(cells for cells in table.columns if cells.name not in names)
    return replace(source, inputs=replace(table, columns=kept))


def require_unrelated_table(
    source: Source, declared: Declared, split: Split, positions: np.ndarray, is_regression: bool
) -> None:
    """Every column is a suspect, also one that is no input.

    Args:
        source: A table with its targets.
        declared: The columns that are known to relate its rows.
        split: Some of its rows, or all.
        positions: Where each of the split's rows is in the table.
        is_regression: Whether the targets are quantities.
    """
    table = _without_the_target(source)
    target = source.target
    assert target is not None

    def targets(rows: np.ndarray) -> np.ndarray:
        cells = target.take(rows)
        return cells.numbers if is_regression else np.array(cells.strings(), dtype=object)

    unused = _dropped(source) | _named(source, [declared.group, declared.time])
    rows = positions[in_order(split, positions)]
    sample = Sample.of(table, targets, rows, is_regression=is_regression, unused=unused)
    require_unrelated(sample, is_in_time_order=split.timeline is not None)


def in_order(split: Split, positions: np.ndarray) -> np.ndarray:
    """The split's rows to check. Setting test rows aside has shuffled the others."""
    rows = rows_to_check(split)
    return rows[positions[rows].argsort()] if split.timeline is None else rows


def _without_the_target(source: Source) -> Table:
    table = source.inputs
    assert isinstance(table, Table) and source.target is not None
    return replace(table, columns=tuple(c for c in table.columns if c.name != source.target.name))


def _dropped(source: Source) -> set[str]:
    assert isinstance(source.inputs, Table) and source.target is not None
    dropping = replace(source.options, categorical=(), numeric=(), text=())
    return set(columns_by_option(source.inputs, dropping, source.target.name))


def _named(source: Source, names: Collection[str | None]) -> set[str]:
    """The table's own spelling of those that are its columns."""
    assert isinstance(source.inputs, Table)
    return {c.name for name in names if name is not None for c in source.inputs.named(name)}
