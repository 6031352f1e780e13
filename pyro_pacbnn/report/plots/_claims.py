"""Plots of what an ensemble's certificate claims."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.results import ProvenClaim
from pyro_pacbnn.report.plots._axes import BLUE, GREEN, GREY, RED, axes_or_new, percent, plain, say

_ABOVE: Any = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": 4, "frameon": False}


def claims(certificate: Certificate, *, ax: Axes | None = None) -> Axes:
    """Each claim's proven bound, beside its measured value and its target. A cost is left out."""
    ax = axes_or_new(ax)
    proven = on_one_scale(certificate)
    if not proven:
        return say(ax, "This certificate has no claims.")
    at = np.arange(len(proven))
    bounds, rates = np.array([(claim.bound, claim.measured) for claim in proven]).T
    ax.hlines(at, bounds, rates, color="0.8", linewidth=3)
    ax.plot(rates, at, "o", color=GREY, markersize=4, label="measured", clip_on=False)
    for is_lower, marker, label in ((True, ">", "at least"), (False, "<", "at most")):
        if chosen := [row for row in at if proven[row].is_lower == is_lower]:
            ax.plot(bounds[chosen], chosen, marker, color=GREEN, label=label, clip_on=False)
    if aimed := [row for row in at if proven[row].target is not None]:
        targets = np.array([proven[row].target for row in aimed])
        ax.plot(targets, aimed, "|", color=RED, markersize=12, label="target")
    ax.set_yticks(at, [f"{plain(claim.name, 28)} (n = {claim.n:,})" for claim in proven])
    ax.set_ylim(len(proven) - 0.5, -0.5)
    ax.set_xlim(max(0, ax.get_xlim()[0]), min(1, ax.get_xlim()[1]))
    ax.xaxis.set_major_formatter(percent())
    ax.legend(**_ABOVE, columnspacing=0.6, handletextpad=0)
    return ax


def on_one_scale(certificate: Certificate) -> list[ProvenClaim]:
    """The claims whose values lie between 0 and 1."""
    return [claim for claim in certificate.claims if claim.measure != "cost"]


def answers(decisions: pd.DataFrame, certificate: Certificate, *, ax: Axes) -> Axes:
    """`decisions` says of each test example whether it is `wrong`, `answered`, and how `sure`."""
    ax = axes_or_new(ax)
    totals = decisions.groupby("sure")["wrong"].agg(["size", "sum"])[::-1].cumsum()
    ax.plot(totals["size"] / len(decisions), totals["sum"] / totals["size"], color=BLUE)
    if len(answered := decisions.query("answered")):
        share = len(answered) / len(decisions)
        error = answered["wrong"].mean()
        ax.plot(share, error, "o", color=BLUE, label="the certified rule", clip_on=False)
    bounds = {claim.name: claim.bound for claim in certificate.claims}
    if {"answered-error", "answered-share"} <= bounds.keys():
        span = [bounds["answered-share"], 1]
        ax.fill_between(span, bounds["answered-error"], color=GREEN, alpha=0.2, label="proven")
    ax.set(xlabel="share answered", ylabel="error on the answered", xlim=(0, 1.02))
    ax.set_ylim(0, max(ax.get_ylim()[1], 0.01))
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(percent())
    if ax.get_legend_handles_labels()[0]:
        ax.legend(**_ABOVE)
    return ax
