"""The quantity that a certificate of one fixed model bounds, measured on other examples."""

import torch
from torch import Tensor

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.certificates.losses.choosing import named
from pyro_pacbnn.certificates.losses.classification import label_mean
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.model.likelihoods.classification import is_labelled
from pyro_pacbnn.predictors.base import Predictor, Scores


def scored(
    predictor: Predictor, examples: Examples, is_declined: Tensor | None = None
) -> ScoredRows:
    """The scores and targets of the examples that have one. `is_declined` is as in a `Split`."""
    parts = []
    targets = []
    for x, y in examples.batches(predictor.batch_size):
        parts.append(predictor(x))
        targets.append(y.cpu())
    scores = Scores.joined(parts).declining(is_declined)
    y = predictor.likelihood.targets(scores.outputs, torch.cat(targets))
    kept = is_labelled(predictor.likelihood, y)
    return ScoredRows(scores.of_rows(kept), y[kept])


def fixed_model_risk(certificate: Certificate, rows: ScoredRows) -> float:
    """It needs the certificate's function, and a loss from `losses`."""
    function = certificate.function
    assert function is not None
    likelihood = function.predictor.likelihood
    if certificate.loss == "zero-one":
        wrong = function.rule.predictions(rows.scores) != rows.y
        return float(label_mean(likelihood, wrong.double(), rows.y).mean())
    loss = named(certificate.loss, certificate.loss_settings)
    return float(loss(likelihood, rows.scores.outputs, rows.y).mean())
