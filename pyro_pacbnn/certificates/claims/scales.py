"""Every bound is proven for a mean failure from 0 to 1, and stated in the claim's own terms."""

import math
from dataclasses import dataclass, field
from typing import Literal

from pyro_pacbnn.stats.scalars import in_range


@dataclass(frozen=True, kw_only=True)
class Scale:
    """How a mean failure is stated.

    Attributes:
        is_lower: Whether more is better, so that the bound is a lower one.
        measure: What is stated. A `"rate"` is the failure itself, or one minus it.
        span: The least and the greatest cost.
    """

    is_lower: bool = field(default=False, repr=False)
    measure: Literal["rate", "f1", "auc", "cost", "gap"] = field(default="rate", repr=False)
    span: tuple[float, float] = field(default=(0.0, 1.0), repr=False)

    @property
    def is_a_count(self) -> bool:
        """Whether each row simply fails or does not."""
        return self.measure in ("rate", "f1")

    def stated(self, failure: float) -> float:
        """A measured failure in the claim's terms."""
        if self.measure == "f1":  # One minus the failure is the Jaccard index.
            return 2 * (1 - failure) / (2 - failure)
        low, high = self.span
        return 1 - failure if self.is_lower else low + (high - low) * failure

    def stated_bound(self, failure: float) -> float:
        """An upper bound on the failure in the claim's terms, rounded to the safe side."""
        if not self.is_lower:
            return in_range(failure, *self.span)
        return max(0.0, math.nextafter(self.stated(failure), -1))

    def failure(self, stated: float) -> float:
        """The inverse of `stated`."""
        if self.measure == "f1":
            return 2 * (1 - stated) / (2 - stated)
        low, high = self.span
        return 1 - stated if self.is_lower else (stated - low) / (high - low)
