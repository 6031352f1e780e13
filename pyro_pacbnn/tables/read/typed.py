"""Parquet files and DataFrames, whose columns carry their own types."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import is_numeric, parse_columns, tidy
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.wording import first_line, shown

if TYPE_CHECKING:
    import pandas as pd


def read_parquet(path: Path, options: ReadOptions, in_parts: bool) -> Iterator[Table]:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            about, first = file.metadata, 1
            if about.num_rows == 0:
                raise DataError("The file has no rows.")
            if not in_parts:
                limits.check_table(about.num_rows, about.num_columns)
                sizes = (about.row_group(i).total_byte_size for i in range(about.num_row_groups))
                limits.check_bytes(path, sum(sizes), " unpacked")
            size = limits.rows_in_a_part(about.num_columns)
            for part in file.iter_batches(size) if in_parts else [file.read()]:
                part.validate(full=True)
                yield _table(part.schema.names, part.columns, first + np.arange(len(part)), options)
                first += len(part)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{path.name} is damaged or not a Parquet file ({first_line(error)}). Export it again."
        ) from error


def frame_table(frame: "pd.DataFrame", options: ReadOptions) -> Table:
    """Messages count its rows from 0, as `iloc` does."""
    columns = [_arrow(column) for _, column in frame.items()]
    return _table([*map(str, frame.columns)], columns, np.arange(len(frame)), options)


def _arrow(column: "pd.Series") -> pa.Array:
    if column.dtype == "category":
        return _arrow(column.astype(object).infer_objects()).dictionary_encode()
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    elif column.dtype.kind == "c":
        raise DataError(f"Complex data not supported: column {shown(column.name)} has some.")
    elif column.dtype.kind not in "iufM":
        column = column.astype("string")
    values = column.sparse.to_dense() if hasattr(column, "sparse") else column
    return pa.array(values, from_pandas=True)


def _table(
    names: list[str], columns: list[pa.Array], lines: np.ndarray, options: ReadOptions
) -> Table:
    kept_names, kept, notes = [], [], []
    for name, column in zip(names, columns, strict=True):
        try:
            (column[:1] if is_numeric(column.type) else column).cast(pa.large_string())
        except pa.ArrowException:
            notes.append(f"Left out column {shown(name)}: its type is {shown(column.type)}.")
            continue
        kept_names.append(tidy(name))
        kept.append(column)
    parsed = parse_columns(kept_names, kept, lines, "row", options)
    return Table(tuple(parsed), lines, len(lines), tuple(notes))
