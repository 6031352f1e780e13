"""Predictions of a certified model for new examples, in the user's labels and units."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

import pyro_pacbnn as pb
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.data import files
from pyro_pacbnn.sampling.gibbs import gibbs_outputs
from pyro_pacbnn.uncertainty.classification import default_threshold
from pyro_pacbnn.workflow.backbones import Embedder, recorded
from pyro_pacbnn.workflow.modelling import network_outputs
from pyro_pacbnn.workflow.networks import apply_features
from pyro_pacbnn.workflow.settings import Settings, UsageError

_FAR_INPUT = 10.0  # In standard deviations of the prior's rows.
_CHUNK_VALUES = 2**24  # Bounds the draws x rows x classes that are held at once.


@dataclass(frozen=True, eq=False)
class CertifiedModel:
    """`certificates` has the main one under None, with its network if it is about a fixed one."""

    settings: Settings
    encoder: files.Encoder
    bnn: pb.BNN
    certificates: dict[str | None, pb.Certificate]

    def check_inputs(self, x: Tensor) -> None:
        """Refuse encoded inputs that are known to be in another unit."""

    @in_full_precision()
    def decide(
        self,
        source: files.Source,
        *,
        draws: int = 20,
        threshold: float | None = None,
        level: float | None = None,
        seed: int = 0,
    ) -> tuple[pd.DataFrame, tuple[str, ...]]:
        """A row for each example, and notes on how they were read."""
        encoder, certificate = self.encoder, self.certificates[None]
        _check_options(encoder, draws, threshold, level)
        if level is not None and getattr(certificate.rule, "limit", None) is not None:
            raise UsageError("--level does not apply: this run has a certified coverage.")
        if encoder.backbone is not None:
            embedder = Embedder(recorded(encoder.backbone, self.bnn.device), keep=False)
            source = embedder.added_to(source, [text.name for text in encoder.texts])
        level, encoded = level or 0.9, encoder.encode(source)
        x = torch.from_numpy(encoded.x)
        self.check_inputs(x)
        parts = []
        for chunk in x.split(max(_CHUNK_VALUES // (draws * encoder.outputs), 1)):
            chunk = apply_features(self.settings.features, chunk)
            if certificate.rule is not None:
                parts.append(_decided(self, chunk, threshold, level))
                continue
            prediction = pb.predict(self.bnn, chunk, draws=draws, seed=seed)
            certified = _certified_outputs(self, chunk, seed)
            if encoder.task == "classification":
                parts.append(_classes(encoder, prediction, certified, threshold))
            else:
                parts.append(_quantities(self, prediction, certified, threshold, level))
        frame = pd.concat(parts, ignore_index=True)
        if getattr(certificate.network, "familiarity", None) is None:
            # Draws can agree even where no data has been.
            frame["dont_know"] |= (x.flatten(1).abs().amax(1) > _FAR_INPUT).numpy()
        return frame, (*source.notes, *encoded.notes)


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


def _decided(
    model: CertifiedModel, x: Tensor, threshold: float | None, level: float
) -> pd.DataFrame:
    """The certified rule's own table, with the columns that every run has."""
    certificate, names = model.certificates[None], model.encoder.classes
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
    else:
        is_unsure = reading.spread > (math.inf if threshold is None else threshold)
        half = NormalDist().inv_cdf((1 + level) / 2) * reading.spread
        more = (
            {}
            if "low" in table
            else {"low": reading.outputs - half, "high": reading.outputs + half}
        )
        more |= {"std": reading.spread, "epistemic_std": reading.epistemic}
        if model.settings.target_range is not None:
            table["prediction"] = table["prediction"].clip(*model.settings.target_range)
    table.insert(1, "dont_know", ~table["answered"] | is_unsure.numpy())
    table["certified_prediction"] = table["prediction"]
    return table.join(pd.DataFrame({name: values.numpy() for name, values in more.items()}))


def _certified_outputs(model: CertifiedModel, x: Tensor, seed: int) -> Tensor:
    """The outputs of the predictor that the certificate is about, which the average is not."""
    network = model.certificates[None].network
    if network is None:
        return gibbs_outputs(model.bnn, x, seed)
    return network_outputs(network, model.bnn, x)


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
    model: CertifiedModel,
    prediction: Any,
    certified: Tensor,
    threshold: float | None,
    level: float,
) -> pd.DataFrame:
    low, high = prediction.interval(level)
    widest = model.encoder.target_scale if threshold is None else threshold
    if model.settings.target_range is not None:
        certified = certified.clamp(*model.settings.target_range)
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
