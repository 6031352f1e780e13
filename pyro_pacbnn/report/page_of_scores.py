"""report.html for another system, of which there are scores and no model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.report import _figures
from pyro_pacbnn.report._audit import Audit
from pyro_pacbnn.report.page import write_page
from pyro_pacbnn.report.plots._axes import BLUE, GREY, RED, percent, plain

_BINS = 30
_MOST_DOTS = 2000


@dataclass(frozen=True)
class ScoresShown:
    """The system's one column on the counted rows, with their targets and the certified border."""

    name: str
    values: np.ndarray
    targets: np.ndarray
    threshold: float | None


def write_report_of_scores(
    path: str | Path,
    *,
    title: str,
    certificate: Certificate,
    target_name: str,
    thresholds: Sequence[str],
    scores: ScoresShown | None,
    counted: ScoredRows,
    notes: Sequence[str],
) -> None:
    """The page of `write_report`, with the rule in sentences in place of all about a network."""
    audit = Audit.of(certificate, counted, None)
    figures = {
        "The bounds": list(_figures.of_bounds(certificate, None)),
        "The scores": list(_of_scores(scores, certificate, target_name)),
    }
    write_page(
        path,
        title=title,
        certificate=certificate,
        thresholds=thresholds,
        estimate=None,
        audit=audit,
        audit_figures=list(audit.curves()) if audit else [],
        measured=None,
        is_counted=True,
        figures=figures,
        weights=0,
        class_names=list(certificate.classes),
        target_name=target_name,
        regression=not certificate.classes,
        notes=notes,
        seed=certificate.seed,
    )


def _of_scores(
    scores: ScoresShown | None, certificate: Certificate, target_name: str
) -> Iterator[_figures.Picture]:
    if scores is None:
        return
    if certificate.classes:
        yield _figures.picture(
            "The scores of each class",
            "Measured on the certificate's examples. Where the classes overlap, any threshold "
            "makes mistakes.",
            partial(_by_class, scores, certificate.classes),
        )
    else:
        yield _figures.picture(
            "Predicted against observed",
            f"Up to {_MOST_DOTS:,} of the certificate's examples. A perfect prediction lies on the "
            "dashed line.",
            partial(_against_observed, scores, target_name),
        )


def _by_class(scores: ScoresShown, classes: Sequence[object], *, ax: Axes) -> None:
    edges = np.histogram_bin_edges(scores.values, _BINS)
    marks: list[Artist] = []
    labels = []
    for label, colour in zip(classes, (BLUE, RED), strict=True):
        own = scores.values[scores.targets == label]
        shares = np.histogram(own, edges)[0] / max(len(own), 1)
        marks.append(ax.stairs(shares, edges, color=colour, fill=True, alpha=0.45))
        labels.append(f"{plain(str(label), 20)} ({len(own):,})")
    if scores.threshold is not None and edges[0] <= scores.threshold <= edges[-1]:
        marks.append(ax.axvline(scores.threshold, color=GREY, linestyle="--"))
        labels.append("threshold")
    ax.set(xlabel=plain(scores.name, 40), ylabel="share of the class")
    ax.yaxis.set_major_formatter(percent())
    ax.legend(marks, labels, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)


def _against_observed(scores: ScoresShown, target_name: str, *, ax: Axes) -> None:
    rows = slice(None, None, 1 + (len(scores.values) - 1) // _MOST_DOTS)
    observed = scores.targets[rows]
    ax.plot(observed, scores.values[rows], ".", color=BLUE, alpha=0.4, markersize=4)
    ends = [observed.min(), observed.max()]
    ax.plot(ends, ends, color=GREY, linestyle="--")
    ax.set(xlabel=plain(target_name, 40), ylabel=plain(scores.name, 40))
