"""Move a rule's thresholds until the targets are proven, and charge each claim for what it reads.

There are three, chosen in turn: the offsets of the classes, the confidence needed for an answer,
and the limit of a set or interval. The first two come from grids that are fixed beforehand, so
every claim that reads them is tested at its level over the grids' sizes. The exception is a
monotone rate, whose own threshold is free as long as its bound pays for all the failures allowed.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.grids import CONFIDENCES, offset_grid
from pyro_pacbnn.certificates.claims.rates import Decided, Rate
from pyro_pacbnn.certificates.claims.results import ProvenClaim, stated_bound
from pyro_pacbnn.predictors.base import Scores
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.stats.binomial import allowed_count, examples_needed, proves, rate_upper
from pyro_pacbnn.stats.inequalities import kl_inverse

_MARGIN = 1e-4
_NO_LIMIT = 1e30
_RULES_COMPARED_EXACTLY = 16


@dataclass(frozen=True)
class ScoredRows:
    """The bound's examples, with the scores that the model gives them."""

    scores: Scores
    y: Tensor

    def under(self, rule: Rule, reads: str = "set") -> Decided:
        """How the rule fares on each row. What `reads` does not need is left false."""
        prediction = rule.predictions(self.scores)
        if rule.offsets:
            wrong = prediction != self.y
        else:
            wrong = (prediction - self.y).abs() > (rule.tolerance or math.nan)
        answered = torch.zeros_like(wrong)
        covered = torch.zeros_like(wrong)
        if reads != "prediction":
            answered = rule.answered(self.scores)
        if reads == "set" and rule.limit is not None:
            covered = rule.least_limits(self.scores, self.y) <= rule.limit
            # The prediction only enlarges a set whose bound holds without it, so it is not paid.
            if rule.offsets:
                covered |= ~wrong
        return Decided(self.y, prediction, wrong, self.scores.outputs, answered, covered)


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

    Attributes:
        rule: The chosen thresholds.
        grid: The number of rules among which the predictions were chosen.
    """

    def __init__(self, rates: Sequence[Rate], rows: ScoredRows, start: Rule, log_level: float):
        self.rates = rates
        self.rows = rows
        self.rule = start
        self.log_level = log_level
        self.grid = 1
        self._charges = {rate.name: _Charge() for rate in rates}

        if self._targets("prediction"):
            self._move_offsets(self._targets("prediction"))
        answer_grid = self.grid
        if self._targets("answer"):
            answer_grid *= len(CONFIDENCES)
            rules = [replace(self.rule, confidence=least) for least in CONFIDENCES]
            self._take_from_grid(self._targets("answer"), rules, answer_grid)
        for rate in self._targets("set"):
            self._move_limit(rate)
        self._grids = {"prediction": self.grid, "answer": answer_grid, "set": 1}

    def claims(self) -> tuple[ProvenClaim, ...]:
        """Each bound under the chosen rule."""
        rows = self.rows.under(self.rule)
        return tuple(self._proven(rate, *rate.counts(rows)) for rate in self.rates)

    def _targets(self, reads: str) -> list[Rate]:
        return [rate for rate in self.rates if rate.reads == reads and rate.target is not None]

    def _proven(self, rate: Rate, count: int, n: int) -> ProvenClaim:
        charge = self._charges[rate.name]
        grid = charge.grid or self._grids[rate.reads]
        level = self.log_level - math.log(grid)
        needed = 0 if rate.target is None else examples_needed(rate.allowed_rate, level)
        return ProvenClaim(
            name=rate.name,
            bound=stated_bound(max(count, charge.allowed), n, level, rate.is_lower),
            count=count,
            n=n,
            target=rate.target,
            is_lower=rate.is_lower,
            words=rate.words,
            allowed=charge.allowed,
            grid=grid,
            alone=charge.alone,
            needed=needed if needed > n else None,
            mean_size=charge.mean_size,
        )

    def _move_offsets(self, targets: Sequence[Rate]) -> None:
        classes = len(self.rule.offsets)
        moved = [1] if classes == 2 else sorted({rate.label or 0 for rate in targets})
        is_free = len(moved) == 1 and all(rate.is_monotone for rate in targets)
        grid = offset_grid(targets, moved, classes, is_free)
        self.grid = len(grid)
        rules = [replace(self.rule, offsets=offsets) for offsets in grid]
        if is_free:
            self._take_freely(targets, rules, moved[0])
        else:
            self._take_from_grid(targets, sorted(rules, key=_distance_moved), self.grid)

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
            self._charges[recall.name].alone = stated_bound(allowed, n, self.log_level, True)
        return loosening[-1:]

    def _allow(self, rate: Rate, n: int) -> int:
        """The most failures that meet the target. The bound pays for them, and for no grid."""
        charge = self._charges[rate.name]
        charge.allowed = allowed_count(n, rate.allowed_rate, self.log_level) or 0
        charge.grid = 1
        return charge.allowed

    def _take_from_grid(self, targets: Sequence[Rate], rules: Sequence[Rule], grid: int) -> None:
        """The first rule that proves all, or else the one that serves the earlier targets best."""
        level = self.log_level - math.log(grid)
        trials = []
        for rule in rules:
            trial = _Trial.of(rule, targets, self.rows, level)
            if len(trial.proven) == len(targets):
                self.rule = rule
                return
            trials.append(trial)

        kept = trials
        unmet = []
        for rate in targets:
            passing = [trial for trial in kept if rate.name in trial.proven]
            if passing:
                kept = passing
            else:
                unmet.append(rate)
        chosen = _best_for(unmet[0], kept, level)
        self.rule = chosen.rule

        for rate in unmet:
            own = _best_for(rate, trials, level).counts[rate.name]
            if rate_upper(*own, level) < rate_upper(*chosen.counts[rate.name], level):
                self._charges[rate.name].alone = stated_bound(*own, level, rate.is_lower)

    def _move_limit(self, rate: Rate) -> None:
        scores = self.rows.scores
        y = self.rows.y
        needed = self.rule.least_limits(scores, y).sort(descending=True).values
        limit = float(needed[self._allow(rate, len(y))])
        # A row scores a little differently alone and in a batch, and a tie must stay covered.
        self.rule = replace(self.rule, limit=min(limit + _MARGIN * (1 + limit), _NO_LIMIT))
        if self.rule.offsets:
            sizes = self.rule.sets(scores).sum(1)
        else:
            low, high = self.rule.intervals(scores)
            sizes = high - low
        self._charges[rate.name].mean_size = float(sizes.double().mean())


@dataclass(frozen=True)
class _Trial:
    """One rule of a grid on the counted rows.

    Attributes:
        counts: For each target's name, its failures and the rows that they are among.
        proven: The names of the targets that the rule meets.
    """

    rule: Rule
    counts: dict[str, tuple[int, int]]
    proven: set[str]

    @classmethod
    def of(cls, rule: Rule, targets: Sequence[Rate], rows: ScoredRows, level: float) -> "_Trial":
        decided = rows.under(rule, targets[0].reads)
        counts = {rate.name: rate.counts(decided) for rate in targets}
        proven = {r.name for r in targets if proves(*counts[r.name], r.allowed_rate, level)}
        return cls(rule, counts, proven)


def _best_for(rate: Rate, trials: Sequence[_Trial], level: float) -> _Trial:
    """The trial with the least bound on this rate."""

    def rough_bound(trial: _Trial) -> float:
        count, n = trial.counts[rate.name]
        return kl_inverse(count / n, -level / n) if n else 1.0

    # The rough bound is quick, and spares the exact one for rules that are far off.
    best, *others = sorted(trials, key=rough_bound)[:_RULES_COMPARED_EXACTLY]
    least = rate_upper(*best.counts[rate.name], level)
    for trial in others:
        counts = trial.counts[rate.name]
        # One tail shows whether a bound is lower, where the bound itself takes fifty.
        if least < 1 and not proves(*counts, least, level):
            continue
        bound = rate_upper(*counts, level)
        if bound < least:
            best = trial
            least = bound
    return best


def _distance_moved(rule: Rule) -> float:
    return sum(map(abs, rule.offsets))
