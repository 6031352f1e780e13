"""What the user says about a file of scores, and what is to be proven of it."""

import math
from dataclasses import dataclass

from pyro_pacbnn.certificates import losses
from pyro_pacbnn.certificates.losses.regression import tolerance_loss
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.workflow.settings import Settings

_OF_A_RUN = ("delta", "choices", "tolerance", "cap", "target_range")


@dataclass(frozen=True, kw_only=True)
class ScoreSettings:
    """The settings that are not listed are those of a run.

    Attributes:
        scores: The system's columns, each as `COLUMN` or as `CLASS=COLUMN`.
        positive: The class that a high value of a single score stands for.
        threshold: The least score at which the system predicts that class.
        raw: Whether the scores are any numbers, and no probabilities.
        fallback: The score or label that the system acts on where it has none.
    """

    scores: tuple[str, ...]
    positive: str | None = None
    threshold: float | None = None
    raw: bool = False
    fallback: str | None = None
    claims: tuple[str, ...] = ()
    group: str | None = None
    time: str | None = None
    distinct: bool = False
    independent: bool = False
    tolerance: float | str | None = None
    cap: float | None = None
    target_range: tuple[float, float] | None = None
    delta: float = 0.05
    choices: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        Settings(**{name: getattr(self, name) for name in _OF_A_RUN})  # It checks their ranges.
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise UsageError(f"{setting('threshold')} must be a finite number.")

    @property
    def regression_loss(self) -> losses.Loss | None:
        """The loss that was asked for, if one was."""
        if self.tolerance is not None:
            return tolerance_loss(self.tolerance)
        if self.cap is not None:
            return losses.CappedSquaredError(self.cap)
        return self.target_range and losses.ClippedSquaredError(*self.target_range)

    def refuse(self, names: tuple[str, ...], reason: str) -> None:
        """Raise if one of these settings was given, since it would be ignored."""
        for name in names:
            value = getattr(self, name)
            if value is not None and value is not False:
                raise UsageError(f"{setting(name)} does not apply, as {reason}. Leave it out.")
