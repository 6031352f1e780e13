"""What a network's estimator is given, in the form in which the workflow gets a file."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.certificates.row_structure import RowStructure
from pyro_pacbnn.data.related.copies import keys_of_user_rows
from pyro_pacbnn.data.subjects import require_aligned, subjects_column
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.tables.encode.columns import checked_numbers
from pyro_pacbnn.tables.encode.target_cells import in_unit, unit_of
from pyro_pacbnn.tables.encode.targets import unit_note
from pyro_pacbnn.tables.read.cells import Cells, label_cells, name_key
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.totals import find_total
from pyro_pacbnn.tables.read.typed import frame_table
from pyro_pacbnn.workflow.claims import LISTED, grouping_columns
from pyro_pacbnn.workflow.related_rows import COPIES

SUBJECTS = "(groups)"


def target_name(y: Any) -> str:
    return str(getattr(y, "name", None) or getattr(y, "columns", ["target"])[0])


def refuse_the_target(X: Any, name: str, y: np.ndarray) -> None:
    """A model that reads its target is right about every row, and of no use."""
    if isinstance(X, pd.DataFrame):
        alike = (column for n, column in X.items() if name_key(str(n)) == name_key(name))
        if any(np.array_equal(np.asarray(column), y) for column in alike):
            raise DataError(f"X holds the target {name!r}. Leave that column out of it.")


def in_stated_unit(y: Any, date_order: str | None) -> tuple[Any, str]:
    """Durations as seconds and dates as days, with a sentence that says so. Other targets stay."""
    values = np.asarray(y)
    if values.dtype.kind not in "mMOU" or values.shape[1:] not in ((), (1,)) or not values.ndim:
        return y, ""
    column = y.iloc[:, 0] if isinstance(y, pd.DataFrame) else y
    if not isinstance(column, pd.Series):
        column = pd.Series(values.reshape(-1)).infer_objects()
    cells = as_cells(target_name(y), column, len(column), ReadOptions())
    unit = unit_of(cells)
    if unit is None:
        return y, ""
    cells = in_unit(cells, unit, date_order)
    numbers = checked_numbers(cells)
    if isinstance(y, pd.DataFrame | pd.Series):
        return pd.Series(numbers, index=y.index, name=column.name), unit_note(cells)
    return numbers, unit_note(cells)


def refuse_totals(X: Any, y: Any) -> None:
    """A file's row of totals is skipped. Here that would leave the user's rows out of step."""
    if not isinstance(X, pd.DataFrame | np.ndarray) or X.ndim != 2:
        return
    targets = np.asarray(y)
    columns = [column for _, column in pd.DataFrame(X).infer_objects().items()]
    if targets.shape[:1] == (len(X),) and targets.size == len(X):
        columns.append(pd.Series(targets.reshape(-1)).infer_objects())
    numbers = (c.to_numpy(float, na_value=np.nan) for c in columns if c.dtype.kind in "iuf")
    total = find_total(numbers, len(X))
    if total is not None:
        raise DataError(
            f"Row {total.row} (counted from 0) holds the sums of other rows, so it is a total and "
            "no example. Leave it, and any subtotals and averages, out of X and y."
        )


def target_cells(name: str, y: np.ndarray, classes: np.ndarray | None) -> Cells:
    """Each class by the text of its label. A regression has no classes."""
    if classes is None:
        return as_cells(name, pd.Series(y), len(y), ReadOptions())
    codes = pd.Index(classes).get_indexer(y)
    return label_cells(name, [str(label) for label in classes.tolist()], codes)


def with_inputs(source: Source, frame: pd.DataFrame, y: np.ndarray, has_names: bool) -> Source:
    """The source with this table as its inputs."""
    options = source.options
    if not has_names:  # It has none to tell a row number by.
        asked = (*options.categorical, *options.drop)
        numbers = frame.dropna(axis=1, how="all").select_dtypes(["number", "bool"])
        options = replace(options, numeric=tuple(n for n in numbers if n not in asked))
    table = frame_table(frame, options)
    target = source.target
    assert target is not None
    if table.named(target.name):
        refuse_the_target(frame, target.name, y)
        target = replace(target, name=f"{target.name} (target)")
    return replace(source, inputs=table, target=target, options=options, notes=table.notes)


def as_cells(name: str, values: Any, rows: int, options: ReadOptions) -> Cells:
    if np.ndim(values) != 1 or len(values) != rows:
        raise DataError(f"{name} needs one entry for each of the {rows:,} rows of X.")
    column = values if isinstance(values, pd.Series) else pd.Series(list(values))
    return frame_table(column.to_frame(name), options).columns[0]


def with_subjects(source: Source, groups: Any, given: tuple[Any, Any]) -> Source:
    """`groups` has an entry for each row of the inputs and targets that were `given`."""
    require_aligned(groups, given, "groups")
    subjects = as_cells("groups", groups, len(source), source.options)
    return replace(source, beside=source.beside | {SUBJECTS: subjects})


def with_groupings(
    source: Source, X: Any, claims: list[Any]
) -> tuple[Source, tuple[str | ClaimSpec, ...]]:
    """Each grouping becomes a column beside the inputs, which its claims then name."""
    asked: list[str | ClaimSpec] = []
    given: dict[str, Any] = {}
    for claim in claims:
        if isinstance(claim, str):
            groupings = {name: name for name in grouping_columns([claim])}
        elif claim.grouping is None:
            groupings = {}
        else:
            title = claim.grouping.title
            column = subjects_column(claim.grouping.by, X)
            groupings = {column or LISTED + title: column or claim.grouping.by}
            claim = claim.grouped_by(column or LISTED + title, title)
        for name, by in groupings.items():
            if name in source.beside or not _are_equal(given.setdefault(name, by), by):
                title = name.removeprefix(LISTED)
                raise CertificateError(f"two groupings are called {title!r}: give one a name")
        asked.append(claim)
    beside = dict(source.beside)
    for name, by in given.items():
        values = _values(by, X, source.options)
        is_read = isinstance(values, Cells)
        beside[name] = (
            values
            if is_read
            else as_cells(name.removeprefix(LISTED), values, len(source), source.options)
        )
    return replace(source, beside=beside), tuple(asked)


def _are_equal(first: Any, second: Any) -> bool:
    """As texts, so that gaps are equal too."""
    return first is second or np.array_equal(np.asarray(first, str), np.asarray(second, str))


def _values(by: Any, X: Any, options: ReadOptions) -> Any:
    if not isinstance(by, str):
        require_aligned(by, (X, None), "by")
        return by
    if not isinstance(X, pd.DataFrame):
        raise DataError(f"X has no column {by!r}: give the claim's by an entry for each row.")
    alike = [name for name in X if name_key(str(name)) == name_key(by)]
    return frame_table(X[alike] if alike else X[:1], options).find(by)


def with_times_and_copies(source: Source, rows: RowStructure, X: Any, y: np.ndarray) -> Source:
    """What the split needs to know before there is a table, as columns beside the inputs."""
    columns = {}
    if isinstance(rows.time, pd.Series):
        columns[str(rows.time.name)] = rows.time
    if rows.distinct:
        keys = pd.DataFrame(
            {"row": keys_of_user_rows(X, y), **{n: c.to_numpy() for n, c in columns.items()}}
        )
        columns[COPIES] = pd.util.hash_pandas_object(keys, index=False)
    beside = {n: as_cells(n, values, len(y), source.options) for n, values in columns.items()}
    return replace(source, beside=source.beside | beside)
