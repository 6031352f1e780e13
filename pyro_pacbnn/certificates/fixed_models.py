"""Certificates of one fixed function, on rows that it has not seen."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._processes import Team
from pyro_pacbnn.certificates.assumptions import NOT_SEEN
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.holdout import foreign_models
from pyro_pacbnn.certificates.holdout.by_row import with_values_by_row
from pyro_pacbnn.certificates.holdout.measuring import Measurement
from pyro_pacbnn.certificates.holdout.modules import PlainNetwork
from pyro_pacbnn.certificates.holdout.proof import HoldOut
from pyro_pacbnn.certificates.holdout.time_order import InTimeOrder
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.certificates.row_structure import RowStructure
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.predictors.base import Predictor
from pyro_pacbnn.predictors.deployed import DeployedFunction


@in_full_precision()
def certify_predictor(
    predictor: Predictor,
    split: Split,
    request: Request,
    proof_of: Callable[..., HoldOut] = HoldOut,
) -> Certificate:
    """The hold-out certificate of a fixed function.

    Args:
        predictor: It has seen at most the split's first part.
        split: The rows, with targets as the predictor's likelihood reads them.
        request: A settled one.
        proof_of: The kind of proof, with any fields that only the caller knows.
    """
    team = Team.joined(lambda: _identity(predictor, split, request))
    kind = proof_of if split.timeline is None else InTimeOrder
    proof, measurement = kind(
        predictor=predictor.name,
        members=predictor.members,
        columns_with_gaps=predictor.columns_with_gaps,
        first_part=split.first_part_size,
        set_aside=split.set_aside,
        asked=tuple(claim.stored() for claim in request.claims),
    ).proven(lambda rows: Measurement.of(predictor, rows, request, team), split)
    proof = with_values_by_row(proof, measurement, predictor, proof.counted(split), request, team)
    function = DeployedFunction(predictor, proof.rule, request.classes or predictor.classes)
    return Certificate.of(measurement.terms, proof, function)


def certify_held_out(model: Any, data: Data, rows: RowStructure, request: Request) -> Certificate:
    """For a model that was trained elsewhere, on the caller's word that it has not seen `data`."""
    certify = _of_a_network if isinstance(model, nn.Module) else _of_a_foreign_model
    return on_the_callers_word(certify(model, data, rows, request))


def on_the_callers_word(certificate: Certificate) -> Certificate:
    """With the record that the caller vouched for the model not having seen the rows."""
    return replace(
        certificate,
        proof=replace(certificate.proof, held_out=True),  # type: ignore[call-arg]
        assumptions=(*certificate.assumptions, NOT_SEEN),
    )


def _of_a_network(
    model: nn.Module, data: Data, rows: RowStructure, request: Request
) -> Certificate:
    network = PlainNetwork.of(model)
    split = rows.arranged(network.split(data, rows.groups, request.seed))
    likelihood = network.likelihood(split.examples, request.task)
    request, split = request.settled(split, likelihood.task)
    predictor = network.predictor(likelihood, split, column_names(data))
    rows.check(split, likelihood.task)
    return certify_predictor(predictor, split, request)


def _of_a_foreign_model(
    model: Any, data: Data, rows: RowStructure, request: Request
) -> Certificate:
    split = rows.arranged(foreign_models.split_of_user_rows(data, rows.groups, request.seed))
    predictor = foreign_models.foreign_predictor(model, split, request)
    as_given = split
    request, split = foreign_models.ready_to_count(predictor, split, request)
    rows.check(as_given, predictor.likelihood.task)
    certificate = certify_predictor(predictor, split, request)
    foreign_models.pin(predictor, split)
    assert isinstance(certificate.proof, HoldOut)
    cautions = foreign_models.cautions_on_use(predictor, split, certificate.proof)
    return replace(certificate, cautions=(*certificate.cautions, *cautions))


def _identity(predictor: Predictor, split: Split, request: Request) -> dict[str, object]:
    """What processes must agree on before their scores may be joined."""
    outputs = predictor(split.counted.take(slice(32))[0]).outputs
    loss = getattr(request.loss, "name", request.loss)
    return {
        "model": (predictor.digest, predictor.members, repr(predictor.network)),
        "data": split.digest,
        "options": (loss, request.seed),
        "networks' outputs": f"{outputs.abs().sum():.4g}",
    }
