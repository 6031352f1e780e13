"""Predictions of a stored run for a new file, in the user's labels and units."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pyro_pacbnn as pb
from pyro_pacbnn.data import files
from pyro_pacbnn.runs.stored import StoredRun
from pyro_pacbnn.sampling.gibbs import gibbs_outputs
from pyro_pacbnn.uncertainty.classification import default_threshold
from pyro_pacbnn.workflow.modelling import network_outputs
from pyro_pacbnn.workflow.networks import apply_features
from pyro_pacbnn.workflow.settings import UsageError

_FAR_INPUT = 10.0  # In standard deviations of the prior's rows.
_CHUNK_VALUES = 2**24  # Bounds the draws x rows x classes that are held at once.


def predict_file(
    run: StoredRun,
    path: str | Path,
    options: files.ReadOptions,
    *,
    draws: int = 20,
    threshold: float | None = None,
    level: float = 0.9,
    seed: int = 0,
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """A row of predictions for each example in the file, and notes on how it was read."""
    encoder = run.encoder
    _check_options(encoder, draws, threshold, level)
    source = files.read_unlabelled(path, encoder, options)
    encoded = encoder.encode(source)
    x = torch.from_numpy(encoded.x)
    _check_digit_units(run, x)
    size = max(_CHUNK_VALUES // (draws * encoder.outputs), 1)
    parts = []
    for chunk in x.split(size):
        chunk = apply_features(run.settings.features, chunk)
        prediction = pb.predict(run.bnn, chunk, draws=draws, seed=seed)
        certified = _certified_outputs(run, chunk, seed)
        if encoder.task == "classification":
            parts.append(_classes(encoder, prediction, certified, threshold))
        else:
            parts.append(_quantities(run, chunk, prediction, certified, threshold, level))
    frame = pd.concat(parts, ignore_index=True)
    origin = {"file" if isinstance(source.inputs, tuple) else "row": list(source.lines)}
    for position, (name, values) in enumerate([*origin.items(), *source.identifiers.items()]):
        frame.insert(position, f"input_{name}" if name in frame else name, values)
    return frame, (*run.notes, *source.notes, *encoded.notes)


def _check_options(
    encoder: files.Encoder, draws: int, threshold: float | None, level: float
) -> None:
    if draws < 1:
        raise UsageError("--draws must be at least 1.")
    if not 0 < level < 1:
        raise UsageError("--level must lie between 0 and 1.")
    if threshold is not None and not 0 <= threshold <= (1 if encoder.classes else math.inf):
        rule = "a probability, from 0 to 1" if encoder.classes else "at least 0"
        raise UsageError(f"--threshold must be {rule}.")


def _check_digit_units(run: StoredRun, x: Tensor) -> None:
    """scikit-learn's own copy runs to 16, and would be misread without a sign."""
    data, settings = run.plan["data"], run.settings
    is_digits = data["name"] == "digits" and data["path"] is None
    if is_digits and x.max() * settings.input_scale + settings.input_mean > 1.001:
        raise pb.DataError("This model takes pixels from 0 to 1. Divide scikit-learn's by 16.")


def _certified_outputs(run: StoredRun, x: Tensor, seed: int) -> Tensor:
    """The outputs of the predictor that the certificate is about, which the average is not."""
    network = run.certificates[None].network
    if network is None:
        return gibbs_outputs(run.bnn, x, seed)
    return network_outputs(network, run.bnn, x)


def _classes(
    encoder: files.Encoder, prediction: Any, certified: Tensor, threshold: float | None
) -> pd.DataFrame:
    names = np.array(encoder.classes, dtype=object)
    if threshold is None:
        threshold = default_threshold(len(names))
    columns = {
        "prediction": names[prediction.labels.numpy()],
        "dont_know": prediction.abstain(threshold),
        "confidence": prediction.confidence,
        "entropy": prediction.entropy,
        "mutual_information": prediction.mutual_information,
        "certified_prediction": names[certified.argmax(-1).numpy()],
    }
    columns |= {f"p({name})": prediction.probs[:, index] for index, name in enumerate(names)}
    return pd.DataFrame({name: np.asarray(values) for name, values in columns.items()})


def _quantities(
    run: StoredRun,
    x: Tensor,
    prediction: Any,
    certified: Tensor,
    threshold: float | None,
    level: float,
) -> pd.DataFrame:
    low, high = prediction.interval(level)
    widest = run.encoder.target_scale if threshold is None else threshold
    # Near a trained prior the draws agree even where no data has been.
    is_far = x.flatten(1).abs().amax(1) > _FAR_INPUT
    if run.settings.target_range is not None:
        certified = certified.clamp(*run.settings.target_range)
    columns = {
        "prediction": prediction.mean,
        "dont_know": (prediction.std > widest) | is_far,
        "low": low,
        "high": high,
        "std": prediction.std,
        "epistemic_std": prediction.epistemic_variance.sqrt(),
        "certified_prediction": certified.reshape(-1),
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})
