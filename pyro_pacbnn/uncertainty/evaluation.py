"""Every measure of a model's predictions, in one tidy table."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_pacbnn._checks import require_count, require_probability
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.data.examples import Data, as_examples
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, require_bnn, require_untransformed
from pyro_pacbnn.model.forward.calling import Takes
from pyro_pacbnn.uncertainty import metrics
from pyro_pacbnn.uncertainty.arrays import as_floats, as_labels, shaped
from pyro_pacbnn.uncertainty.classification import ClassificationPrediction
from pyro_pacbnn.uncertainty.predicting import BATCH_SIZE, Prediction, Samples, predict_in_parts
from pyro_pacbnn.uncertainty.regression import RegressionPrediction

MetricValues = dict[tuple[str, str], float]  # By predictor and metric.
# What is kept of a prediction: a number for each example or label, whatever the number of classes.
# A column under a predictor and a metric has that metric as its mean.
Columns = dict[tuple[str, str], Tensor]
# The first words of the other columns' keys.
_LABEL = "label"
_DOUBT = "doubt"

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

    Predictions are scored a part at a time, so many examples and classes need little memory.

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
    require_count("batch_size", batch_size)
    unfamiliar = _named_sets(bnn, ood)
    if taken := sorted({"test", "train", "gap"} & set(unfamiliar)):
        raise ValueError(f"{taken[0]!r} names other rows of the table: rename that ood set")
    in_parts = partial(
        predict_in_parts, bnn, draws=draws, smoothing=smoothing, samples=samples, seed=seed
    )

    def of_labelled(labelled: Data) -> Columns:
        examples = as_examples(matched(bnn, labelled))
        require_untransformed(bnn, examples)
        return _joined(
            _columns(bnn, prediction, torch.cat(targets).cpu(), level, threshold)
            | (_doubts(prediction) if unfamiliar else {})
            for prediction, targets in in_parts(examples.batches(batch_size))
        )

    def of_unlabelled(inputs: object) -> Columns:
        batches = Takes.of(bnn.net, bnn.input_form).batches(matched(bnn, inputs), batch_size)
        return _joined(
            _uncertainties(prediction, threshold) | _doubts(prediction)
            for prediction, _ in in_parts((x, None) for x in batches)
        )

    familiar = of_labelled(data)
    if threshold is not None and bnn.output_likelihood.task != "classification":
        raise ValueError("threshold applies to class probabilities, and this is a regression")
    tables = {"test": _scores(familiar, bins)}
    if train is not None:
        tables["train"] = _scores(of_labelled(train), bins)
        tables["gap"] = {
            (predictor, metric): value - tables["train"][predictor, metric]
            for (predictor, metric), value in tables["test"].items()
            if metric in _LOSSES
        }
    for name, x in unfamiliar.items():
        tables[name] = _ood_scores(familiar, of_unlabelled(x))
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
    return _scores(_columns(bnn, prediction, y, level, threshold), bins)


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

    def shares(self, marked: Tensor) -> Tensor:
        """The marked share of each example's labels, averaged over the draws (axis 0)."""
        rows = marked.reshape(len(marked), len(self.y), -1).double().mean((0, 2))
        return self.owners.bincount(rows) / self.owners.bincount()


def _equal_to(values: Tensor, label: int | None) -> Tensor:
    return torch.zeros_like(values, dtype=torch.bool) if label is None else values == label


def _joined(parts: Iterable[Columns]) -> Columns:
    pieces: dict[tuple[str, str], list[Tensor]] = {}
    for part in parts:
        for key, column in part.items():
            pieces.setdefault(key, []).append(column.flatten())
    return {key: torch.cat(columns) for key, columns in pieces.items()}


def _columns(
    bnn: BNN, prediction: Prediction, y: Tensor, level: float, threshold: float | None
) -> Columns:
    if isinstance(prediction, RegressionPrediction):
        return _regression_columns(prediction, y, level)
    if _equal_to(y, bnn.output_likelihood.ignore_label).all():  # Another part may have labels.
        return {}
    return _classification_columns(Labelled.of(bnn, prediction, y), threshold)


