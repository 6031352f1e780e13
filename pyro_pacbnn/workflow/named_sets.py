"""The named data sets as the inputs of a run."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn.data import files
from pyro_pacbnn.data.named import DataSet, data_folder
from pyro_pacbnn.data.split import split_indices
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.features import feature_moments
from pyro_pacbnn.workflow.backbones import Embedder
from pyro_pacbnn.workflow.settings import Settings

Pair = tuple[Tensor, Tensor]


def sst2() -> files.Source:
    """The Stanford Sentiment Treebank's whole sentences, which have no standard download."""
    paths = [data_folder() / f"sst2-{part}.csv" for part in ("train", "test")]
    if not all(path.exists() for path in paths):
        raise DataError(
            f"Put {paths[0].name} and {paths[1].name}, with the columns sentence and target, in "
            f"{data_folder()}. $PACBNN_DATA selects another folder."
        )
    options = files.ReadOptions(target="target", text=("sentence",))
    train, test = (files.read_labelled(path, options) for path in paths)
    return replace(train, test=test, name="sst2")


def first_examples(named: DataSet, subset: tuple[int, int] | None) -> DataSet:
    if subset is None:
        return named
    train, test = (
        part and (part[0][:size].clone(), part[1][:size])
        for part, size in zip((named.train, named.test), subset, strict=True)
    )
    return replace(named, train=train, test=test)


def in_order_of_the_split(named: DataSet, settings: Settings) -> DataSet:
    """So ordered that the split by `seed` divides the examples as that by `split_seed` does."""
    if settings.split_seed is None or named.train is None:
        return named
    size = len(named.train[1])
    wanted = torch.cat(split_indices(size, settings.fraction, settings.split_seed))
    order = wanted[torch.cat(split_indices(size, settings.fraction, settings.seed)).argsort()]
    return replace(named, train=(named.train[0][order], named.train[1][order]))


def with_features(named: DataSet, embedder: Embedder) -> tuple[DataSet, np.ndarray]:
    assert named.train is not None
    features, keys = embedder.of_images(named.train[0].numpy())
    train, test = (torch.from_numpy(features), named.train[1]), named.test
    if test is not None:
        test = torch.from_numpy(embedder.of_images(test[0].numpy())[0]), test[1]
    return replace(named, train=train, test=test), keys


def encoded(
    named: DataSet, settings: Settings, encoder: files.Encoder | None
) -> tuple[files.Encoder, Pair, Pair | None, bool]:
    assert named.train is not None
    x, y = named.train
    in_own_units = named.task == "regression"
    mean, scale = torch.tensor(settings.input_mean), torch.tensor(settings.input_scale)
    target_mean, target_scale = 0.0, 1.0
    is_fitted = in_own_units or bool(settings.backbone and settings.prior == "split")
    first = split_indices(len(y), settings.fraction, settings.seed)[0] if is_fitted else None
    if is_fitted and not in_own_units:
        mean, scale = map(torch.tensor, feature_moments(x[first].numpy()))
    if in_own_units:
        prior_x, prior_y = x[first].double(), y[first].double()
        mean, scale = prior_x.mean(0).float(), prior_x.std(0).float()
        scale = scale.where(scale > 0, 1.0)
        target_mean, target_scale = float(prior_y.mean()), float(prior_y.std())
    encoder = encoder or files.Encoder.plain(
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
    return encoder, ((x - mean).div_(scale), y), test, is_fitted
