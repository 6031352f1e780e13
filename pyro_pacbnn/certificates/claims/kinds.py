"""The claims that are simply a rate: recall, precision, the answers and coverage."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from pyro_pacbnn.certificates.claims.groups import Groupable
from pyro_pacbnn.certificates.claims.plain import PlainClaim
from pyro_pacbnn.certificates.claims.rates import DECLINED_TOO, Rate, Scope
from pyro_pacbnn.errors import CertificateError


@dataclass(frozen=True)
class Recall(PlainClaim, Groupable):
    """A lower bound on the share of a class's examples that are predicted as that class.

    Attributes:
        label: The class. None gives a claim for each.
        at_least: Move the class's threshold until this is proven.
        by: Prove it within each group, as in `GroupError`. One threshold serves all the groups.
        name: What the sentences call that grouping.
    """

    label: Any = None
    at_least: float | None = None
    _: KW_ONLY
    by: Any = field(default=None, repr=False)
    name: str | None = field(default=None, repr=False)

    def overall_rates(self, scope: Scope) -> list[Rate]:
        def rate(label: int) -> Rate:
            return Rate(
                name=f"recall:{scope.classes[label]}",
                words=("It finds at least", f"of class {scope.classes[label]!r}{DECLINED_TOO}"),
                among=lambda rows: rows.y == label,
                is_lower=True,
                target=self.at_least,
                label=label,
                is_monotone=True,
            )

        return [rate(label) for label in scope.labels(self.label, "Recall")]


@dataclass(frozen=True)
class Precision(PlainClaim, Groupable):
    """A lower bound on the share of a class's predictions that are right.

    Attributes:
        label: The class. None gives a claim for each.
        at_least: Move the class's threshold until this is proven.
        by: Prove it within each group, as in `GroupError`. One threshold serves all the groups.
        name: What the sentences call that grouping.
    """

    label: Any = None
    at_least: float | None = None
    _: KW_ONLY
    by: Any = field(default=None, repr=False)
    name: str | None = field(default=None, repr=False)

    def overall_rates(self, scope: Scope) -> list[Rate]:
        def rate(label: int) -> Rate:
            name = scope.classes[label]
            return Rate(
                name=f"precision:{name}",
                words=(
                    f"When it predicts {name!r}, it is right at least",
                    f"of the time{DECLINED_TOO}",
                ),
                among=lambda rows: rows.prediction == label,
                is_lower=True,
                target=self.at_least,
                label=label,
                baseline=lambda rows: rows.share_of(label),
            )

        return [rate(label) for label in scope.labels(self.label, "Precision")]


@dataclass(frozen=True)
class AnsweredError(PlainClaim):
    """An upper bound on the error among the answered examples, and a lower one on their share.

    Attributes:
        at_most: Decline the least sure examples until this is proven.
        threshold: In its place, answer only where the prediction has at least this probability.
    """

    at_most: float | None = None
    threshold: float | None = None
    reads_novelty = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.at_most is not None and self.threshold is not None:
            raise CertificateError("AnsweredError takes at_most or threshold, not both")

    def rates(self, scope: Scope) -> list[Rate]:
        scope.require_wrong("AnsweredError")
        error = Rate(
            name="answered-error",
            words=("At most", "of the answers that it gives are wrong"),
            among=lambda rows: rows.answered,
            target=self.at_most,
            reads="answer",
        )
        share = Rate(
            name="answered-share",
            words=("It answers at least", "of the examples"),
            failed=lambda rows: ~rows.answered,
            is_lower=True,
            reads="answer",
        )
        return [error, share]


@dataclass(frozen=True)
class Coverage(PlainClaim, Groupable):
    """Sets of classes, or intervals, that hold the target at least `level` of the time.

    Attributes:
        level: The share of the examples that is to be covered.
        by: Prove it within each group, as in `GroupError`. One threshold serves all the groups.
        name: What the sentences call that grouping.
    """

    level: float
    _: KW_ONLY
    by: Any = field(default=None, repr=False)
    name: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.level is None:
            raise CertificateError("Coverage needs a level, such as 0.9")
        super().__post_init__()

    def overall_rates(self, scope: Scope) -> list[Rate]:
        holds = "set holds the true class" if scope.classes else "interval holds the true value"
        return [
            Rate(
                name="coverage",
                words=(f"Its {holds} at least", f"of the time{DECLINED_TOO}"),
                failed=lambda rows: ~rows.covered,
                is_lower=True,
                target=self.level,
                reads="set",
                is_monotone=True,
            )
        ]
