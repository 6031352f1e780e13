"""CSV output in which text stays text when a spreadsheet opens it."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from pyro_pacbnn._files import write_text

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r\n]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# A spreadsheet set to another delimiter starts a new cell in the middle of the text.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=[-+=@])")


def _defused(value: object) -> object:
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    return "'" * bool(_FORMULA.match(value)) + _INNER_FORMULA.sub("'", value)


def csv_text(frame: "pd.DataFrame") -> str:
    """The frame as CSV, without its index. Text that would run as a formula gets a leading '."""
    safe = frame.rename(columns=_defused)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            safe.isetitem(position, frame.iloc[:, position].astype(object).map(_defused))
    return safe.to_csv(index=False, lineterminator="\n")


def write_csv(path: str | Path, frame: "pd.DataFrame") -> None:
    """Write `csv_text(frame)` atomically, with the mark by which Excel recognises UTF-8."""
    write_text(path, "\ufeff" + csv_text(frame))
