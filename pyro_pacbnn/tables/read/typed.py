"""Parquet files and DataFrames, whose columns carry their own types."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import NAN_IN_PANDAS, Cells, is_numeric, parse_columns, tidy
from pyro_pacbnn.tables.read.durations import in_seconds
from pyro_pacbnn.tables.read.numerals import cell_text
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.wording import first_line, shown

if TYPE_CHECKING:
    import pandas as pd

# What pandas calls a column of Python objects that Parquet would store as values of one type.
_TYPED_OBJECTS = ("boolean", "integer", "floating", "mixed-integer-float", "decimal", "timedelta")


def read_parquet(path: Path, options: ReadOptions, in_parts: bool) -> Iterator[Table]:
    """The file as one table, or as several of bounded size."""
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            about = file.metadata
            if about.num_rows == 0:
                raise DataError("The file has no rows.")
            if in_parts:
                parts = file.iter_batches(limits.rows_in_a_part(about.num_columns))
            else:
                limits.check_table(about.num_rows, about.num_columns)
                sizes = (about.row_group(i).total_byte_size for i in range(about.num_row_groups))
                limits.check_bytes(path, sum(sizes), " unpacked")
                parts = [file.read()]
            first_row = 1
            for part in parts:
                part.validate(full=True)
                yield _parquet_table(part, first_row + np.arange(len(part)), options)
                first_row += len(part)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{path.name} is damaged or not a Parquet file ({first_line(error)}). Export it again."
        ) from error


def frame_table(frame: "pd.DataFrame", options: ReadOptions) -> Table:
    """A DataFrame as a table. Messages count its rows from 0, as `iloc` does."""
    series = [column for _, column in frame.items()]
    names = [tidy(str(name)) for name in frame.columns]
    arrays = [_to_arrow(column, options.decimal) for column in series]
    lines = np.arange(len(frame))
    parsed = parse_columns(names, arrays, lines, "row", options)
    return Table(tuple(map(_as_frame_cells, parsed, series)), lines, len(lines))


def array_as_frame(array: np.ndarray) -> "pd.DataFrame":
    """The DataFrame that gave this array of mixed cells, with each column in its own type again."""
    import pandas as pd

    return pd.DataFrame(array).infer_objects()


def _parquet_table(
    part: pa.Table | pa.RecordBatch, lines: np.ndarray, options: ReadOptions
) -> Table:
    fields = []
    columns = []
    notes = []
    for field, column in zip(part.schema, part.columns, strict=True):
        if _has_text_form(column):
            fields.append(field)
            columns.append(column)
        else:
            notes.append(f"Left out column {shown(field.name)}: its type is {shown(column.type)}.")
    parsed = parse_columns([tidy(field.name) for field in fields], columns, lines, "row", options)
    marked = [
        replace(cells, stored_type="periods") if _is_period(field) else cells
        for cells, field in zip(parsed, fields, strict=True)
    ]
    return Table(tuple(marked), lines, len(lines), tuple(notes))


def _has_text_form(column: pa.Array) -> bool:
    try:
        # Bytes can fail in any row, and numbers only by their type.
        (column[:1] if is_numeric(column.type) else column).cast(pa.large_string())
    except pa.ArrowException:
        return False
    return True


def _is_period(field: pa.Field) -> bool:
    """Arrow knows the type only once pandas has registered it. Until then it is metadata."""
    recorded = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return getattr(field.type, "extension_name", recorded) == "pandas.period"


def _to_arrow(column: "pd.Series", decimal: str | None) -> pa.Array:
    """The column with the type that Parquet would give it, and as text if that has no reader."""
    import pandas as pd

    if isinstance(column.dtype, pd.CategoricalDtype):
        categories = _to_arrow(pd.Series(column.cat.categories, name=column.name), decimal)
        codes = column.cat.codes.to_numpy()
        return categories.take(pa.array(codes, mask=codes < 0)).dictionary_encode()
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if column.dtype.kind == "c":
        raise DataError(f"Complex data not supported: column {shown(column.name)} has some.")
    if column.dtype.kind in "biufmM":
        return pa.array(column, from_pandas=True)
    if column.dtype == object:
        contents = pd.api.types.infer_dtype(column.dropna())
        if contents in _TYPED_OBJECTS:
            with suppress(pa.ArrowException, OverflowError, TypeError):  # Text holds any value.
                return pa.array(column, from_pandas=True)
        if contents.startswith("mixed"):
            column = column.map(lambda value: cell_text(value, decimal), na_action="ignore")
    return pa.array(column.astype("string"), from_pandas=True)


def _as_frame_cells(cells: Cells, column: "pd.Series") -> Cells:
    """The cells, with what only the DataFrame can tell about them."""
    cells = replace(cells.with_python_booleans(), from_frame=True)
    if cells.stored_type == "durations":
        cells = in_seconds(cells)
    if not column.isna().any():
        return cells
    is_blank = cells.stored_type is None and _nan_is_blank(column)
    return replace(cells, nan_meaning="blank" if is_blank else "blank or word")


def _nan_is_blank(column: "pd.Series") -> bool:
    """Whether the column shows that words like None were not turned into NaN.

    Empty texts beside NaN suggest that it was joined from tables that were read in both ways.
    """
    values = column.cat.categories if column.dtype == "category" else column
    texts = set(values.astype("string").dropna().unique())
    return "" not in texts and not NAN_IN_PANDAS.isdisjoint(texts)
