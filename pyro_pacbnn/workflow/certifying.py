"""The certificates of a run, and their rehearsal before any training."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyro_pacbnn as pb
from pyro_pacbnn.workflow.claims import parse_claim
from pyro_pacbnn.workflow.inputs import Inputs
from pyro_pacbnn.workflow.settings import Settings

Certificates = dict[str | None, pb.Certificate]
Losses = Mapping[str | None, Any]


def make_claims(settings: Settings, inputs: Inputs) -> list[Any]:
    return [parse_claim(text, inputs.encoder.classes, inputs.columns) for text in settings.claims]


def has_sampled_kl(bnn: pb.BNN) -> bool:
    return pb.kl(bnn, draws=2).kind == "monte-carlo"


def certify_run(bnn: pb.BNN, inputs: Inputs, settings: Settings, losses: Losses) -> Certificates:
    """One seed, and for an ensemble one list of claims, give every loss the same network."""
    predictor = settings.predictor or ("draw" if has_sampled_kl(bnn) else "gibbs")
    certificates = {}
    for name, loss in losses.items():
        certificate = pb.certify(
            bnn,
            inputs.examples,
            loss=loss,
            predictor=predictor,
            claims=make_claims(settings, inputs),
            classes=inputs.encoder.classes if predictor == "ensemble" else None,
            groups=inputs.subjects,
            inequality=settings.inequality,
            delta=settings.delta,
            passes=settings.passes if predictor == "gibbs" else None,
            choices=settings.choices,
            seed=settings.seed,
        )
        assumptions = (*certificate.assumptions, *inputs.encoder.assumptions)
        certificates[name] = replace(certificate, assumptions=assumptions, note=inputs.unit_note)
    return certificates


def rehearse(bnn: pb.BNN, inputs: Inputs, settings: Settings, losses: Losses) -> None:
    """Certify the untrained model on a few rows, so that a refusal comes before the training."""
    make_claims(settings, inputs)
    few = replace(inputs.only(inputs.bound_rows[:16]), subjects=None)
    certify_run(bnn, few, replace(settings, passes=1, delta=1e-9), losses)
