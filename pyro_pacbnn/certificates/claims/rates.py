"""What every claim comes down to: the mean of a failure among some of the examples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.scales import Scale
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.data.subjects import require_aligned, row_labels
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.vocabulary import setting

# Each value of a failure, with the number of times that it occurs.
Tally = tuple[tuple[float, int], ...]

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
        positions: Where each row is in the data.
    """

    y: Tensor
    prediction: Tensor
    wrong: Tensor
    outputs: Tensor
    answered: Tensor
    covered: Tensor
    positions: Tensor

    def of_rows(self, rows: Tensor) -> "Decided":
        return Decided(**{name: values[rows] for name, values in vars(self).items()})

    def share_of(self, label: int) -> float:
        """That of a class among the rows."""
        return int((self.y == label).sum()) / max(1, len(self.y))


@dataclass(frozen=True)
class Group:
    """The rows in which a grouping has one value, and the name of the rate that is taken there.

    Attributes:
        column: The column of the inputs that the grouping is, if it is one.
    """

    title: str
    value: str
    rate: str
    column: str | None = None

    @property
    def shown(self) -> str:
        return repr(self.value) if self.value else "missing"


def everyone(rows: Decided) -> Tensor:
    return torch.ones(len(rows.y), dtype=torch.bool)


@dataclass(frozen=True, kw_only=True)
class Rate(Scale):
    """One bound of a certificate.

    Attributes:
        words: Its sentence, before and after the amount.
        among: The rows that it is about.
        failed: The rows that count against the model, or how far each does, from 0 to 1.
        target: The bound that is asked for, as it is stated.
        reads: The last threshold that it reads. The answer reads the prediction too.
        label: The class whose threshold its target moves.
        is_monotone: Whether `among` reads no threshold, and loosening its own adds no failure.
        baseline: What learning nothing achieves on the rows, as it is stated.
        group: The group that `among` lies in.
        gap: The name of the gap of which it is one end.
        is_implied: Whether another claim brought it along, so that it may be asked for too.
    """

    name: str
    words: tuple[str, str]
    among: Callable[[Decided], Tensor] = everyone
    failed: Callable[[Decided], Tensor] = lambda rows: rows.wrong
    target: float | None = None
    reads: Literal["scores", "prediction", "answer", "set"] = "prediction"
    label: int | None = None
    is_monotone: bool = False
    baseline: Callable[[Decided], float] | None = None
    group: Group | None = None
    gap: str | None = None
    is_implied: bool = False

    @property
    def allowed_rate(self) -> float:
        """The rate of failures that meets the target."""
        assert self.target is not None
        return self.failure(self.target)

    @property
    def is_a_recall(self) -> bool:
        return self.is_monotone and self.label is not None

    def counts(self, rows: Decided) -> tuple[int, int]:
        """The failures, and the rows that they are among."""
        if self.measure == "auc":
            pairs = self._independent_pairs(rows)
            return round(float(self.failed(rows).mean()) * pairs), pairs
        among = self.among(rows)
        return int((self.failed(rows).bool() & among).sum()), int(among.sum())

    def tally(self, rows: Decided) -> Tally:
        """What `counts` cannot say of a failure that is a matter of degree."""
        if self.is_a_count:
            return ()
        failures = self.failed(rows)[self.among(rows)]
        if self.measure == "auc":
            return ((min(1.0, float(failures.mean())), self._independent_pairs(rows)),)
        values, times = failures.unique(return_counts=True)
        return tuple(zip(values.tolist(), times.tolist(), strict=True))

    def _independent_pairs(self, rows: Decided) -> int:
        """For an AUC, only as many as the smaller side has rows."""
        own = int(rows.y.eq(self.label or 0).sum())
        return min(own, len(rows.y) - own)


ERROR = Rate(name="error", words=("It is wrong at most", f"of the time{DECLINED_TOO}"))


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

    def column(self, by: Any, claim: str) -> np.ndarray:
        """A text for each row of the data, from a column's name or from an entry for each row."""
        if isinstance(by, str):
            if self.split.columns is None or by not in self.split.columns:
                raise CertificateError(
                    f"the inputs have no column {by!r}: give {claim} an entry for each row"
                )
            by = self.split.columns[by]
        else:
            require_aligned(by, self.split.given, claim)
        return row_labels(by, len(self.split.examples), claim)


class ClaimSpec:
    """What a user passes in `claims`.

    Attributes:
        reads_novelty: Whether it needs rows by which an input counts as familiar.
    """

    reads_novelty = False

    @property
    def grouping(self) -> Any:
        """The `Groupable` whose groups it lists, from rows other than the counted ones, if any."""
        return None

    def grouped_by(self, by: Any, name: str) -> Self:
        """For a claim with a `grouping`, the same claim with these groups."""
        raise NotImplementedError

    def rates(self, scope: Scope) -> list[Rate]:
        """The bounds that it comes down to."""
        raise NotImplementedError

    def stored(self) -> dict[str, Any] | None:
        """How to ask for it again, or None if only the user can."""
        return None
