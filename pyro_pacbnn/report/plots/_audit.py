"""A class's curves with the certified point, and the columns that a model relies on."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from sklearn.metrics import precision_recall_curve, roc_auc_score, roc_curve

from pyro_pacbnn.report.plots._axes import BLUE, GREEN, GREY, RED, axes_or_new, percent, plain

_MOST_POINTS = 1000


@dataclass(frozen=True, eq=False)
class Curve:
    """One class against the rest, with the bounds that are proven for it."""

    is_own: np.ndarray
    is_predicted: np.ndarray
    scores: np.ndarray
    least_recall: float | None
    least_precision: float | None

    @property
    def recall(self) -> float:
        return float(self.is_predicted[self.is_own].mean())


def roc(curve: Curve, *, ax: Axes) -> Axes:
    ax = axes_or_new(ax)
    false_alarms, recalls, _ = roc_curve(curve.is_own, curve.scores)
    area = roc_auc_score(curve.is_own, curve.scores)
    ax.plot(_thinned(false_alarms), _thinned(recalls), color=BLUE, label=f"area {area:.3f}")
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    if curve.least_recall is not None:
        ax.axhspan(curve.least_recall, 1, color=GREEN, alpha=0.2, linewidth=0, label="proven")
    ax.set(xlabel="false alarms among the other classes", ylabel="recall")
    return _with_the_rule(ax, (float(curve.is_predicted[~curve.is_own].mean()), curve.recall))


def precision_recall(curve: Curve, *, ax: Axes) -> Axes:
    ax = axes_or_new(ax)
    precisions, recalls, _ = precision_recall_curve(curve.is_own, curve.scores)
    ax.plot(_thinned(recalls[:-1]), _thinned(precisions[:-1]), color=BLUE)
    ax.axhline(curve.is_own.mean(), color=GREY, linestyle="--")
    if curve.least_recall is not None or curve.least_precision is not None:
        span = [curve.least_recall or 0, 1]
        least = curve.least_precision or 0
        ax.fill_between(span, least, 1, color=GREEN, alpha=0.2, linewidth=0, label="proven")
    ax.set(xlabel="recall", ylabel="precision")
    predicted = curve.is_own[curve.is_predicted]
    return _with_the_rule(ax, (curve.recall, float(predicted.mean()) if len(predicted) else 0.0))


def importances(by_column: pd.Series, *, ax: Axes) -> Axes:
    ax = axes_or_new(ax)
    at = np.arange(len(by_column))
    ax.barh(at, by_column, color=BLUE)
    ax.set_yticks(at, [plain(name, 24) for name in by_column.index])
    ax.invert_yaxis()
    ax.set(xlabel="growth of the squared error")
    ax.locator_params(axis="x", nbins=5)
    ax.xaxis.set_major_formatter(percent())
    return ax


def _with_the_rule(ax: Axes, point: tuple[float, float]) -> Axes:
    ax.plot(*point, "o", color=RED, label="certified rule", clip_on=False)
    ax.set(xlim=(0, 1), ylim=(0, 1.02))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(percent())
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, columnspacing=0.8)
    return ax


def _thinned(values: np.ndarray) -> np.ndarray:
    """With both ends, so that a large sample does not make a large page."""
    return values[np.linspace(0, len(values) - 1, min(len(values), _MOST_POINTS)).astype(int)]
