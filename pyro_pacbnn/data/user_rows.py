"""Rows in whatever form a user's own model takes: a DataFrame, an array, a sparse matrix, texts."""

import hashlib
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from pyro_pacbnn.data.examples import Examples, hash_rows, unpacked
from pyro_pacbnn.data.subjects import require_aligned, row_labels
from pyro_pacbnn.errors import DataError

_NUDGE = 2.0**-19  # Sixteen steps of a float32.
_LARGEST_CODE = 2**16


def as_indexable(x: Any) -> Any:
    """The inputs in a form from which `take_rows` can pick, which is theirs wherever it can be."""
    if sparse.issparse(x):
        return x.tocsr()
    if hasattr(x, "__array__") and not hasattr(x, "__getitem__"):
        return np.asarray(x)
    if isinstance(x, str | bytes | dict) or not hasattr(x, "__len__"):
        raise DataError(
            "the inputs must be a DataFrame, an array or a list, with an entry for each example; "
            f"got {type(x).__name__}"
        )
    return x


def count_rows(x: Any) -> int:
    return x.shape[0] if hasattr(x, "shape") else len(x)


def take_rows(x: Any, rows: np.ndarray) -> Any:
    """Some of the rows, as the same kind of object."""
    if isinstance(x, pd.DataFrame | pd.Series):
        return x.iloc[rows]
    if isinstance(x, list | tuple):
        return [x[row] for row in rows]
    return x[rows]


def copy_rows(x: Any) -> Any:
    """For a model that may work on its inputs in place."""
    return take_rows(x, np.arange(count_rows(x)))


