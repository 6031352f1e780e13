"""Texts and images that a pretrained network has turned into numbers before they are encoded."""

from dataclasses import dataclass

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table

IMAGES = ""  # Their key in `Source.features`, where each column of text has its name.


@dataclass(frozen=True)
class BackboneRecord:
    """Which pretrained network gave the features.

    Attributes:
        name: That of a model on the Hub, or the path of a folder.
        checksum: A hash of its weights.
        sample: The start of its vector for a fixed input.
        image_size: The side at which it saw images.
        tokens: A hash of a tokenizer's vocabulary and its limit on length.
        by_its_library: Whether that prepared its inputs, which releases up to 0.6.0 did by hand.
        revision: The commit that it was loaded from, if it is on the Hub.
        bits: The depth of the first part's 16-bit images, if it had any.
    """

    name: str
    is_folder: bool
    checksum: str
    sample: tuple[float, ...]
    image_size: int | None
    tokens: str | None
    by_its_library: bool = False
    revision: str | None = None
    bits: int | None = None

    @property
    def assumption(self) -> str:
        """What a certificate takes on trust about it."""
        name = self.name.replace("\\", "/").rpartition("/")[2] if self.is_folder else self.name
        return (
            f"The backbone {name} was not trained on the bound's examples, nor picked by its "
            "results on them. For public data, such as a benchmark, nobody can check the first."
        )


@dataclass(frozen=True)
class TextColumn:
    """(feature - mean) / scale, for each of the backbone's features of the text.

    Attributes:
        is_complete: Whether it is known that no text was missing in training.
    """

    name: str
    means: tuple[float, ...]
    scales: tuple[float, ...]
    is_complete: bool = False

    @classmethod
    def fit(cls, name: str, source: Source, rows: np.ndarray) -> "TextColumn":
        assert isinstance(source.inputs, Table)
        has_gaps = bool(source.inputs.find(name).missing[rows].any())
        is_complete = not (has_gaps or source.options.is_first_edition)
        return cls(name, *feature_moments(_features(name, source)[rows]), is_complete)

    @property
    def width(self) -> int:
        return len(self.means)

    def fill(self, out: np.ndarray, source: Source) -> None:
        """Write the inputs of every row into `out`, of shape [rows, width]."""
        out[:] = (_features(self.name, source) - self.means) / self.scales


def feature_moments(features: np.ndarray) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Means and scales. Some features hold only rounding errors, which must not be magnified."""
    spreads = features.std(0, dtype=np.float64)
    scales = np.maximum(spreads, 0.1 * spreads.mean() or 1.0)
    means = features.mean(0, dtype=np.float64)
    return tuple(means.tolist()), tuple(scales.tolist())


def _features(name: str, source: Source) -> np.ndarray:
    if name not in source.features:
        raise DataError("A column of text needs a backbone: use the command or the estimators.")
    return source.features[name]
