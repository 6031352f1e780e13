"""The largest gap in a rate among groups, from an upper and a lower bound in each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, permutations
from typing import Any, Self

from pyro_pacbnn.certificates.claims.groups import Groupable
from pyro_pacbnn.certificates.claims.rates import ClaimSpec, Rate, Scope
from pyro_pacbnn.certificates.claims.results import ProvenClaim
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.stats.scalars import round_up


@dataclass(frozen=True, eq=False)
class Gap(ClaimSpec):
    """An upper bound on how far a rate differs between any two groups.

    Attributes:
        claim: A `GroupError`, or a `Recall`, `Precision` or `Coverage` with `by`. If it has a
            target, that is met and proven in each group too.
    """

    claim: Groupable

    def __post_init__(self) -> None:
        if not isinstance(self.claim, Groupable) or self.claim.by is None:
            raise CertificateError(
                'Gap takes a claim about groups, such as Recall(1, by="sex") or GroupError("sex")'
            )

    @property
    def grouping(self) -> Groupable:
        return self.claim

    def grouped_by(self, by: Any, name: str) -> Self:
        return replace(self, claim=self.claim.grouped_by(by, name))

    def rates(self, scope: Scope) -> list[Rate]:
        targets = [rate for rate in self.claim.rates(scope) if rate.target is not None]
        of_groups, remark = self.claim.rates_of_groups(scope)
        ends = [end for rate in of_groups for end in _ends(rate, scope, remark)]
        return [*(replace(rate, is_implied=True) for rate in targets), *ends]


def _ends(rate: Rate, scope: Scope, remark: str) -> tuple[Rate, Rate]:
    """An upper and a lower bound on a group's failures. Both pay for each threshold they read."""
    group = rate.group
    assert group is not None
    what = group.rate.partition(":")[0]
    if rate.label is not None:
        what += f" of class {scope.classes[rate.label]!r}"
    upper = Rate(
        name=f"gap:{rate.name}:upper",
        words=(f"Between any two groups of {group.title}, its {what} differs by at most", remark),
        among=rate.among,
        failed=rate.failed,
        reads=rate.reads,
        group=group,
        gap=f"gap:{group.rate}:{group.title}",
    )
    lower = replace(
        upper, name=f"gap:{rate.name}:lower", failed=lambda rows: ~rate.failed(rows), is_lower=True
    )
    return upper, lower


def with_gaps(bounds: Sequence[ProvenClaim]) -> tuple[ProvenClaim, ...]:
    """The claims that a user sees: each gap takes the place of its ends."""
    claims: list[ProvenClaim] = []
    for gap, alike in groupby(bounds, key=lambda bound: bound.gap):
        listed = list(alike)
        claims += listed if gap is None else [_from_its_ends(gap, listed)]
    return tuple(claims)


def _from_its_ends(name: str, ends: list[ProvenClaim]) -> ProvenClaim:
    uppers = ends[::2]
    groups = list(zip(uppers, ends[1::2], strict=True))
    gaps = [upper.bound - lower.bound for (upper, _), (_, lower) in permutations(groups, 2)]
    seen = sorted((end for end in uppers if end.n), key=lambda end: end.measured)
    n = sum(end.n for end in seen)
    before, after = ends[0].words
    measured = 0.0
    if len(seen) > 1:
        best, worst = seen[0], seen[-1]
        assert best.group is not None and worst.group is not None
        measured = worst.measured - best.measured
        after = (
            f". Measured, it is {100 * measured:.3g} points worse for {worst.group.shown} than for "
            f"{best.group.shown}{after}"
        )
    return ProvenClaim(
        name=name,
        measure="gap",
        bound=min(1.0, round_up(max(gaps, default=1.0))),
        count=sum(end.count for end in seen),
        n=n,
        target=None,
        words=(before, after),
        tally=((measured, n),),
    )
