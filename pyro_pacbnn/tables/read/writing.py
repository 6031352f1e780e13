"""Tables as files: CSV in which text stays text when a spreadsheet opens it, and Parquet."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from pyro_pacbnn._files import atomic_path

if TYPE_CHECKING:
    import pandas as pd

_SIGN = r"[-+=@\uff0b\uff0d\uff1d\uff20]"
# Signs alone, as in the classes + and -, give a spreadsheet nothing to work on.
_ONLY_SIGNS = re.compile(r"[-+=@/ \uff0b\uff0d\uff1d\uff20]*")
_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+| ?%)?")
_FORMULA = re.compile(rf"\s*{_SIGN}|[\t\r\n]")
# A spreadsheet set to another delimiter starts a new cell in the middle of the text.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=[-+=@])")


def defused(value: object) -> object:
    """The value, with a ' before whatever a spreadsheet would run as a formula."""
    if not isinstance(value, str) or _NUMBER.fullmatch(value) or _ONLY_SIGNS.fullmatch(value):
        return value
    safe = _INNER_FORMULA.sub("'", value)
    return f"'{safe}" if _FORMULA.match(value) else safe


def csv_text(frame: "pd.DataFrame", header: bool = True) -> str:
    """The frame as CSV, without its index. Text that would run as a formula gets a leading '."""
    safe = frame.rename(columns=defused)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biuf":
            safe.isetitem(position, frame.iloc[:, position].astype(object).map(defused))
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


def write_parts(path: Path, frames: Iterable["pd.DataFrame"]) -> None:
    """Write a table that comes in parts, as Parquet if the name says so and otherwise as CSV."""
    if not is_parquet(path):
        write_csv_parts(path, frames)
        return
    import pyarrow.parquet as pq

    parts = (pa.Table.from_pandas(frame, preserve_index=False) for frame in frames)
    first = next(parts)
    with atomic_path(path) as temporary, pq.ParquetWriter(temporary, first.schema) as file:
        for part in chain([first], parts):
            file.write_table(part.cast(first.schema))


def is_parquet(path: str | Path | None) -> bool:
    return path is not None and Path(path).suffix.lower() == ".parquet"


def notes_on_escapes(classes: Iterable[str], path: str | Path | None) -> list[str]:
    """A sentence, if some of the classes are not written as they are."""
    escaped = [name for name in classes if defused(name) != name]
    if not escaped or is_parquet(path):
        return []
    return [
        f"A spreadsheet would run the class {escaped[0]!r} as a formula, so it is written as "
        f"{defused(escaped[0])!r}. A .parquet file holds it as it is."
    ]
