"""Predictions of a stored run for a new file, in the user's labels and units."""

import json
import math
from pathlib import Path
from statistics import NormalDist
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
    level: float | None = None,
    seed: int = 0,
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """A row of predictions for each example in the file, and notes on how it was read."""
    encoder = run.encoder
    _check_options(encoder, draws, threshold, level)
    certificate = run.certificates[None]
    if certificate.rule is not None and certificate.rule.limit is not None and level is not None:
        raise UsageError("--level does not apply: this run has a certified coverage.")
    level = level or 0.9
    source = files.read_unlabelled(path, encoder, options)
    encoded = encoder.encode(source)
    x = torch.from_numpy(encoded.x)
    _check_digit_units(run, x)
    size = max(_CHUNK_VALUES // (draws * encoder.outputs), 1)
    parts = []
    for chunk in x.split(size):
        chunk = apply_features(run.settings.features, chunk)
        if certificate.rule is not None:
            parts.append(_decided(run, chunk, threshold, level))
            continue
        prediction = pb.predict(run.bnn, chunk, draws=draws, seed=seed)
        certified = _certified_outputs(run, chunk, seed)
        if encoder.task == "classification":
            parts.append(_classes(encoder, prediction, certified, threshold))
        else:
            parts.append(_quantities(run, prediction, certified, threshold, level))
    frame = pd.concat(parts, ignore_index=True)
    if certificate.network is None or getattr(certificate.network, "familiarity", None) is None:
        # Draws can agree even where no data has been.
        frame["dont_know"] |= (x.flatten(1).abs().amax(1) > _FAR_INPUT).numpy()
    origin = {"file" if isinstance(source.inputs, tuple) else "row": list(source.lines)}
    for position, (name, values) in enumerate([*origin.items(), *source.identifiers.items()]):
        frame.insert(position, f"input_{name}" if name in frame else name, values)
    notes = (*run.notes, *source.notes, *encoded.notes)
    if "low" in frame and getattr(certificate.rule, "limit", None) is None:
        notes += ("low and high are not certified. A run with --claim coverage=0.9 proves them.",)
    return frame, notes


def _check_options(
    encoder: files.Encoder, draws: int, threshold: float | None, level: float | None
) -> None:
    if draws < 1:
        raise UsageError("--draws must be at least 1.")
    if level is not None and not 0 < level < 1:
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


def _decided(run: StoredRun, x: Tensor, threshold: float | None, level: float) -> pd.DataFrame:
    """The certified rule's own table, with the columns that every run has."""
    certificate, names = run.certificates[None], run.encoder.classes
    reading = certificate._read(x)
    assert certificate.rule is not None
    table = certificate.rule.table(reading, names)
    if names:
        probs = reading.outputs.exp()
        is_unsure = probs.amax(1) < (threshold or 0.0)
        more = {
            "entropy": torch.special.entr(probs).sum(1),
            "mutual_information": reading.epistemic,
        }
        more |= {f"p({name})": probs[:, index] for index, name in enumerate(names)}
        if "set" in table:
            table["set"] = [json.dumps(held, ensure_ascii=False) for held in table["set"]]
    else:
        is_unsure = reading.spread > (math.inf if threshold is None else threshold)
        half = NormalDist().inv_cdf((1 + level) / 2) * reading.spread
        more = (
            {}
            if "low" in table
            else {"low": reading.outputs - half, "high": reading.outputs + half}
        )
        more |= {"std": reading.spread, "epistemic_std": reading.epistemic}
        if run.settings.target_range is not None:
            table["prediction"] = table["prediction"].clip(*run.settings.target_range)
    table.insert(1, "dont_know", ~table["answered"] | is_unsure.numpy())
    table["certified_prediction"] = table["prediction"]
    return table.join(pd.DataFrame({name: values.numpy() for name, values in more.items()}))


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
    prediction: Any,
    certified: Tensor,
    threshold: float | None,
    level: float,
) -> pd.DataFrame:
    low, high = prediction.interval(level)
    widest = run.encoder.target_scale if threshold is None else threshold
    if run.settings.target_range is not None:
        certified = certified.clamp(*run.settings.target_range)
    columns = {
        "prediction": prediction.mean,
        "dont_know": prediction.std > widest,
        "low": low,
        "high": high,
        "std": prediction.std,
        "epistemic_std": prediction.epistemic_variance.sqrt(),
        "certified_prediction": certified.reshape(-1),
    }
    return pd.DataFrame({name: values.numpy() for name, values in columns.items()})
