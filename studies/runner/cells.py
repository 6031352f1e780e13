"""A cell is one unit of work: a function and its settings. It is computed once, then cached."""

import dataclasses
import hashlib
import inspect
import json
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from studies.runner import sources

Result = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Cell:
    function: Callable[..., Result]
    settings: Mapping[str, Any]
    stage: int = 0

    @cached_property
    def description(self) -> dict[str, Any]:
        """Everything that decides the result, as plain data."""
        name = f"{self.function.__module__}.{self.function.__qualname__}"
        return json.loads(json.dumps({"function": name, "settings": self.settings}, default=_plain))

    @cached_property
    def key(self) -> str:
        digest = hashlib.sha256(json.dumps(self.description, sort_keys=True).encode())
        return f"{self.function.__name__}-{digest.hexdigest()[:16]}"

    @cached_property
    def code(self) -> str:
        """A checksum of the code that can shape the result."""
        own = sources.checksum(Path(inspect.getfile(self.function)).resolve())
        codes = [own, *(needed.code for needed in self.needs.values())]
        return hashlib.sha256("".join(codes).encode()).hexdigest()[:16]

    @property
    def needs(self) -> dict[str, "Cell"]:
        return {name: value for name, value in self.settings.items() if isinstance(value, Cell)}


def cell(function: Callable[..., Result], /, *, stage: int = 0, **settings: Any) -> Cell:
    """Plan the call `function(**settings)`.

    Args:
        function: A module-level function, so that a Dask worker can import it. It returns a
            dict whose values are JSON data, arrays (read back as lists) or `bytes`. If it has a
            parameter `scratch`, that is a folder which is kept until the cell has finished.
        stage: Cells of a lower stage run first. It is no part of the cache key.
        **settings: JSON data or dataclasses of it, the seed included. A setting that is another
            cell reaches the function as that cell's result.
    """
    return Cell(function, settings, stage)


class Cache:
    """A JSON file for each finished cell, with its `bytes` values in files beside it.

    A cell that other code computed is stale, and counts as missing unless `keep_stale` is set.
    """

    def __init__(self, folder: Path, keep_stale: bool = False) -> None:
        self.folder, self.keep_stale = folder.resolve(), keep_stale

    def is_stale(self, cell: Cell) -> bool:
        entry = self._entry(cell)
        return entry is not None and entry.get("code") != cell.code

    def __contains__(self, cell: Cell) -> bool:
        return self._entry(cell) is not None

    def scratch(self, cell: Cell) -> Path:
        return self.folder / f"{cell.key}-{cell.code}.scratch"

    def seconds(self, cell: Cell) -> float:
        """The processor time that the cell took, or 0 if it has not finished."""
        entry = self._entry(cell)
        return entry["seconds"] if entry else 0.0

    def load(self, cell: Cell) -> Result:
        entry = self._entry(cell)
        if entry is None:
            raise KeyError(f"{cell.key} is not in {self.folder}")
        blobs = {name: self._blob(cell, name).read_bytes() for name in entry["blobs"]}
        return entry["result"] | blobs

    def store(self, cell: Cell, result: Result, seconds: float) -> None:
        blobs = {name: value for name, value in result.items() if isinstance(value, bytes)}
        entry = cell.description | {
            "code": cell.code,
            "seconds": seconds,
            "blobs": {name: len(value) for name, value in blobs.items()},
            "result": {name: value for name, value in result.items() if name not in blobs},
        }
        text = json.dumps(entry, default=_plain)
        for name, value in blobs.items():
            self._write(self._blob(cell, name), value)
        # Written last: the entry marks the cell as finished.
        self._write(self.folder / f"{cell.key}.json", text.encode())

    def _entry(self, cell: Cell) -> dict[str, Any] | None:
        """None if the entry is missing or cut short, so that the cell is computed again."""
        try:
            entry = json.loads((self.folder / f"{cell.key}.json").read_bytes())
            sizes = {name: self._blob(cell, name).stat().st_size for name in entry["blobs"]}
        except (FileNotFoundError, ValueError):
            return None
        is_current = self.keep_stale or entry.get("code") == cell.code
        return entry if is_current and sizes == entry["blobs"] else None

    def _blob(self, cell: Cell, name: str) -> Path:
        return self.folder / f"{cell.key}.{name}.bin"

    def _write(self, path: Path, content: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        temporary = path.with_name(f".{uuid.uuid4().hex}")
        temporary.write_bytes(content)
        temporary.replace(path)


def _plain(value: Any) -> Any:
    if isinstance(value, Cell):
        return {"cell": value.key}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a cell's settings and results must be plain data, not {type(value).__name__}")
