"""Move a rule's thresholds until the targets are proven, and charge each claim for what it reads.

There are three, chosen in turn: the offsets of the classes, the confidence needed for an answer,
and the limit of a set or interval. The first two come from grids that are fixed here, so every
claim that reads them is tested at its level over the grids' sizes. The exception is a monotone
rate, whose own threshold is free as long as its bound pays for all the failures that were allowed.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.rates import Decided, Rate
from pyro_pacbnn.certificates.claims.results import ProvenClaim, stated_bound
from pyro_pacbnn.predictors.base import Scores
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.stats.binomial import allowed_count, examples_needed, proves
from pyro_pacbnn.stats.inequalities import kl_inverse

# Changing a grid changes every stored certificate that has a target. The shift keeps its points
# off round scores, and the ends lie beyond every log-probability.
_SHIFT = 1e-4 * math.pi
_END = 200.0
_FINE_STEPS = np.concatenate([np.arange(241) / 20, 12 * 1.05 ** np.arange(1, 44), [_END]])
FINE_OFFSETS = (np.union1d(-_FINE_STEPS, _FINE_STEPS) + _SHIFT).tolist()
COARSE_STEPS = [*(np.arange(38) / 8).tolist(), *(5 * 1.3 ** np.arange(12)).tolist()]
_CONFIDENT_LOGITS = np.concatenate([0.3 * np.arange(21), 6 * 1.19 ** np.arange(1, 11)])
CONFIDENCES = [0.0, *(1 / (1 + np.exp(-_SHIFT - _CONFIDENT_LOGITS))).tolist()]
_MOST_RULES = 256
_MARGIN = 1e-4
_NO_LIMIT = 1e30


@dataclass(frozen=True)
class ScoredRows:
    """The bound's examples, with the scores that the model gives them."""

    scores: Scores
    y: Tensor

    def under(self, rule: Rule, reads: str = "set") -> Decided:
        """What `reads` does not need is left false."""
        prediction = rule.predictions(self.scores)
        if rule.offsets:
            wrong = prediction != self.y
        else:
            wrong = (prediction - self.y).abs() > (rule.tolerance or math.nan)
        answered = covered = torch.zeros_like(wrong)
        if reads != "prediction":
            answered = rule.answered(self.scores)
        if reads == "set" and rule.limit is not None:
            covered = rule.least_limits(self.scores, self.y) <= rule.limit
            # The prediction only enlarges a set whose bound holds without it, so it is not paid.
            if rule.offsets:
                covered |= ~wrong
        return Decided(self.y, prediction, wrong, self.scores.outputs, answered, covered)


