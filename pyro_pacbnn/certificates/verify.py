"""`verify`: recompute a certificate from the model, and from the data where it is at hand."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.certificates.base import CertificateBase
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.certificates.claims.stored import asked_again
from pyro_pacbnn.certificates.holdout import foreign_models
from pyro_pacbnn.certificates.holdout.modules import PlainNetwork
from pyro_pacbnn.certificates.holdout.proof import HoldOut
from pyro_pacbnn.certificates.holdout.time_order import InTimeOrder
from pyro_pacbnn.certificates.losses.base import SHIPPED, Loss
from pyro_pacbnn.certificates.losses.choosing import named
from pyro_pacbnn.certificates.losses.classification import SmoothedNLL
from pyro_pacbnn.certificates.pac_bayes import audit
from pyro_pacbnn.certificates.pac_bayes.members import Ensembles
from pyro_pacbnn.certificates.pac_bayes.proof import same_values
from pyro_pacbnn.certificates.pac_bayes.terms import split_for
from pyro_pacbnn.certificates.proof import Remeasuring
from pyro_pacbnn.certificates.rechecking import require_close, require_positive_counts
from pyro_pacbnn.certificates.request import Request, as_claims
from pyro_pacbnn.certificates.row_structure import RowStructure
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.likelihoods import Categorical
from pyro_pacbnn.model.tensors import all_tensors
from pyro_pacbnn.predictors.ensemble import Ensemble
from pyro_pacbnn.predictors.state_digest import ModelState
from pyro_pacbnn.storage import migrations
from pyro_pacbnn.wording import listed

CAUTION = "Caution: "
_OTHER_MODEL = "the model is not the one that this certificate was made for"


@runtime_checkable
class _ChecksItself(Protocol):
    def recheck(self, bnn: Any, data: Any) -> list[str]: ...


@dataclass(frozen=True)
class _Passed:
    """The arguments of `verify` with these names."""

    data: Any
    loss: Loss | None
    claims: Sequence[ClaimSpec] | None
    rows: RowStructure


@in_full_precision()
def verify(
    certificate: CertificateBase,
    model: Any,
    data: Data | Split | None = None,
    *,
    loss: Loss | None = None,
    claims: Sequence[ClaimSpec] | None = None,
    groups: Any = None,
    time: Any = None,
) -> list[str]:
    """Check a certificate against its model.

    It recomputes the KL from the model and the bound from its parts. Only with `data` can it
    check the empirical risk, the best constant, the hold-out bound, the network's code, and n
    under a data-free prior. It accepts a difference that another platform's rounding explains, or
    its Monte Carlo error if the draws cannot be repeated here, and says so. Nothing can check that
    `choices` is honest, or that the assumptions hold.

    Args:
        certificate: The certificate. If it holds a `network`, that must be the certified one.
        model: The model that it was made for. An estimator or a function is known by its fitted
            values and its code, or with `data` by its outputs.
        data: The data that it was made from.
        loss: The user's own loss again, if that was certified and `data` is given.
        claims: The claims again, with `data`, if one was about groups or was your own.
        groups: The subjects again, with `data`.
        time: The times again, with `data`.

    Returns:
        The checks that passed, in words, and then each of the certificate's cautions.

    Raises:
        CertificateError: At the first mismatch, which it names.
    """
    if isinstance(certificate, _ChecksItself):
        return certificate.recheck(model, data)
    if not isinstance(certificate, Certificate):
        raise TypeError(f"expected a certificate, not {type(certificate).__name__}")
    _check_terms(certificate)
    rows = RowStructure(groups=groups, time=time)
    model, passed = _inside_an_estimator(model, _Passed(data, loss, claims, rows))
    if data is not None and not isinstance(data, Split):
        passed = _as_it_was_declared(certificate, passed)
    if certificate.predictor == "fixed":
        identity, checks = _of_a_foreign_model(certificate, model, passed)
    elif certificate.held_out:
        identity, checks = _of_a_plain_network(certificate, model, passed)
    else:
        identity, checks = _of_a_posterior(certificate, model, passed)
    require_close("bound", certificate.bound, certificate.proof.bound(certificate), 1e-9)
    function = certificate.function
    if function is not None and certificate.rule not in (None, function.rule):
        raise CertificateError("the certificate's function has other thresholds than its proof")
    cautions = [f"{CAUTION}{caution}" for caution in certificate.cautions]
    return [*identity, "the bound follows from its parts", *checks, *cautions]


def _inside_an_estimator(model: Any, passed: _Passed) -> tuple[Any, _Passed]:
    """One of our estimators stands for the model that it has fitted. Any other model is itself."""
    if not isinstance(getattr(model, "certificate_", None), Certificate):
        return model, passed
    if hasattr(model, "estimator_"):
        groups = model.group if passed.rows.groups is None else passed.rows.groups
        return model.estimator_, replace(passed, rows=RowStructure(groups=groups, time=model.time))
    if passed.data is not None:
        raise CertificateError(
            f"a {type(model).__name__} is verified without data, since it has not kept its split. "
            "`pacbnn verify` checks a run against its file"
        )
    return model.bnn_, passed


def _as_it_was_declared(c: Certificate, passed: _Passed) -> _Passed:
    """The data and the structure of its rows, as `certify` or an estimator's `fit` read them."""
    if c.by_subject != (passed.rows.groups is not None):
        raise CertificateError("pass groups if, and only if, the certificate was made with them")
    if (c.time is None) != (passed.rows.time is None):
        raise CertificateError("pass time if, and only if, the certificate was made with it")
    data = passed.data
    rows = replace(passed.rows, distinct=c.distinct)
    if c.predictor == "fixed" and isinstance(c.proof, HoldOut) and c.proof.first_part:
        x, rows = rows.taken_out_of(data[0])
        data = (x, data[1])
    groups = migrations.subjects_as_certified(rows.groups, c.format)
    return replace(passed, data=data, rows=replace(rows, groups=groups))


