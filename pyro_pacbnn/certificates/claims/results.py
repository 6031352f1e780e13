"""One proven claim, and its sentence."""

import math
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, ROUND_FLOOR

from pyro_pacbnn.certificates.wording import rounded
from pyro_pacbnn.stats.binomial import rate_upper


@dataclass(frozen=True, kw_only=True)
class ProvenClaim:
    """A bound of a certificate, which holds whether or not it meets its target.

    Attributes:
        name: Such as `"recall:1"` or `"answered-share"`.
        bound: A lower bound if `is_lower`, and otherwise an upper one.
        count: The failures that were counted: misses, wrong answers, or declined examples.
        n: The number of the bound's examples that the claim is about.
        target: The bound that was asked for.
        allowed: The failures that a free search of the threshold allowed. The bound pays for as
            many, however few occurred.
        grid: The number of rules that it pays for a choice among.
        alone: Its best bound among the rules tried, if another target kept it from that.
        needed: If there are too few examples for the target, the fewest that could meet it.
        mean_size: For coverage, the measured mean size of the sets or width of the intervals.
    """

    name: str
    bound: float
    count: int
    n: int
    target: float | None
    is_lower: bool = field(repr=False)
    words: tuple[str, str] = field(repr=False)
    allowed: int = field(default=0, repr=False)
    grid: int = field(default=1, repr=False)
    alone: float | None = field(default=None, repr=False)
    needed: int | None = field(default=None, repr=False)
    mean_size: float | None = field(default=None, repr=False)

    @property
    def met(self) -> bool:
        """Whether the bound is as good as the target. Without a target it is true."""
        if self.target is None:
            return True
        return self.bound >= self.target if self.is_lower else self.bound <= self.target

    @property
    def measured(self) -> float:
        """The rate on the bound's examples, stated as the bound is."""
        rate = self.count / self.n if self.n else math.nan
        return 1 - rate if self.is_lower else rate

    @property
    def statement(self) -> str:
        """The claim in words, rounded to the safe side."""
        before, after = self.words
        space = "" if after.startswith(",") else " "
        said = [f"{before} {self._amount(self.bound)}{space}{after}.".lstrip()]
        if not self.n:
            said.append("That says nothing, as none of the bound's examples is of this kind.")
        if self.mean_size is not None:
            size = "size of a set" if "set" in before else "width"
            said.append(f"The measured mean {size} is {self.mean_size:.3g}.")
        if not self.met:
            said.append(self._shortfall())
        return " ".join(said)

    def _shortfall(self) -> str:
        unmet = f"The target of {100 * (self.target or 0):g}% is not met"
        if self.needed is not None:
            examples = f"{self.needed:,} such examples, and there are {self.n:,}"
            return f"{unmet}: it takes at least {examples}."
        if self.alone is None:
            return f"{unmet}, and this is the best bound among the thresholds that were tried."
        alone = self._amount(self.alone)
        if replace(self, bound=self.alone).met:
            return f"{unmet}: it conflicts with another. On its own it would reach {alone}."
        return f"{unmet} by any threshold that was tried. The best gives {alone}."

    def _amount(self, bound: float) -> str:
        return rounded(bound, 3, ROUND_FLOOR if self.is_lower else ROUND_CEILING, 100) + "%"

    def __str__(self) -> str:
        return self.statement


def stated_bound(count: int, n: int, log_level: float, is_lower: bool) -> float:
    upper = rate_upper(count, n, log_level)
    return max(0.0, math.nextafter(1 - upper, -1)) if is_lower else upper