def _classification_columns(labelled: Labelled, threshold: float | None) -> Columns:
    prediction = labelled.prediction
    y = labelled.y
    choices = {
        "gibbs": prediction.draw_log_probs.argmax(-1),
        "average": prediction.labels[None],
        "vote": prediction.vote[None],
    }
    columns: Columns = {}
    for predictor, labels in choices.items():
        columns[predictor, "error"] = labelled.shares(labels != y)
        columns[predictor, "accuracy"] = labelled.shares(labels == y)
    columns |= _nll_columns(labelled.log_likelihood())
    briers = sum(metrics.brier_of_each(draw, y) for draw in prediction.draw_probs)
    columns["gibbs", "brier"] = torch.as_tensor(briers / prediction.draws)
    columns["average", "brier"] = torch.from_numpy(metrics.brier_of_each(prediction.probs, y))
    columns[_LABEL, "confidence"] = prediction.confidence
    columns[_LABEL, "correct"] = prediction.labels == y
    columns |= _uncertainties(prediction, threshold)
    columns["average", "unknown_label"] = ~labelled.known
    return columns


def _regression_columns(prediction: RegressionPrediction, y: Tensor, level: float) -> Columns:
    """Those of the RMSE hold its square."""
    low, high = prediction.interval(level)
    targets = torch.tensor(shaped(as_floats(y, "y"), tuple(prediction.mean.shape), "y"))
    squares = (prediction.mean.double() - targets).square()
    return {
        # A draw's squared error is, on average, that of the mean plus the draws' variance.
        ("gibbs", "rmse"): squares + prediction.epistemic_variance,
        ("average", "rmse"): squares,
        **_nll_columns(prediction.log_likelihood(y)),
        ("average", "coverage"): (low <= targets) & (targets <= high),
        ("average", "interval_width"): high - low,
        **_uncertainties(prediction, None),
    }


def _nll_columns(log_likelihood: Tensor) -> Columns:
    return {
        ("gibbs", "nll"): -log_likelihood.mean(0),
        ("average", "nll"): math.log(len(log_likelihood)) - log_likelihood.logsumexp(0),
    }


def _uncertainties(prediction: Prediction, threshold: float | None) -> Columns:
    if isinstance(prediction, RegressionPrediction):
        names = ["epistemic_variance", "aleatoric_variance"]
        return {("average", name): getattr(prediction, name) for name in names}
    columns = {
        ("average", "entropy"): prediction.entropy,
        ("average", "mutual_information"): prediction.mutual_information,
    }
    if threshold is not None:
        columns["average", "declined"] = prediction.abstain(threshold)
    return columns


def _doubts(prediction: Prediction) -> Columns:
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
    return {
        (_DOUBT, name): doubt.reshape(len(prediction), -1).sum(1) for name, doubt in doubts.items()
    }


def _scores(columns: Columns, bins: int) -> MetricValues:
    if all(kind == _DOUBT for kind, _ in columns):
        raise DataError("every label is the ignored one")
    scores: MetricValues = {}
    for key, column in columns.items():
        if key == (_LABEL, "confidence"):
            correct = columns[_LABEL, "correct"]
            table = metrics.binned(column.flatten().numpy(), correct.flatten().numpy(), bins)
            scores["average", "ece"], scores["average", "mce"] = metrics.calibration_errors(table)
        elif key == ("average", "declined"):
            correct = columns[_LABEL, "correct"]
            scores[key] = _mean(column)
            scores["average", "accuracy_answered"] = _mean(correct[~column])
            scores["average", "accuracy_declined"] = _mean(correct[column])
        elif key[1] == "rmse":
            scores[key] = math.sqrt(_mean(column))
        elif key[0] not in (_LABEL, _DOUBT):
            scores[key] = _mean(column)
    if scores.get(("average", "unknown_label")) == 0:
        del scores["average", "unknown_label"]
    return scores


def _ood_scores(familiar: Columns, unfamiliar: Columns) -> MetricValues:
    scores: MetricValues = {}
    for key, column in unfamiliar.items():
        kind, name = key
        if kind == _DOUBT:
            scores["average", f"auroc_{name}"] = metrics.auroc(familiar[key], column)
            scores["average", f"fpr95_{name}"] = metrics.fpr_at_tpr(familiar[key], column)
        else:
            scores[key] = _mean(column)
    return scores


def _mean(values: Tensor) -> float:
    return values.double().mean().item()