def _check_terms(c: Certificate) -> None:
    require_positive_counts(c.n, c.choices)
    if c.predictor not in c.proof.predictors:
        raise CertificateError(f"a {c.proof.kind} proof is not about the predictor {c.predictor!r}")
    if c.format == 1 and not c.platform.startswith("pyro-pacbnn 0.1."):
        raise CertificateError("the certificate claims format 1, which its release never wrote")
    if not c.loss_range[0] <= c.empirical_risk <= c.loss_range[1]:
        raise CertificateError("the certificate's empirical risk lies outside its loss range")
    if c.loss in SHIPPED:
        loss = named(c.loss, c.loss_settings)
        # Only the NLL's lower limit reads the outputs, for the number of classes.
        low, high = loss.limits(Categorical(), torch.zeros(1, 2))
        require_close("greatest loss", c.loss_range[1], high, 1e-12)
        if not isinstance(loss, SmoothedNLL):
            require_close("least loss", c.loss_range[0], low, 1e-12)


def _of_a_posterior(c: Certificate, bnn: Any, passed: _Passed) -> tuple[list[str], list[str]]:
    """What was confirmed of the model, and what of the data."""
    audit.check_model(bnn)
    if audit.model_digest(bnn) != c.model_digest:
        raise CertificateError(_OTHER_MODEL)
    if record := bnn.provenance.split:
        require_close("flag for subjects", c.by_subject, bool(record.tagged))
        held = c.n + c.set_aside
        ignores_a_label = getattr(bnn.output_likelihood, "ignore_label", None) is not None
        may_be_fewer = c.by_subject or c.distinct or c.time is not None or ignores_a_label
        require_close("n", held, min(held, record.n) if may_be_fewer else record.n)
    again = None
    if passed.data is not None:
        split = split_for(bnn, passed.data, passed.rows.groups, c.seed)
        again = _remeasuring(c, passed.rows.after_training(split, record), passed)
    identity = f"the model is the certified one, and {audit.what_was_trained(bnn)}"
    if not isinstance(c.proof, HoldOut):
        price, *checks = c.proof.recheck(c, bnn, c.network, again)
        return [identity, price], checks
    reference = None if again is None else again.split.reference
    edition = migrations.familiarity_edition(c.format, c.network)
    ensembles = Ensembles(bnn, c.model_digest, c.seed, reference, edition=edition)
    checks = c.proof.recheck(c, ensembles.certified(c.proof, c.network), None, again)
    if again is not None:
        audit.check_network_is_as_built(bnn, again.split.counted)
    return [identity, "the ensemble's members and their price match the model"], checks


