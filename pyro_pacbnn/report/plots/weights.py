"""Plots of the posterior over the weights."""

from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from pyro_pacbnn.report.plots._axes import BLUE, GREY, ORANGE, axes_or_new, percent, plain, say

_AXIS_LABELS = {
    "mean": "mean weight",
    "mean_abs": "mean size of a weight",
    "scale": "standard deviation of a weight",
    "signal_to_noise": "signal-to-noise ratio",
    "kl": "KL (nats)",
    "kl_share": "share of the KL",
}


def layers(table: pd.DataFrame, *, statistic: str = "scale", ax: Axes | None = None) -> Axes:
    """One column of `diagnostics.layers` as a bar a layer. "scale" shows the prior's beside it."""
    if statistic not in table:
        raise ValueError(f"the table has no column {statistic!r}, only {list(table.columns)}")
    ax = axes_or_new(ax)
    label = _AXIS_LABELS.get(statistic, plain(statistic))
    values = table[statistic].replace(np.inf, np.nan).to_numpy(float)
    if np.isnan(values).all():
        return say(ax, f"This model has no {label} by layer.")
    rows = np.arange(len(table))
    sns.barplot(
        x=values, y=rows, order=rows, orient="y", color=BLUE, saturation=1, errorbar=None, ax=ax
    )
    if statistic == "scale" and table["prior_scale"].notna().any():
        ax.containers[-1].set_label("posterior")
        ax.plot(table["prior_scale"], rows, "D", color=ORANGE, label="prior", clip_on=False)
        ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    ax.set_yticks(rows, [plain(name, 28) for name in table["layer"]])
    ax.set(xlabel=label, ylabel=None)
    if statistic == "kl_share":
        ax.xaxis.set_major_formatter(percent())
    return ax


def prior_posterior(idata: Any, name: str, *, ax: Axes | None = None) -> Axes:
    """Prior against posterior for a variable of `to_arviz`, pooled over its elements.

    The axis spans the central 99% of each, so that a heavy tail does not hide the rest.
    """
    if name not in idata["posterior"]:
        known = list(idata["posterior"].data_vars)
        raise ValueError(f"the posterior has no variable {name!r}, only {known}")
    ax = axes_or_new(ax)
    groups = {"prior": GREY, "posterior": BLUE}
    for group, color in groups.items():
        if group in idata and name in idata[group]:
            values = np.asarray(idata[group][name], dtype=float).ravel()
            low, high = np.quantile(values, [0.005, 0.995])
            sns.histplot(
                x=values,
                bins=min(60, 2 * round(len(values) ** (1 / 3)) + 1),
                binrange=(low, high) if low < high else None,
                stat="density",
                element="step",
                alpha=0.35,
                color=color,
                label=group,
                ax=ax,
            )
    ax.set(xlabel=plain(name), ylabel="density")
    ax.legend(frameon=False)
    return ax
