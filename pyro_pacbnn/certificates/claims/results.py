"""One proven claim, and its sentence."""

import math
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR, ROUND_HALF_EVEN

from pyro_pacbnn.certificates.claims.rates import Group, Tally
from pyro_pacbnn.certificates.claims.scales import Scale
from pyro_pacbnn.certificates.wording import rounded
from pyro_pacbnn.stats.binomial import rate_upper
from pyro_pacbnn.stats.inequalities import kl_inverse
from pyro_pacbnn.stats.monte_carlo import betting_upper_at
from pyro_pacbnn.wording import quantity

_BASELINES = {
    "rate": "the base rate: about {} of these examples are of that class",
    "f1": "always predicting that class, which gives about {}",
    "auc": "ranking at random, which gives {}",
    "cost": "the best constant prediction, which costs about {}",
}


@dataclass(frozen=True, kw_only=True)
class ProvenClaim(Scale):
    """A bound of a certificate, which holds whether or not it meets its target.

    Attributes:
        name: Such as `"recall:1"` or `"answered-share"`.
        bound: A lower bound if `is_lower`, and otherwise an upper one.
        count: The failures that were counted: misses, wrong answers, or declined examples.
        n: The number of the bound's examples that the claim is about. For an AUC it is that of
            the smaller class.
        target: The bound that was asked for.
        allowed: The failures that a free search of the threshold allowed. The bound pays for as
            many, however few occurred.
        grid: What its level is divided by, for the choice of the thresholds that it reads.
        alone: Its best bound among the rules tried, if another target kept it from that.
        needed: If there are too few examples for the target, the fewest that could meet it.
        mean_size: For coverage, the measured mean size of the sets or width of the intervals.
        tally: Where a failure is a matter of degree, each of its values with how often it occurs.
        group: The group that it is about, if there is one.
        gap: The name of the gap of which it is one end, if it is no claim of its own.
        baseline: What learning nothing achieves, measured on the same examples.
        answers: For a recall where many are declined, the answers to its examples that are right,
            and those that are wrong.
        by_row: Where subjects differ in size, the measured value over all their rows.
    """

    name: str
    bound: float
    count: int
    n: int
    target: float | None
    words: tuple[str, str] = field(repr=False)
    allowed: int = field(default=0, repr=False)
    grid: int = field(default=1, repr=False)
    alone: float | None = field(default=None, repr=False)
    needed: int | None = field(default=None, repr=False)
    mean_size: float | None = field(default=None, repr=False)
    tally: Tally = field(default=(), repr=False)
    group: Group | None = field(default=None, repr=False)
    gap: str | None = field(default=None, repr=False)
    baseline: float | None = field(default=None, repr=False)
    answers: tuple[int, int] | None = field(default=None, repr=False)
    by_row: float | None = field(default=None, repr=False)

    @property
    def met(self) -> bool:
        """Whether the bound is as good as the target. Without a target it is true."""
        if self.target is None:
            return True
        return self.bound >= self.target if self.is_lower else self.bound <= self.target

    @property
    def measured(self) -> float:
        """The value on the bound's examples, stated as the bound is."""
        return self.stated(self.measured_failure)

    @property
    def measured_failure(self) -> float:
        """The same as a mean failure from 0 to 1."""
        if not self.n:
            return math.nan
        if self.is_a_count:
            return self.count / self.n
        return math.fsum(value * times for value, times in self.tally) / self.n

    def failure_bound(self, log_level: float) -> float:
        """An upper bound on the mean failure, from what was counted."""
        if self.is_a_count or not self.n:
            return rate_upper(max(self.count, self.allowed), self.n, log_level)
        if self.measure == "auc":
            return kl_inverse(self.measured_failure, -log_level / self.n)
        values, times = zip(*self.tally, strict=True)
        return betting_upper_at(values, times, log_level)

    @property
    def statement(self) -> str:
        """The claim in words, rounded to the safe side."""
        before, after = self.words
        space = "" if after.startswith((",", ".")) or not after else " "
        said = [f"{before} {self.in_words(self.bound)}{space}{after}.".lstrip()]
        if not self.n:
            said.append("That says nothing, as none of the bound's examples is of this kind.")
        elif self.baseline is not None and self._is_no_better_than(self.baseline):
            baseline = _BASELINES[self.measure].format(self.about(self.baseline))
            said.append(f"That is no better than {baseline}.")
        if self.mean_size is not None:
            size = "size of a set" if " set " in before else "width"
            said.append(f"The measured mean {size} is {quantity(self.mean_size, 3)}.")
        if self.answers is not None:
            said.append(self._of_the_answers(*self.answers))
        if self.by_row is not None:
            said.append(f"Measured over all rows, not subjects, it is {self.about(self.by_row)}.")
        if not self.met:
            said.append(self._shortfall())
        return " ".join(said)

    def in_words(self, bound: float) -> str:
        """A bound on it, rounded to the safe side."""
        return self._amount(bound, ROUND_FLOOR if self.is_lower else ROUND_CEILING)

    def about(self, value: float) -> str:
        """A measurement of it."""
        return "none" if math.isnan(value) else self._amount(value, ROUND_HALF_EVEN)

    def _amount(self, value: float, direction: str) -> str:
        if self.measure == "rate":
            return rounded(value, 3, direction, 100) + "%"
        if self.measure == "gap":
            return rounded(value, 3, direction, 100) + " points"
        return rounded(value, 3, direction)

    def _is_no_better_than(self, value: float) -> bool:
        return self.bound <= value if self.is_lower else self.bound >= value

    def _of_the_answers(self, right: int, wrong: int) -> str:
        if not right + wrong:
            return "Measured, it declines all of these."
        declined = self.about(1 - (right + wrong) / self.n)
        found = self.about(right / (right + wrong))
        return (
            f"Measured, it declines {declined} of these, and its answers find {found} of the rest."
        )

    def _shortfall(self) -> str:
        target = self.target or 0.0
        amount = f"{100 * target:g}%" if self.measure == "rate" else f"{target:g}"
        unmet = f"The target of {amount} is not met"
        if self.needed is not None:
            examples = f"{self.needed:,} such examples, and there are {self.n:,}"
            return f"{unmet}: it takes at least {examples}."
        if self.alone is None:
            return f"{unmet}, and this is the best bound among the thresholds that were tried."
        alone = self.in_words(self.alone)
        if replace(self, bound=self.alone).met:
            return f"{unmet}: it conflicts with another. On its own it would reach {alone}."
        return f"{unmet} by any threshold that was tried. The best gives {alone}."

    def __str__(self) -> str:
        return self.statement
