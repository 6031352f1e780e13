"""A hash of all that a user's model holds, which survives pickling and a new process.

A pickle's own bytes do not: they depend on which equal objects happen to be shared.
"""

import hashlib
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

# These say how a model runs, or who wrote it to disk, and shape no prediction.
_IGNORED = ("n_jobs", "verbose", "_sklearn_version", "_metadata_request")
_DEEPEST = 60


def state_digest(model: object) -> str:
    """Covers fitted values, and for a function its code and the objects that it names."""
    return _digest(model, {}, 0).hex()[:16]


def _digest(value: Any, known: dict[int, tuple[object, bytes]], depth: int) -> bytes:
    """`known` keeps each object alive beside its hash, so that no other takes its id."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | bool | int | float | complex | bytes | bytearray):
        return repr(value).encode(errors="surrogatepass") + b";"
    if isinstance(value, type | ModuleType):
        return value.__name__.encode()
    if isinstance(value, np.ndarray) and not (value.dtype.hasobject or value.dtype.names):
        return hashlib.sha256(repr(value.shape).encode() + value.tobytes()).digest()
    if id(value) not in known:
        known[id(value)] = value, b""  # What an object counts as inside itself.
        checksum = hashlib.sha256(type(value).__name__.encode())
        for part in _parts(value) if depth < _DEEPEST else ():
            checksum.update(_digest(part, known, depth + 1))
        known[id(value)] = value, checksum.digest()
    return known[id(value)][1]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray):  # Records are padded with bytes that mean nothing.
        return [value[name] for name in value.dtype.names or ()] or list(value.flat)
    if isinstance(value, Tensor):
        return [value.detach().cpu().to_dense().double().numpy()]
    if isinstance(value, pd.DataFrame | pd.Series | pd.Index):
        return [value.to_numpy()]
    if isinstance(value, Mapping):
        entries = sorted(value.items(), key=lambda entry: str(entry[0]))
        return [entry for entry in entries if entry[0] not in _IGNORED]
    if isinstance(value, Set):
        return sorted(value, key=str)
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, MethodType):
        return [value.__name__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        return _of_a_function(value)
    return _of_an_object(value)


def _of_a_function(function: FunctionType) -> list[Any]:
    if "site-packages" in function.__code__.co_filename:  # A library's, which its name settles.
        return [function.__qualname__, _enclosed(function)]
    known = function.__globals__
    named = [known[name] for name in _names(function.__code__) if name in known]
    defaults = [function.__defaults__, function.__kwdefaults__]
    return [function.__code__, defaults, _enclosed(function), named]


def _enclosed(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _of_an_object(value: Any) -> list[Any]:
    """What pickle would store of it, or nothing where it holds a lock, a session or the like."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:
        return []
    if isinstance(reduced, str):
        return [reduced]
    arguments = reduced[1]
    state = reduced[2] if len(reduced) > 2 else None
    if isinstance(state, tuple):  # A search tree counts its calls among these.
        state = [part for part in state if not isinstance(part, int)]
    return [arguments, state]
