"""Turn what users pass to a metric into checked NumPy arrays."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from pyro_pacbnn.errors import DataError

Floats = NDArray[np.float64]
Labels = NDArray[np.int64]


def as_array(values: ArrayLike) -> NDArray[Any]:
    """A NumPy view of a tensor on any device, or of anything array-like."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # NumPy has no bfloat16.
        return values.numpy()
    return np.asarray(values)


def as_floats(values: ArrayLike, name: str) -> Floats:
    """The values in float64, if there are any and none is nan."""
    try:
        array = as_array(values).astype(np.float64, copy=False)
    except (TypeError, ValueError):
        raise DataError(f"{name} must be an array of numbers") from None
    if array.size == 0:
        raise DataError(f"{name} is empty: pass at least one example")
    if np.isnan(array).any():
        raise DataError(f"{name} holds nan: leave those examples out")
    return array


def as_probabilities(values: ArrayLike, name: str = "probs") -> Floats:
    """The values in float64, if they sum to 1 along the last axis."""
    probs = as_floats(values, name)
    if probs.ndim < 2 or probs.shape[-1] < 2:
        raise DataError(
            f"{name} has shape {list(probs.shape)}, but needs a column for each class. "
            "For two classes, stack 1 - p and p"
        )
    if probs.min() < 0 or np.abs(probs.sum(-1) - 1).max() > 1e-2:
        raise DataError(
            f"the rows of {name} are not probabilities that sum to 1. For logits, take the softmax"
        )
    return probs


def shaped(array: NDArray[Any], shape: tuple[int, ...], name: str) -> NDArray[Any]:
    """`array` in `shape`, from which it may differ only by axes of length 1: never broadcast."""
    if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
        raise DataError(f"{name} has shape {list(array.shape)}, but must have {list(shape)}")
    return array.reshape(shape)


def as_labels(y: ArrayLike, shape: tuple[int, ...], classes: int) -> Labels:
    """The class indices, in `shape`, if each is one of the `classes`."""
    values = shaped(as_floats(y, "y"), shape, "y")
    wrong = (values != np.round(values)) | (values < 0) | (values >= classes)
    if wrong.any():
        raise DataError(
            f"y holds {values[wrong][0]:g}, but labels must be integers from 0 to {classes - 1}"
        )
    return values.astype(np.int64)


def labelled(probs: ArrayLike, y: ArrayLike) -> tuple[Floats, Labels]:
    """Checked probabilities [decisions, k] and labels [decisions]."""
    checked = as_probabilities(probs)
    classes = checked.shape[-1]
    return checked.reshape(-1, classes), as_labels(y, checked.shape[:-1], classes).ravel()
