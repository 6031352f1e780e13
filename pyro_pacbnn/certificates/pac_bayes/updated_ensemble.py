"""A hold-out test of an ensemble whose posterior has learned from the counted examples too."""

from dataclasses import dataclass
from typing import ClassVar

from pyro_pacbnn.certificates.holdout.proof import HoldOut


@dataclass(frozen=True, kw_only=True)
class UpdatedEnsemble(HoldOut):
    """Where log q - log p is at most j, the members' density is at most e^j times the prior's.

    So the hold-out test holds at its level over e^j (j + 1)(j + 2), with j = max(0, ceil(kl)).

    Attributes:
        kl: The sum of log q - log p over the members.
    """

    kind: ClassVar[str] = "updated-ensemble"
    predictors: ClassVar[tuple[str, ...]] = ("ensemble",)
    is_hold_out: ClassVar[bool] = False

    kl: float

    def figures(self) -> dict[str, str]:
        return {"log q - log p": f"{self.kl:,.1f} nats"} | super().figures()

    def _log_ratio(self) -> float:
        return self.kl