def nudged(x: Any, attempt: int) -> Any:
    """The inputs with other last digits. Each odd attempt mirrors the one before it."""
    noise = np.random.default_rng(attempt // 2)
    step = _NUDGE * (-1) ** attempt

    def moved(values: np.ndarray) -> np.ndarray:
        factors = 1 + step * noise.choice([-1, 1], values.shape)
        # A small whole number may be the code of a category.
        is_code = (values == values.round()) & (np.abs(values) < _LARGEST_CODE)
        return np.where(is_code, values, values * factors).astype(values.dtype)

    if isinstance(x, pd.DataFrame):
        x = x.copy()
        for position, dtype in enumerate(x.dtypes):
            if dtype in (np.float32, np.float64):
                x.isetitem(position, moved(x.iloc[:, position].to_numpy()))
        return x
    if isinstance(x, Tensor) and x.is_floating_point():
        return torch.from_numpy(moved(x.cpu().double().numpy())).to(x)
    if isinstance(x, np.ndarray) and x.dtype.kind == "f":
        return moved(x)
    if sparse.issparse(x) and x.dtype.kind == "f":
        x = x.copy()
        x.data = moved(x.data)
    return x


def as_targets(y: Any, x: Any) -> np.ndarray:
    """One label or number for each row of `x`, or for a regression a row of numbers."""
    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    require_aligned(y.index.to_series() if isinstance(y, pd.DataFrame) else y, (x, None), "y")
    if isinstance(y, pd.Series) and y.notna().all():  # A nullable type would become float.
        y = y.to_numpy(getattr(y.dtype, "numpy_dtype", None))
    targets = np.asarray(y.detach().cpu() if isinstance(y, Tensor) else y)
    if targets.dtype == object and targets.ndim == 1:  # It may hold nothing but numbers.
        targets = pd.Series(targets, dtype=object).infer_objects().to_numpy()
    if targets.shape[1:] == (1,):
        targets = targets[:, 0]
    if targets.shape[:1] != (count_rows(x),):
        raise DataError(f"there are {count_rows(x):,} inputs, and targets of shape {targets.shape}")
    if not len(targets):
        raise DataError("the data holds no examples")
    is_missing = pd.isna(targets).reshape(len(targets), -1).any(1)
    if is_missing.any():
        raise DataError(
            f"y is missing (NaN) in {is_missing.sum():,} row(s), first in row "
            f"{is_missing.argmax()}. Leave them out if they have no target. If pandas made NaN of "
            "a class such as NA, read the file with keep_default_na=False."
        )
    return targets


def user_examples(x: Any, y: np.ndarray) -> Examples:
    """Examples whose batches hold the user's own kind of inputs, and the targets as they are."""
    rows = torch.arange(len(y))
    return Examples(partial(_read, x, y), rows, source=None, keys=_keys(x, y))


def with_targets(examples: Examples, x: Any, targets: Tensor) -> Examples:
    """The result of `user_examples`, with its targets as the numbers that a loss reads."""
    return Examples(partial(_read, x, targets), examples.rows, source=None, keys=examples.keys)


def _read(x: Any, y: Any, rows: Tensor) -> tuple[Any, Any]:
    positions = rows.numpy()
    return take_rows(x, positions), y[positions]


def _keys(x: Any, y: np.ndarray) -> Tensor:
    """A hash of each row's values, the same for 7 and 7.0, and for text and categories."""
    return unpacked(hash_rows(torch.from_numpy(_as_numbers(x)), torch.from_numpy(_as_numbers(y))))


def quick_keys(x: Any) -> np.ndarray:
    """A hash of each row's inputs, whatever the order of a DataFrame's columns."""
    if isinstance(x, pd.DataFrame):
        x = x.iloc[:, np.argsort(x.columns.astype(str), kind="stable")]
    values = _as_numbers(x).reshape(count_rows(x), -1) + np.float32(0)  # That turns -0 to 0.
    bits = np.ascontiguousarray(values).view(np.uint32).astype(np.uint64)
    factors = pd.util.hash_array(np.arange(1, bits.shape[1] + 1)) | np.uint64(1)
    return pd.util.hash_array(bits @ factors)


def _as_numbers(x: Any) -> np.ndarray:
    if sparse.issparse(x):
        return _sparse_hashes(x)
    if isinstance(x, Tensor):
        return x.detach().cpu().float().numpy()
    if hasattr(x, "to_pandas"):  # Polars
        x = x.to_pandas()
    if isinstance(x, list | tuple):
        x = pd.Series([str(row.tolist() if hasattr(row, "tolist") else row) for row in x])
    if isinstance(x, np.ndarray) and x.dtype.kind in "biuf":
        return x.astype(np.float32)
    frame = pd.DataFrame(x.reshape(len(x), -1) if isinstance(x, np.ndarray) else x)
    return np.hstack([_column_as_numbers(column) for _, column in frame.items()])


def _column_as_numbers(column: pd.Series) -> np.ndarray:
    if column.dtype.kind in "biuf":
        values = column.to_numpy(np.float32, na_value=np.nan)
        return np.nan_to_num(values, nan=np.inf)[:, None]  # NaN has many bit patterns.
    if column.dtype == object and pd.api.types.infer_dtype(column) != "string":
        column = column.where(column.isna(), column.astype(str))  # Cells may be lists.
    codes, distinct = pd.factorize(column)
    labels = np.append(row_labels(distinct, len(distinct), "a column"), "")  # A gap's code is -1.
    hashes = pd.util.hash_array(labels)[codes]
    return _in_pieces(hashes.astype("<u8").tobytes(), len(column))


def _sparse_hashes(x: Any) -> np.ndarray:
    x = x.sorted_indices()
    indices = np.split(x.indices.astype("<i8"), x.indptr[1:-1])
    values = np.split(x.data.astype("<f4"), x.indptr[1:-1])
    rows = (at.tobytes() + row.tobytes() for at, row in zip(indices, values, strict=True))
    return _in_pieces(b"".join(hashlib.sha256(row).digest()[:8] for row in rows), x.shape[0])


def _in_pieces(hashes: bytes, rows: int) -> np.ndarray:
    """`hash_rows` reads float32, which holds 16 bits exactly."""
    return np.frombuffer(hashes, "<u2").reshape(rows, -1).astype(np.float32)
