"""Every measure of a model's predictions, in one tidy table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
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
from pyro_pacbnn.uncertainty.arrays import as_floats, as_labels, shaped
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
    ood: object = None,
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
    unfamiliar = _named_sets(bnn, ood)
    if taken := sorted({"test", "train", "gap"} & set(unfamiliar)):
        raise ValueError(f"{taken[0]!r} names other rows of the table: rename that ood set")
    drawing: dict[str, Any] = {
        "draws": draws,
        "smoothing": smoothing,
        "samples": samples,
        "batch_size": batch_size,
        "seed": seed,
    }
    scored = partial(score, bnn, bins=bins, level=level, threshold=threshold)

    familiar, y = predict_labelled(bnn, data, **drawing)
    if threshold is not None and bnn.output_likelihood.task != "classification":
        raise ValueError("threshold applies to class probabilities, and this is a regression")
    tables = {"test": scored(familiar, y)}
    if train is not None:
        tables["train"] = scored(*predict_labelled(bnn, train, **drawing))
        tables["gap"] = {
            (predictor, metric): value - tables["train"][predictor, metric]
            for (predictor, metric), value in tables["test"].items()
            if metric in _LOSSES
        }
    for name, x in unfamiliar.items():
        tables[name] = _ood_scores(familiar, predict(bnn, x, **drawing), threshold)
    return pd.DataFrame(
        [(name, *key, value) for name, table in tables.items() for key, value in table.items()],
        columns=["data", "predictor", "metric", "value"],
    )


def _named_sets(bnn: BNN, ood: object) -> Mapping[str, object]:
    if ood is None:
        return {}
    return ood if isinstance(ood, Mapping) and not _is_the_inputs(bnn, ood) else {"ood": ood}


def _is_the_inputs(bnn: BNN, ood: Mapping[str, object]) -> bool:
    """Whether its keys are the network's keywords, and not the names of several sets."""
    names = bnn.input_form and bnn.input_form[1]
    return isinstance(names, list | tuple) and set(names) <= set(ood)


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
        """Check the labels `y`, and set the likelihood's ignored and unknown ones apart."""
        *shape, classes = prediction.probs.shape
        values = torch.tensor(shaped(as_floats(y, "y"), tuple(shape), "y"))
        log_probs = prediction.draw_log_probs
        owners = torch.arange(len(values))
        counted = ~_equal_to(values, bnn.output_likelihood.ignore_label)
        if not counted.any():
            raise DataError("every label is the ignored one")
        if not counted.all():
            values = values[counted]
            log_probs = log_probs[:, counted]
            owners = counted.nonzero()[:, 0].unique(return_inverse=True)[1]
        unknown = _equal_to(values, bnn.output_likelihood.unknown_label)
        labels = torch.from_numpy(as_labels(values.masked_fill(unknown, 0), values.shape, classes))
        if unknown.any():
            log_probs = pad(log_probs, (0, 1), value=-math.inf)
        if log_probs is not prediction.draw_log_probs:
            prediction = ClassificationPrediction(log_probs)
        known = owners.bincount(unknown.reshape(len(values), -1).any(1).double()) == 0
        return cls(prediction, labels.masked_fill(unknown, classes), owners, known)

    def log_likelihood(self) -> Tensor:
        """The log-likelihood of each example that is `known`, [draws, examples]."""
        rows = self.prediction.log_likelihood(self.y)
        sums = rows.new_zeros(len(rows), len(self.known)).index_add_(1, self.owners, rows)
        return sums[:, self.known]

    def share(self, marked: Tensor) -> float:
        """The marked share of each example's labels, averaged over examples and draws (axis 0)."""
        rows = marked.reshape(len(marked), len(self.y), -1).double().mean((0, 2))
        return _mean(self.owners.bincount(rows) / self.owners.bincount())


def _equal_to(values: Tensor, label: int | None) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool) if label is None else values == label


def _nll_scores(log_likelihood: Tensor) -> MetricValues:
    average = log_likelihood.logsumexp(0) - math.log(len(log_likelihood))
    return {
        ("gibbs", "nll"): -log_likelihood.mean().item(),
        ("average", "nll"): -average.mean().item(),
    }


def _mean(values: Tensor) -> float:
    return values.double().mean().item()


def _classification_scores(labelled: Labelled, bins: int, threshold: float | None) -> MetricValues:
    prediction = labelled.prediction
    y = labelled.y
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
    if not labelled.known.all():
        scores["average", "unknown_label"] = _mean(~labelled.known)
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
    """Scores that rise with uncertainty, one for each example."""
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