class Search:
    """Chooses the rule at construction.

    Attributes:
        grid: The number of rules among which the predictions were chosen.
    """

    def __init__(self, rates: Sequence[Rate], rows: ScoredRows, start: Rule, log_level: float):
        self.rates = rates
        self.rows = rows
        self.rule = start
        self.log_level = log_level
        self.grid = 1
        self.terms: dict[str, dict[str, Any]] = {rate.name: {} for rate in rates}
        targets = {
            reads: [rate for rate in rates if rate.reads == reads and rate.target is not None]
            for reads in ("prediction", "answer", "set")
        }
        if targets["prediction"]:
            self._move_offsets(targets["prediction"])
        answer_grid = self.grid * (len(CONFIDENCES) if targets["answer"] else 1)
        for rate in rates:
            grid = {"prediction": self.grid, "answer": answer_grid, "set": 1}[rate.reads]
            self.terms[rate.name].setdefault("grid", grid)
        if targets["answer"]:
            rules = [replace(self.rule, confidence=least) for least in CONFIDENCES]
            self._take_from_grid(targets["answer"], rules, answer_grid)
        for rate in targets["set"]:
            self._move_limit(rate)

    def claims(self) -> tuple[ProvenClaim, ...]:
        rows = self.rows.under(self.rule)
        return tuple(self._proven(rate, *rate.counts(rows)) for rate in self.rates)

    def _proven(self, rate: Rate, count: int, n: int) -> ProvenClaim:
        terms = self.terms[rate.name]
        level = self.log_level - math.log(terms["grid"])
        needed = 0 if rate.target is None else examples_needed(rate.allowed_rate, level)
        return ProvenClaim(
            name=rate.name,
            bound=stated_bound(max(count, terms.get("allowed", 0)), n, level, rate.is_lower),
            count=count,
            n=n,
            target=rate.target,
            is_lower=rate.is_lower,
            words=rate.words,
            needed=needed if needed > n else None,
            **terms,
        )

    def _move_offsets(self, targets: Sequence[Rate]) -> None:
        classes = len(self.rule.offsets)
        moved = [1] if classes == 2 else sorted({rate.label or 0 for rate in targets})
        is_free = len(moved) == 1 and all(rate.is_monotone for rate in targets)
        grid = _offset_grid(targets, moved, classes, is_free)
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

            def misses(rule: Rule, rate: Rate = rate) -> int:
                return rate.counts(self.rows.under(rule, "prediction"))[0]

            n = rate.counts(self.rows.under(self.rule, "prediction"))[1]
            allowed = self._allow(rate, n)
            loosening = sorted(rules, key=lambda r: r.offsets[moved], reverse=rate.label != moved)
            first = bisect_left(loosening, True, key=lambda rule: misses(rule) <= allowed)
            rules = loosening[first:] or loosening[-1:]
            if first == len(loosening) and proves(allowed, n, rate.allowed_rate, self.log_level):
                self.terms[rate.name]["alone"] = stated_bound(allowed, n, self.log_level, True)
        self.rule = min(rules, key=_distance_moved)

    def _allow(self, rate: Rate, n: int) -> int:
        allowed = allowed_count(n, rate.allowed_rate, self.log_level) or 0
        self.terms[rate.name] |= {"allowed": allowed, "grid": 1}
        return allowed

    def _take_from_grid(self, targets: Sequence[Rate], rules: Sequence[Rule], grid: int) -> None:
        """The first rule that proves all, or else the one that serves the earlier targets best."""
        level = self.log_level - math.log(grid)
        reads = targets[0].reads
        counts = []
        passed = []
        for rule in rules:
            rows = self.rows.under(rule, reads)
            counts.append([rate.counts(rows) for rate in targets])
            pairs = zip(counts[-1], targets, strict=True)
            passed.append([proves(*count, rate.allowed_rate, level) for count, rate in pairs])
            if all(passed[-1]):
                self.rule = rule
                return

        def bound(rule: int, target: int) -> float:
            count, n = counts[rule][target]
            # The looser bound is quick, and spares the exact one for rules that are far off.
            return kl_inverse(count / n, -level / n) if n else 1.0

        def best(candidates: Sequence[int], target: int) -> int:
            near = sorted(candidates, key=lambda rule: bound(rule, target))[:16]
            return min(near, key=lambda rule: stated_bound(*counts[rule][target], level, False))

        kept = list(range(len(rules)))
        unmet = []
        for index in range(len(targets)):
            if passing := [rule for rule in kept if passed[rule][index]]:
                kept = passing
            else:
                unmet.append(index)
        chosen = best(kept, unmet[0])
        self.rule = rules[chosen]
        for index in unmet:
            rate = targets[index]
            own = counts[best(range(len(rules)), index)][index]
            if stated_bound(*own, level, False) < stated_bound(
                *counts[chosen][index], level, False
            ):
                self.terms[rate.name]["alone"] = stated_bound(*own, level, rate.is_lower)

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
        self.terms[rate.name]["mean_size"] = float(sizes.double().mean())


def _offset_grid(
    targets: Sequence[Rate], moved: Sequence[int], classes: int, is_free: bool
) -> list[tuple[float, ...]]:
    """For several classes, every mix of a few offsets, or if there are too many, one at a time."""
    if is_free:
        choices = [(offset,) for offset in FINE_OFFSETS]
    elif len(moved) == 1:
        # A recall raises its class and a precision lowers it. A side that none needs is not paid.
        signs = {1 if rate.is_monotone == (rate.label == moved[0]) else -1 for rate in targets}
        choices = sorted({(sign * step + _SHIFT,) for sign in signs for step in COARSE_STEPS})
    elif reach := (int(_MOST_RULES ** (1 / len(moved))) - 1) // 2:
        steps = np.arange(-reach, reach + 1) * min(1.0, 3.5 / reach)
        choices = [*product(steps.tolist(), repeat=len(moved))]
    else:
        alone = np.kron(np.eye(len(moved)), np.array([[-2.0], [-1.0], [1.0], [2.0]]))
        choices = [(0.0,) * len(moved), *map(tuple, alone.tolist())]
    given = (dict(zip(moved, choice, strict=True)) for choice in choices)
    return [tuple(each.get(label, 0.0) for label in range(classes)) for each in given]


def _distance_moved(rule: Rule) -> float:
    return sum(map(abs, rule.offsets))
