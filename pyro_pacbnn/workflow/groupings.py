"""Columns of a table that say whose a row is, when it was, or which group it belongs to."""

import numpy as np

from pyro_pacbnn.data.files import Source
from pyro_pacbnn.data.subjects import subject_keys
from pyro_pacbnn.data.timeline import ROW_ORDER, Times
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.vocabulary import setting


def column(opened: object, name: str, option: str) -> Cells:
    if isinstance(opened, Source) and name in opened.beside:
        return opened.beside[name]
    if not isinstance(opened, Source) or not isinstance(opened.inputs, Table):
        raise DataError(
            f"{setting(option)} names a column, and this data is not a table in a file."
        )
    try:
        return opened.inputs.find(name)
    except DataError as error:
        raise DataError(f"{setting(option)}: {error}") from None


def subjects(opened: object, name: str) -> np.ndarray:
    """Spellings always merge: two names for one subject would make the certificate wrong."""
    cells = column(opened, name, "group")
    if isinstance(opened, Source) and opened.target and cells.name == opened.target.name:
        raise DataError(
            f"{setting('group')} names the target. It is for the column of the subjects' ids."
        )
    if not cells.filled.all():
        raise DataError(
            f"{cells.cite(~cells.filled)}. With {setting('group')} every row needs a subject."
        )
    _, rows, codes = np.unique(cells.codes, return_index=True, return_inverse=True)
    return subject_keys(cells.strings(rows), cells.numbers[rows])[codes]


def times(opened: object, name: str) -> Times:
    """`name` is that of a column, or `ROW_ORDER`."""
    table = opened.inputs if isinstance(opened, Source) else None
    is_a_column = isinstance(table, Table) and bool(table.named(name))
    if isinstance(opened, Source) and name == ROW_ORDER and not is_a_column:
        return Times.of_row_order(len(opened))
    cells = column(opened, name, "time")
    assert isinstance(opened, Source)
    if opened.target and cells.name == opened.target.name:
        raise DataError(f"{setting('time')} names the target. It is for the column of the times.")
    return Times.of_cells(cells, opened.options.date_order)
