"""The result of `certify`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from decimal import ROUND_HALF_EVEN
from typing import Any, Self

import pandas as pd
from pydantic import TypeAdapter
from torch import nn

from pyro_pacbnn.certificates import assumptions
from pyro_pacbnn.certificates import stored as storing
from pyro_pacbnn.certificates.base import CertificateBase
from pyro_pacbnn.certificates.claims.gap import with_gaps
from pyro_pacbnn.certificates.claims.results import ProvenClaim
from pyro_pacbnn.certificates.holdout.proof import HoldOut
from pyro_pacbnn.certificates.holdout.time_order import InTimeOrder
from pyro_pacbnn.certificates.losses.choosing import named
from pyro_pacbnn.certificates.pac_bayes.gibbs import Gibbs
from pyro_pacbnn.certificates.pac_bayes.one_draw import OneDraw
from pyro_pacbnn.certificates.pac_bayes.updated_ensemble import UpdatedEnsemble
from pyro_pacbnn.certificates.prevalence import AtPrevalence, at_prevalence, recalls_of
from pyro_pacbnn.certificates.proof import FORMAT, Proof, Terms
from pyro_pacbnn.certificates.wording import count_in_words, rounded
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.storage import migrations
from pyro_pacbnn.wording import quantity

_EQUAL_SUBJECTS = "Each subject weighs the same, so the rate over all rows may be far worse."

PROOFS: dict[str, type[Proof[Any]]] = {
    proof.kind: proof for proof in (HoldOut, InTimeOrder, UpdatedEnsemble, OneDraw, Gibbs)
}


def _of_the_proof(name: str, otherwise: Any) -> Any:
    """An attribute that only some kinds of proof have, with its value under the others."""
    return property(lambda certificate: getattr(certificate.proof, name, otherwise))


@dataclass(frozen=True, kw_only=True)
class Certificate(Terms, CertificateBase):
    """A proven bound on the risk: the expected loss on a new example.

    It holds with probability at least 1 - `delta` over the sample and the weight draws, given its
    `assumptions`. It owns the function that it is about, which `decide` applies.

    Attributes:
        bound: The bound, in the loss's own units.
        loss: The loss's name.
        predictor: Whose risk is bounded. It is `"fixed"` for a model that is no network.
        empirical_risk: The mean loss measured on the n examples. For `"vote"` it is the Gibbs
            error, for `"tandem-vote"` the rate at which two draws both err, and for the 0-1 loss
            of `"average"` the mean of 1 - p(y).
        n: The number of examples that the bound counts.
        delta: The total probability of failure.
        shared_delta: For a row of `compare`, the probability that any row fails. The statement
            gives that one, since the row may have been picked from the table. Otherwise 0.
        choices: The size of the grid of priors and settings that is paid for.
        inequality: The PAC-Bayes inequality, or `"binomial"` for the exact tail.
        assumptions: What the library cannot check.
        cautions: What was noticed about the data or the training, and bears on the result.
        note: A further sentence that the statement needs, such as one about units.
        trivial_risk: The risk of the best constant answer, measured on the n examples. In format
            1 it is that of guessing, or of answering the middle of a range.
        loss_range: The least and greatest loss.
        loss_settings: The loss's constants.
        several_targets: Whether an example has more than one label or target.
        by_subject: Whether the n examples are one random row of each subject.
        distinct: Whether only one of each set of equal rows was kept.
        independent: Whether the caller vouched for the rows, which were then not checked for
            relatives.
        classes: The names of the classes, if they were given.
        columns: The names of the inputs, if they came as a DataFrame. `decide` matches by them.
        seed: The seed of the draws.
        model_digest: A hash of the certified model.
        data_digest: A hash of the n examples.
        platform: Where the draws can be repeated exactly.
        format: The version of these fields and of their meaning.
        proof: The measurements behind the bound. The attributes below are read from it.
        claims: The further bounds of one fixed model, each a `claims.ProvenClaim`.
        rule: The thresholds that `decide` applies.
        asked: The claims as they were passed. None stands for one that cannot be stored.
        members: The number of networks in the ensemble.
        is_hold_out: Whether the model has seen none of the n examples, and so pays nothing.
        grid: What the level of `bound` is divided by, for the choice of the thresholds.
        risk_by_row: Where subjects differ in size, the mean loss measured over all their rows.
        held_out: Whether the caller vouched that the model had not seen the data.
        set_aside: The number of rows that shaped the rule, for want of a first part.
        time: For rows in time order, the name of their time. Otherwise None.
        spacing: For rows in time order, how far apart the counted ones are.
        periods: For rows in time order, five later periods, each with its `start`, `end`, `rows`
            and measured `risk`.
        kl: KL(q || p) or an upper bound on it. For `"draw"` and `"ensemble"`, log q - log p at
            the draws.
        draws: The number of independent draws in the Monte Carlo step. For one fixed model, the
            number of candidates.
        delta_mc: The part of `delta` that the Monte Carlo step spends.
        mc_method: `"per-example"`, `"shared-betting"`, `"shared-kl"`, or `"none"`.
        empirical_risk_bound: `empirical_risk` with the Monte Carlo slack added.
        passes: The number of passes over the examples.
        batch_size: The number of examples that share a draw.
        batch_risks: For shared draws, each distinct mean loss of a batch, scaled to [0, 1], with
            its count.
        holdout_bound: With a fitted prior, the plain hold-out bound on the prior's own network.
            It is a separate claim with a `delta` of its own.
    """

    proof: Proof[Any]
    function: DeployedFunction | None = field(default=None, repr=False, compare=False)

    predictor = _of_the_proof("predictor", None)
    empirical_risk = _of_the_proof("empirical_risk", None)
    inequality = _of_the_proof("inequality", None)
    draws = _of_the_proof("draws", 1)
    kl = _of_the_proof("kl", 0.0)
    delta_mc = _of_the_proof("delta_mc", 0.0)
    mc_method = _of_the_proof("mc_method", "none")
    passes = _of_the_proof("passes", 1)
    batch_risks = _of_the_proof("batch_risks", ())
    holdout_bound = _of_the_proof("holdout_bound", None)
    members = _of_the_proof("members", 0)
    is_hold_out = _of_the_proof("is_hold_out", False)
    grid = _of_the_proof("grid", 1)
    held_out = _of_the_proof("held_out", False)
    set_aside = _of_the_proof("set_aside", 0)
    time = _of_the_proof("time", None)
    spacing = _of_the_proof("spacing", 1)
    periods = _of_the_proof("periods", ())
    risk_by_row = _of_the_proof("risk_by_row", None)
    asked = _of_the_proof("asked", ())

    @classmethod
    def of(cls, terms: Terms, proof: Proof[Any], function: DeployedFunction | None) -> Self:
        """The certificate that a proof gives under these terms."""
        return cls(**vars(terms), bound=proof.bound(terms), proof=proof, function=function)

    def as_one_of(self, count: int, shared_delta: float) -> Self:
        """This certificate, for one who picks it from `count` whose deltas add up to that."""
        if count == 1:
            return self
        assumed = assumptions.among_compared(self.assumptions, count)
        return replace(self, shared_delta=shared_delta, assumptions=assumed)

    @property
    def claims(self) -> tuple[ProvenClaim, ...]:
        return with_gaps(self.proof.claims) if isinstance(self.proof, HoldOut) else ()

    @property
    def rule(self) -> Rule | None:
        return self.proof.rule if isinstance(self.proof, HoldOut) else None

    @property
    def batch_size(self) -> int:
        return getattr(self.proof, "batch_size", self.n)

    @property
    def empirical_risk_bound(self) -> float:
        return getattr(self.proof, "empirical_risk_bound", self.empirical_risk)

    @property
    def network(self) -> nn.Module | None:
        """The certified network or ensemble as a plain module, without encoder and thresholds."""
        return None if self.function is None else self.function.predictor.network

    @property
    def is_rate(self) -> bool:
        """Whether the risk is a share of mistakes."""
        return named(self.loss, self.loss_settings).is_rate

    def decide(self, x: Any, *, details: bool = False) -> pd.DataFrame:
        """Apply exactly the certified function: any encoder, the model and its thresholds.

        Args:
            x: New inputs, in the form in which the certified ones were passed.
            details: Add the columns that describe a decision and are not certified, such as the
                probability of each class.

        Returns:
            A row an example. `prediction` is always filled, and `answered` is false where the
            model does not know. With a coverage claim there is a `set`, or `low` and `high`.
            `confidence` is the predicted class's probability, and `novelty` the distance from the
            training inputs, which is above 1 for 1% of those. It is NaN, and declines nothing,
            where the data had no rows outside the bound's, or the model is no network.
        """
        if self.function is not None:
            return self.function(x, details=details)
        if isinstance(self.proof, Gibbs):
            raise CertificateError(
                'this certificate is about fresh draws of the weights: predictor="ensemble" has a '
                "rule, and one fixed function"
            )
        raise CertificateError(
            "this certificate came without its function, which to_dict leaves out. Keep it with "
            "pb.save, and open it with pb.load_certificate(path, model)"
        )

    def at_prevalence(self, shares: Mapping[Any, float]) -> AtPrevalence:
        """The error and the precisions where the classes are rarer or commoner than in the sample.

        They follow from the bounds on the recalls, so asking costs nothing, however often.

        Args:
            shares: The share of each class, by its label. Each needs a `claims.Recall`.
        """
        names = self.classes or range(len(self.rule.offsets if self.rule else ()))
        labels = (self.function and self.function.classes) or names
        recalls = recalls_of(self.claims, names, labels)
        conditions = self._conditions() + ([_EQUAL_SUBJECTS] if self.by_subject else [])
        return at_prevalence(shares, recalls, self._opening(), conditions)

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON. The certified function is left out."""
        terms = {f.name: getattr(self, f.name) for f in fields(Terms)}
        if not self.shared_delta:
            del terms["shared_delta"]
        values = storing.plain({"bound": self.bound, **self.proof.stored(), **terms})
        return storing.with_checksum(migrations.certificate_as_released(values))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_dict`, for any format. Only `verify` checks the numbers."""
        storing.require_readable(stored, FORMAT)
        with storing.naming_the_damage():
            values = migrations.certificate_entries(stored)
            storing.require_unedited(values, stored["checksum"])
            values = migrations.upgrade_certificate(values)
            terms = TypeAdapter(Terms).validate_python(values)
            proof = TypeAdapter(PROOFS[values["proof"]]).validate_python(values)
            certificate = cls(**vars(terms), bound=float(values["bound"]), proof=proof)
            str(certificate)  # It fails on a name or a setting that means nothing.
        return certificate

    def figures(self) -> dict[str, str]:
        return {
            **super().figures(),
            "empirical risk": quantity(self.empirical_risk, 4),
            "subjects" if self.by_subject else "examples": f"{self.n:,}",
            **self.proof.figures(),
            "inequality": self.inequality,
            "delta": f"{self.delta:g}",
            **({"shared delta": f"{self.shared_delta:g}"} if self.shared_delta else {}),
            "choices": count_in_words(self.choices),
        }

    def _stated_delta(self) -> float:
        return max(self.delta, self.shared_delta)

    def _population(self) -> str:
        new = "new" if self.time is None else "later"
        return f"a random row of a {new} subject" if self.by_subject else f"{new} data"

    def _conditions(self) -> list[str]:
        conditions = [self.proof.condition()]
        if self.distinct:
            conditions.append("That is among distinct rows: one of each set of equal rows counts.")
        if self.independent:
            conditions.append("It rests on the caller's word that the rows are independent.")
        return [sentence for sentence in conditions if sentence]

    def _remarks(self) -> list[str]:
        if self.risk_by_row is not None:
            by_row = self._promise("about", self.risk_by_row, ROUND_HALF_EVEN)
            return [f"Subjects differ in size: measured over all their rows, the model {by_row}."]
        return [_EQUAL_SUBJECTS] if self.by_subject and not isinstance(self.proof, HoldOut) else []

    def _subject(self) -> str:
        return self.proof.subject(self)

    def _promise(self, hedge: str, risk: float, rounding: str) -> str:
        loss = named(self.loss, self.loss_settings)
        if loss.is_rate:
            amount = rounded(risk, 3, rounding, times=100) + "%"
        else:
            amount = rounded(risk, 3, rounding)
        return loss.promise(f"{hedge} {amount}", self.several_targets)

    def _claims(self) -> list[str]:
        return [claim.statement for claim in self.claims]

    def _cautions(self) -> tuple[str, ...]:
        return self.cautions