def _of_a_plain_network(c: Certificate, model: Any, passed: _Passed) -> tuple[list[str], list[str]]:
    if not isinstance(model, nn.Module):
        raise CertificateError(f"{_OTHER_MODEL}, which is a network")
    network = PlainNetwork.of(model)
    tensors = migrations.tensors_of_a_held_out_network(all_tensors(network.net), c.format)
    if network.digest(tensors) != c.model_digest:
        raise CertificateError(_OTHER_MODEL)
    stored = c.network
    if isinstance(stored, Ensemble) and not same_values(stored.members[0], network.net):
        raise CertificateError("the stored network is not the certified one")
    again = None
    candidates = []
    if passed.data is not None:
        split = network.split(passed.data, passed.rows.groups, c.seed, c.columns)
        split = passed.rows.arranged(split)
        again = _remeasuring(c, split, passed)
        likelihood = network.likelihood(split.examples, _task_of(c))
        edition = migrations.familiarity_edition(c.format, stored)
        candidates.append(network.predictor(likelihood, again.split, c.columns, edition))
        if stored is not None:
            candidates[0].ensemble.require_same_familiarity(stored)
    return ["the network is the certified one"], c.proof.recheck(c, candidates, None, again)


def _of_a_foreign_model(c: Certificate, model: Any, passed: _Passed) -> tuple[list[str], list[str]]:
    if passed.data is None:
        state = ModelState(model)
        if state.digest != c.model_digest:
            raise CertificateError(
                f"{_OTHER_MODEL}: its fitted values or its code differ. If it is the same function "
                "in another form, pass the data too, and its outputs will be compared"
            )
        if state.unread:
            raise CertificateError(
                f"the model cannot be told from another, as its {listed(sorted(state.unread))} "
                "cannot be read: pass the data too, and its outputs will be compared"
            )
        return ["the model is the certified one"], c.proof.recheck(c, [], None, None)
    assert isinstance(c.proof, HoldOut)
    split = foreign_models.split_of_user_rows(passed.data, passed.rows.groups, c.seed)
    split = passed.rows.arranged(
        split, c.proof.first_share if isinstance(c.proof, InTimeOrder) else 0
    )
    if c.proof.first_part and split.timeline is None:
        held = split.held_rows
        units = len(held if split.subjects is None else split.subjects.of_rows(held))
        require_close("first part", c.proof.first_part, min(c.proof.first_part, units - 1))
        split = split.drawn(c.proof.first_part / units)
    request = Request(loss=_loss_of(c, passed.loss))
    predictor = foreign_models.as_certified(model, c, c.proof)
    split = foreign_models.ready_to_count(predictor, split, request)[1]
    checks = c.proof.recheck(c, [predictor], None, _remeasuring(c, split, passed))
    return ["the model gives the certified outputs"], checks


def _task_of(c: Certificate) -> str:
    return "classification" if c.rule is not None and c.rule.offsets else "regression"


def _remeasuring(c: Certificate, split: Split, passed: _Passed) -> Remeasuring:
    loss = _loss_of(c, passed.loss)
    claims = _claims_of(c, passed.claims)
    split = c.proof.counted(split).changed(needs_reference=c.set_aside > 0)
    require_close("n", c.n, len(split.counted_rows))
    if split.digest != c.data_digest:
        raise CertificateError("the data is not what this certificate was made from")
    return Remeasuring(split, loss, claims)


def _loss_of(c: Certificate, loss: Loss | None) -> Loss:
    if c.loss in SHIPPED:
        return named(c.loss, c.loss_settings)
    if loss is None:
        raise CertificateError(f"pass the loss {c.loss!r} again, as loss=losses.Bounded(...)")
    return loss


def _claims_of(c: Certificate, claims: Sequence[ClaimSpec] | None) -> Sequence[ClaimSpec]:
    if claims is not None:
        return as_claims(claims)
    if None in c.asked:
        raise CertificateError(
            "pass the claims again: one about groups, or one's own, is not stored"
        )
    return [asked_again(stored) for stored in c.asked]
