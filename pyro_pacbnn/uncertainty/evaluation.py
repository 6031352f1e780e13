"""Every measure of a model's predictions, in one tidy table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_pacbnn._checks import require_count, require_probability
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import require_bnn
from pyro_pacbnn.uncertainty import metrics
from pyro_pacbnn.uncertainty._arrays import as_floats, as_labels, shaped
from pyro_pacbnn.uncertainty.classification import ClassificationPrediction
from pyro_pacbnn.uncertainty.predicting import (
    BATCH_SIZE,
    Prediction,
    Samples,
    predict,
    predict_labelled,
)
from pyro_pacbnn.uncertainty.regression import RegressionPrediction

MetricValues = dict[tuple[str, str], float]  # By predictor and metric.

_LOSSES = ("error", "nll", "brier", "rmse")


@in_full_precision()
def evaluate(
    bnn: BNN,
    data: Data,
    *,
    train: Data | None = None,
    ood: Any = None,
    draws: int | None = None,
    smoothing: float = 0.0,
    samples: Samples | None = None,
    bins: int = 15,
    level: float = 0.9,
    threshold: float | None = None,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
) -> pd.DataFrame:
    """Measure a model on held-out data. These are sample values, not bounds.

    Args:
        bnn: The model. The same drawn networks see every data set.
        data: The test examples.
        train: Training examples. Adds their rows, and the generalisation gaps, test less train.
        ood: Out-of-distribution inputs, or a dict of them by name. Adds their mean uncertainty,
            and the AUROC and the FPR at 95% TPR with which each score tells them from `data`.
        draws: As in `predict`.
        smoothing: As in `predict`.
        samples: As in `predict`.
        bins: Bins of the calibration errors.
        level: The share that regression intervals are to hold.
        threshold: Adds the share that `abstain(threshold)` declines, and the accuracy on the
            answered and on the declined (nan where there are none).
        batch_size: As in `predict`.
        seed: As in `predict`.

    Returns:
        The columns `data` ("test", "train", "gap", "ood" or its names), `predictor`, `metric`
        and `value`. The predictor "gibbs" is one drawn network, with its loss averaged over the
        draws: the risk that `certify` bounds by default. "average" predicts with the mean of the
        draws' distributions, and "vote" with the class that most of them choose.
    """
    require_bnn(bnn)
    require_probability("level", level)
    require_count("bins", bins)
    is_named = isinstance(ood, Mapping) and not _is_the_inputs(bnn, ood)
    unfamiliar = {} if ood is None else ood if is_named else {"ood": ood}
    if taken := sorted({"test", "train", "gap"} & set(unfamiliar)):
        raise ValueError(f"{taken[0]!r} names other rows of the table: rename that ood set")
    drawing: dict[str, Any] = {
        "draws": draws,
        "smoothing": smoothing,
        "samples": samples,
        "batch_size": batch_size,
        "seed": seed,
    }
    scoring: dict[str, Any] = {"bins": bins, "level": level, "threshold": threshold}

    familiar, y = predict_labelled(bnn, data, **drawing)
    if threshold is not None and bnn.output_likelihood.task != "classification":
        raise ValueError("threshold applies to class probabilities, and this is a regression")
    tables = {"test": score(bnn, familiar, y, **scoring)}
    if train is not None:
        tables["train"] = score(bnn, *predict_labelled(bnn, train, **drawing), **scoring)
        tables["gap"] = {
            key: value - tables["train"][key]
            for key, value in tables["test"].items()
            if key[1] in _LOSSES
        }
    for name, x in unfamiliar.items():
        tables[name] = _ood_scores(familiar, predict(bnn, x, **drawing), threshold)
    return pd.DataFrame(
        [(name, *key, value) for name, table in tables.items() for key, value in table.items()],
        columns=["data", "predictor", "metric", "value"],
    )


def _is_the_inputs(bnn: BNN, ood: Mapping[str, Any]) -> bool:
    """Whether its keys are the network's keywords, and not the names of several sets."""
    names = bnn.input_form and bnn.input_form[1]
    return isinstance(names, list | tuple) and {*names} <= {*ood}


def score(
    bnn: BNN, prediction: Prediction, y: Tensor, *, bins: int, level: float, threshold: float | None
) -> MetricValues:
    """The rows of `evaluate` for one prediction."""
    if isinstance(prediction, RegressionPrediction):
        return _regression_scores(prediction, y, level)
    return _classification_scores(Labelled.of(bnn, prediction, y), bins, threshold)


