"""Accuracy, calibration and out-of-distribution scores, as plain functions of arrays.

They take tensors, arrays or lists. `probs` is [N, k] with rows that sum to 1, and `y` is [N] with
labels from 0 to k - 1. With several yes-or-no labels, [N, labels, 2] and [N, labels], each label
of each example counts as one decision. Logarithms are natural, and a tie goes to the first class.
"""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import entr

from pyro_pacbnn._checks import require_count
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.uncertainty.arrays import (
    Floats,
    as_array,
    as_floats,
    as_probabilities,
    labelled,
    shaped,
)

__all__ = [
    "accuracy",
    "auroc",
    "brier",
    "coverage",
    "ece",
    "entropy",
    "fpr_at_tpr",
    "mce",
    "mutual_information",
    "nll",
    "reliability",
    "risk_coverage",
    "rmse",
    "selective_accuracy",
]


def accuracy(probs: ArrayLike, y: ArrayLike) -> float:
    """The share of examples whose most probable class is the true one."""
    probs, y = labelled(probs, y)
    return float((probs.argmax(1) == y).mean())


def nll(probs: ArrayLike, y: ArrayLike) -> float:
    """The mean of -log p(y), in nats. It is infinite if a true class has probability 0."""
    probs, y = labelled(probs, y)
    with np.errstate(divide="ignore"):
        return float(0.0 - np.log(probs[np.arange(len(y)), y]).mean())


def brier(probs: ArrayLike, y: ArrayLike) -> float:
    """The mean of sum_c (p_c - [y = c])^2, from 0 to 2. It sums over both of two classes too."""
    return float(brier_of_each(probs, y).mean())


def brier_of_each(probs: ArrayLike, y: ArrayLike) -> Floats:
    probs, y = labelled(probs, y)
    return np.square(probs).sum(1) - 2 * probs[np.arange(len(y)), y] + 1


def reliability(probs: ArrayLike, y: ArrayLike, bins: int = 15) -> pd.DataFrame:
    """Top-label confidence against accuracy, in bins of equal width.

    Bin b holds the confidences in (b/bins, (b + 1)/bins]: one on an edge goes to the lower bin.

    Returns:
        A row a bin: `lower`, `upper`, `count`, and the mean `confidence` and `accuracy`, which
        are nan for an empty bin.
    """
    is_float32 = as_array(probs).dtype == np.float32
    probs, y = labelled(probs, y)
    confidence = probs.max(1).astype(np.float32 if is_float32 else np.float64)
    return binned(confidence, probs.argmax(1) == y, bins)


def binned(confidence: np.ndarray, correct: np.ndarray, bins: int) -> pd.DataFrame:
    """`reliability`, from each example's largest probability and whether its class is right."""
    require_count("bins", bins)
    edges = np.arange(bins + 1) / bins
    # In the same type, a float32 0.6, which is just above 0.6, is on its edge.
    inner = edges[1:-1].astype(confidence.dtype)
    which = np.searchsorted(inner, confidence, side="left")
    count = np.bincount(which, minlength=bins)
    divisor = np.where(count > 0, count, np.nan)
    return pd.DataFrame(
        {
            "lower": edges[:-1],
            "upper": edges[1:],
            "count": count,
            "confidence": np.bincount(which, confidence, bins) / divisor,
            "accuracy": np.bincount(which, correct, bins) / divisor,
        }
    )


def ece(probs: ArrayLike, y: ArrayLike, bins: int = 15) -> float:
    """Expected calibration error: sum_b (n_b/N) |accuracy_b - confidence_b|.

    The bins are those of `reliability`.
    """
    return calibration_errors(reliability(probs, y, bins))[0]


def mce(probs: ArrayLike, y: ArrayLike, bins: int = 15) -> float:
    """Maximum calibration error: max_b |accuracy_b - confidence_b| over the occupied bins.

    The bins are those of `reliability`. One that holds a single example can decide it.
    """
    return calibration_errors(reliability(probs, y, bins))[1]


def calibration_errors(table: pd.DataFrame) -> tuple[float, float]:
    """`ece` and `mce` of a table of `reliability`."""
    occupied = table.dropna()
    gaps = (occupied.accuracy - occupied.confidence).abs()
    return float(np.average(gaps, weights=occupied["count"])), float(gaps.max())


def entropy(probs: ArrayLike) -> Floats:
    """-sum_c p_c log p_c for each example."""
    return entr(as_probabilities(probs)).sum(-1)


