"""Opening data by a name or a path, and the named data sets as the tensors of a run."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn.data.named import NAMES, DataSet, data_folder, load_dataset
from pyro_pacbnn.errors import DataError, UsageError
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.encode.features import feature_moments
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.sources import read_labelled
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.workflow.backbones import Embedder
from pyro_pacbnn.workflow.settings import Settings

Pair = tuple[Tensor, Tensor]
Opened = DataSet | Source


@dataclass(frozen=True)
class NamedSet(DataSet):
    """It takes no options, but their edition says how a backbone reads its images."""

    options: ReadOptions = field(default_factory=ReadOptions)


@dataclass(frozen=True)
class Encoded:
    """Data as tensors.

    Attributes:
        keys: With a backbone, bytes that name each training example's text or image.
        is_declined: For each row of the data, whether the encoder leaves it unanswered.
    """

    encoder: Encoder
    train: Pair
    test: Pair | None
    keys: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    unit_note: str = ""
    is_declined: Tensor | None = None


def open_data(data: str, options: ReadOptions) -> Opened:
    """A name wins over a file of that name, which `./NAME` selects."""
    is_word = data == Path(data).stem and not Path(data).exists()
    if data not in (*NAMES, "sst2") and not is_word:
        return read_labelled(data, options)
    named = _sst2(options.edition) if data == "sst2" else load_dataset(data)
    unset = ReadOptions(edition=options.edition).to_dict()
    if given := [name for name, value in options.to_dict().items() if value != unset[name]]:
        raise UsageError(f"{setting(given[0])} applies to files, not to the set {data}.")
    if isinstance(named, Source):
        return named
    if named.train is None:
        raise DataError(f"{data} has test images only, so nothing can be trained on it.")
    return NamedSet(**vars(named), options=options)


def size_of(opened: Opened) -> int:
    """The number of examples, without those of its own test set."""
    if isinstance(opened, Source):
        return len(opened)
    assert opened.train is not None
    return len(opened.train[1])


def fits_an_encoder(opened: Opened) -> bool:
    """The pixels of a named set are scaled by constants, which need no rows."""
    return isinstance(opened, Source) or opened.task == "regression"


def first_examples(named: DataSet, subset: tuple[int, int] | None) -> DataSet:
    if subset is None:
        return named
    train, test = (
        part and (part[0][:size].clone(), part[1][:size])
        for part, size in zip((named.train, named.test), subset, strict=True)
    )
    return replace(named, train=train, test=test)


def encoded(
    named: DataSet,
    settings: Settings,
    first_rows: Tensor,
    encoder: Encoder | None,
    embedder: Embedder | None,
) -> Encoded:
    """A regression's columns, and a backbone's features, are scaled by the first part."""
    keys = None
    if embedder:
        named, keys = _with_features(named, embedder)
    assert named.train is not None
    x, y = named.train
    mean = torch.tensor(settings.input_mean)
    scale = torch.tensor(settings.input_scale)
    target_mean = 0.0
    target_scale = 1.0
    if named.task == "regression":
        first_x = x[first_rows].double()
        first_y = y[first_rows].double()
        mean = first_x.mean(0).float()
        scale = first_x.std(0).float()
        scale = scale.where(scale > 0, 1.0)
        target_mean = float(first_y.mean())
        target_scale = float(first_y.std())
    elif embedder and len(first_rows):
        mean, scale = map(torch.tensor, feature_moments(x[first_rows].numpy()))
    encoder = encoder or Encoder.plain(
        x.shape[1:],
        classes=named.classes,
        target=named.target,
        target_mean=target_mean,
        target_scale=target_scale,
        columns=named.features or None,
        mean=mean.numpy(),
        scale=scale.numpy(),
    )
    test = named.test and ((named.test[0] - mean).div_(scale), named.test[1])
    return Encoded(encoder, ((x - mean).div_(scale), y), test, keys)


def _with_features(named: DataSet, embedder: Embedder) -> tuple[DataSet, np.ndarray]:
    assert named.train is not None
    features, keys = embedder.of_images(named.train[0].numpy())
    test = named.test
    if test is not None:
        test = torch.from_numpy(embedder.of_images(test[0].numpy())[0]), test[1]
    return replace(named, train=(torch.from_numpy(features), named.train[1]), test=test), keys


def _sst2(edition: int) -> Source:
    """The Stanford Sentiment Treebank's whole sentences, which have no standard download."""
    paths = [data_folder() / f"sst2-{part}.csv" for part in ("train", "test")]
    if not all(path.exists() for path in paths):
        raise DataError(
            f"Put {paths[0].name} and {paths[1].name}, with the columns sentence and target, in "
            f"{data_folder()}. $PACBNN_DATA selects another folder."
        )
    options = ReadOptions(target="target", text=("sentence",), edition=edition)
    train, test = (read_labelled(path, options) for path in paths)
    return replace(train, test=test, name="sst2")
