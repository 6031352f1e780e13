"""Excel workbooks."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import name_key
from pyro_pacbnn.tables.read.layout import HEAD, Row, build_tables, holds_name, is_blank
from pyro_pacbnn.tables.read.numerals import cell_text
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import first_line, listed, shown

if TYPE_CHECKING:
    from openpyxl.worksheet.worksheet import Worksheet


def read_excel(path: Path, wanted: Collection[str], options: ReadOptions) -> Table:
    """The table on the sheet that the options name, or on the one that has the `wanted` names."""
    import openpyxl

    try:
        limits.check_unpacked(path)
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles that it skips.
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
                sheet = _choose_sheet(book.worksheets, wanted, options.sheet)
                rows = _rows(sheet, options.decimal)
                (table,) = build_tables(rows, wanted, options, None, in_parts=False)
                notes = [f"Read sheet {shown(sheet.title)}."] if len(book.worksheets) > 1 else []
    except DataError:
        raise
    except Exception as error:  # A damaged workbook fails in zipfile, XML or openpyxl, in any way.
        raise DataError(
            f"{path.name} is damaged or not an Excel workbook ({first_line(error)}). "
            "Save it again as .xlsx or CSV."
        ) from error
    return replace(table, notes=(*notes, *table.notes))


def _choose_sheet(
    sheets: "list[Worksheet]", wanted: Collection[str], given: str | None
) -> "Worksheet":
    if given is not None:
        for sheet in sheets:
            if name_key(sheet.title) == name_key(given):
                return sheet
        titles = listed([sheet.title for sheet in sheets])
        raise DataError(
            f"There is no sheet {shown(given)}. Pass {setting('sheet')} with one of {titles}."
        )
    heads = {sheet: [fields for _, fields in islice(_rows(sheet), HEAD)] for sheet in sheets}
    filled = [sheet for sheet in sheets if not all(map(is_blank, heads[sheet]))]
    fitting = [s for s in filled if any(holds_name(fields, wanted) for fields in heads[s])]
    candidates = fitting or filled or sheets[:1]
    if len(candidates) > 1:
        titles = listed([sheet.title for sheet in candidates])
        raise DataError(
            f"Several sheets could hold the data. Pass {setting('sheet')} with one of {titles}."
        )
    return candidates[0]


def _rows(sheet: "Worksheet", decimal: str | None = None) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the table.
    for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        yield line, [cell_text(value, decimal) for value in values]