def mutual_information(draw_probs: ArrayLike) -> Floats:
    """The entropy of the mean prediction less the mean entropy, from [draws, N, k].

    It is the part of the uncertainty that is about the weights, and 0 where all draws agree.
    """
    probs = as_probabilities(draw_probs, "draw_probs")
    if probs.ndim < 3:
        raise DataError(f"draw_probs has shape {list(probs.shape)}, but must be [draws, N, k]")
    return np.maximum(entr(probs.mean(0)).sum(-1) - entr(probs).sum(-1).mean(0), 0.0)


def selective_accuracy(probs: ArrayLike, y: ArrayLike, declined: ArrayLike) -> pd.DataFrame:
    """`count`, `share` and `accuracy` of the rows "answered" and "declined".

    `declined` is a mask such as `prediction.abstain(0.2)`. An empty group's accuracy is nan.
    """
    shape = as_probabilities(probs).shape[:-1]
    mask = shaped(as_array(declined), shape, "declined").ravel()
    if mask.dtype != bool:
        raise DataError("declined must be a mask of True and False, not indices or scores")
    probs, y = labelled(probs, y)
    correct = probs.argmax(1) == y
    rows = [
        (int(group.sum()), group.mean(), correct[group].mean() if group.any() else math.nan)
        for group in (~mask, mask)
    ]
    return pd.DataFrame(
        rows, index=["answered", "declined"], columns=["count", "share", "accuracy"]
    )


def risk_coverage(
    probs: ArrayLike, y: ArrayLike, confidence: ArrayLike | None = None
) -> pd.DataFrame:
    """The error left when only the examples with a confidence of at least `threshold` are answered.

    Args:
        probs: The predictions.
        y: The labels.
        confidence: A score for each example. The default is its largest probability;
            `prediction.median_confidence` gives the curve of `prediction.abstain`.

    Returns:
        A row for each distinct score, falling: `threshold`, `coverage` (the share answered) and
        `risk` (the error on those).
    """
    probs = as_probabilities(probs)
    scores = probs.max(-1) if confidence is None else as_floats(confidence, "confidence")
    scores = shaped(scores, probs.shape[:-1], "confidence").ravel()
    probs, y = labelled(probs, y)
    negated, which, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    answered = counts.cumsum()
    errors = np.bincount(which, probs.argmax(1) != y).cumsum()
    return pd.DataFrame(
        {"threshold": -negated, "coverage": answered / len(y), "risk": errors / answered}
    )


def auroc(scores_in: ArrayLike, scores_out: ArrayLike) -> float:
    """The probability that an out-of-distribution example scores above a familiar one.

    Scores rise with uncertainty, as entropy does, and a tie counts half. 0.5 is chance.
    """
    inside = np.sort(as_floats(scores_in, "scores_in").ravel())
    outside = as_floats(scores_out, "scores_out").ravel()
    below = np.searchsorted(inside, outside, "left") + np.searchsorted(inside, outside, "right")
    return float(below.mean() / (2 * len(inside)))


def fpr_at_tpr(scores_in: ArrayLike, scores_out: ArrayLike, tpr: float = 0.95) -> float:
    """The share of out-of-distribution examples let through while `tpr` of familiar ones are.

    Familiar examples are the positives. Scores rise with uncertainty, and an example passes if
    its score is at most the lowest threshold that passes `tpr` of `scores_in`.
    """
    if not 0 < tpr <= 1:
        raise ValueError(f"tpr must be above 0 and at most 1, not {tpr!r}")
    inside = np.sort(as_floats(scores_in, "scores_in").ravel())
    passed = np.arange(1, len(inside) + 1) / len(inside)
    threshold = inside[np.searchsorted(passed, tpr)]
    return float((as_floats(scores_out, "scores_out") <= threshold).mean())


def rmse(mean: ArrayLike, y: ArrayLike) -> float:
    """The root of the mean squared error, over examples and outputs."""
    mean = as_floats(mean, "mean")
    return math.sqrt(np.square(mean - shaped(as_floats(y, "y"), mean.shape, "y")).mean())


def coverage(low: ArrayLike, high: ArrayLike, y: ArrayLike) -> float:
    """The share of targets with low <= y <= high."""
    low = as_floats(low, "low")
    high = shaped(as_floats(high, "high"), low.shape, "high")
    y = shaped(as_floats(y, "y"), low.shape, "y")
    return float(((low <= y) & (y <= high)).mean())
