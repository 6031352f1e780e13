"""Benchmark data sets by name.

Nothing here is fitted to the data: pixels are divided by their largest possible value and tables
stay in their own units, so any of these sets can be certified under a data-free prior.
"""

import difflib
import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn.errors import DataError

Parts = dict[str, tuple[np.ndarray, np.ndarray]]  # "train" and "test", each (x, y)


@dataclass(frozen=True)
class DataSet:
    """A named data set in memory.

    Attributes:
        name: The name that `load_dataset` was given.
        task: Whether `y` holds class indices (int64) or numbers (float32).
        train: `(x, y)`, or None for a set that only serves as unfamiliar test data. `x` is
            float32: `[N, C, H, W]` in [0, 1] for images, `[N, d]` otherwise.
        test: `(x, y)`, or None.
        classes: The name of each class index; empty for regression.
        features: The name of each column of a table; empty for images.
        target: The name of the predicted quantity.
    """

    name: str
    task: Literal["classification", "regression"]
    train: tuple[Tensor, Tensor] | None
    test: tuple[Tensor, Tensor] | None
    classes: tuple[str, ...]
    features: tuple[str, ...] = ()
    target: str = "label"


def data_folder() -> Path:
    """Where data sets are looked for and downloaded to."""
    return Path(os.environ.get("PACBNN_DATA") or "~/.cache/pyro_pacbnn").expanduser()


