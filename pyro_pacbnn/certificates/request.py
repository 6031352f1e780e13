"""`Request`: what is to be proven, fixed before any of the counted examples is read."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.certificates.losses import Loss, Tolerance
from pyro_pacbnn.certificates.proof import FORMAT
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.familiarity import MOST_ROWS
from pyro_pacbnn.stats.spread import spread_without_outliers


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `certify` with these names, and the `format` that gives them a meaning."""

    loss: str | Loss | None = None
    claims: tuple[ClaimSpec, ...] = ()
    classes: tuple[Any, ...] = ()
    delta: float = 0.05
    choices: int = 1
    seed: int = 0
    format: int = FORMAT

    @property
    def task(self) -> str | None:
        """`"classification"` or `"regression"`, if the loss is for only one of them."""
        return "classification" if isinstance(self.loss, str) else getattr(self.loss, "task", None)

    def settled(
        self, split: Split, task: str, *, measures_novelty: bool = True
    ) -> tuple["Request", Split]:
        """The request with its default loss, and the split with any reference rows it needs."""
        needs_tolerance = self.loss is None and task == "regression"
        lists_groups = any(claim.grouping is not None for claim in self.claims)
        reads_novelty = measures_novelty and any(claim.reads_novelty for claim in self.claims)
        if needs_tolerance or lists_groups or reads_novelty:
            split = split.changed(needs_reference=True)
        if needs_tolerance:
            return replace(self, loss=default_tolerance(split.reference)), split
        return replace(self, loss="zero-one" if self.loss is None else self.loss), split


def as_claims(claims: object) -> tuple[ClaimSpec, ...]:
    """One claim, a list of them, or None."""
    if claims is None:
        return ()
    listed = tuple(claims) if isinstance(claims, list | tuple) else (claims,)
    for claim in listed:
        if not isinstance(claim, ClaimSpec):
            raise CertificateError(
                f"claims must be objects from `claims`, such as claims.Recall(1), not {claim!r}"
            )
    return listed


def as_classes(classes: Any) -> tuple[Any, ...]:
    """The names of the classes, if they cannot be taken for another order."""
    order = "classes must list the names of the outputs 0, 1, 2, ... in that order"
    if isinstance(classes, Mapping | Set | str):
        raise CertificateError(f"{order}, and not be a {type(classes).__name__}")
    listed = () if classes is None else classes
    names = tuple(name.item() if hasattr(name, "item") else name for name in listed)
    if not all(isinstance(name, str | int | float) for name in names):
        raise CertificateError(f"{order}, as texts or numbers")
    indices = tuple(range(len(names)))
    if set(names) == set(indices) and names != indices:
        raise CertificateError(f"{order}: {list(names)} would swap the labels. Sort it")
    return names


def default_tolerance(uncounted: Examples) -> Tolerance:
    """That of the target which varies most."""
    targets = uncounted.take(slice(MOST_ROWS))[1].double().cpu()
    columns = targets.reshape(len(targets), -1).T.numpy()
    return half_of(max(map(spread_without_outliers, columns)))


def half_of(spread: float) -> Tolerance:
    """To two digits."""
    return Tolerance(float(f"{spread / 2:.2g}") or 1.0)
