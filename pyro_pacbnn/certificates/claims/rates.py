"""What every claim comes down to: the rate of a failure among some of the examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn.data.split import Split
from pyro_pacbnn.data.subjects import require_aligned, row_labels
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.vocabulary import setting

DECLINED_TOO = ", declined examples included"
_CLASSES_SHOWN = 20


@dataclass(frozen=True)
class Decided:
    """How a rule fares on each counted row, with classes by their index.

    Attributes:
        y: The targets.
        prediction: The predicted class or number.
        wrong: Whether that differs from `y`. A number is wrong beyond the loss's tolerance.
        outputs: The log-probabilities of the classes, or the predicted number.
        answered: Whether the rule gives an answer.
        covered: Whether its set or interval holds the target.
    """

    y: Tensor
    prediction: Tensor
    wrong: Tensor
    outputs: Tensor
    answered: Tensor
    covered: Tensor


def everyone(rows: Decided) -> Tensor:
    return torch.ones(len(rows.y), dtype=torch.bool)


@dataclass(frozen=True, kw_only=True)
class Rate:
    """One bound of a certificate.

    Attributes:
        words: Its sentence, before and after the amount.
        among: The rows that it is about.
        failed: The rows that count against the model.
        is_lower: Whether it is stated as a lower bound on one minus the rate.
        target: The bound that is asked for, as it is stated.
        reads: The last threshold that it reads. The answer reads the prediction too.
        label: The class whose threshold its target moves.
        is_monotone: Whether `among` reads no threshold, and loosening its own adds no failure.
    """

    name: str
    words: tuple[str, str]
    among: Callable[[Decided], Tensor] = everyone
    failed: Callable[[Decided], Tensor] = lambda rows: rows.wrong
    is_lower: bool = False
    target: float | None = None
    reads: Literal["prediction", "answer", "set"] = "prediction"
    label: int | None = None
    is_monotone: bool = False

    @property
    def allowed_rate(self) -> float:
        """The rate of failures that meets the target."""
        assert self.target is not None
        return 1 - self.target if self.is_lower else self.target

    def counts(self, rows: Decided) -> tuple[int, int]:
        """The failures, and the rows that they are among."""
        among = self.among(rows)
        return int((self.failed(rows) & among).sum()), int(among.sum())


@dataclass(frozen=True)
class Scope:
    """What a claim may consult. Which bounds there are must not depend on the counted rows.

    Attributes:
        classes: The label of each class, or none for a regression.
        has_wrong: Whether a prediction is plainly right or wrong.
        split: The rows, with the user's columns and labels.
    """

    classes: Sequence[Any]
    has_wrong: bool
    split: Split

    def labels(self, label: Any, claim: str) -> list[int]:
        """The index of the class that a claim names, or all of them for None."""
        if not self.classes:
            raise CertificateError(f"{claim} is a claim about classes, and this is a regression")
        if label is None:
            return list(range(len(self.classes)))
        if label in self.classes:
            return [self.classes.index(label)]
        # Where the user's own targets are indices, a claim may give an index too.
        takes_indices = self.split.labels is None and all(isinstance(c, str) for c in self.classes)
        if takes_indices and isinstance(label, Integral) and 0 <= int(label) < len(self.classes):
            if str(label) in self.classes and self.classes[int(label)] != str(label):
                raise CertificateError(f"{claim}({label}) is ambiguous: pass the name as text")
            return [int(label)]
        raise CertificateError(
            f"{claim} names the class {label!r}, but the classes are {self.listed_classes}"
        )

    @property
    def listed_classes(self) -> str:
        shown = ", ".join(map(repr, self.classes[:_CLASSES_SHOWN]))
        return f"{shown}, ..." if len(self.classes) > _CLASSES_SHOWN else shown

    def require_wrong(self, claim: str) -> None:
        if not self.has_wrong:
            raise CertificateError(
                f"{claim} needs to know when a number is wrong, so the loss must be a "
                f"{setting('tolerance')}, as losses.Tolerance(t) is"
            )

    def column(self, by: Any) -> np.ndarray:
        """A text for each row of the data, from a column's name or from an entry for each row."""
        if isinstance(by, str):
            if self.split.columns is None or by not in self.split.columns:
                raise CertificateError(
                    f"the inputs have no column {by!r}: give GroupError an entry for each row"
                )
            by = self.split.columns[by]
        else:
            require_aligned(by, self.split.given, "GroupError")
        return row_labels(by, len(self.split.examples), "GroupError")


class ClaimSpec:
    """What a user passes in `claims`.

    Attributes:
        reads_novelty: Whether it needs rows by which an input counts as familiar.
        lists_groups: Whether it needs rows, other than the counted ones, to list its bounds by.
    """

    reads_novelty = False
    lists_groups = False

    def rates(self, scope: Scope) -> list[Rate]:
        """The bounds that it comes down to."""
        raise NotImplementedError

    def stored(self) -> dict[str, Any] | None:
        """How to ask for it again, or None if only the user can."""
        return None
