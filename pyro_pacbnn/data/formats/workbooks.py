"""Excel workbooks and Parquet files, whose cells carry their own types."""

import re
import warnings
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from pyro_pacbnn.data.formats import limits
from pyro_pacbnn.data.formats.cells import name_key, parse_columns, tidy
from pyro_pacbnn.data.formats.layout import HEAD, Row, build_table, holds_name, is_blank
from pyro_pacbnn.data.formats.numerals import LIKE_THOUSANDS, unambiguous
from pyro_pacbnn.data.formats.options import ReadOptions
from pyro_pacbnn.data.formats.table import Table
from pyro_pacbnn.data.formats.wording import first_line, listed, shown
from pyro_pacbnn.errors import DataError


def read_excel(path: Path, wanted: Collection[str], options: ReadOptions) -> Table:
    import openpyxl

    try:
        limits.check_unpacked(path)
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles that it skips
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                sheet = _choose_sheet(book.worksheets, wanted, options.sheet)
                table = build_table(_rows(sheet, options.decimal), wanted, options, None)
                notes = [f"Read sheet {shown(sheet.title)}."] if len(book.worksheets) > 1 else []
    except DataError:
        raise
    except Exception as error:  # a damaged workbook fails in zipfile, XML or openpyxl, in any way
        raise DataError(
            f"{path.name} is damaged or not an Excel workbook ({first_line(error)}). "
            "Save it again as .xlsx or CSV."
        ) from error
    return replace(table, notes=(*notes, *table.notes))


def _choose_sheet(sheets: list[Any], wanted: Collection[str], given: str | None) -> Any:
    if given is not None:
        for sheet in sheets:
            if name_key(sheet.title) == name_key(given):
                return sheet
        titles = listed([sheet.title for sheet in sheets])
        raise DataError(f"There is no sheet {shown(given)}. Pass --sheet with one of {titles}.")
    heads = {sheet: [fields for _, fields in islice(_rows(sheet), HEAD)] for sheet in sheets}
    filled = [sheet for sheet in sheets if not all(map(is_blank, heads[sheet]))]
    fitting = [s for s in filled if any(holds_name(fields, wanted) for fields in heads[s])]
    candidates = fitting or filled or sheets[:1]
    if len(candidates) > 1:
        titles = listed([sheet.title for sheet in candidates])
        raise DataError(f"Several sheets could hold the data. Pass --sheet with one of {titles}.")
    return candidates[0]


def _rows(sheet: Any, decimal: str | None = None) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs write a wrong size, which would cut the table
    for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        yield line, [_text(value, decimal) for value in values]


def _text(value: object, decimal: str | None) -> str:
    if isinstance(value, float):  # as in `unambiguous`
        return re.sub(LIKE_THOUSANDS, r"\g<0>0", repr(value)).replace(".", decimal or ".")
    return "" if value is None else str(value)


def read_parquet(path: Path, options: ReadOptions) -> Table:
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            about = file.metadata
            limits.check_table(about.num_rows, about.num_columns)
            sizes = (about.row_group(i).total_byte_size for i in range(about.num_row_groups))
            limits.check_bytes(path, sum(sizes), " unpacked")
            stored = file.read()
        stored.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise DataError(
            f"{path.name} is damaged or not a Parquet file ({first_line(error)}). Export it again."
        ) from error
    if stored.num_rows == 0:
        raise DataError("The file has no rows.")
    names, columns, notes = [], [], []
    for name, column in zip(stored.column_names, stored.columns, strict=True):
        try:
            texts = column.cast(pa.large_string()).combine_chunks()
        except pa.ArrowException:
            notes.append(f"Left out column {shown(name)}: its type is {shown(column.type)}.")
            continue
        is_number = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
        names.append(tidy(name))
        columns.append(unambiguous(texts, options.decimal) if is_number else texts)
    lines = np.arange(1, stored.num_rows + 1)
    parsed = parse_columns(names, columns, lines, "row", options)
    return Table(tuple(parsed), lines, len(lines), tuple(notes))
