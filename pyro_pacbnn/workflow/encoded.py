"""A predictor behind its encoder, so that it takes the user's own tables, texts and images."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._warn import warn_of_cautions
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.predictors.base import OuterPredictor, Predictor, Scores
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.workflow.backbones import Embedder, recorded
from pyro_pacbnn.workflow.networks import apply_features
from pyro_pacbnn.workflow.new_inputs import InputReader
from pyro_pacbnn.workflow.settings import Settings

_CHUNK_VALUES = 2**20  # Bounds the rows x classes of each network that are held at once.


@dataclass(eq=False)
class EncodedPredictor(OuterPredictor):
    """It takes what was read from a file, a DataFrame, an array, or a list of image files.

    Attributes:
        encoder: From those to numbers.
        inner: The predictor on the numbers.
        settings: Those that name the network and its fixed features.
        reader: From inputs in memory to what the encoder takes.
        largest_input: An encoded input beyond it is known to be in another unit.
    """

    encoder: Encoder
    inner: Predictor
    settings: Settings
    reader: InputReader
    largest_input: float = math.inf

    def __post_init__(self) -> None:
        self.likelihood = self.inner.likelihood

    def __call__(self, x: Any) -> Scores:
        source = x if isinstance(x, Source) else self.reader.source(x, self.encoder)
        scores, notes = self.scores_and_notes(source)
        warn_of_cautions(notes)
        return scores

    @in_full_precision()
    def scores_and_notes(self, source: Source) -> tuple[Scores, tuple[str, ...]]:
        """The notes say what was skipped, filled in or unseen."""
        encoder = self.encoder
        if encoder.backbone is not None:
            embedder = Embedder(recorded(encoder.backbone, self.inner.device), keep=False)
            source = embedder.added_to(source, [text.name for text in encoder.texts])
        encoded = encoder.encode(source)
        x = torch.from_numpy(encoded.x)
        if x.max() > self.largest_input:
            raise DataError("This model takes pixels from 0 to 1. Divide scikit-learn's by 16.")
        chunks = x.split(max(_CHUNK_VALUES // encoder.outputs, 1))
        parts = [self.inner(apply_features(self.settings.features, chunk)) for chunk in chunks]
        scores = Scores.joined(parts).declining(torch.from_numpy(encoded.is_declined))
        return scores, (*source.notes, *encoded.notes)

    def as_read(self, x: Any) -> Any:
        """The encoded inputs. A backbone's features round by the batch, so there the raw ones."""
        source = x if isinstance(x, Source) else self.reader.source(x, self.encoder)
        inputs = source.inputs
        if isinstance(inputs, tuple):
            return [hashlib.sha256(_content(image)).hexdigest() for image in inputs]
        if self.encoder.backbone is None:
            return self.encoder.encode(source).x
        if isinstance(self.encoder.inputs, TableInputs) and isinstance(inputs, Table):
            return pd.DataFrame({c.name: c.strings() for c in self.encoder.inputs.match(inputs)})
        return inputs


def _content(image: Any) -> bytes:
    return image.read_bytes() if isinstance(image, Path) else np.asarray(image).tobytes()
