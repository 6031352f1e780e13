"""Columns of a table that say whose a row is, or which group it belongs to."""

import re

import numpy as np

from pyro_pacbnn.data.files import Source
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.labels import Labels
from pyro_pacbnn.tables.encode.table_inputs import is_like_an_id
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution, shown

_SUBJECT_NAME = re.compile(
    r"(patient|subject|participant|person|user|customer|client|speaker|student|household)"
    r"[ _.#-]*(id|no|nr|nbr|num|number|code|name|key)?",
    re.IGNORECASE,
)
_FEWEST_SUBJECTS = 8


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


def group_names(cells: Cells, exact: bool) -> np.ndarray:
    """A name for each row, the same for the spellings that a category would merge."""
    labels = Labels.fit(cells, exact=exact)
    return np.array(labels.names, dtype=object)[labels.codes(cells)]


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
    labels = Labels.fit(cells, exact=False)
    return np.array(labels.keys, dtype=object)[labels.codes(cells)]


def subject_hints(source: Source) -> tuple[str, ...]:
    hints = []
    for cells in source.inputs.columns if isinstance(source.inputs, Table) else ():
        codes = cells.codes[cells.filled]
        name = cells.name
        is_named_so = is_like_an_id(cells) or _SUBJECT_NAME.fullmatch(name)
        is_target = source.target is not None and name == source.target.name
        if is_named_so and not is_target and _FEWEST_SUBJECTS <= len({*codes}) < len(codes):
            hints.append(
                f"{shown(name)} has {len({*codes}):,} values in {len(codes):,} rows. If it names "
                f"subjects, pass {setting('group', name)}: without it the certificate does not "
                "hold for new ones."
            )
    return tuple(map(Caution, hints))
