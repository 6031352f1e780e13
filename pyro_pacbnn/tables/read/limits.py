"""Limits on size. They are checked before the memory is taken, so a refusal is quick."""

import zipfile
from pathlib import Path

from pyro_pacbnn.errors import DataError

MIN_ROWS = 20
MAX_BYTES = 2 * 10**9
MAX_CELLS = 100_000_000
MAX_COLUMNS = 50_000
MAX_WIDTH = 1_000_000
MAX_VALUES = 1_000_000_000
MAX_CLASSES = 10_000
MAX_MAGNITUDE = 1e30
CELLS_IN_A_PART = 500_000


def rows_in_a_part(columns: int) -> int:
    """How many rows of a table are read at a time."""
    return max(1, CELLS_IN_A_PART // max(columns, 10))


def check_bytes(path: Path, size: int, state: str = "") -> None:
    """Refuse too large a file. `state` follows its size in the message, as in " unpacked"."""
    if size > MAX_BYTES:
        raise DataError(
            f"{path.name} takes {size / 1e9:.1f} GB{state}, and the limit is "
            f"{MAX_BYTES / 1e9:g} GB. Use a random sample, or pass a Dataset to the Python API."
        )


def check_unpacked(path: Path) -> None:
    """Refuse a zip archive whose contents are too large."""
    with zipfile.ZipFile(path) as archive:
        check_bytes(path, sum(part.file_size for part in archive.infolist()), " unpacked")


def check_table(rows: int, columns: int) -> None:
    """Refuse a table with too many columns or cells."""
    if columns > MAX_COLUMNS:
        raise DataError(
            f"The table has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "It needs one row for each example; save wider data as .npz."
        )
    if rows * columns > MAX_CELLS:
        raise DataError(
            f"The table has more than {MAX_CELLS:,} cells, which is the limit. "
            "Use a random sample of the rows, or save the numbers as .npz."
        )


def check_encoded(rows: int, width: int, way_out: str) -> None:
    """Refuse data that would be too many numbers once it is encoded."""
    if width > MAX_WIDTH:
        raise DataError(
            f"One example would be {width:,} numbers, and the limit is {MAX_WIDTH:,}. {way_out}"
        )
    if rows * width > MAX_VALUES:
        raise DataError(
            f"The data would be {rows:,} rows of {width:,} numbers, and the limit is "
            f"{MAX_VALUES:,} numbers in all. {way_out}"
        )
