"""A hash of all that a user's model holds, which survives pickling and a new process.

A pickle's own bytes do not: they depend on which equal objects happen to be shared.
"""

import copyreg
import dis
import hashlib
import io
import logging
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from sklearn.neighbors import BallTree, KDTree
from torch import Tensor

# These say how a model runs, or who wrote it to disk, and shape no prediction.
_IGNORED = ("n_jobs", "verbose", "_sklearn_version", "_metadata_request")
_WITHOUT_STATE = (type(threading.Lock()), type(threading.RLock()), logging.Logger, io.TextIOBase)
_DEEPEST = 120
_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME")
_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)


def state_digest(model: object) -> str:
    """Covers fitted values, and the user's own code with the objects that it names."""
    return ModelState(model).digest


class ModelState:
    """A reading of one model.

    Attributes:
        digest: The hash of all that could be read.
        unread: The types of the parts that could not, such as a session of another runtime.
    """

    def __init__(self, model: object) -> None:
        self.unread: set[str] = set()
        # It keeps each object alive beside its hash, so that no other takes its id.
        self._known: dict[int, tuple[object, bytes]] = {}
        self.digest = hashlib.sha256(self._hash(model, 0)).hexdigest()[:16]

    def _hash(self, value: Any, depth: int) -> bytes:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, str | int | float | complex | bytes | bytearray):
            return repr(value).encode(errors="surrogatepass") + b";"
        if isinstance(value, np.ndarray) and not (value.dtype.hasobject or value.dtype.names):
            form = f"{value.shape}{value.dtype}"
            return hashlib.sha256(form.encode() + value.tobytes()).digest()
        if id(value) not in self._known:
            self._known[id(value)] = value, b""  # What an object counts as inside itself.
            checksum = hashlib.sha256(type(value).__name__.encode())
            parts = None
            if depth < _DEEPEST:
                with suppress(Exception):  # Each library refuses to be read in its own way.
                    parts = _parts(value)
            if parts is None:
                self.unread.add(type(value).__name__)
            for part in parts or ():
                checksum.update(self._hash(part, depth + 1))
            self._known[id(value)] = value, checksum.digest()
        return self._known[id(value)][1]


def _parts(value: Any) -> list[Any]:
    """What a value consists of."""
    if isinstance(value, _WITHOUT_STATE):
        return []
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type):
        return _of_a_class(value)
    if isinstance(value, np.ndarray):  # Records are padded with bytes that mean nothing.
        return [value[name] for name in value.dtype.names or ()] or list(value.flat)
    if isinstance(value, Tensor):
        return [value.detach().cpu().to_dense().double().numpy()]
    if isinstance(value, pd.Index):
        return [value.to_numpy()]
    if isinstance(value, pd.DataFrame | pd.Series):
        return [value.to_numpy(), *value.axes]
    if isinstance(value, Mapping):
        entries = sorted(value.items(), key=lambda entry: str(entry[0]))
        return [entry for entry in entries if entry[0] not in _IGNORED]
    if isinstance(value, Set):
        return sorted(value, key=str)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, KDTree | BallTree):  # The rest of their state counts their calls.
        return list(value.get_arrays())
    return _of_code(value) or _of_an_object(value)


def _of_code(value: Any) -> list[Any] | None:
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return _of_a_function(value)
    if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
        return [value.__wrapped__]
    return None


def _of_a_class(kind: type) -> list[Any]:
    """A library's class is known by its name, and the user's by its methods and constants too."""
    parts: list[Any] = [kind.__name__]
    for base in kind.__mro__:
        if _is_own(sys.modules.get(base.__module__)):
            parts.append({n: part for n, part in vars(base).items() if _may_predict(n, part)})
    return parts


def _may_predict(name: str, attribute: object) -> bool:
    """Python and scikit-learn add attributes of their own to a class, some of them lazily."""
    is_added = name.startswith(("__", "_abc_", "_sklearn_")) or name.endswith("_request")
    is_slot = type(attribute).__name__ == "member_descriptor"
    return name in ("__call__", "__getattr__") or not (is_added or is_slot)


def _of_a_function(function: FunctionType) -> list[Any]:
    code = function.__code__
    if _is_in_a_library(code.co_filename):  # Its name settles its code.
        return [function.__qualname__, _enclosed(function)]
    known = function.__globals__
    read = _enclosed(function) + [known[n] for n in _names(code, _OF_GLOBALS) if n in known]
    # Of a module of the user's, it reads at most the attributes that it names.
    for module in [value for value in read if isinstance(value, ModuleType) and _is_own(value)]:
        read += [vars(module)[n] for n in _names(code, _OF_ATTRIBUTES) if n in vars(module)]
    return [code, function.__defaults__, function.__kwdefaults__, read]


def _is_own(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return True
    if module.__name__.partition(".")[0] in sys.stdlib_module_names:
        return False
    return not _is_in_a_library(vars(module).get("__file__") or "")


@cache
def _is_in_a_library(filename: str) -> bool:
    is_installed = "site-packages" in filename or filename.startswith("<frozen")
    return is_installed or any(Path(filename).is_relative_to(at) for at in _LIBRARY_FOLDERS)


def _enclosed(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values


def _names(code: CodeType, operations: tuple[str, ...]) -> Iterator[str]:
    """The names that these operations read, in the code and in any that it defines."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, operations)


def _of_an_object(value: Any) -> list[Any]:
    """What pickle would store of it."""
    registered = copyreg.dispatch_table.get(type(value))
    reduced: Any = value.__reduce_ex__(4) if registered is None else registered(value)
    if isinstance(reduced, str):
        return [reduced]
    # After the constructor come its arguments, the state, and iterators over any items.
    return [type(value), *reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
