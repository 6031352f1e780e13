"""One column of `compare`'s table."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pyro_pacbnn.report.plots._axes import BLUE, GREY, axes_or_new, plain

_LABELS = {
    "elbo": "ELBO (nats), higher is better",
    "evidence_bound": "bound on the log evidence (nats), higher is better",
    "loo": "LOO (nats), higher is better where its verdict allows it",
    "test_nll": "test NLL (nats), lower is better",
    "test_error": "test error, lower is better",
    "test_rmse": "test RMSE, lower is better",
    "certificate": "certified bound, lower is better",
    "kl": "KL (nats)",
    "estimate": "the paper's estimate of the gap (nats), which proves nothing",
    "corrected_estimate": "corrected estimate of the gap (nats), which proves nothing",
}


def comparison(table: pd.DataFrame, column: str = "elbo", *, ax: Axes | None = None) -> Axes:
    """One column of `compare`'s table, with two standard errors where it has them."""
    if column not in _LABELS or column not in table:
        choices = [name for name in _LABELS if name in table]
        raise ValueError(f"column must be one of {choices}, not {column!r}")
    ax = axes_or_new(ax)
    values = table[column].to_numpy(float)
    places = np.arange(len(table))
    errors = 2 * table[f"{column}_se"].to_numpy(float) if f"{column}_se" in table else None
    is_shown = np.isfinite(values)
    ax.errorbar(np.where(is_shown, values, np.nan), places, xerr=errors, fmt="o", color=BLUE)
    for place in places[~is_shown]:
        word = "none" if np.isnan(values[place]) else "infinite"
        ax.text(0.02, place, word, color=GREY, va="center", transform=ax.get_yaxis_transform())
    ax.set_yticks(places, [plain(name) for name in table.index])
    ax.set(xlabel=_LABELS[column], ylim=(len(table) - 0.5, -0.5))
    ax.grid(axis="y", color="0.9")
    return ax
