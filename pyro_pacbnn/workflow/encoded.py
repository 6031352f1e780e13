"""A predictor behind its encoder, so that it takes the user's own tables, texts and images."""

import hashlib
import math
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._warn import warn_of_cautions
from pyro_pacbnn.data.user_rows import quick_keys
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.predictors.base import OuterPredictor, Predictor, Scores
from pyro_pacbnn.tables.encode.encoder import Encoded, Encoder
from pyro_pacbnn.tables.encode.plain_columns import PlainColumns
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
        plain: The encoder's shortcut for a few rows. It is made here, and `replace` keeps it.
    """

    encoder: Encoder
    inner: Predictor
    settings: Settings
    reader: InputReader
    largest_input: float = math.inf
    plain: PlainColumns | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.likelihood = self.inner.likelihood
        inputs = self.encoder.inputs
        if not isinstance(inputs, TableInputs) or self.encoder.backbone is not None:
            self.plain = None
        elif self.plain is None or self.plain.inputs is not inputs:
            self.plain = PlainColumns(inputs)

    def __call__(self, x: Any) -> Scores:
        if isinstance(x, pd.DataFrame) and (encoded := self._mostly_plain(x)):
            scores = self._scores(encoded)
            notes = encoded.notes
        else:
            source = x if isinstance(x, Source) else self.reader.source(x, self.encoder)
            scores, notes = self.scores_and_notes(source)
        warn_of_cautions(notes)
        return scores

    def scores_and_keys(self, x: Any) -> tuple[Scores, np.ndarray]:
        """A row is known by its encoding. A backbone's features round by the batch, and are not."""
        source = x if isinstance(x, Source) else self.reader.source(x, self.encoder)
        if self.encoder.backbone is None:
            encoded = self.encoder.encode(source)
            return self._scores(encoded), quick_keys(encoded.x)
        raw: Any = source.inputs
        if isinstance(raw, tuple):
            raw = [hashlib.sha256(_content(image)).hexdigest() for image in raw]
        elif isinstance(raw, Table) and isinstance(self.encoder.inputs, TableInputs):
            raw = pd.DataFrame({c.name: c.strings() for c in self.encoder.inputs.match(raw)})
        return self.scores_and_notes(source)[0], quick_keys(raw)

    def _mostly_plain(self, frame: pd.DataFrame) -> Encoded | None:
        """A few rows, of which only the columns that are not plain are read."""
        plain = self.plain
        if plain is None or self.reader.options.missing or (found := plain.encode(frame)) is None:
            return None
        x, is_done = found
        if is_done.all():
            return Encoded(x, None, (), np.zeros(len(x), bool))
        rest = tuple(compress(plain.columns, ~is_done))
        encoder = replace(self.encoder, inputs=replace(plain.inputs, columns=rest))
        reader = replace(self.reader, names=tuple(column.name for column in rest))
        encoded = encoder.encode(reader.source(frame[list(reader.names)], encoder))
        x[:, np.repeat(~is_done, plain.widths)] = encoded.x
        return replace(encoded, x=x)

    @in_full_precision()
    def scores_and_notes(self, source: Source) -> tuple[Scores, tuple[str, ...]]:
        """The notes say what was skipped, filled in or unseen."""
        encoder = self.encoder
        if encoder.backbone is not None:
            embedder = Embedder(recorded(encoder.backbone, self.inner.device), keep=False)
            source = embedder.added_to(source, [text.name for text in encoder.texts])
        encoded = encoder.encode(source)
        return self._scores(encoded), (*source.notes, *encoded.notes)

    @in_full_precision()
    def _scores(self, encoded: Encoded) -> Scores:
        x = torch.from_numpy(encoded.x)
        if x.max() > self.largest_input:
            raise DataError("This model takes pixels from 0 to 1. Divide scikit-learn's by 16.")
        chunks = x.split(max(_CHUNK_VALUES // self.encoder.outputs, 1))
        parts = [self.inner(apply_features(self.settings.features, chunk)) for chunk in chunks]
        return Scores.joined(parts).declining(torch.from_numpy(encoded.is_declined))


def _content(image: Any) -> bytes:
    return image.read_bytes() if isinstance(image, Path) else np.asarray(image).tobytes()
