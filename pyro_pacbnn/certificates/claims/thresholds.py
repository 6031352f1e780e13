"""Move a rule's thresholds until the targets are proven, and charge each claim for what it reads.

There are three, chosen in turn: the offsets of the classes, the confidence needed for an answer,
and the limit of a set or interval. They come from grids that are fixed beforehand, whose rules
share the level of each claim that reads them. The exception is a monotone rate, whose own
threshold is free as long as its bound pays for all the failures allowed.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.grids import CONFIDENCES, LIMITS, NO_LIMIT, offset_grid, price
from pyro_pacbnn.certificates.claims.rates import Decided, Rate
from pyro_pacbnn.certificates.claims.results import ProvenClaim
from pyro_pacbnn.predictors.base import Scores
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.stats.binomial import allowed_count, examples_needed, proves, rate_upper
from pyro_pacbnn.stats.inequalities import kl_inverse

_MARGIN = 1e-4
_MANY_DECLINED = 0.05
_RULES_COMPARED_EXACTLY = 16


@dataclass(frozen=True)
class ScoredRows:
    """The bound's examples, with the scores that the model gives them.

    Attributes:
        positions: Where each is in the data. By default they are all of it, in order.
    """

    scores: Scores
    y: Tensor
    positions: Tensor | None = None

    def under(self, rule: Rule, reads: str = "set") -> Decided:
        """How the rule fares on each row. What `reads` does not need is left false."""
        prediction = rule.predictions(self.scores)
        wrong = rule.is_wrong(prediction, self.y)
        answered = torch.zeros_like(wrong)
        covered = torch.zeros_like(wrong)
        if reads != "prediction":
            answered = rule.answered(self.scores)
        if reads == "set" and rule.limit is not None:
            covered = rule.least_limits(self.scores, self.y) <= rule.limit
            # The prediction only enlarges a set whose bound holds without it, so it is not paid.
            if rule.offsets:
                covered |= ~wrong
        at = torch.arange(len(self.y)) if self.positions is None else self.positions
        return Decided(self.y, prediction, wrong, self.scores.outputs, answered, covered, at)


@dataclass
class _Charge:
    """What the search has settled about one claim. `ProvenClaim` explains each field."""

    grid: int | None = None
    allowed: int = 0
    alone: float | None = None
    mean_size: float | None = None


class Search:
    """Chooses the rule at construction.

    Args:
        rates: The bounds that are asked for, with their targets.
        rows: The counted rows.
        start: The rule before any threshold is moved.
        log_level: The logarithm of each bound's chance of failure, before it pays for a grid.
        shares_equally: Whether all the rules of a grid pay alike, as up to format 5.

    Attributes:
        rule: The chosen thresholds.
        grid: What the choice of the predictions divides a level by.
    """

    def __init__(
        self,
        rates: Sequence[Rate],
        rows: ScoredRows,
        start: Rule,
        log_level: float,
        *,
        shares_equally: bool = False,
    ):
        self.rates = rates
        self.rows = rows
        self.rule = start
        self.log_level = log_level
        self.grid = 1
        self._shares_equally = shares_equally
        self._charges = {rate.name: _Charge() for rate in rates}

        if self._targets("prediction"):
            self._move_offsets(self._targets("prediction"))
        answer_grid = self.grid
        if self._targets("answer"):
            rules = [replace(self.rule, confidence=least) for least in CONFIDENCES]
            answer_grid = self._take_from_grid(self._targets("answer"), rules, self.grid)
        if self._targets("set"):
            self._move_limit(self._targets("set"))
        set_grid = self.grid * len(LIMITS)
        self._grids = {"scores": 1, "prediction": self.grid, "answer": answer_grid, "set": set_grid}

    def claims(self) -> tuple[ProvenClaim, ...]:
        """Each bound under the chosen rule."""
        rows = self.rows.under(self.rule)
        return tuple(self._proven(rate, rows) for rate in self.rates)

    def _targets(self, reads: str) -> list[Rate]:
        return [rate for rate in self.rates if rate.reads == reads and rate.target is not None]

    def _price(self, rules: int, is_unmoved: bool) -> int:
        return rules if self._shares_equally else price(rules, is_unmoved)

    def _proven(self, rate: Rate, rows: Decided) -> ProvenClaim:
        charge = self._charges[rate.name]
        grid = charge.grid or self._grids[rate.reads]
        level = self.log_level - math.log(grid)
        count, n = rate.counts(rows)
        needed = 0 if rate.target is None else examples_needed(rate.allowed_rate, level)
        claim = ProvenClaim(
            name=rate.name,
            bound=math.nan,
            count=count,
            n=n,
            target=rate.target,
            is_lower=rate.is_lower,
            measure=rate.measure,
            span=rate.span,
            words=rate.words,
            allowed=charge.allowed,
            grid=grid,
            alone=charge.alone,
            needed=needed if needed > n else None,
            mean_size=charge.mean_size,
            tally=rate.tally(rows),
            group=rate.group,
            gap=rate.gap,
            baseline=rate.baseline(rows) if rate.baseline else None,
            answers=self._answers(rate, rows) if rate.is_a_recall and n else None,
        )
        return replace(claim, bound=claim.stated_bound(claim.failure_bound(level)))

    def _answers(self, recall: Rate, rows: Decided) -> tuple[int, int] | None:
        """A recall counts declined examples as found, which misleads where there are many."""
        among = recall.among(rows)
        wrong, answered = recall.counts(rows.of_rows(rows.answered))
        declines_the_unsure = any(rate.reads == "answer" for rate in self.rates)
        if declines_the_unsure or answered < (1 - _MANY_DECLINED) * int(among.sum()):
            return answered - wrong, wrong
        return None

    def _move_offsets(self, targets: Sequence[Rate]) -> None:
        classes = len(self.rule.offsets)
        moved = [1] if classes == 2 else sorted({rate.label or 0 for rate in targets})
        is_free = len(moved) == 1 and all(rate.is_monotone for rate in targets)
        # In a conflict a recall gets another's limit, which rows of its own must not have set.
        if len({rate.label for rate in targets}) > 1 and any(rate.group for rate in targets):
            is_free = False
        grid = offset_grid(targets, moved, classes, is_free)
        rules = sorted((replace(self.rule, offsets=by) for by in grid), key=_distance_moved)
        if is_free:
            self._take_freely(targets, rules, moved[0])
            self.grid = self._price(len(rules), self.rule == rules[0])
        else:
            self.grid = self._take_from_grid(targets, rules, 1)

    def _take_freely(self, targets: Sequence[Rate], rules: list[Rule], moved: int) -> None:
        """Each recall cuts off one end of the rules. In a conflict the earlier one stands.

        The later one then gets the rule at the other's limit, which none of its own examples chose.
        """
        for rate in targets:
            rules = self._that_meet(rate, rules, moved)
        self.rule = min(rules, key=_distance_moved)

    def _that_meet(self, recall: Rate, rules: list[Rule], moved: int) -> list[Rule]:
        """The rules under which the recall is proven, or else the one that comes closest."""
        n = recall.counts(self.rows.under(self.rule, "prediction"))[1]
        allowed = self._allow(recall, n)

        def is_enough(rule: Rule) -> bool:
            misses = recall.counts(self.rows.under(rule, "prediction"))[0]
            return misses <= allowed

        loosening = sorted(rules, key=lambda r: r.offsets[moved], reverse=recall.label != moved)
        first = bisect_left(loosening, True, key=is_enough)
        if first < len(loosening):
            return loosening[first:]
        if proves(allowed, n, recall.allowed_rate, self.log_level):
            alone = recall.stated_bound(rate_upper(allowed, n, self.log_level))
            self._charges[recall.name].alone = alone
        return loosening[-1:]

    def _allow(self, rate: Rate, n: int) -> int:
        """The most failures that meet the target. The bound pays for them, and for no grid."""
        charge = self._charges[rate.name]
        charge.allowed = allowed_count(n, rate.allowed_rate, self.log_level) or 0
        charge.grid = 1
        return charge.allowed

    def _take_from_grid(self, targets: Sequence[Rate], rules: Sequence[Rule], paid: int) -> int:
        """The first rule that proves all, or else the one that serves the earlier targets best.

        The first of `rules` is the least moved. `paid` is the price of the earlier thresholds, and
        the result is the price of all.
        """
        trials = []
        for index, rule in enumerate(rules):
            grid = paid * self._price(len(rules), index == 0)
            trial = _Trial.of(rule, targets, self.rows, grid, self.log_level - math.log(grid))
            if len(trial.proven) == len(targets):
                self.rule = rule
                return grid
            trials.append(trial)

        kept = trials
        unmet = []
        for rate in targets:
            passing = [trial for trial in kept if rate.name in trial.proven]
            if passing:
                kept = passing
            else:
                unmet.append(rate)
        chosen = _best_for(unmet[0], kept)
        self.rule = chosen.rule

        for rate in unmet:
            own = _best_for(rate, trials).bound(rate)
            if own < chosen.bound(rate):
                self._charges[rate.name].alone = rate.stated_bound(own)
        return chosen.grid

    def _move_limit(self, targets: Sequence[Rate]) -> None:
        """A looser limit is always safe for a coverage, so the loosest one serves all."""
        scores = self.rows.scores
        rows = self.rows.under(self.rule)
        needed = self.rule.least_limits(scores, rows.y)
        limit = 0.0
        for rate in targets:
            own = needed[rate.among(rows)].sort(descending=True).values
            allowed = self._allow(rate, len(own))
            limit = max(limit, float(own[allowed]) if len(own) else 0.0)
        # A row scores a little differently alone and in a batch, and a tie must stay covered.
        limit = min(limit + _MARGIN * (1 + limit), NO_LIMIT)
        if any(rate.reads == "set" and rate.target is None for rate in self.rates):
            limit = LIMITS[bisect_left(LIMITS, limit)]  # Such a rate pays, and so needs a grid.
        self.rule = replace(self.rule, limit=limit)
        if self.rule.offsets:
            sizes = self.rule.sets(scores).sum(1)
        else:
            low, high = self.rule.intervals(scores)
            sizes = high - low
        for rate in targets:
            if (among := rate.among(rows)).any():
                self._charges[rate.name].mean_size = float(sizes[among].double().mean())


@dataclass(frozen=True)
class _Trial:
    """One rule of a grid on the counted rows.

    Attributes:
        grid: Its price.
        level: The logarithm of the level that is left after that.
        counts: For each target's name, its failures and the rows that they are among.
        proven: The names of the targets that the rule meets.
    """

    rule: Rule
    grid: int
    level: float
    counts: dict[str, tuple[int, int]]
    proven: set[str]

    @classmethod
    def of(
        cls, rule: Rule, targets: Sequence[Rate], rows: ScoredRows, grid: int, level: float
    ) -> "_Trial":
        decided = rows.under(rule, targets[0].reads)
        counts = {rate.name: rate.counts(decided) for rate in targets}
        proven = {r.name for r in targets if proves(*counts[r.name], r.allowed_rate, level)}
        return cls(rule, grid, level, counts, proven)

    def bound(self, rate: Rate) -> float:
        return rate_upper(*self.counts[rate.name], self.level)


def _best_for(rate: Rate, trials: Sequence[_Trial]) -> _Trial:
    """The trial with the least bound on this rate."""

    def rough_bound(trial: _Trial) -> float:
        count, n = trial.counts[rate.name]
        return kl_inverse(count / n, -trial.level / n) if n else 1.0

    # The rough bound is quick, and spares the exact one for rules that are far off.
    best, *others = sorted(trials, key=rough_bound)[:_RULES_COMPARED_EXACTLY]
    least = best.bound(rate)
    for trial in others:
        # One tail shows whether a bound is lower, where the bound itself takes fifty.
        if least < 1 and not proves(*trial.counts[rate.name], least, trial.level):
            continue
        bound = trial.bound(rate)
        if bound < least:
            best = trial
            least = bound
    return best


def _distance_moved(rule: Rule) -> float:
    return sum(map(abs, rule.offsets))
