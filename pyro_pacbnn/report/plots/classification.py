"""Plots of a classifier's calibration, uncertainty and abstentions."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.report.plots._axes import BLUE, GREY, PALETTE, axes_or_new, percent, plain, say
from pyro_pacbnn.uncertainty import metrics
from pyro_pacbnn.uncertainty.arrays import as_array, shaped
from pyro_pacbnn.uncertainty.classification import ClassificationPrediction, class_labels


def reliability(probs: ArrayLike, y: ArrayLike, *, bins: int = 15, ax: Axes | None = None) -> Axes:
    """Accuracy against confidence in the bins of `metrics.reliability`; larger dots hold more."""
    ax = axes_or_new(ax)
    table = metrics.reliability(probs, y, bins).dropna()
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
    sns.scatterplot(
        table,
        x="confidence",
        y="accuracy",
        s=15 + 250 * np.sqrt(table["count"] / table["count"].sum()),
        color=BLUE,
        clip_on=False,
        zorder=3,
        ax=ax,
    )
    ax.set(xlim=(0, 1.04), ylim=(0, 1.06))
    ax.xaxis.set_major_formatter(percent())
    ax.yaxis.set_major_formatter(percent())
    ax.text(0.04, 0.9, f"ECE {metrics.ece(probs, y, bins):.1%}", transform=ax.transAxes)
    return ax


def risk_coverage(
    prediction: ClassificationPrediction, y: ArrayLike, *, ax: Axes | None = None
) -> Axes:
    """The error on the answered against the share answered, over all thresholds of `abstain`."""
    ax = axes_or_new(ax)
    curve = metrics.risk_coverage(prediction.probs, y, prediction.median_confidence)
    marker = "o" if len(curve) == 1 else None
    sns.lineplot(curve, x="coverage", y="risk", color=BLUE, marker=marker, estimator=None, ax=ax)
    ax.set(xlabel="share answered, surest first", ylabel="error on the answered", xlim=(0, 1.02))
    top = 1.05 * curve.risk.max() or 0.01
    ax.set_ylim(-0.02 * top, top)
    ax.xaxis.set_major_formatter(percent())
    ax.yaxis.set_major_formatter(percent())
    return ax


def entropy(predictions: Mapping[str, ClassificationPrediction], *, ax: Axes | None = None) -> Axes:
    """A histogram of predictive entropy for each named prediction, in or out of distribution."""
    if not predictions:
        raise ValueError("pass at least one prediction, as {name: prediction}")
    ax = axes_or_new(ax)
    most = math.log(max(prediction.probs.shape[-1] for prediction in predictions.values()))
    for (name, prediction), color in zip(predictions.items(), cycle(PALETTE)):
        sns.histplot(
            x=as_array(prediction.entropy).astype(float).ravel().clip(0, most),
            bins=25,
            binrange=(0, most),
            stat="probability",
            element="step",
            alpha=0.35,
            color=color,
            label=plain(name),
            ax=ax,
        )
    ax.set(xlabel="predictive entropy (nats)", ylabel="share of each group", xlim=(0, most))
    ax.yaxis.set_major_formatter(percent())
    ax.legend(frameon=False)
    return ax


def declined_examples(
    images: ArrayLike,
    prediction: ClassificationPrediction,
    *,
    threshold: float = 0.2,
    y: ArrayLike | None = None,
    class_names: Sequence[str] | None = None,
    limit: int = 12,
    ax: Axes | None = None,
) -> Axes:
    """The images that `abstain(threshold)` declines, least sure first, with the best guess.

    Args:
        images: [N, H, W] or [N, C, H, W], in the prediction's order and on any scale.
        prediction: The prediction for them.
        threshold: As in `abstain`.
        y: Their true labels, to show as well.
        class_names: A name for each class.
        limit: The most images to show.
        ax: The axes to draw on.
    """
    pixels = as_array(images)
    if pixels.ndim not in (3, 4) or len(pixels) != len(prediction) or prediction.probs.ndim != 2:
        raise DataError(
            f"images has shape {list(pixels.shape)}, but must be [N, H, W] or [N, C, H, W] for the "
            f"N = {len(prediction)} examples of a prediction with one label each"
        )
    ax = axes_or_new(ax)
    names = dict(enumerate(class_labels(class_names, prediction.probs.shape[-1])))
    truth = None if y is None else shaped(as_array(y), (len(prediction),), "y")
    order = prediction.median_confidence.argsort(stable=True)
    shown = order[prediction.abstain(threshold)[order]][:limit].tolist()
    if not shown:
        return say(ax, f"No example is declined at a threshold of {threshold:g}.")
    guesses = prediction.labels
    columns = max(3, math.ceil(math.sqrt(2.2 * len(shown))))
    for position, example in enumerate(shown):
        row, column = divmod(position, columns)
        left = 1.25 * column
        top = 1.6 * row
        ax.imshow(
            _displayable(pixels[example]),
            extent=(left, left + 1, top + 1, top),
            cmap="gray",
            interpolation="nearest",
        )
        caption = f"guess: {plain(names[int(guesses[example])], 12)}"
        if truth is not None:
            caption += f"\ntruth: {plain(names.get(int(truth[example]), 'unknown'), 12)}"
        ax.text(left + 0.5, top + 1.06, caption, ha="center", va="top", fontsize="small")
    ax.set(xlim=(-0.125, 1.25 * columns - 0.125), ylim=(top + 1.5, 0))
    ax.set_axis_off()
    return ax


def _displayable(image: np.ndarray) -> np.ndarray:
    """Grey [H, W] or colour [H, W, 3], stretched to [0, 1]: inputs may be standardised."""
    image = image.astype(float)
    if image.ndim == 3:
        image = np.moveaxis(image, 0, -1) if len(image) == 3 else image.mean(0)
    return (image - image.min()) / (np.ptp(image) or 1)
