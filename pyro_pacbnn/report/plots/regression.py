"""Plots of a regression's predictions and intervals."""

from typing import Any

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_pacbnn.report.plots._axes import BLUE, GREY, RED, axes_or_new, percent, plain
from pyro_pacbnn.uncertainty.arrays import as_array, as_floats, shaped
from pyro_pacbnn.uncertainty.regression import RegressionPrediction

_MOST_POINTS = 400


def regression_bands(
    x: ArrayLike,
    prediction: RegressionPrediction,
    *,
    data: tuple[ArrayLike, ArrayLike] | None = None,
    level: float = 0.9,
    output: int = 0,
    input_name: str = "x",
    target_name: str = "y",
    ax: Axes | None = None,
) -> Axes:
    """The mean along one input, with a band for the function and a wider one for new targets.

    Args:
        x: The input's value for each example of the prediction, in any order.
        prediction: The prediction.
        data: Observed (input values, targets) to scatter.
        level: The share that each band holds.
        output: Which output to show, where there are several.
        input_name: The label of the horizontal axis.
        target_name: The label of the vertical axis.
        ax: The axes to draw on.
    """
    position = shaped(as_floats(x, "x"), (len(prediction),), "x")
    order = position.argsort()
    position = position[order]
    mean, low, high, by_draw = _parts(prediction, level, order, output)
    tails = [(1 - level) / 2, (1 + level) / 2]
    function_low, function_high = np.quantile(by_draw, tails, axis=1)

    ax = axes_or_new(ax)
    band: dict[str, Any] = {"color": BLUE, "linewidth": 0}
    share = f"{100 * level:g}%"
    ax.fill_between(position, low, high, alpha=0.15, label=f"{share} of new targets", **band)
    ax.fill_between(
        position, function_low, function_high, alpha=0.35, label=f"{share} of drawn means", **band
    )
    sns.lineplot(x=position, y=mean, color=BLUE, label="mean", estimator=None, ax=ax)
    if data is not None:
        targets = _column(data[1], output)
        inputs = shaped(as_floats(data[0], "data[0]"), targets.shape, "data[0]")
        sns.scatterplot(x=inputs, y=targets, color="0.15", s=10, linewidth=0, label="data", ax=ax)
    ax.set(xlabel=plain(input_name), ylabel=plain(target_name))
    ax.legend(frameon=False)
    return ax


def predicted_against_observed(
    prediction: RegressionPrediction,
    y: ArrayLike,
    *,
    level: float = 0.9,
    output: int = 0,
    target_name: str = "y",
    ax: Axes | None = None,
) -> Axes:
    """Each example's mean and interval against its target; of more than 400, an even selection."""
    observed = _column(shaped(as_floats(y, "y"), tuple(prediction.mean.shape), "y"), output)
    shown = np.linspace(0, len(observed) - 1, min(len(observed), _MOST_POINTS)).round().astype(int)
    observed = observed[shown]
    mean, low, high, _ = _parts(prediction, level, shown, output)
    inside = (low <= observed) & (observed <= high)

    ax = axes_or_new(ax)
    ends = [observed.min(), observed.max()]
    ax.plot(ends, ends, color=GREY, linestyle="--", linewidth=1)
    for group, color, marker, label in [
        (inside, BLUE, "o", f"inside its {100 * level:g}% interval"),
        (~inside, RED, "X", "outside"),
    ]:
        if group.any():
            ax.vlines(observed[group], low[group], high[group], color=color, alpha=0.3, linewidth=1)
            sns.scatterplot(
                x=observed[group], y=mean[group], color=color, marker=marker, label=label, ax=ax
            )
    ax.set(xlabel=f"observed {plain(target_name)}", ylabel=f"predicted {plain(target_name)}")
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1), handletextpad=0)
    return ax


def interval_coverage(
    prediction: RegressionPrediction, y: ArrayLike, *, ax: Axes | None = None
) -> Axes:
    """The share of targets inside their central interval, against the interval's level."""
    levels = np.linspace(0, 1, 21)
    # A target is inside the central interval of every level from this one up.
    least_level = np.sort(np.abs(2 * as_array(prediction.cdf(y)).ravel() - 1))
    covered = np.searchsorted(least_level, levels, side="right") / len(least_level)
    ax = axes_or_new(ax)
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1)
    sns.lineplot(x=levels, y=covered, color=BLUE, marker="o", clip_on=False, ax=ax)
    ax.set(xlabel="level of the interval", ylabel="targets inside", xlim=(0, 1), ylim=(0, 1))
    ax.xaxis.set_major_formatter(percent())
    ax.yaxis.set_major_formatter(percent())
    return ax


def _column(y: ArrayLike, output: int) -> np.ndarray:
    targets = as_floats(y, "y")
    return targets.reshape(len(targets), -1)[:, output]


def _parts(
    prediction: RegressionPrediction, level: float, rows: np.ndarray, output: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For one output and some examples: the mean, the interval's ends, and each draw's mean."""
    outputs = prediction.mean[0].numel()
    if not 0 <= output < outputs:
        raise ValueError(f"output must be from 0 to {outputs - 1}, not {output}")

    def chosen(values: Tensor) -> np.ndarray:
        return as_array(values).reshape(len(prediction), outputs, -1)[rows, output]

    low, high = prediction.interval(level)
    by_draw = chosen(prediction.draw_means.movedim(0, -1))
    return chosen(prediction.mean)[:, 0], chosen(low)[:, 0], chosen(high)[:, 0], by_draw
