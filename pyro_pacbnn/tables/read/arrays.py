"""NumPy's .npz archives. Pickled arrays are refused, as loading one can run code."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import Cells, parse_columns
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import nearest
from pyro_pacbnn.wording import first_line, listed, shown

_INPUTS = ("x", "x_train", "train_x", "train_images", "images", "data", "features", "arr_0")
_TARGETS = ("y", "y_train", "train_y", "train_labels", "labels", "target", "targets", "arr_1")
_TEST_INPUTS = ("x_test", "test_x", "test_images")
_TEST_TARGETS = ("y_test", "test_y", "test_labels")
_HOW = "Save it with numpy.savez(file, x=inputs, y=targets)"


def read_labelled_arrays(path: Path, options: ReadOptions) -> Source:
    """The archive's inputs and targets, and its test set if it has one."""
    names = _names(path)
    x = _pick(names, _INPUTS)
    y = _pick(names, [options.target] if options.target else _TARGETS)
    if options.target and y is None:
        hint = nearest(options.target, names) or f"It holds {listed(names)}."
        raise DataError(f"{path.name} has no array {shown(options.target)}. {hint}")
    if x is None or y is None or x == y:
        raise DataError(f"{path.name} holds {listed(names) or 'nothing'}, not x and y. {_HOW}.")
    source = _labelled(path, x, y, options)
    x_test = _pick(names, _TEST_INPUTS)
    y_test = _pick(names, _TEST_TARGETS)
    if x_test and y_test and y.lower() in _TARGETS:
        return replace(source, test=_labelled(path, x_test, y_test, options))
    return source


def read_unlabelled_arrays(path: Path, options: ReadOptions) -> Source:
    """The archive's inputs, to predict on."""
    names = _names(path)
    name = names[0] if len(names) == 1 else _pick(names, ("x", *_TEST_INPUTS, *_INPUTS))
    if name is None:
        raise DataError(f"{path.name} holds {listed(names) or 'nothing'}. Name the inputs x.")
    x = _inputs(path, name)
    notes = (f"Read the array {shown(name)}.",) if len(names) > 1 else ()
    return Source(inputs=x, target=None, options=options, lines=range(len(x)), notes=notes)


def _pick(names: Sequence[str], candidates: Sequence[str]) -> str | None:
    """The first of the candidates that is among the names, in any letter case."""
    lower = {name.lower(): name for name in names}
    return next((lower[name.lower()] for name in candidates if name.lower() in lower), None)


def _names(path: Path) -> list[str]:
    try:
        limits.check_unpacked(path)
        with np.load(path, allow_pickle=False) as archive:
            return list(archive.files)
    except DataError:
        raise
    except Exception as error:  # zipfile and NumPy raise many types on a damaged archive.
        raise DataError(f"{path.name} is damaged or not an .npz archive. {_HOW}.") from error


def _load(path: Path, name: str) -> np.ndarray:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return np.asarray(archive[name])
    except Exception as error:
        if "allow_pickle" in str(error):
            raise DataError(
                f"Array {shown(name)} holds pickled Python objects, which are not loaded because "
                "they can run code. Convert it with .astype(float) or .astype(str), and save again."
            ) from None
        raise DataError(f"Array {shown(name)} is damaged ({first_line(error)}). {_HOW}.") from error


def _inputs(path: Path, name: str) -> np.ndarray:
    return as_inputs(_load(path, name), name)


def as_inputs(x: np.ndarray, name: str) -> np.ndarray:
    """The array as [N, features] or [N, channels, height, width]."""
    if x.dtype.kind not in "biuf":
        raise DataError(
            f"Array {shown(name)} holds {x.dtype}, not real numbers. Put text in a CSV table."
        )
    if not 1 <= x.ndim <= 4 or x.size == 0:
        raise DataError(
            f"Array {shown(name)} has shape {x.shape}. It needs [rows, features], or "
            "[rows, height, width] with or without channels, and no empty axis."
        )
    if x.ndim in (1, 3):
        return x[:, None]
    channels_last = x.ndim == 4 and x.shape[3] <= 4 < x.shape[1]
    return x.transpose(0, 3, 1, 2) if channels_last else x


def _labelled(path: Path, x_name: str, y_name: str, options: ReadOptions) -> Source:
    x = _inputs(path, x_name)
    y = _load(path, y_name)
    if y.ndim == 0 or len(y) != len(x):
        raise DataError(
            f"Array {shown(x_name)} has {len(x):,} rows, but {shown(y_name)} has shape {y.shape}. "
            "Both need one example for each index of their first axis."
        )
    if y.size != len(y) or y.dtype.kind not in "biufUS":
        raise DataError(
            f"Array {shown(y_name)} has shape {y.shape} and type {y.dtype}, but each example "
            "needs one label or number. For one-hot labels, save y.argmax(axis=1)."
        )
    target = _target(y_name, y.reshape(-1), options)
    return Source(inputs=x, target=target, options=options, lines=range(len(x)))


def _target(name: str, y: np.ndarray, options: ReadOptions) -> Cells:
    words = np.char.decode(y, "utf-8", "replace") if y.dtype.kind == "S" else y.astype(str)
    texts = pa.array(words.tolist(), pa.large_string())
    column = pa.array(words.astype(float)) if y.dtype.kind == "f" else texts
    return parse_columns([name], [column], np.arange(len(y)), "index", options)[0]
