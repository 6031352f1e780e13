"""A claim within each group of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.rates import ERROR, ClaimSpec, Decided, Group, Rate, Scope
from pyro_pacbnn.data.subjects import subjects_column
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.wording import listed

_MOST_GROUPS = 100


@dataclass(frozen=True, eq=False)
class ReadColumn:
    """As `by`: a column of the inputs, with each row's group as the reader of the table has it."""

    name: str
    values: np.ndarray


class Groupable(ClaimSpec):
    """A claim with the fields `by` and `name`, which is about all the rows if `by` is None."""

    by: Any
    name: str | None

    @property
    def grouping(self) -> "Groupable | None":
        return None if self.by is None else self

    @property
    def title(self) -> str:
        """What the sentences call the grouping."""
        own = self.by if isinstance(self.by, str) else getattr(self.by, "name", None)
        return str(self.name or own or "group")

    def grouped_by(self, by: Any, name: str) -> Self:
        return replace(self, by=by, name=name)  # type: ignore[type-var]

    def values(self, scope: Scope) -> np.ndarray:
        """Each row's group, as a text."""
        by = self.by.values if isinstance(self.by, ReadColumn) else self.by
        return scope.column(by, type(self).__name__)

    def overall_rates(self, scope: Scope) -> list[Rate]:
        """Its bounds without the groups."""
        raise NotImplementedError

    def rates(self, scope: Scope) -> list[Rate]:
        if self.by is None:
            return self.overall_rates(scope)
        rates, remark = self.rates_of_groups(scope)
        before, after = rates[-1].words
        return [*rates[:-1], replace(rates[-1], words=(before, after + remark))]

    def rates_of_groups(self, scope: Scope) -> tuple[list[Rate], str]:
        """For each group outside the counted rows, and a remark on any others."""
        overall = self.overall_rates(scope)
        values = self.values(scope)
        is_read = isinstance(self.by, ReadColumn)
        column = self.by.name if is_read else subjects_column(self.by, scope.split.columns)
        groups = sorted(set(values[scope.split.reference_rows.numpy()]))
        require_few_groups(self.title, len(groups))
        codes = torch.from_numpy(pd.Index(groups).get_indexer(values))

        def members(code: int) -> Callable[[Decided], Tensor]:
            return lambda rows: codes[rows.positions] == code

        rates = [
            within(rate, Group(self.title, group, rate.name, column), members(code))
            for rate in overall
            for code, group in enumerate(groups)
        ]
        unlisted = sorted(set(values[scope.split.counted_rows.numpy()]) - set(groups))
        remark = f". No claim covers {listed(unlisted)}, which only the bound's examples have"
        return rates, remark if unlisted else ""


def within(rate: Rate, group: Group, members: Callable[[Decided], Tensor]) -> Rate:
    """The same rate among the members of a group."""
    before, after = rate.words
    baseline = rate.baseline
    return replace(
        rate,
        name=f"{rate.name}:{group.title}={group.value}",
        words=(f"Where {group.title} is {group.shown}, {before[0].lower()}{before[1:]}", after),
        among=lambda rows: rate.among(rows) & members(rows),
        baseline=baseline and (lambda rows: baseline(rows.of_rows(members(rows)))),
        group=group,
    )


def require_few_groups(title: str, count: int) -> None:
    if count > _MOST_GROUPS:
        raise CertificateError(
            f"{title} has {count:,} values, and each would get a claim. Join them into at most "
            f"{_MOST_GROUPS} groups"
        )


def require_distinct_titles(claims: Sequence[ClaimSpec], scope: Scope) -> None:
    """Or two sentences about "group" would be about different people."""
    by_title: dict[str, np.ndarray] = {}
    for grouping in groupings_of(claims):
        values = grouping.values(scope)
        if not np.array_equal(by_title.setdefault(grouping.title, values), values):
            raise CertificateError(f"two groupings are called {grouping.title!r}: give one a name")


def groupings_of(claims: Sequence[object]) -> list[Groupable]:
    """Those of the claims, or of the claims inside them, that go by groups."""
    found = (claim.grouping for claim in claims if isinstance(claim, ClaimSpec))
    return [grouping for grouping in found if grouping is not None]


@dataclass(frozen=True, eq=False)
class GroupError(Groupable):
    """An upper bound on the error in each group that occurs outside the bound's examples.

    Attributes:
        by: The group of each row of the data, or the name of a column of a DataFrame of inputs.
        name: What the sentences call the grouping. By default the column's name, or "group".
    """

    by: Any = field(repr=False)
    _: KW_ONLY
    name: str | None = None

    def __post_init__(self) -> None:
        if self.by is None:
            raise CertificateError("GroupError needs a column's name, or the group of each row")

    def overall_rates(self, scope: Scope) -> list[Rate]:
        scope.require_wrong("GroupError")
        return [ERROR]
