"""Inputs that are in memory, in the form in which an encoder gets those of a file."""

import os
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.utils.validation import check_array

from pyro_pacbnn._warn import warn
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.array_inputs import ArrayInputs
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.tables.read import pixels
from pyro_pacbnn.tables.read.arrays import as_inputs
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.typed import array_as_frame, frame_table
from pyro_pacbnn.tables.sources import new_examples
from pyro_pacbnn.wording import listed, shown

_NO_NUMBERS = (str, date, time, timedelta, pd.Period, pd.Interval, type(pd.NA))


@dataclass(frozen=True)
class InputReader:
    """Matches new inputs with those that a model was trained on.

    Attributes:
        names: The columns that training was given, in their order. There are none for images.
        knows_names: Whether those were the user's names, and not made up for an array.
        options: How numbers and dates that come as text are written.
        owner: What messages call the model.
    """

    names: tuple[str, ...]
    knows_names: bool = True
    options: ReadOptions = field(default_factory=ReadOptions)
    owner: str = "the model"

    @classmethod
    def of(cls, encoder: Encoder) -> "InputReader":
        """For a model that was trained on a file."""
        columns = encoder.inputs.columns if isinstance(encoder.inputs, TableInputs) else ()
        return cls(tuple(column.name for column in columns))

    def source(self, x: Any, encoder: Encoder) -> Source:
        inputs = encoder.inputs
        if not isinstance(inputs, TableInputs):
            rows: Any
            if encoder.backbone is not None:
                rows = as_images(x, as_earlier=not encoder.backbone.by_its_library)
            elif _are_read_like_files(x, inputs):
                rows = tuple(i if isinstance(i, Path) else pixels.of_array(i) for i in as_images(x))
            else:
                rows = as_inputs(np.asarray(x), "X")
            return Source(inputs=rows, target=None, options=self.options, lines=range(len(rows)))
        if encoder.texts and isinstance(x, pd.Series):
            x = x.to_frame()
        options = inputs.with_spellings(self.options)
        return new_examples(frame_table(self._with_names(x), options), inputs, options)

    def _with_names(self, x: Any) -> pd.DataFrame:
        """Columns go by name, and by position only where one side has no names."""
        frame = as_frame(x, self.owner)
        is_frame = hasattr(x, "columns")
        has_names = is_frame and bool(column_names(frame))
        shares_names = is_frame and set(map(str, frame)) & set(self.names)
        if shares_names or (has_names and self.knows_names):
            return frame
        order = f"The columns are taken to be {listed(self.names)}, in that order."
        if frame.shape[1] != len(self.names):
            raise DataError(
                f"X has {frame.shape[1]} features, but {self.owner} is expecting "
                f"{len(self.names)} features as input. {order}"
            )
        if has_names or self.knows_names:
            warn(f"Only one of X and the training data has names. {order}")
        return frame.set_axis(list(self.names), axis=1)


def as_frame(x: Any, owner: str, fewest: int = 1) -> pd.DataFrame:
    """An array's columns are named x0, x1, and so on."""
    if not isinstance(x, pd.DataFrame):
        if hasattr(x, "to_pandas"):  # Polars and Arrow
            return as_frame(x.to_pandas(), owner, fewest)
        checks = {"ensure_min_samples": fewest, "estimator": owner}
        if _has_more_than_numbers(x):
            cells = np.asarray(x, dtype=object)
            cells = check_array(cells, dtype=None, ensure_all_finite=False, **checks)
            return array_as_frame(cells).add_prefix("x")
        return pd.DataFrame(check_array(x, ensure_all_finite="allow-nan", **checks)).add_prefix("x")
    if len(x) < fewest or not x.shape[1]:
        raise DataError(f"X has shape {x.shape}, and needs a column and {fewest} or more rows.")
    return x


def _has_more_than_numbers(x: Any) -> bool:
    """Whether an array or a list of rows has text, dates or pandas' own missing values in it."""
    if isinstance(x, list | tuple):
        x = np.asarray(x, dtype=object)
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "OU":
        return False
    return any(isinstance(cell, _NO_NUMBERS) for cell in x.flat)


def as_images(x: Any, *, as_earlier: bool = False) -> np.ndarray | tuple[pixels.Picture, ...]:
    """An array of images, or a list of files, PIL images and arrays of any sizes.

    With `as_earlier`, a PIL image is read as the releases up to 0.6.0 read it.
    """
    if isinstance(x, str | PathLike) or not hasattr(x, "__len__") or not len(x):
        raise DataError("X must be an array of images, or a list of files, PIL images or arrays.")
    if hasattr(x, "shape") and (array := np.asarray(x)).dtype.kind not in "OU":
        return as_inputs(array, "X")
    if as_earlier and any(map(_was_misread, x)):
        warn(
            "This model is from an earlier release, which read a PIL image without its orientation "
            "or palette, and it still does. If it was trained on files, pass the files."
        )
        x = [np.asarray(item) if _was_misread(item) else item for item in x]
    return tuple(map(_as_picture, x))


def _are_read_like_files(x: Any, inputs: ArrayInputs) -> bool:
    """Whether a network on pixels is given files, PIL images, or scans like its own."""
    if not inputs.eight_bit or not isinstance(x, list | tuple | np.ndarray | pd.Series):
        return False
    return any(
        isinstance(item, str | PathLike | Image.Image)
        or (inputs.bits is not None and getattr(item, "dtype", None) == np.uint16)
        for item in x
    )


def _was_misread(item: Any) -> bool:
    return isinstance(item, Image.Image) and (item.mode == "P" or pixels.orientation(item) != 1)


def _as_picture(item: Any) -> pixels.Picture:
    if isinstance(item, Image.Image):
        return pixels.of_pil(item)
    if not isinstance(item, str | PathLike):
        return as_inputs(np.asarray(item)[None], "X")[0]
    if not os.path.isfile(item):  # noqa: PTH113 (any text)
        raise DataError(
            f"There is no image file {shown(item)}. For texts, pass a DataFrame and name its "
            "column with text=."
        )
    return Path(item)
