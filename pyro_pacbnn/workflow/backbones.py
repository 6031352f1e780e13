"""A run's backbone: which one it is, and its features of the run's texts or images."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.data.files import Source
from pyro_pacbnn.errors import DataError, StorageError, UsageError
from pyro_pacbnn.nets.backbones import Backbone, ImageBackbone, TextBackbone, backbone
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.encode.features import IMAGES, BackboneRecord
from pyro_pacbnn.tables.encode.table_inputs import columns_by_option
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution, counted, shown
from pyro_pacbnn.workflow.embedding import Item, embed, is_same_function, item_key
from pyro_pacbnn.workflow.settings import Settings

DEFAULT_FOR_TEXT = "sentence-transformers/all-mpnet-base-v2"
_SAMPLE_SIZE = 16


@dataclass(frozen=True, eq=False)
class Embedder:
    """`keep` stores the features on disk, which new examples to predict have no use for."""

    model: Backbone
    keep: bool = True
    progress: bool = False

    @cached_property
    @in_full_precision()
    def record(self) -> BackboneRecord:
        model = self.model
        folder = Path(model.name).expanduser()
        return BackboneRecord(
            str(folder.resolve()) if folder.is_dir() else model.name,
            folder.is_dir(),
            model.checksum,
            (*model.sample_outputs()[:_SAMPLE_SIZE].tolist(),),
            getattr(model, "side", None),
            _tokens_of(model),
        )

    def of_items(self, items: Sequence[Item]) -> tuple[np.ndarray, np.ndarray]:
        """The features, and bytes that name each item. Unlike features, they never vary."""
        keys = [*map(item_key, items)]
        features = embed(self.model, items, keys, keep=self.keep, progress=self.progress)
        return features, np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1)

    def of_images(self, images: Any) -> tuple[np.ndarray, np.ndarray]:
        if not isinstance(self.model, ImageBackbone):
            raise UsageError(
                f"{setting('backbone')} {self.model.name} is for text, and this data has none."
            )
        return self.of_items(images if isinstance(images, tuple) else [*_as_bytes(images)])

    def added_to(self, source: Source, columns: Sequence[str]) -> Source:
        """`columns` are those of text, if it is a table."""
        test = source.test and self.added_to(source.test, columns)
        if not isinstance(source.inputs, Table):
            features, keys = self.of_images(source.inputs)
            return replace(source, features={IMAGES: features}, keys=keys, test=test)
        if not isinstance(model := self.model, TextBackbone):
            raise UsageError(
                f"{setting('backbone')} {model.name} is for images, and this data is a table."
            )
        found = {}
        notes = list(source.notes)
        for name in columns:
            cells = source.inputs.find(name)
            texts = np.where(cells.missing, "", np.array(cells.strings(), object)).tolist()
            found[name] = self.of_items(texts)
            if (is_long := np.array(model.lengths(texts)) > model.most_tokens).any():
                notes.append(
                    Caution(
                        f"Column {shown(name)} has {counted(int(is_long.sum()), 'text')} of more "
                        f"than {model.most_tokens} tokens (first: {cells.unit} "
                        f"{cells.lines[is_long][0]}). The model reads only that many of each."
                    )
                )
        return replace(
            source,
            features={name: features for name, (features, _) in found.items()},
            keys=np.hstack([keys for _, keys in found.values()]),
            notes=(*notes,),
            test=test,
        )


def embedder_for(
    opened: object,
    settings: Settings,
    encoder: Encoder | None,
    device: torch.device | str,
    progress: bool,
) -> Embedder | None:
    """That of a stored encoder, or else the one that the settings name."""
    if encoder is not None and encoder.backbone is not None:
        return Embedder(recorded(encoder.backbone, device), progress=progress)
    if settings.backbone is None:
        return None
    side = None
    if isinstance(opened, Source):
        text_columns(opened)  # A misspelt column should not wait for a download.
        side = opened.options.image_size
    return Embedder(backbone(settings.backbone, image_size=side).to(device), progress=progress)


def text_columns(source: Source) -> list[str]:
    if not isinstance(source.inputs, Table) or source.target is None:
        return []
    asked = columns_by_option(source.inputs, source.options, source.target.name)
    if not (columns := [name for name, option in asked.items() if option == "text"]):
        raise UsageError(
            f"{setting('backbone')} needs images, or a column of text that {setting('text')} names."
        )
    return columns


def recorded(record: BackboneRecord, device: torch.device | str = "cpu") -> Backbone:
    """The very network that a model was trained on."""
    return _recorded(record).to(device)


@lru_cache(maxsize=1)
@in_full_precision()
def _recorded(record: BackboneRecord) -> Backbone:
    if record.is_folder and not Path(record.name).is_dir():
        raise StorageError(
            f"The backbone's folder {record.name} is gone. Name it with {setting('backbone')}."
        )
    model = backbone(record.name, image_size=record.image_size)
    if model.checksum != record.checksum:
        raise StorageError(
            f"The weights of {record.name} are not those that this model was trained and certified "
            f"with. Name a folder that holds those with {setting('backbone')}, or train again."
        )
    if record.tokens != _tokens_of(model) or not is_same_function(record.sample, model):
        raise StorageError(
            f"{record.name} has the right weights, but gives other features than in training. Its "
            "tokenizer, its settings or its library have changed: restore them, or train again."
        )
    return model


def _tokens_of(model: Backbone) -> str | None:
    return model.token_checksum() if isinstance(model, TextBackbone) else None


def _as_bytes(images: np.ndarray) -> np.ndarray:
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise DataError(
            f"A backbone needs grey or RGB images, not rows of shape {images.shape[1:]}."
        )
    top = 1 if images.dtype.kind in "bf" else 255
    if not (images.min() >= 0 and images.max() <= top):
        raise DataError("A backbone takes pixels as integers from 0 to 255, or floats from 0 to 1.")
    return (np.rint(images * np.float32(255)) if top == 1 else images).astype(np.uint8, order="C")
