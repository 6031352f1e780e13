"""A run's backbone: which one it is, and its features of the run's texts or images."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path

import numpy as np
import torch

from pyro_pacbnn.data.files import Source
from pyro_pacbnn.errors import StorageError, UsageError
from pyro_pacbnn.nets.backbones.base import Backbone, is_same_sample
from pyro_pacbnn.nets.backbones.language import LanguageBackbone
from pyro_pacbnn.nets.backbones.loading import UnknownRevisionError, load_backbone
from pyro_pacbnn.nets.backbones.vision import VisionBackbone
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.encode.features import IMAGES, BackboneRecord
from pyro_pacbnn.tables.encode.table_inputs import columns_by_option
from pyro_pacbnn.tables.read import pixels
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution, counted, shown
from pyro_pacbnn.workflow.embedding import Item, embed, item_key
from pyro_pacbnn.workflow.settings import Settings

DEFAULT_FOR_TEXT = "sentence-transformers/all-mpnet-base-v2"


@dataclass(frozen=True, eq=False)
class Embedder:
    """`keep` stores the features on disk, which new examples to predict have no use for."""

    model: Backbone
    keep: bool = True
    progress: bool = False

    @cached_property
    def record(self) -> BackboneRecord:
        model = self.model
        folder = Path(model.name).expanduser()
        return BackboneRecord(
            name=str(folder.resolve()) if folder.is_dir() else model.name,
            is_folder=folder.is_dir(),
            checksum=model.checksum,
            sample=model.sample,
            image_size=getattr(model, "side", None),
            tokens=model.token_checksum(),
            by_its_library=not model.is_earlier,
            revision=model.revision,
            bits=getattr(model, "bits", None),
        )

    def of_items(self, items: Sequence[Item]) -> tuple[np.ndarray, np.ndarray]:
        """The features, and bytes that name each item. Unlike features, they never vary."""
        keys = [*map(item_key, items)]
        features = embed(self.model, items, keys, keep=self.keep, progress=self.progress)
        return features, np.frombuffer(b"".join(keys), np.uint8).reshape(len(keys), -1)

    def of_images(self, images: Iterable[pixels.Picture]) -> tuple[np.ndarray, np.ndarray]:
        return self.of_items(self._pictures(images))

    def _pictures(self, images: Iterable[pixels.Picture]) -> list[pixels.Picture]:
        if not isinstance(self.model, VisionBackbone):
            raise UsageError(
                f"{setting('backbone')} {self.model.name} is for text, and this data has none."
            )
        return [*map(partial(_picture, self.model), images)]

    def added_to(self, source: Source, columns: Sequence[str]) -> Source:
        """`columns` are those of text, if it is a table."""
        test = source.test and self.added_to(source.test, columns)
        notes = list(source.notes)
        if not isinstance(source.inputs, Table):
            pictures = self._pictures(source.inputs)
            features, keys = self.of_items(pictures)
            notes += pixels.notes_on_depth(pictures, self.record.bits)
            return replace(
                source, features={IMAGES: features}, keys=keys, notes=(*notes,), test=test
            )
        if not isinstance(model := self.model, LanguageBackbone):
            raise UsageError(
                f"{setting('backbone')} {model.name} is for images, and this data is a table."
            )
        found = {}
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
    first_rows: torch.Tensor,
) -> Embedder | None:
    """That of a stored encoder, or else the one that the settings name.

    The images at `first_rows`, and no others, set the depth at which all are read.
    """
    if encoder is not None and encoder.backbone is not None:
        return Embedder(recorded(encoder.backbone, device), progress=progress)
    if settings.backbone is None:
        return None
    if isinstance(opened, Source):
        text_columns(opened)  # A misspelt column should not wait for a download.
    options = getattr(opened, "options", ReadOptions())
    model = load_backbone(
        settings.backbone, options.image_size, None, is_earlier=options.has_earlier_backbones
    )
    images = getattr(opened, "inputs", None)
    finds_its_depth = isinstance(model, VisionBackbone) and not model.is_earlier
    if finds_its_depth and isinstance(images, tuple | np.ndarray):
        first = (_picture(model, images[row]) for row in first_rows.tolist())
        model.bits = pixels.common_depth(first)  # type: ignore[assignment]
    return Embedder(model.to(device), progress=progress)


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
def _recorded(record: BackboneRecord) -> Backbone:
    if record.is_folder and not Path(record.name).is_dir():
        raise StorageError(
            f"The backbone's folder {record.name} is gone. Name it with {setting('backbone')}."
        )
    model = _at_its_revision(record)
    if model.checksum != record.checksum:
        raise StorageError(
            f"The weights of {record.name} are not those that this model was trained and certified "
            f"with. Name a folder that holds those with {setting('backbone')}, or train again."
        )
    if record.tokens != model.token_checksum() or not is_same_sample(model.sample, record.sample):
        raise StorageError(
            f"{record.name} has the right weights, but gives other features than in training. Its "
            "tokenizer, its settings or its library have changed: restore them, or train again."
        )
    if isinstance(model, VisionBackbone) and record.by_its_library:
        model.bits = record.bits
    return model


def _at_its_revision(record: BackboneRecord) -> Backbone:
    """A copy under another name has other commits. The caller's checks hold either way."""
    load = partial(load_backbone, side=record.image_size, is_earlier=not record.by_its_library)
    if record.revision is not None and not record.is_folder:
        with suppress(UnknownRevisionError):
            return load(record.name.partition("@")[0], revision=record.revision)
    return load(record.name, revision=None)


def _picture(model: Backbone, image: pixels.Picture) -> pixels.Picture:
    if isinstance(image, Path):
        return image
    # To the earlier releases, an array of uint16 held bytes like any other of integers.
    is_of_bytes = model.is_earlier and image.dtype == np.uint16
    return pixels.of_array(image.astype(int) if is_of_bytes else image)
