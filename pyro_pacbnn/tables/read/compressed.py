"""Opening a file that may be compressed."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.wording import first_line, listed


def _only_member(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        # macOS adds a hidden twin of each file.
        names = [n for n in archive.namelist() if n[-1] != "/" and Path(n).name[0] != "."]
        if len(names) != 1 or Path(names[0]).suffix.lower() in (".xlsx", ".parquet", ".npz"):
            raise DataError(
                f"{path.name} holds {listed(names) or 'nothing'}, and not one table as text. "
                "Unpack it first."
            )
        return archive.open(names[0])


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _only_member,
}


@contextmanager
def unpacking(path: Path) -> Iterator[IO[bytes]]:
    """The file's bytes, unpacked if its suffix says that it is compressed."""
    opener = OPENERS.get(path.suffix.lower())
    try:
        with opener(path) if opener else path.open("rb") as file:
            yield file
    # zipfile raises RuntimeError for a password, or a method that it lacks.
    except (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.error) as error:
        if not opener or getattr(error, "errno", None):
            raise
        raise DataError(
            f"{path.name} cannot be unpacked ({first_line(error)}). Get a whole copy, or unpack it "
            "yourself."
        ) from error
