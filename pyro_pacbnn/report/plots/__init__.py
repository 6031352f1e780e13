"""Plots. Each draws on the axes given as `ax`, or on a new figure, and returns them.

None changes matplotlib's settings, and names from the user's data are always drawn as plain text.
"""

from pyro_pacbnn.report.plots._bounds import bound_curve, certificate_parts, training_curves
from pyro_pacbnn.report.plots._claims import claims
from pyro_pacbnn.report.plots._comparison import comparison
from pyro_pacbnn.report.plots._evidence import evidence
from pyro_pacbnn.report.plots.classification import (
    declined_examples,
    entropy,
    reliability,
    risk_coverage,
)
from pyro_pacbnn.report.plots.regression import (
    interval_coverage,
    predicted_against_observed,
    regression_bands,
)
from pyro_pacbnn.report.plots.weights import layers, prior_posterior

__all__ = [
    "bound_curve",
    "certificate_parts",
    "claims",
    "comparison",
    "declined_examples",
    "entropy",
    "evidence",
    "interval_coverage",
    "layers",
    "predicted_against_observed",
    "prior_posterior",
    "regression_bands",
    "reliability",
    "risk_coverage",
    "training_curves",
]