@dataclass(frozen=True, eq=False)
class Labelled:
    """A prediction beside its checked labels.

    The likelihood's unknown label is a last class of probability 0, and so always an error. If
    any label is ignored, each of the others stands as an example of its own.

    Attributes:
        owners: The example that each row belongs to, among those that have a label.
        known: Which of those examples have no unknown label.
    """

    prediction: ClassificationPrediction
    y: Tensor
    owners: Tensor
    known: Tensor

    @classmethod
    def of(cls, bnn: BNN, prediction: ClassificationPrediction, y: Tensor) -> "Labelled":
        *shape, classes = prediction.probs.shape
        values, owners = torch.tensor(shaped(as_floats(y, "y"), tuple(shape), "y")), None
        log_probs, reader = prediction.draw_log_probs, bnn.output_likelihood
        if reader.ignore_label is not None and not (counted := values != reader.ignore_label).all():
            if not counted.any():
                raise DataError("every label is the ignored one")
            values, log_probs = values[counted], log_probs[:, counted]
            owners = counted.nonzero()[:, 0].unique(return_inverse=True)[1]
        unknown = values == (math.nan if reader.unknown_label is None else reader.unknown_label)
        labels = torch.from_numpy(as_labels(values.masked_fill(unknown, 0), values.shape, classes))
        if unknown.any():
            log_probs = pad(log_probs, (0, 1), value=-math.inf)
        if log_probs is not prediction.draw_log_probs:
            prediction = ClassificationPrediction(log_probs)
        owners = torch.arange(len(values)) if owners is None else owners
        known = owners.bincount(unknown.reshape(len(values), -1).any(1).double()) == 0
        return cls(prediction, labels.masked_fill(unknown, classes), owners, known)

    def log_likelihood(self) -> Tensor:
        """[draws, examples], of the known ones."""
        rows = self.prediction.log_likelihood(self.y)
        sums = rows.new_zeros(len(rows), len(self.known)).index_add_(1, self.owners, rows)
        return sums[:, self.known]

    def share(self, marked: Tensor) -> float:
        """Of each example's labels, and then over the examples and the draws on the first axis."""
        rows = marked.reshape(len(marked), len(self.y), -1).double().mean((0, 2))
        return _mean(self.owners.bincount(rows) / self.owners.bincount())


def _nll_scores(log_likelihood: Tensor) -> MetricValues:
    average = log_likelihood.logsumexp(0) - math.log(len(log_likelihood))
    return {
        ("gibbs", "nll"): -log_likelihood.mean().item(),
        ("average", "nll"): -average.mean().item(),
    }


def _mean(values: Tensor) -> float:
    return values.double().mean().item()


def _classification_scores(labelled: Labelled, bins: int, threshold: float | None) -> MetricValues:
    prediction, y, known = labelled.prediction, labelled.y, labelled.known
    probs = prediction.probs
    choices = {
        "gibbs": prediction.draw_log_probs.argmax(-1),
        "average": prediction.labels[None],
        "vote": prediction.vote[None],
    }
    scores: MetricValues = {}
    for predictor, labels in choices.items():
        scores[predictor, "error"] = labelled.share(labels != y)
        scores[predictor, "accuracy"] = labelled.share(labels == y)
    scores |= _nll_scores(labelled.log_likelihood())
    briers = [metrics.brier(draw, y) for draw in prediction.draw_probs]
    scores["gibbs", "brier"] = sum(briers) / len(briers)
    scores["average", "brier"] = metrics.brier(probs, y)
    scores["average", "ece"] = metrics.ece(probs, y, bins)
    scores["average", "mce"] = metrics.mce(probs, y, bins)
    scores |= _uncertainty_scores(prediction, threshold)
    if threshold is not None:
        groups = metrics.selective_accuracy(probs, y, prediction.abstain(threshold))
        for group, accuracy in groups["accuracy"].items():
            scores["average", f"accuracy_{group}"] = accuracy
    if not known.all():
        scores["average", "unknown_label"] = _mean(~known)
    return scores


def _regression_scores(prediction: RegressionPrediction, y: Tensor, level: float) -> MetricValues:
    low, high = prediction.interval(level)
    rmse = metrics.rmse(prediction.mean, y)
    return {
        # A draw's squared error is, on average, that of the mean plus the draws' variance.
        ("gibbs", "rmse"): math.sqrt(rmse**2 + _mean(prediction.epistemic_variance)),
        ("average", "rmse"): rmse,
        **_nll_scores(prediction.log_likelihood(y)),
        ("average", "coverage"): metrics.coverage(low, high, y),
        ("average", "interval_width"): _mean(high - low),
        **_uncertainty_scores(prediction, None),
    }


def _uncertainty_scores(prediction: Prediction, threshold: float | None) -> MetricValues:
    if isinstance(prediction, RegressionPrediction):
        names = ["epistemic_variance", "aleatoric_variance"]
        return {("average", name): _mean(getattr(prediction, name)) for name in names}
    scores = {
        ("average", "entropy"): _mean(prediction.entropy),
        ("average", "mutual_information"): _mean(prediction.mutual_information),
    }
    if threshold is not None:
        scores["average", "declined"] = _mean(prediction.abstain(threshold))
    return scores


def _doubts(prediction: Prediction) -> dict[str, Tensor]:
    """MetricValues that rise with uncertainty, one for each example."""
    if isinstance(prediction, RegressionPrediction):
        doubts = {
            "epistemic_variance": prediction.epistemic_variance,
            "variance": prediction.variance,
        }
    else:
        doubts = {
            "entropy": prediction.entropy,
            "mutual_information": prediction.mutual_information,
            "confidence": -prediction.confidence,
        }
    return {name: doubt.reshape(len(prediction), -1).sum(1) for name, doubt in doubts.items()}


def _ood_scores(
    familiar: Prediction, unfamiliar: Prediction, threshold: float | None
) -> MetricValues:
    scores = _uncertainty_scores(unfamiliar, threshold)
    inside = _doubts(familiar)
    for name, outside in _doubts(unfamiliar).items():
        scores["average", f"auroc_{name}"] = metrics.auroc(inside[name], outside)
        scores["average", f"fpr95_{name}"] = metrics.fpr_at_tpr(inside[name], outside)
    return scores
