"""Arrays and images as inputs, scaled by feature or by channel."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.columns import moments
from pyro_pacbnn.tables.encode.declining import Declined
from pyro_pacbnn.tables.encode.features import IMAGES, feature_moments
from pyro_pacbnn.tables.read import limits, pixels
from pyro_pacbnn.tables.read.images import common_shape, load_images
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.vocabulary import is_offered, setting
from pyro_pacbnn.wording import counted


@dataclass(frozen=True)
class ArrayInputs:
    """(value - mean) / scale along the first axis. With `eight_bit`, bytes become [0, 1] first.

    Attributes:
        with_gaps: The features or channels in which training had a missing value.
        edition: That of the reading rules in training. The first leaves no row unanswered.
        bits: The depth of the 16-bit image files in training, if there were any.
    """

    shape: tuple[int, ...]
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    eight_bit: bool
    with_gaps: tuple[int, ...] = ()
    edition: int = 1
    bits: int | None = None

    @property
    def required(self) -> list[int]:
        """The features or channels in which training had no missing value."""
        return np.setdiff1d(np.arange(self.shape[0]), self.with_gaps).tolist()

    def encode(self, source: Source) -> tuple[np.ndarray, list[str], Declined]:
        """Every example's inputs, notes on what was resized or filled in, and those to decline."""
        x, notes = self._values(source, np.arange(len(source)))
        axes = (-1,) + (1,) * (len(self.shape) - 1)
        missing = np.isnan(x)
        with np.errstate(over="ignore"):  # The encoder checks the whole result.
            x -= np.reshape(self.mean, axes)
            x /= np.reshape(self.scale, axes)
            x = x.astype(np.float32, copy=False)
        declined = Declined.none_of(len(x))
        if missing.any():
            has_gap = missing.reshape(len(x), self.shape[0], -1).any(axis=2)
            for index in np.setdiff1d(np.flatnonzero(has_gap.any(axis=0)), self.with_gaps):
                declined.for_a_gap(f"x[:, {index}]", has_gap[:, index])
            x[missing] = 0.0
            notes.append(f"Filled {counted(int(missing.sum()), 'missing value')} with the mean.")
        return x, notes, declined

    def _values(self, source: Source, rows: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """The rows' values before scaling, checked and in the model's shape."""
        limits.check_encoded(len(source), math.prod(self.shape), _how_to_shrink())
        inputs = source.features.get(IMAGES, source.inputs)
        notes = []
        if isinstance(inputs, np.ndarray):
            raw = self._shaped(inputs[rows])
        elif isinstance(inputs, Table) or not self.eight_bit or self.shape[0] not in (1, 3):
            raise DataError(f"The model takes an .npz file with an array x of rows {self.shape}.")
        else:
            paths = [inputs[row] for row in rows]
            bits = self.bits if self.edition > 2 else pixels.FULL_DEPTH
            raw, resized = load_images(paths, self.shape, bits)
            notes += pixels.notes_on_depth(paths, bits)
            if resized:
                size = f"{self.shape[2]} x {self.shape[1]} pixels"
                notes.append(f"Resized {counted(resized, 'image')} to {size}.")
        # Wide types stay wide until they are centred, or a large offset would swallow the digits.
        x = raw.astype(np.promote_types(raw.dtype, np.float32), order="C")
        top = limits.MAX_MAGNITUDE
        if self.eight_bit:
            top = 1 if raw.dtype.kind in "bf" else 255
        outside = (x > top) | (x < (0 if self.eight_bit else -top))
        if outside.any():
            row = int(outside.reshape(len(x), -1).any(axis=1).argmax())
            need = (
                "The model takes pixels as integers from 0 to 255, or floats from 0 to 1."
                if self.eight_bit
                else f"Values must be finite and within {top:g}; NaN marks a missing one."
            )
            value = x[row][outside[row]][0]
            raise DataError(f"The example at index {source.lines[rows[row]]} has {value:g}. {need}")
        if self.eight_bit:
            x /= top
        return x, notes

    def _shaped(self, x: np.ndarray) -> np.ndarray:
        given = x.shape[1:]
        if given == self.shape:
            return x
        # One channel has only one way to be flattened.
        flat, other = sorted((given, self.shape), key=len)
        if len(flat) == 1 and other[0] == 1 and flat[0] == math.prod(other):
            return x.reshape(len(x), *self.shape)
        raise DataError(
            f"The examples have shape {given}, but the model takes {self.shape}. "
            "The array's first axis must count the examples, even if there is only one."
        )


def _how_to_shrink() -> str:
    if not is_offered("image_size"):
        return "Use fewer or smaller examples."
    return f"Use fewer or smaller examples (for images, pass {setting('image_size')})."


def fit_arrays(source: Source, rows: np.ndarray) -> ArrayInputs:
    """The shape and the scaling, from `rows` alone."""
    edition = source.options.edition
    features = source.features.get(IMAGES)
    if features is not None:
        means, scales = feature_moments(features[rows])
        return ArrayInputs(features.shape[1:], means, scales, eight_bit=False, edition=edition)
    inputs = source.inputs
    assert not isinstance(inputs, Table)
    bits = None
    if isinstance(inputs, np.ndarray):
        shape = inputs.shape[1:]
        eight_bit = inputs.ndim == 4 and inputs.dtype == np.uint8
    else:
        shape = common_shape([inputs[row] for row in rows], source.options.image_size)
        bits = pixels.common_depth(inputs[row] for row in rows) if edition > 2 else None
        eight_bit = True
    unscaled = ArrayInputs(shape, (0.0,), (1.0,), eight_bit, edition=edition, bits=bits)
    x, _ = unscaled._values(source, rows)
    mean, scale = zip(*(moments(x[:, i].astype(np.float64)) for i in range(shape[0])), strict=True)
    with_gaps = tuple(i for i in range(shape[0]) if np.isnan(x[:, i]).any())
    return replace(unscaled, mean=mean, scale=scale, with_gaps=with_gaps)
