"""The hold-out proof for rows in time order, with its precautions against memory and drift."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import torch

from pyro_pacbnn._processes import Team
from pyro_pacbnn._random import generator
from pyro_pacbnn.certificates import rechecking
from pyro_pacbnn.certificates.claims.rates import Rate
from pyro_pacbnn.certificates.claims.results import ProvenClaim
from pyro_pacbnn.certificates.holdout.measuring import Measurement
from pyro_pacbnn.certificates.holdout.periods import BLOCKS, LOSS, Failures, Period, refusal
from pyro_pacbnn.certificates.holdout.proof import HoldOut, request_of
from pyro_pacbnn.certificates.proof import Remeasuring, Terms
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.data.timeline import ROW_ORDER, Timeline
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.base import Predictor
from pyro_pacbnn.stats import series
from pyro_pacbnn.wording import quantity, shown

_FEWEST_SPACED_ROWS = 50
_ATTEMPTS_AT_THE_TARGETS = 8
_MARGIN_STEP = 0.05  # Of the failures that a target allows.


@dataclass(frozen=True, kw_only=True)
class InTimeOrder(HoldOut):
    """It counts every S-th row of a later period, and assumes that those are independent.

    Each bound is the larger of the hold-out bound on those rows, and Student's bound on the rates
    of five consecutive blocks of all the period's rows.

    Attributes:
        time: The name of the column that orders the rows.
        first_share: The share of the rows that came before the later period, or 0 if the model
            came trained.
        spacing: S, from the model's failures on rows that precede the period.
        periods: The five blocks, with the mean loss of each.
        claim_rates: By the name of each claim, its rate of failure in five blocks of its own rows.
        margins: By how much each target was tightened, so that the blocks meet it too.
    """

    kind: ClassVar[str] = "time-order"

    time: str = ""
    first_share: float = field(default=0.0, repr=False)
    spacing: int = 1
    periods: tuple[Period, ...] = field(default=(), repr=False)
    claim_rates: dict[str, tuple[float, ...]] = field(default_factory=dict, repr=False, hash=False)
    margins: dict[str, float] = field(default_factory=dict, repr=False, hash=False)

    def proven(
        self, measure: Callable[[Split], Measurement], split: Split
    ) -> tuple[Self, Measurement]:
        """This proof on a split with a timeline, and its measurement of the counted rows."""
        timeline = _timeline(split)
        trial = split.changed(held_rows=timeline.trial_rows)
        on_trial = measure(trial)
        proof = replace(self, time=timeline.times.name, first_share=timeline.first_share)
        proof = proof.measured(on_trial)
        proof = replace(proof, spacing=max(proof._failures(on_trial, trial).spacings().values()))

        on_all = measure(split)
        spaced = proof.counted(split)
        if proof.spacing > 1 and len(spaced.held_rows) < _FEWEST_SPACED_ROWS:
            cause = (
                f"the data is too short for its memory. Only rows {proof.spacing:,} apart fail "
                f"independently, and the later period has {len(spaced.held_rows):,} of those, "
                f"where {_FEWEST_SPACED_ROWS} are needed. Collect a longer record."
            )
            raise refusal(cause, proof._failures(on_all, split).periods(timeline.times), on_all)
        measurement = on_all if proof.spacing == 1 else measure(spaced)
        proof = proof._meeting_its_targets(measurement, on_all, split)
        cause = proof._sign_of_change(
            proof._failures(on_all, split), proof._failures(measurement, spaced)
        )
        if cause:
            raise refusal(cause, proof.periods, on_all)
        return proof, measurement

    def counted(self, split: Split) -> Split:
        offset = torch.randint(self.spacing, (), generator=generator(split.seed, "first spaced"))
        return split.changed(held_rows=_timeline(split).later_rows[int(offset) :: self.spacing])

    def measured(self, measurement: Measurement, *, loss_follows_rule: bool = True) -> Self:
        """Under `margins` the thresholds are stricter, and a free one pays as it did without."""
        proof = super().measured(measurement, loss_follows_rule=loss_follows_rule)
        claims = proof.claims
        if self.margins:
            stricter = replace(measurement, rates=[*map(self._tightened, measurement.rates)])
            proof = super().measured(stricter, loss_follows_rule=loss_follows_rule)
            claims = tuple(
                replace(
                    strict,
                    target=plain.target,
                    allowed=plain.allowed,
                    alone=plain.alone,
                    needed=plain.needed,
                )
                for plain, strict in zip(claims, proof.claims, strict=True)
            )
        bounded = (replace(c, bound=proof.bound_of(c, measurement.terms)) for c in claims)
        return replace(proof, claims=tuple(bounded))

    def bound(self, terms: Terms) -> float:
        by_blocks = self._by_blocks([terms.scaled(period.risk) for period in self.periods], terms)
        return max(super().bound(terms), terms.in_units(by_blocks))

    def bound_of(self, claim: ProvenClaim, terms: Terms) -> float:
        by_counts = super().bound_of(claim, terms)
        by_blocks = claim.stated_bound(self._by_blocks(self.claim_rates.get(claim.name, ()), terms))
        return min(by_counts, by_blocks) if claim.is_lower else max(by_counts, by_blocks)

    def condition(self) -> str:
        order = "" if self.time == ROW_ORDER else f" in the order of {shown(self.time)}"
        rows = "the rows" if self.spacing == 1 else f"rows {self.spacing:,} or more apart{order}"
        return (
            f"That assumes that {rows} are independent, and that the future is like the counted "
            f"period, from {self.periods[0].start} to {self.periods[-1].end}. Only watching the "
            "claim on new rows can confirm the second."
        )

    def figures(self) -> dict[str, str]:
        risks = ", ".join(quantity(period.risk, 3) for period in self.periods)
        rows = sum(period.rows for period in self.periods)
        spacing = f"{self.spacing:,}, in {rows:,} later rows"
        return super().figures() | {"spacing": spacing, "by period": risks}

    def _require_whole(self) -> None:
        super()._require_whole()
        rechecking.require_positive_counts(self.spacing)
        if len(self.periods) != BLOCKS or self.claim_rates.keys() != {c.name for c in self.claims}:
            raise CertificateError("the certificate leaves out some of its periods")

    def _recheck_counts(
        self, terms: Terms, candidates: Sequence[Predictor], again: Remeasuring
    ) -> str:
        said = super()._recheck_counts(terms, candidates, again)
        predictor = candidates[0]
        split = again.split.changed(held_rows=_timeline(again.split).later_rows)
        on_all = Measurement.of(predictor, split, request_of(terms, again, predictor), Team())
        found = self._with_blocks(on_all, split)
        for stored, period in zip(self.periods, found.periods, strict=True):
            risks = terms.scaled(stored.risk), terms.scaled(period.risk)
            rechecking.require_close("risk of a period", *risks, absolute=2 / period.rows)
        for claim in self.claims:
            bounds = claim.failure(claim.bound), claim.failure(found.bound_of(claim, terms))
            rechecking.require_close(f"bound on {claim.name}", *bounds, absolute=0.005)
        return f"{said}, and the risk of each period matches too"

    def _by_blocks(self, means: Sequence[float], terms: Terms) -> float:
        return series.block_bound(means, terms.delta / (1 + len(self.claims)))

    def _failures(self, measurement: Measurement, split: Split) -> Failures:
        follows_rule = measurement.loss.can_follow_the_rule
        return Failures.of(measurement, split, self.rule, follows_rule=follows_rule)

    def _with_blocks(self, on_all: Measurement, split: Split) -> Self:
        failures = self._failures(on_all, split)
        rates = {rate.name: failures.block_means(rate.name) for rate in on_all.rates}
        return replace(self, periods=failures.periods(_timeline(split).times), claim_rates=rates)

    def _meeting_its_targets(
        self, measurement: Measurement, on_all: Measurement, split: Split
    ) -> Self:
        """A search stops where the counts just prove a target, and the blocks then often miss it.

        A stricter threshold costs nothing: a grid is paid for whole, and a free threshold's bound
        holds for every rule with no more failures than it allows.
        """

        plain = self._under({}, measurement, on_all, split)
        proof = plain
        for _ in range(_ATTEMPTS_AT_THE_TARGETS):
            unmet = [claim for claim in proof.claims if not claim.met]
            if not unmet:
                return proof
            margins = dict(proof.margins)
            for claim in unmet:
                assert claim.target is not None
                allowed = 1 - claim.target if claim.is_lower else claim.target
                step = abs(claim.bound - claim.target) / 2 + _MARGIN_STEP * allowed
                margins[claim.name] = margins.get(claim.name, 0.0) + step
                if margins[claim.name] >= allowed:
                    return plain
            proof = self._under(margins, measurement, on_all, split)
        return plain

    def _under(
        self, margins: dict[str, float], measurement: Measurement, on_all: Measurement, split: Split
    ) -> Self:
        """The thresholds come first, then the blocks under them, and then the bounds."""
        chosen = replace(self, margins=margins).measured(measurement)
        return chosen._with_blocks(on_all, split).measured(measurement)

    def _tightened(self, rate: Rate) -> Rate:
        if rate.target is None:
            return rate
        margin = self.margins.get(rate.name, 0.0)
        return replace(rate, target=rate.target + (margin if rate.is_lower else -margin))

    def _sign_of_change(self, of_all: Failures, of_counted: Failures) -> str:
        """Why the later period contradicts the assumptions, if it does."""
        for name, spacing in of_all.spacings().items():
            what = "the model" if name == LOSS else f"the claim {name}"
            if series.clearly_rises(of_counted.known(name)):
                return (
                    f"the data drifts, as {what} fails clearly more often in the second half of "
                    "the later period than in the first. Find what has changed."
                )
            if spacing > 2 * self.spacing:
                return (
                    f"the data drifts, or remembers longer than its past showed. In the later "
                    f"period {what} fails in spells, which call for a spacing of {spacing:,} rows, "
                    f"where the rows before it called for {self.spacing:,}. Find what has changed, "
                    "or collect a longer record."
                )
        return ""


def _timeline(split: Split) -> Timeline:
    if split.timeline is None:
        raise CertificateError("pass time again: the certificate is about rows in time order")
    return split.timeline
