"""What a certificate about subjects measures over all their rows."""

import math
from dataclasses import replace

from pyro_pacbnn._processes import Team
from pyro_pacbnn.certificates.holdout.mean_loss import MeanLoss
from pyro_pacbnn.certificates.holdout.measuring import Measurement
from pyro_pacbnn.certificates.holdout.outcomes import scored_rows
from pyro_pacbnn.certificates.holdout.proof import HoldOut
from pyro_pacbnn.certificates.losses.choosing import as_loss
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.predictors.base import Predictor


def with_values_by_row(
    proof: HoldOut,
    measurement: Measurement,
    predictor: Predictor,
    split: Split,
    request: Request,
    team: Team,
) -> HoldOut:
    """A bound weighs subjects equally, so a few large ones that fare badly barely show in it."""
    rows = split.rows_of_unequal_subjects
    if rows is None:
        return proof
    every_row = split.changed(held_rows=rows, subjects=None, needs_reference=False)
    scored = scored_rows(predictor, every_row, team)
    assert request.loss is not None
    loss = as_loss(request.loss, predictor.likelihood)
    mean_loss = MeanLoss(loss, predictor, scored, every_row.counted, measurement.terms.classes)
    risk = mean_loss.of_each_row(proof.rule if mean_loss.can_follow_the_rule else None).mean()

    decided = scored.under(proof.rule)
    claims = []
    for claim, rate in zip(proof.claims, measurement.rates, strict=True):
        failure = float(rate.failed(decided)[rate.among(decided)].double().mean())
        is_known = claim.n and not math.isnan(failure)
        claims.append(replace(claim, by_row=rate.stated(failure) if is_known else None))
    return replace(proof, risk_by_row=float(risk), claims=tuple(claims))
