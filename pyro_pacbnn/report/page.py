"""report.html: what is certified, then what is only measured, then the plots, in one file."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import jinja2
import pandas as pd
from torch import Tensor

from pyro_pacbnn import __version__
from pyro_pacbnn._files import write_text
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior
from pyro_pacbnn.paper.estimates.estimate import Estimate
from pyro_pacbnn.report import _figures, diagnostics
from pyro_pacbnn.report._audit import Audit, of_the_columns
from pyro_pacbnn.report._measurements import Measurements


@in_full_precision()
def write_report(
    path: str | Path,
    *,
    title: str,
    bnn: BNN,
    certificate: Certificate | None = None,
    estimate: Estimate | None = None,
    history: pd.DataFrame | None = None,
    test: Data | None = None,
    is_counted: bool = False,
    is_declined: Tensor | None = None,
    class_names: Sequence[str] | None = None,
    target_name: str | None = None,
    image_shape: Sequence[int] | None = None,
    threshold: float | None = None,
    importances: pd.Series | None = None,
    notes: Sequence[str] = (),
    draws: int = 20,
    seed: int = 0,
) -> None:
    """Write a page that needs no other file, no script and no network. All names stay text.

    Args:
        path: Where to write it.
        title: Its heading.
        bnn: The model.
        certificate: From `certify`.
        estimate: From `gradient_bound`.
        history: From `fit`.
        test: Examples that neither the prior nor the posterior has seen.
        is_counted: Whether those are the examples that the certificate counts.
        is_declined: Which of them go unanswered for a gap, which their encoding hides.
        class_names: A name for each class.
        target_name: What is predicted.
        image_shape: To show inputs as images where they are not [N, C, H, W] already.
        threshold: As in `abstain`. The default is 0.5, or 0.75 for two classes.
        importances: How much the model relies on each column of a table.
        notes: Sentences to add at the end.
        draws: As in `predict`.
        seed: As in `predict`.
    """
    measured = None
    if test is not None:
        measured = Measurements.of(
            bnn, test, certificate, threshold, draws=draws, seed=seed, is_declined=is_declined
        )
    fitted = bnn.prior if isinstance(bnn.prior, FittedPrior) else None
    layers = diagnostics.layers(bnn, draws=draws, seed=seed)
    audit = None
    if certificate is not None and measured is not None and measured.certified is not None:
        audit = Audit.of(certificate, measured.certified, class_names)
    figures = {
        "The bounds": _figures.of_bounds(certificate, measured),
        "Predictions on the test examples": _figures.of_predictions(
            measured, class_names, target_name, image_shape
        ),
        "Training": _figures.of_training(history, fitted),
        "Weights": _figures.of_weights(layers, fitted),
    }
    write_page(
        path,
        thresholds=(),
        title=title,
        certificate=certificate,
        estimate=estimate,
        estimate_figures=list(_figures.of_the_estimate(estimate)),
        audit=audit,
        audit_figures=[*(audit.curves() if audit else ()), *of_the_columns(importances)],
        measured=measured,
        is_counted=is_counted,
        figures={heading: list(group) for heading, group in figures.items()},
        weights=sum(shape.numel() for shape in bnn.sites.values()),
        class_names=list(() if class_names is None else class_names),
        target_name=target_name,
        regression=bnn.output_likelihood.task == "regression",
        notes=notes,
        seed=seed,
    )


def write_page(path: str | Path, **content: object) -> None:
    """Fill in the template. A page with `thresholds` is that of another system."""
    template = jinja2.Template(
        files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = template.render(version=__version__, **content)
    # A file name that is not valid UTF-8 reaches us with lone surrogates in it.
    write_text(path, page.encode(errors="replace").decode())
