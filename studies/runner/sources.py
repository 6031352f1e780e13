"""The source files that a cell's function can reach, which its cached result depends on."""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import pyro_pacbnn

_LIBRARY = Path(pyro_pacbnn.__file__).parent
_CLONE = Path(__file__).parents[2]


def checksum(file: Path) -> str:
    """Of the file, and of all that it imports from the library, the clone or its own folder."""
    return hashlib.sha256(file.read_bytes() + _digests_of_imports(file)).hexdigest()


@cache
def _digests_of_imports(file: Path) -> bytes:
    others = reachable(file) - {file}
    return b"".join(sorted(hashlib.sha256(source.read_bytes()).digest() for source in others))


def reachable(file: Path) -> set[Path]:
    roots = (_LIBRARY.parent, _CLONE, file.parent)
    found = set()
    waiting = {file}
    while waiting:
        found |= waiting
        names = {name for source in waiting for name in _imported(source)}
        waiting = {source for name in names for source in _files(name, roots)} - found
    return found


def _files(name: str, roots: tuple[Path, ...]) -> Iterator[Path]:
    """Importing a module runs each package above it too."""
    parts = name.split(".")
    for root in roots:
        for depth in range(1, len(parts) + 1):
            path = root.joinpath(*parts[:depth])
            yield from filter(Path.is_file, (path / "__init__.py", path.with_suffix(".py")))


@cache
def _imported(file: Path) -> frozenset[str]:
    """The dotted names in its imports. A public name of the library stands for its home."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    names = set()
    aliases = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
            bound = {a.asname or _LIBRARY.name for a in node.names if a.name == _LIBRARY.name}
            aliases |= bound | {_LIBRARY.name}
    uses = {node for node in nodes if isinstance(node, ast.Name) and node.id in aliases}
    reads = [node for node in nodes if isinstance(node, ast.Attribute) and node.value in uses]
    names |= {f"{_LIBRARY.name}.{read.attr}" for read in reads}
    homes = {} if file.suffix == ".pyi" else _homes()
    if len(reads) < len(uses):  # The package itself is passed on, so any name may be read.
        names |= homes.keys()
    return frozenset(homes.get(name, name) for name in names)


@cache
def _homes() -> dict[str, str]:
    """Where each public name is defined. The package imports it only on first use."""
    listed = _imported(_LIBRARY / "__init__.pyi")
    return {f"{_LIBRARY.name}.{home.rpartition('.')[2]}": home for home in listed}
