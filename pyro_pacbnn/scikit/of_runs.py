"""A model that the command has trained, as a fitted estimator with the run's settings."""

import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pyro_pacbnn.scikit.networks import READING_ARGUMENTS, BNNClassifier, BNNRegressor
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.workflow.certified_model import CertifiedModel
from pyro_pacbnn.workflow.new_inputs import InputReader
from pyro_pacbnn.workflow.settings import Settings


def as_estimator(
    model: CertifiedModel, read_options: ReadOptions, notes: Sequence[str]
) -> BNNClassifier | BNNRegressor:
    """Its `fit` repeats the run on other rows, with no test rows set aside."""
    settings = model.settings
    encoder = model.encoder
    training = settings.training if settings.updates else settings.prior_training
    arguments: dict[str, Any] = {name: getattr(read_options, name) for name in READING_ARGUMENTS}
    arguments |= {
        "claims": settings.claims,
        "group": settings.group,
        "time": settings.time,
        "distinct": settings.distinct,
        "independent": settings.independent,
        "delta": settings.delta,
        "choices": settings.choices,
        "net": settings.net,
        "fraction": settings.fraction,
        "epochs": training.epochs,
        "text": tuple(text.name for text in encoder.texts),
        "backbone": encoder.backbone and encoder.backbone.name,
        "options": _further_options(settings, read_options) or None,
        "random_state": settings.seed,
    }
    estimator: BNNClassifier | BNNRegressor
    labels = as_pandas_reads(encoder.classes)
    if encoder.classes:
        estimator = BNNClassifier(**arguments)
        estimator.classes_ = np.sort(labels)  # scikit-learn's metrics assume that order.
    else:
        estimator = BNNRegressor(tolerance=settings.tolerance, **arguments)
    notation = ReadOptions(decimal=read_options.decimal, date_order=read_options.date_order)
    reader = replace(InputReader.of(encoder), options=notation, owner=type(estimator).__name__)
    estimator.certificate_ = model.certificate(classes=tuple(labels.tolist()), reader=reader)
    estimator.bnn_ = model.bnn
    estimator.notes_ = tuple(notes)
    estimator.n_features_in_ = len(reader.names)
    estimator.feature_names_in_ = np.array(reader.names, dtype=object)
    return estimator


def _further_options(settings: Settings, read_options: ReadOptions) -> dict[str, Any]:
    """The settings that have no argument of their own, where they are not the defaults."""
    default = Settings()
    names = ["prior", "prior_scale", "cap", "target_range", "precision", "features"]
    if settings.updates:
        names += ["objective", "predictor", "inequality", "init_scale"]
    if settings.predictor in (None, "gibbs"):
        names.append("passes")
    options = {
        n: getattr(settings, n) for n in names if getattr(settings, n) != getattr(default, n)
    }
    training = settings.training if settings.updates else settings.prior_training
    if training.lr is not None:
        options["lr"] = training.lr
    if training.batch_size != default.training.batch_size:
        options["batch_size"] = training.batch_size
    if settings.updates:
        options["method"] = "pac-bayes"
    if settings.updates and settings.prior == "split":
        options["prior_epochs"] = settings.prior_training.epochs
    if settings.transform == "none":
        options["transform"] = "none"
    if read_options.image_size is not None:
        options["image_size"] = read_options.image_size
    return options


def as_pandas_reads(texts: Sequence[str]) -> np.ndarray:
    """So that predictions compare equal with the target of the same file in a DataFrame."""
    if not texts:
        return np.empty(0)
    labels = pd.read_csv(io.StringIO(pd.Series(texts).to_csv(index=False))).iloc[:, 0]
    is_whole = len(labels) == labels.nunique() == len(texts)
    return labels.to_numpy() if is_whole else np.array(texts, object)
