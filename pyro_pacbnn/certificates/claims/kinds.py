"""The claims that come with the library."""

from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any

import torch

from pyro_pacbnn._checks import require_probability
from pyro_pacbnn.certificates.claims.rates import DECLINED_TOO, ClaimSpec, Rate, Scope
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.wording import listed

_MOST_GROUPS = 100


@dataclass(frozen=True)
class _Plain(ClaimSpec):
    """Its fields are a label and levels, which a certificate can store."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "label" and value is not None:
                try:
                    require_probability(f"{type(self).__name__}'s {name}", value)
                except ValueError as error:
                    raise CertificateError(*error.args) from None
            if hasattr(value, "item"):  # JSON cannot hold NumPy's numbers.
                object.__setattr__(self, name, value.item())

    def stored(self) -> dict[str, Any] | None:
        is_shipped = STORABLE.get(type(self).__name__) is type(self)
        return {"type": type(self).__name__, **asdict(self)} if is_shipped else None


@dataclass(frozen=True)
class Recall(_Plain):
    """A lower bound on the share of a class's examples that are predicted as that class.

    Attributes:
        label: The class. None gives a claim for each.
        at_least: Move the class's threshold until this is proven.
    """

    label: Any = None
    at_least: float | None = None

    def rates(self, scope: Scope) -> list[Rate]:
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
class Precision(_Plain):
    """A lower bound on the share of a class's predictions that are right.

    Attributes:
        label: The class. None gives a claim for each.
        at_least: Move the class's threshold until this is proven.
    """

    label: Any = None
    at_least: float | None = None

    def rates(self, scope: Scope) -> list[Rate]:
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
            )

        return [rate(label) for label in scope.labels(self.label, "Precision")]


@dataclass(frozen=True)
class AnsweredError(_Plain):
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
class Coverage(_Plain):
    """Sets of classes, or intervals, that hold the target at least `level` of the time."""

    level: float

    def __post_init__(self) -> None:
        if self.level is None:
            raise CertificateError("Coverage needs a level, such as 0.9")
        super().__post_init__()

    def rates(self, scope: Scope) -> list[Rate]:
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


@dataclass(frozen=True, eq=False)
class GroupError(ClaimSpec):
    """An upper bound on the error in each group that occurs outside the bound's examples.

    Attributes:
        by: The group of each row of the data, or the name of a column of a DataFrame of inputs.
        name: What the sentences call the grouping. By default the column's name, or "group".
    """

    by: Any = field(repr=False)
    _: KW_ONLY
    name: str | None = None
    lists_groups = True

    def rates(self, scope: Scope) -> list[Rate]:
        scope.require_wrong("GroupError")
        values = scope.column(self.by)
        own = self.by if isinstance(self.by, str) else getattr(self.by, "name", None)
        title = self.name or own or "group"
        groups = sorted(set(values[scope.split.reference_rows.numpy()]))
        counted = values[scope.split.counted_rows.numpy()]
        require_few_groups(title, len(groups))

        def rate(group: str) -> Rate:
            members = torch.from_numpy(counted == group)
            where = f"Where {title} is {repr(group) if group else 'missing'}"
            return Rate(
                name=f"error:{title}={group}",
                words=(f"{where}, it is wrong at most", f"of the time{DECLINED_TOO}"),
                among=lambda _: members,
            )

        rates = [rate(group) for group in groups]
        if unlisted := sorted(set(counted) - set(groups)):
            before, after = rates[-1].words
            after += f". No claim covers {listed(unlisted)}, which only the bound's examples have"
            rates[-1] = replace(rates[-1], words=(before, after))
        return rates


def require_few_groups(title: str, count: int) -> None:
    if count > _MOST_GROUPS:
        raise CertificateError(
            f"{title} has {count:,} values, and each would get a claim. Join them into at most "
            f"{_MOST_GROUPS} groups"
        )


STORABLE: dict[str, Any] = {k.__name__: k for k in (Recall, Precision, AnsweredError, Coverage)}
