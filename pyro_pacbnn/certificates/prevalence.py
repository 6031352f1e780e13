"""What the bounds on each class's recall imply where the classes are mixed otherwise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR
from typing import Any

from pyro_pacbnn.certificates.claims.rates import DECLINED_TOO
from pyro_pacbnn.certificates.claims.results import ProvenClaim
from pyro_pacbnn.certificates.wording import rounded
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.stats.scalars import round_up
from pyro_pacbnn.wording import quantity

_OFF_THE_SUM = 1e-6


@dataclass(frozen=True)
class AtPrevalence:
    """Bounds for one mix of the classes. They hold together with their certificate, for any mix.

    Attributes:
        shares: The share of each class.
        error: An upper bound on the error.
        precision: For each class that occurs, a lower bound on its precision.
        opening: How the certificate's sentence begins: with its confidence and its population.
        conditions: What the certificate says of its rows.
    """

    shares: dict[Any, float]
    error: float
    precision: dict[Any, float]
    opening: str = field(repr=False)
    conditions: tuple[str, ...] = field(repr=False)

    @property
    def statement(self) -> str:
        """The bounds in words, rounded to the safe side."""
        mix = ", ".join(f"{quantity(100 * s, 6)}% {label!r}" for label, s in self.shares.items())
        said = [
            f"{self.opening} but mixed as {mix}, it is wrong at most "
            f"{rounded(self.error, 3, ROUND_CEILING, 100)}% of the time{DECLINED_TOO}.",
            *(
                f"When it predicts {label!r}, it is right at least "
                f"{rounded(bound, 3, ROUND_FLOOR, 100)}% of the time."
                for label, bound in self.precision.items()
            ),
            f"Always predicting the commonest class would be wrong "
            f"{quantity(100 * (1 - max(self.shares.values())), 3)}% of the time.",
            "This assumes that the examples of each class are like the certified ones.",
            *self.conditions,
        ]
        return " ".join(said)

    def __str__(self) -> str:
        return self.statement


def at_prevalence(
    shares: Mapping[Any, float],
    recalls: Mapping[Any, ProvenClaim],
    opening: str,
    conditions: Sequence[str],
) -> AtPrevalence:
    """With u_c the bound on class c's misses, the error is at most the sum of share_c u_c.

    A class's precision is lowest if every miss of the other classes is predicted as it.
    """
    shares = _checked(shares)
    absent = [label for label in shares if label not in recalls]
    if absent:
        proven = f"only for {list(recalls)}" if recalls else "for no class"
        raise CertificateError(
            f"at_prevalence needs a bound on the recall of {absent[0]!r}, and the certificate has "
            f"one {proven}. Certify with claims.Recall(), which gives one for each class"
        )
    missed = {label: share * (1 - recalls[label].bound) for label, share in shares.items()}
    precision = {}
    for label, share in shares.items():
        found = share * recalls[label].bound
        false_alarms = math.fsum(part for other, part in missed.items() if other != label)
        precision[label] = found / round_up(found + false_alarms)
    error = min(1.0, round_up(math.fsum(missed.values())))
    return AtPrevalence(shares, error, precision, opening, tuple(conditions))


def recalls_of(
    claims: Sequence[ProvenClaim], names: Sequence[Any], labels: Sequence[Any]
) -> dict[Any, ProvenClaim]:
    """The recall of each class that has one, by its label. `names` are those that claims use."""
    # A claim of the user's own may have any name, but is never a lower bound.
    by_name = {c.name: c for c in claims if c.is_lower and c.group is None}
    keys = {label: f"recall:{name}" for name, label in zip(names, labels, strict=True)}
    return {label: by_name[key] for label, key in keys.items() if key in by_name}


def _checked(shares: Mapping[Any, float]) -> dict[Any, float]:
    """Those of the classes that occur."""
    if not hasattr(shares, "items"):
        raise CertificateError('give each class its share, as in {"ill": 0.01, "well": 0.99}')
    given = {getattr(k, "item", lambda k=k: k)(): float(share) for k, share in shares.items()}
    total = math.fsum(given.values())
    if not all(share >= 0 for share in given.values()) or not abs(total - 1) <= _OFF_THE_SUM:
        raise CertificateError(
            f"the shares of the classes must be at least 0 and sum to 1, and these sum to {total:g}"
        )
    return {label: share / total for label, share in given.items() if share}
