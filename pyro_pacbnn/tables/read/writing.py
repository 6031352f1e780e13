"""CSV output in which text stays text when a spreadsheet opens it."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pyro_pacbnn._files import atomic_path

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"\s*[-+=@\uff0b\uff0d\uff1d\uff20]|[\t\r\n]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# A spreadsheet set to another delimiter starts a new cell in the middle of the text.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=[-+=@])")


def _defused(value: object) -> object:
    if not isinstance(value, str) or _NUMBER.fullmatch(value):
        return value
    safe = _INNER_FORMULA.sub("'", value)
    return f"'{safe}" if _FORMULA.match(value) else safe


def csv_text(frame: "pd.DataFrame", header: bool = True) -> str:
    """The frame as CSV, without its index. Text that would run as a formula gets a leading '."""
    safe = frame.rename(columns=_defused)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            safe.isetitem(position, frame.iloc[:, position].astype(object).map(_defused))
    return safe.to_csv(index=False, header=header, lineterminator="\n")


def csv_parts(frames: Iterable["pd.DataFrame"]) -> Iterator[str]:
    """The CSV text of each frame in turn. Only the first has a header."""
    return (csv_text(frame, header=index == 0) for index, frame in enumerate(frames))


def write_csv(path: str | Path, frame: "pd.DataFrame") -> None:
    """Write `csv_text(frame)` atomically, with the mark by which Excel recognises UTF-8."""
    write_csv_parts(path, [frame])


def write_csv_parts(path: str | Path, frames: Iterable["pd.DataFrame"]) -> None:
    """`write_csv` for a table that comes in parts, of which one is held at a time."""
    with (
        atomic_path(path) as temporary,
        temporary.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        file.writelines(csv_parts(frames))
