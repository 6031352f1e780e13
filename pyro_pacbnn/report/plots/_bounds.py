"""Plots of training, of a certificate and of an estimate."""

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.pac_bayes.gibbs import Gibbs
from pyro_pacbnn.certificates.wording import rounded
from pyro_pacbnn.paper.estimates.estimate import Estimate
from pyro_pacbnn.report.plots._axes import (
    BLUE,
    GREEN,
    ORANGE,
    axes_or_new,
    label_log_axis,
    percent,
    plain,
)

_AXIS_LABELS = {"nll": "NLL (nats)", "kl": "KL (nats)", "rmse": "RMSE", "loss": "objective"}
_AXIS_LABELS["transformed_rmse"] = "RMSE on the logarithmic scale"
_FEW_EPOCHS = 30


def training_curves(history: pd.DataFrame, *, metric: str = "loss", ax: Axes | None = None) -> Axes:
    """One column of `fit`'s history by epoch, with its validation twin where there is one."""
    if metric not in history:
        raise ValueError(f"the history has no column {metric!r}, only {list(history.columns)}")
    ax = axes_or_new(ax)
    parts = [history]
    if "component" in history:  # Those of a mixture or a committee train one after another.
        parts = [part for _, part in history.groupby("component", sort=False)]
    curves = {"training": (metric, BLUE), "validation": (f"validation_{metric}", ORANGE)}
    curves = {label: curve for label, curve in curves.items() if curve[0] in history}
    for part, own_color in zip(parts, sns.color_palette("colorblind", len(parts)), strict=True):
        for label, (column, color) in curves.items():
            style = {"color": color, "label": label if len(curves) > 1 else None}
            if len(parts) > 1:
                name = plain(part["component"].iloc[0])
                style = {"color": own_color, "label": name}
                if label == "validation":
                    style |= {"label": f"{name}, validation", "linestyle": "--"}
            marker = "o" if len(history) <= _FEW_EPOCHS else None
            sns.lineplot(part, x="epoch", y=column, marker=marker, estimator=None, ax=ax, **style)
    ax.set(xlabel="epoch", ylabel=_AXIS_LABELS.get(metric, plain(metric.replace("_", " "))))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if metric == "error":
        ax.yaxis.set_major_formatter(percent())
    if metric in {"error", "kl", "rmse", "transformed_rmse"}:
        ax.set_ylim(0, 1.08 * max(ax.dataLim.ymax, 1e-3 if metric == "error" else 1e-12))
    return ax


def bound_curve(estimate: Estimate, *, ax: Axes | None = None) -> Axes:
    """An estimate's gap against lambda, with its two terms and its least value."""
    ax = axes_or_new(ax)
    curve = estimate.curve.replace(np.inf, np.nan)
    for column, label, color, style in [
        ("gap", "estimated gap", BLUE, "-"),
        ("gradient_term", "gradient term", ORANGE, "--"),
        ("kl_term", "KL term", GREEN, ":"),
    ]:
        sns.lineplot(curve, x="lam", y=column, label=label, color=color, linestyle=style, ax=ax)
    ax.plot(estimate.lam, estimate.gap, "o", color=BLUE, label=f"least: {estimate.gap:.3g}")
    ax.set(xscale="log", yscale="log", xlabel="λ", ylabel="NLL gap (nats)")
    label_log_axis(ax.xaxis)
    label_log_axis(ax.yaxis)
    ax.legend()
    return ax


def certificate_parts(
    certificate: Certificate, *, measured: float | None = None, ax: Axes | None = None
) -> Axes:
    """What a bound is made of: the empirical risk, Monte Carlo slack and complexity.

    Args:
        certificate: The certificate.
        measured: The same risk on test data, to show beside it.
        ax: The axes to draw on.
    """
    ax = axes_or_new(ax)
    is_rate = certificate.is_rate
    factor, unit = (100, "%") if is_rate else (1, "")
    risk = certificate.empirical_risk
    corrected = certificate.empirical_risk_bound
    proof = certificate.proof
    multiplied = isinstance(proof, Gibbs) and proof.variant.factor(certificate.loss) > 1
    complexity = "+ complexity" + (", and the\nfactor for combining draws" if multiplied else "")
    steps = [
        ("empirical risk", 0.0, risk, BLUE),
        ("+ Monte Carlo slack", risk, corrected, ORANGE),
        (complexity, corrected, certificate.bound, GREEN),
        ("= certified bound", 0.0, certificate.bound, "0.2"),
    ]
    if certificate.members:
        steps[1:3] = [("+ margin", risk, certificate.bound, GREEN)]
    total = len(steps) - 1
    if measured is not None:
        steps.append(("test data (not certified)", 0.0, measured, "0.75"))
    labels, starts, ends, colors = zip(*steps, strict=True)
    sizes = np.subtract(ends, starts)
    bars = ax.barh(labels, sizes, left=starts, color=colors, height=0.65)
    numbers = [f"{float(f'{factor * size:.3g}'):,g}" for size in sizes]
    numbers[total] = rounded(certificate.bound, 3, times=factor)
    ax.bar_label(bars, [number + unit for number in numbers], padding=4)
    ax.invert_yaxis()
    ax.set_xlim(min(0.0, *ends), 1.25 * max(*ends, 1e-12))
    ax.set_xlabel(_loss_label(certificate))
    ax.tick_params(axis="y", length=0)
    if is_rate:
        ax.xaxis.set_major_formatter(percent())
    return ax


def _loss_label(certificate: Certificate) -> str:
    if certificate.loss == "tolerance":
        return f"share that misses by more than {certificate.loss_settings['tolerance']:g}"
    if certificate.loss == "relative-tolerance":
        return f"share that misses by more than {100 * certificate.loss_settings['share']:g}%"
    if certificate.loss == "zero-one" and certificate.several_targets:
        return "share of wrong labels"
    return "error rate" if certificate.loss == "zero-one" else f"loss ({plain(certificate.loss)})"