def load_dataset(name: str) -> DataSet:
    """Load a benchmark data set.

    `NAME.npz` in the folder `$PACBNN_DATA` (default `~/.cache/pyro_pacbnn`) comes first. It holds
    `x_train`, `y_train`, `x_test` and `y_test`, with images as uint8, channels last. Otherwise
    the set is read from that folder in torchvision's layout, and downloaded there if absent.
    `digits` and `diabetes` come with scikit-learn. They and `boston` have no standard test set,
    so a fixed random fifth serves as one.

    Args:
        name: `digits`, `diabetes`, `mnist`, `mnist-binary` (0-4 against 5-9), `fashion-mnist`,
            `cifar10`, `svhn`, `notmnist` (test images only) or `boston`.

    Raises:
        DataError: The name is unknown, or the data cannot be had. The message says which file to
            put where.
    """
    if name not in _SOURCES:
        nearest = difflib.get_close_matches(str(name).lower(), NAMES, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise DataError(f"No data set is named {name!r}.{hint} The names are {', '.join(NAMES)}.")
    source = _SOURCES[name]
    parts = _read_parts(name)
    tensors = {key: _as_tensors(name, *part) for key, part in parts.items()}
    return DataSet(
        name=name,
        task="classification" if source.classes else "regression",
        train=tensors.get("train"),
        test=tensors.get("test"),
        classes=source.classes,
        features=source.features,
        target=source.target,
    )


def _read_parts(name: str) -> Parts:
    folder = data_folder()
    archive = folder / f"{name}.npz"
    if archive.exists():
        return _read_archive(archive)
    try:
        return _SOURCES[name].read(folder)
    except DataError:
        raise
    except Exception as error:  # Downloads and decoders fail in too many ways to list.
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise DataError(
            f"Could not read or download {name} ({cause}). Put {_SOURCES[name].files} in {folder}, "
            f"or {archive.name} with the arrays x_train, y_train, x_test and y_test. "
            "$PACBNN_DATA selects another folder."
        ) from error


def _read_archive(path: Path) -> Parts:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            parts = {
                part: (arrays[f"x_{part}"], arrays[f"y_{part}"])
                for part in ("train", "test")
                if f"x_{part}" in arrays
            }
    except (OSError, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise DataError(f"{path} cannot be read ({error}). Replace or delete it.") from error
    if not parts:
        raise DataError(f"{path} needs the arrays x_train and y_train, or x_test and y_test.")
    return parts


def _as_tensors(name: str, x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
    source = _SOURCES[name]
    if len(source.shape) == 3:
        if x.dtype != np.uint8:
            raise DataError(f"The images of {name} must be uint8, not {x.dtype}.")
        x = np.moveaxis(x, -1, 1) if x.ndim == 4 else x[:, None]
    y = y.reshape(-1)
    if x.shape != (len(y), *source.shape):
        raise DataError(
            f"{name} in {data_folder()} has inputs of shape {x.shape} for {len(y)} targets; "
            f"expected {(len(y), *source.shape)} (images are stored channels last)."
        )
    inputs = torch.from_numpy(np.array(x, dtype=np.float32, order="C")).div_(source.divisor)
    if not source.classes:
        return inputs, torch.tensor(y, dtype=torch.float32)
    if not np.isin(y, np.arange(len(source.classes))).all():
        raise DataError(f"The labels of {name} must run from 0 to {len(source.classes) - 1}.")
    return inputs, torch.tensor(y.astype(np.int64))


def _fixed_split(x: np.ndarray, y: np.ndarray) -> Parts:
    # NumPy promises never to change RandomState's stream, so this split lasts.
    order = np.random.RandomState(0).permutation(len(x))
    test, train = np.split(order, [round(len(x) / 5)])
    return {"train": (x[train], y[train]), "test": (x[test], y[test])}


def _digits(folder: Path) -> Parts:
    from sklearn.datasets import load_digits

    return _fixed_split(*load_digits(return_X_y=True))


def _diabetes(folder: Path) -> Parts:
    from sklearn.datasets import load_diabetes

    # The default is standardised with the statistics of all rows.
    return _fixed_split(*load_diabetes(return_X_y=True, scaled=False))


def _boston(folder: Path) -> Parts:
    import pandas as pd
    from sklearn.datasets import fetch_openml

    if (folder / "boston.csv").exists():
        frame = pd.read_csv(folder / "boston.csv")
    else:
        frame = fetch_openml(data_id=531, as_frame=True, data_home=folder / "openml").frame
    return _fixed_split(frame[list(_BOSTON)].to_numpy(float), frame["MEDV"].to_numpy(float))


def _torchvision(class_name: str, folder: Path) -> Parts:
    from torchvision import datasets

    parts = {}
    for part in ("train", "test"):
        loaded = getattr(datasets, class_name)(str(folder), train=part == "train", download=True)
        parts[part] = np.asarray(loaded.data), np.asarray(loaded.targets)
    return parts


def _mnist_binary(folder: Path) -> Parts:
    return {part: (x, y >= 5) for part, (x, y) in _read_parts("mnist").items()}


def _svhn(folder: Path) -> Parts:
    from scipy.io import loadmat

    parts = {}
    for part in ("train", "test"):
        path = folder / f"{part}_32x32.mat"
        if not path.exists():
            from torchvision import datasets

            datasets.SVHN(str(folder), split=part, download=True)
        arrays = loadmat(path)
        parts[part] = np.moveaxis(arrays["X"], -1, 0), arrays["y"] % 10  # It labels zero as 10.
    return parts


def _notmnist(folder: Path) -> Parts:
    raise DataError(
        f"notmnist has no source to download from. Put notmnist.npz in {folder}, with the arrays "
        "x_test (uint8, N x 28 x 28) and y_test (0 to 9)."
    )


@dataclass(frozen=True)
class _Source:
    """How to read a set, which `files` it needs, and what it holds. Inputs are over `divisor`."""

    read: Callable[[Path], Parts]
    files: str
    shape: tuple[int, ...]
    divisor: float = 1.0
    classes: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    target: str = "label"


_NUMERALS = tuple("0123456789")
_CLOTHES = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)
_OBJECTS = (
    "airplane",
    "automobile",
    "bird",
    "cat",
    "deer",
    "dog",
    "frog",
    "horse",
    "ship",
    "truck",
)
_PIXELS = tuple(f"pixel_{row}_{column}" for row in range(8) for column in range(8))
_DIABETES = ("age", "sex", "bmi", "bp", "s1", "s2", "s3", "s4", "s5", "s6")
_BOSTON = (
    "CRIM",
    "ZN",
    "INDUS",
    "CHAS",
    "NOX",
    "RM",
    "AGE",
    "DIS",
    "RAD",
    "TAX",
    "PTRATIO",
    "B",
    "LSTAT",
)
_GREY = (1, 28, 28)
_COLOUR = (3, 32, 32)
_IDX = "the four unpacked idx files under {}/raw/"

_SOURCES = {
    "digits": _Source(_digits, "scikit-learn's copy", (64,), 16, _NUMERALS, _PIXELS),
    "diabetes": _Source(
        _diabetes, "scikit-learn's copy", (10,), features=_DIABETES, target="progression"
    ),
    "mnist": _Source(partial(_torchvision, "MNIST"), _IDX.format("MNIST"), _GREY, 255, _NUMERALS),
    "mnist-binary": _Source(_mnist_binary, _IDX.format("MNIST"), _GREY, 255, ("0-4", "5-9")),
    "fashion-mnist": _Source(
        partial(_torchvision, "FashionMNIST"), _IDX.format("FashionMNIST"), _GREY, 255, _CLOTHES
    ),
    "cifar10": _Source(
        partial(_torchvision, "CIFAR10"), "cifar-10-batches-py/", _COLOUR, 255, _OBJECTS
    ),
    "svhn": _Source(_svhn, "train_32x32.mat and test_32x32.mat", _COLOUR, 255, _NUMERALS),
    "notmnist": _Source(_notmnist, "notmnist.npz", _GREY, 255, tuple("ABCDEFGHIJ")),
    "boston": _Source(_boston, "boston.csv", (13,), features=_BOSTON, target="MEDV"),
}
NAMES = tuple(_SOURCES)
