"""The page's plots, each as an embedded image with a caption that says how to read it."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior
from pyro_pacbnn.paper.estimates.estimate import Estimate
from pyro_pacbnn.report import plots
from pyro_pacbnn.report._measurements import BINS, LEVEL, Measurements
from pyro_pacbnn.report.plots._claims import answers, on_one_scale
from pyro_pacbnn.report.plots._periods import periods
from pyro_pacbnn.uncertainty.classification import ClassificationPrediction
from pyro_pacbnn.uncertainty.evaluation import Labelled
from pyro_pacbnn.uncertainty.regression import RegressionPrediction

_WIDTH = 4.7
_HEIGHT = 3.0
_MOST_OUTPUTS = 4
_STYLE: Any = {
    **{key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"},
    "font.size": 9,
    "svg.fonttype": "none",  # The browser draws the text, so any script has its glyphs.
    "svg.hashsalt": "pyro_pacbnn",  # The same run gives the same file.
}


@dataclass(frozen=True)
class Picture:
    title: str
    caption: str
    source: str


def picture(title: str, caption: str, plot: Callable[..., Any], height: float = _HEIGHT) -> Picture:
    drawn = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=(_WIDTH, height), layout="constrained")
        plot(ax=figure.subplots())
        figure.savefig(drawn, format="svg", dpi=150, metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(drawn.getvalue()).decode()
    return Picture(title, caption, source)


def of_bounds(certificate: Certificate | None, measured: Measurements | None) -> Iterator[Picture]:
    if certificate is not None and certificate.periods:
        yield picture(
            "The error of each period" if certificate.is_rate else "The loss of each period",
            "Measured on all the rows of five later periods. The bound assumes that the future is "
            "like them, which a trend would put in doubt.",
            partial(periods, certificate),
        )
    if certificate is not None and (charted := on_one_scale(certificate)):
        yield picture(
            "The claims",
            "Each bar runs from what was measured on the certificate's examples to what is proven. "
            "The fewer examples a claim has, the longer its bar.",
            partial(plots.claims, certificate),
            max(_HEIGHT, 1 + 0.22 * len(charted)),
        )
    if certificate is not None and measured is not None and measured.decisions is not None:
        yield picture(
            "Error against the share answered",
            "The curve and the dot are measured on the test examples. The curve answers the "
            "surest first. The dot is the certified rule, which declines unfamiliar ones, and the "
            "unsure only under a claim about its answers.",
            partial(answers, measured.decisions, certificate),
        )
    if certificate is not None:
        risk = None if measured is None else measured.risk
        draws = ""
        if certificate.mc_method != "none":
            draws = "trying only some draws of the weights, plus a margin for "
        yield picture(
            "What the certificate is made of",
            f"The loss on the certificate's {certificate.n:,} examples, plus a margin for {draws}"
            "seeing only some examples.",
            partial(plots.certificate_parts, certificate, measured=risk),
        )


def of_the_estimate(estimate: Estimate | None) -> Iterator[Picture]:
    if estimate is not None:
        yield picture(
            "The estimated gap against λ",
            "Not a guarantee. λ trades one term against the other, and the estimate is the "
            "lowest point of their sum.",
            partial(plots.bound_curve, estimate),
        )


def of_predictions(
    measured: Measurements | None,
    class_names: Sequence[str] | None,
    target_name: str | None,
    image_shape: Sequence[int] | None,
) -> Iterator[Picture]:
    if measured is None:
        return
    if isinstance(measured.prediction, RegressionPrediction):
        yield from _of_regression(measured, target_name or "target")
    else:
        yield from _of_classification(measured)
        yield from _of_declined(measured, class_names, image_shape)


def _of_regression(measured: Measurements, target_name: str) -> Iterator[Picture]:
    outputs = measured.prediction.mean[0].numel()
    for output in range(min(outputs, _MOST_OUTPUTS)):
        which = f", output {output + 1} of {outputs}" if outputs > 1 else ""
        yield picture(
            f"Predicted against observed{which}",
            f"A perfect prediction lies on the dashed line. The bars are {LEVEL:.0%} intervals, so "
            f"about {1 - LEVEL:.0%} of them should miss it.",
            partial(
                plots.predicted_against_observed,
                measured.prediction,
                measured.y,
                level=LEVEL,
                output=output,
                target_name=target_name,
            ),
        )
    yield picture(
        "Are the intervals honest?",
        "Below the dashed line the intervals are too narrow; above it, wider than they need be.",
        partial(plots.interval_coverage, measured.prediction, measured.y),
    )


def _of_classification(measured: Measurements) -> Iterator[Picture]:
    labelled = Labelled.of(measured.bnn, measured.prediction, measured.y)
    prediction = labelled.prediction
    y = labelled.y
    classes = measured.prediction.probs.shape[-1]
    yield picture(
        "Is its confidence honest?",
        "Dots below the dashed line are overconfident. Larger dots hold more examples; small "
        "ones scatter by chance.",
        partial(plots.reliability, prediction.probs, y, bins=BINS),
    )
    if measured.decisions is None:
        yield picture(
            "Declining the unsure cases",
            "The error that is left when the model answers only where it is surest.",
            partial(plots.risk_coverage, prediction, y),
        )
    right = prediction.labels == y
    groups = {
        f"{name} ({int(mask.sum()):,})": ClassificationPrediction(
            prediction.draw_log_probs[:, mask][..., :classes]
        )
        for name, mask in [("right answers", right), ("wrong answers", ~right)]
        if mask.any()
    }
    yield picture(
        "Does it know when it is wrong?",
        "Entropy is 0 when the model is certain and greatest when it has no idea. Wrong answers "
        "should lie further right.",
        partial(plots.entropy, groups),
    )


def _of_declined(
    measured: Measurements, class_names: Sequence[str] | None, image_shape: Sequence[int] | None
) -> Iterator[Picture]:
    prediction = measured.prediction
    threshold = measured.threshold
    shape = measured.examples.take([0])[0].shape[1:]
    if image_shape is None and len(shape) == 3 and shape[0] in (1, 3):
        image_shape = shape
    if image_shape is None or threshold is None or prediction.probs.ndim != 2:
        return
    rows = prediction.median_confidence.argsort(stable=True)[:12]
    if prediction.abstain(threshold).any():
        yield picture(
            "“I don't know”",
            "The declined examples that the model is least sure of.",
            partial(
                plots.declined_examples,
                measured.examples.take(rows)[0].reshape(len(rows), *image_shape),
                ClassificationPrediction(prediction.draw_log_probs[:, rows]),
                threshold=threshold,
                y=measured.y[rows],
                class_names=class_names,
            ),
        )


def of_training(history: pd.DataFrame | None, fitted: FittedPrior | None) -> Iterator[Picture]:
    on_batches = "Measured on the batches as each epoch went by."
    if fitted is None:
        stages = [(history, "Error in training", on_batches)]
    else:
        stages = [
            (
                fitted.history,
                "Error in training" if history is None else "First, the prior",
                "Trained and measured on its own part of the data.",
            ),
            (history, "Then, the posterior", "It starts from the prior, but meets new examples."),
        ]
    for table, title, caption in stages:
        for metric in ("error", "rmse", "transformed_rmse"):
            yield from _curve(table, metric, title, caption)
    caption = (
        "The KL divergence during each epoch. A certificate's margin grows with its final value."
    )
    yield from _curve(history, "kl", "Distance from the prior", caption)


def _curve(table: pd.DataFrame | None, metric: str, title: str, caption: str) -> Iterator[Picture]:
    # One epoch is no curve.
    if table is not None and metric in table and np.isfinite(table[metric]).sum() > 1:
        if "component" in table:
            caption += " Each line is one part of the mixture, before they are averaged."
        yield picture(title, caption, partial(plots.training_curves, table, metric=metric))


def of_weights(layers: pd.DataFrame, fitted: FittedPrior | None) -> Iterator[Picture]:
    # A committee's `choice` picks a member, and is no weight of any.
    layers = layers[layers["layer"] != "committee.choice"]
    layers = layers.assign(layer=layers["layer"].str.removeprefix("committee.bags."))
    height = max(2.2, 0.9 + 0.2 * len(layers))
    reading = "A bar that reaches the prior's mark has not been narrowed by the data."
    if fitted is not None:
        reading = "The prior was itself trained, so the posterior usually stays close to it."
    for statistic, title, caption in [
        (
            "scale",
            "How uncertain the weights are",
            f"The mean over each layer. {reading}",
        ),
        (
            "kl_share",
            "Which layers moved from the prior",
            f"Each layer's share of the KL divergence, {layers['kl'].sum():,.1f} nats in all.",
        ),
    ]:
        if (layers[statistic] > 0).any() and (statistic == "scale" or layers["kl"].sum() > 1e-3):
            plot = partial(plots.layers, layers, statistic=statistic)
            yield picture(title, caption, plot, height)
