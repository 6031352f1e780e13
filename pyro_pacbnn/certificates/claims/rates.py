"""What every claim comes down to: the rate of a failure among some of the examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn.data.subjects import require_aligned, row_labels
from pyro_pacbnn.errors import CertificateError

DECLINED_TOO = ", declined examples included"


@dataclass(frozen=True)
class Outcomes:
    """How the certified function fares, with a row for each example.

    Attributes:
        y: The targets.
        prediction: The predicted class or number.
        wrong: Whether that differs from `y`. A number is wrong beyond the loss's tolerance.
        outputs: The log-probabilities of the classes, or the predicted number.
    """

    y: Tensor
    prediction: Tensor
    wrong: Tensor
    outputs: Tensor


@dataclass(frozen=True)
class Decided(Outcomes):
    """Kept from users' claims, for which declining must never make an example right."""

    answered: Tensor
    covered: Tensor


def everyone(rows: Outcomes) -> Tensor:
    return torch.ones(len(rows.y), dtype=torch.bool)


@dataclass(frozen=True, kw_only=True)
class Rate:
    """One bound of a certificate.

    Attributes:
        words: Its sentence, before and after the amount.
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
        assert self.target is not None
        return 1 - self.target if self.is_lower else self.target

    def counts(self, rows: Decided) -> tuple[int, int]:
        among = self.among(rows)
        return int((self.failed(rows) & among).sum()), int(among.sum())


@dataclass(frozen=True)
class Scope:
    """All that may decide which bounds there are. None of it comes from the bound's examples.

    Attributes:
        classes: The name of each class, or none for a regression.
        has_wrong: Whether a prediction is plainly right or wrong.
        rows: The length of the data as it was passed.
        counted: Where the bound's examples are in it.
        reference: Where the rows are that may shape the rule.
        data: The data as it was passed.
        columns: The inputs, if they came as a DataFrame.
    """

    classes: Sequence[Any]
    has_wrong: bool
    rows: int
    counted: Tensor
    reference: Tensor
    data: Any = None
    columns: Any = None

    def labels(self, label: Any, claim: str) -> list[int]:
        """The index of the class that a claim names, or all of them for None."""
        if not self.classes:
            raise CertificateError(f"{claim} is a claim about classes, and this is a regression")
        if label is None:
            return [*range(len(self.classes))]
        if label in self.classes:
            return [self.classes.index(label)]
        are_names = all(isinstance(name, str) for name in self.classes)
        if are_names and isinstance(label, Integral) and 0 <= int(label) < len(self.classes):
            if str(label) in self.classes and self.classes[int(label)] != str(label):
                raise CertificateError(f"{claim}({label}) is ambiguous: pass the name as text")
            return [int(label)]
        known = ", ".join(map(repr, self.classes[:20])) + ", ..." * (len(self.classes) > 20)
        raise CertificateError(f"{claim} names the class {label!r}, but the classes are {known}")

    def require_wrong(self, claim: str) -> None:
        if not self.has_wrong:
            raise CertificateError(
                f"{claim} needs to know when a number is wrong, so the loss must be a tolerance: "
                "losses.Tolerance(t), or --tolerance on the command line"
            )

    def column(self, by: Any) -> np.ndarray:
        if isinstance(by, str):
            if by not in getattr(self.columns, "columns", ()):
                raise CertificateError(
                    f"the inputs have no column {by!r}: give GroupError an entry for each row"
                )
            by = self.columns[by]
        require_aligned(by, self.data, "GroupError")
        return row_labels(by, self.rows, "GroupError")


class Asked:
    """What a user passes in `claims`."""

    needs_reference = False

    def rates(self, scope: Scope) -> list[Rate]:
        raise NotImplementedError

    def stored(self) -> dict[str, Any] | None:
        """How to ask for it again, or None if only the user can."""
        return None
