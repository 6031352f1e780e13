"""`Proof`: the measurements from which one kind of bound follows, and `Terms`: what it is about."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn

from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.certificates.losses.base import Loss
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.stats.scalars import in_range

FORMAT = 7

Model = TypeVar("Model")


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What is claimed, of which model and examples, and at what price.

    `Certificate` explains each field.
    """

    loss: str
    loss_settings: dict[str, float] = field(repr=False, hash=False)
    loss_range: tuple[float, float]
    several_targets: bool = field(repr=False)
    trivial_risk: float = field(repr=False)
    n: int
    by_subject: bool = field(repr=False)
    distinct: bool = field(default=False, repr=False)
    independent: bool = field(default=False, repr=False)
    delta: float
    shared_delta: float = field(default=0.0, repr=False)
    choices: int
    seed: int
    model_digest: str = field(repr=False)
    data_digest: str = field(repr=False)
    platform: str = field(repr=False)
    assumptions: tuple[str, ...] = field(repr=False)
    cautions: tuple[str, ...] = field(default=(), repr=False)
    note: str = field(default="", repr=False)
    classes: tuple[str | bool | int | float, ...] = field(default=(), repr=False)
    columns: tuple[str, ...] = field(default=(), repr=False)
    format: int = field(default=FORMAT, repr=False)

    def scaled(self, risk: float) -> float:
        """A risk in the loss's units, as one in [0, 1]."""
        low, high = self.loss_range
        return min(1.0, max(0.0, (risk - low) / (high - low)))

    def in_units(self, scaled_risk: float) -> float:
        """A bound in [0, 1] as one on the loss itself, rounded up."""
        return in_range(scaled_risk, *self.loss_range)


@dataclass(frozen=True)
class Remeasuring:
    """What `verify` needs to measure a certificate's figures again."""

    split: Split
    loss: Loss
    claims: Sequence[ClaimSpec]


@dataclass(frozen=True, kw_only=True)
class Proof(ABC, Generic[Model]):
    """One frozen record for each kind of bound. Its fields are what a certificate stores of it.

    Attributes:
        kind: What a stored certificate calls it.
        predictors: Those that it can be about.
        predictor: Whose risk is bounded.
        empirical_risk: The mean loss that was measured on the counted examples.
        inequality: The inequality that leads from there to the bound.
    """

    kind: ClassVar[str]
    predictors: ClassVar[tuple[str, ...]]
    predictor: str
    empirical_risk: float
    inequality: str

    @abstractmethod
    def bound(self, terms: Terms) -> float:
        """The bound, by arithmetic alone. `certify` and `verify` both call it."""

    @abstractmethod
    def recheck(
        self, terms: Terms, model: Model, network: nn.Module | None, again: Remeasuring | None
    ) -> list[str]:
        """Confirm the fields, or raise a `CertificateError` that names the first mismatch.

        Args:
            terms: Those of the certificate.
            model: What it is about.
            network: The network that the certificate holds, if any, to compare with the model.
            again: The examples, if they are at hand.

        Returns:
            The checks that passed, in words.
        """

    @abstractmethod
    def subject(self, terms: Terms) -> str:
        """What the certificate's sentence calls the predictor."""

    @abstractmethod
    def figures(self) -> dict[str, str]:
        """Its own rows in the certificate's table."""

    def counted(self, split: Split) -> Split:
        """The split in which only the rows that it counts are held."""
        return split

    def condition(self) -> str:
        """An assumption that the certificate's statement must carry, if there is one."""
        return ""

    def stored(self) -> dict[str, Any]:
        """Its entries in certificate.json."""
        return {"proof": self.kind, **vars(self)}
