"""The hold-out proof. It takes any fixed function, and rows that the function has not seen."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from torch import nn

from pyro_pacbnn._processes import Team
from pyro_pacbnn.certificates import rechecking
from pyro_pacbnn.certificates.claims.results import ProvenClaim
from pyro_pacbnn.certificates.claims.thresholds import Search
from pyro_pacbnn.certificates.holdout.measuring import Measurement
from pyro_pacbnn.certificates.losses.choosing import is_a_count
from pyro_pacbnn.certificates.proof import Proof, Remeasuring, Terms
from pyro_pacbnn.certificates.rechecking import require_close
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.base import Predictor
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.stats.binomial import log_level, rate_upper
from pyro_pacbnn.stats.inequalities import kl_inverse

# Of the length of all outputs together. Rounding in float32 moves a projection far less.
_SAME_OUTPUTS = 1e-5
_OF_SOME_CLAIMS = ("measure", "span", "tally", "group", "gap", "baseline", "answers", "by_row")


@dataclass(frozen=True, kw_only=True)
class HoldOut(Proof[Sequence[Predictor]]):
    """The exact binomial tail of each count, at a level that pays for every choice that was made.

    With J choices, K candidates, C bounds and a price G for the thresholds that were tried, the
    level is delta / (J K C G).

    Attributes:
        draws: K, the number of candidates of which this one is the best.
        members: The number of the posterior's draws that the model averages. One draw of a
            committee holds all its networks.
        columns_with_gaps: For an estimator that was fitted here, the inputs that had a missing
            value. It leaves a row unanswered that lacks any other.
        held_out: Whether the caller vouched that the model had not seen the data.
        first_part: How many rows, or subjects, trained it. Earlier formats do not say.
        set_aside: The number of rows that shaped the rule, for want of a first part.
        asked: The claims as they were passed.
        rule: The thresholds.
        grid: G, for the bound on the loss.
        claims: The further bounds. A gap is there as its ends.
        risk_by_row: Where subjects differ in size, the mean loss over all their rows.
        projections: The length of the model's outputs on the counted rows, and random sums of them.
    """

    kind: ClassVar[str] = "hold-out"
    predictors: ClassVar[tuple[str, ...]] = ("ensemble", "fixed")
    is_hold_out: ClassVar[bool] = True

    empirical_risk: float = math.nan
    inequality: str = ""
    draws: int = 1
    members: int = 1
    columns_with_gaps: tuple[int, ...] | None = field(default=None, repr=False)
    held_out: bool = False
    first_part: int | None = field(repr=False)
    set_aside: int = field(repr=False)
    asked: tuple[dict[str, Any] | None, ...] = field(repr=False, hash=False)
    rule: Rule = field(default=Rule(), repr=False)
    grid: int = field(default=1, repr=False)
    claims: tuple[ProvenClaim, ...] = field(default=(), repr=False)
    risk_by_row: float | None = field(default=None, repr=False)
    projections: tuple[float, ...] = field(default=(), repr=False, compare=False)

    def proven(
        self, measure: Callable[[Split], Measurement], split: Split
    ) -> tuple[Self, Measurement]:
        """This proof on a split, and its measurement of the counted rows."""
        measurement = measure(split)
        return self.measured(measurement), measurement

    def measured(self, measurement: Measurement, *, loss_follows_rule: bool = True) -> Self:
        """This proof with its thresholds chosen, and with what they give on the counted rows."""
        terms = measurement.terms
        level = self._log_level(terms, len(measurement.rates), grid=1)
        search = Search(
            measurement.rates,
            measurement.rows,
            measurement.start,
            level,
            shares_equally=terms.format <= 5,
        )
        loss = measurement.loss
        follows_rule = loss_follows_rule and loss.can_follow_the_rule
        return replace(
            self,
            empirical_risk=float(loss.of_each_row(search.rule if follows_rule else None).mean()),
            inequality="binomial" if is_a_count(terms.loss, terms.several_targets) else "kl",
            rule=search.rule,
            grid=search.grid if follows_rule else 1,
            claims=search.claims(),
            projections=measurement.projections(),
        )

    def bound(self, terms: Terms) -> float:
        risk = terms.scaled(self.empirical_risk)
        level = self._log_level(terms, len(self.claims), self.grid)
        if self.inequality == "binomial":
            return terms.in_units(rate_upper(math.ceil(risk * terms.n - 1e-6), terms.n, level))
        return terms.in_units(kl_inverse(risk, -level / terms.n))

    def bound_of(self, claim: ProvenClaim, terms: Terms) -> float:
        """That of one of its claims, from the claim's counts."""
        level = self._log_level(terms, len(self.claims), claim.grid)
        return claim.stated_bound(claim.failure_bound(level))

    def recheck(
        self,
        terms: Terms,
        model: Sequence[Predictor],
        network: nn.Module | None,
        again: Remeasuring | None,
    ) -> list[str]:
        """`model` has the candidates that may be the certified one."""
        self._require_whole()
        may_be_binomial = is_a_count(terms.loss, terms.several_targets)
        if self.inequality not in (("binomial", "kl") if may_be_binomial else ("kl",)):
            raise CertificateError("the certificate's inequality does not fit its loss")
        for claim in self.claims:
            found = self.bound_of(claim, terms)
            require_close(f"bound on {claim.name}", claim.bound, found, 1e-9, 1e-12)
        if again is None:
            return []
        passed = [self._recheck_counts(terms, model, again)]
        if self.claims:
            passed.append("the claims and their thresholds match the data")
        return passed

    def subject(self, terms: Terms) -> str:
        subject = "this one fixed model"
        if not self.rule.is_moved:
            return subject
        if self.grid > 1 or (self.rule.costs and terms.loss != "nll"):
            return f"{subject}, with the thresholds that it decides by,"
        if terms.loss == "nll":
            return f"{subject}, whose probabilities no threshold changes,"
        return f"{subject}, before its thresholds are moved for its claims,"

    def figures(self) -> dict[str, str]:
        rows = {}
        if self.members > 1:
            rows["posterior draws"] = f"{self.members:,} averaged"
        if self.draws > 1:
            rows["candidates"] = f"{self.draws:,}"
        if self.set_aside:
            rows["set aside"] = f"{self.set_aside:,} more, to shape the rule"
        return rows

    def stored(self) -> dict[str, Any]:
        entries = super().stored() | {"is_hold_out": self.is_hold_out}
        entries["rule"] = _without_defaults(self.rule, ("most_spread", "costs", "is_relative"))
        entries["claims"] = [_without_defaults(claim, _OF_SOME_CLAIMS) for claim in self.claims]
        for name in ("columns_with_gaps", "risk_by_row"):
            if entries[name] is None:
                del entries[name]
        return entries

    def _require_whole(self) -> None:
        rechecking.require_positive_counts(self.draws, self.members, self.grid)

    def _log_ratio(self) -> float | None:
        """What a model pays for having learned from the counted rows. This one has not."""
        return None

    def _log_level(self, terms: Terms, claims: int, grid: int) -> float:
        choices = terms.choices * self.draws * (1 + claims) * grid
        return log_level(terms.delta, choices, self._log_ratio(), terms.n)

    def _recheck_counts(
        self, terms: Terms, candidates: Sequence[Predictor], again: Remeasuring
    ) -> str:
        request = request_of(terms, again, candidates[0])
        # Where the loss did not pay for the thresholds, its sentence says that it ignores them.
        follows_rule = self.grid > 1 or not any(self.rule.offsets) or terms.loss == "zero-one"

        def measure(rounding: AbstractContextManager[Any] | None) -> tuple[HoldOut, Terms]:
            found = (Measurement.of(c, again.split, request, Team(), rounding) for c in candidates)
            proofs = ((self.measured(m, loss_follows_rule=follows_rule), m.terms) for m in found)
            return min(proofs, key=lambda pair: pair[0].bound(terms))

        proof, found_terms = measure(None)
        if not candidates[0].has_exact_digest:
            self._require_same_outputs(proof)
        if proof._form() != self._form():
            raise CertificateError(
                "the certificate's claims, or what they pay, are not those asked for"
            )
        stored = self._measured_figures(terms)
        found = proof._measured_figures(terms)
        said = rechecking.MATCHES
        if not rechecking.are_equal(terms, stored, found):
            if not rechecking.rounding_explains(
                terms,
                stored,
                found,
                lambda rounding: measure(rounding)[0]._measured_figures(terms),
                candidates[0].dtype,
            ):
                raise rechecking.mismatch(stored, found)
            said = rechecking.but_for_rounding(proof.empirical_risk, proof.bound(terms))
        rechecking.require_same_terms(terms, found_terms)
        return said

    def _require_same_outputs(self, found: "HoldOut") -> None:
        pairs = zip(self.projections, found.projections, strict=False)
        allowed = _SAME_OUTPUTS * found.projections[0]
        if not self.projections or any(abs(ours - theirs) > allowed for ours, theirs in pairs):
            raise CertificateError(
                "the model is not the one that this certificate was made for: it gives these "
                "examples other outputs"
            )

    def _form(self) -> tuple[object, ...]:
        """All that rounding does not change."""
        claims = [
            (c.name, c.target, c.is_lower, c.measure, c.span, c.gap, c.grid) for c in self.claims
        ]
        fixed = replace(self.rule, offsets=(), confidence=0.0, limit=None)
        return self.grid, claims, len(self.rule.offsets), fixed

    def _measured_figures(self, terms: Terms) -> dict[str, float]:
        """All that was measured, in the loss's units, so that one tolerance fits them all."""
        shares = {}
        for claim in self.claims:
            shares[f"bound on the failures of {claim.name}"] = claim.failure(claim.bound)
            shares[f"share of failures of {claim.name}"] = claim.count / terms.n
            shares[f"share of examples of {claim.name}"] = claim.n / terms.n
            shares[f"best bound on {claim.name}"] = claim.alone or 0.0
            shares[f"mean size of {claim.name}"] = 1 / (1 + (claim.mean_size or 0.0))
        for index, offset in enumerate(self.rule.offsets):
            shares[f"offset of class {index}"] = math.atan(offset)
        shares["least confidence"] = self.rule.confidence
        shares["limit"] = 1 / (1 + (self.rule.limit or 0.0))
        width = terms.loss_range[1] - terms.loss_range[0]
        figures = {name: width * share for name, share in shares.items()}
        return {"empirical risk": self.empirical_risk, **figures}


def request_of(terms: Terms, again: Remeasuring, predictor: Predictor) -> Request:
    """What was asked for, to measure it again."""
    return Request(
        loss=again.loss,
        claims=tuple(again.claims),
        classes=predictor.classes or terms.classes,
        delta=terms.delta,
        choices=terms.choices,
        seed=terms.seed,
        format=terms.format,
    )


def _without_defaults(record: Any, optional: Sequence[str]) -> dict[str, Any]:
    """An entry that says nothing is left out, so an earlier certificate is written as it was."""
    defaults = {f.name: f.default for f in fields(record) if f.name in optional}
    return {n: v for n, v in asdict(record).items() if n not in defaults or v != defaults[n]}
