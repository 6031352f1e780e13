"""The numbers from which a bound follows: those fixed beforehand, and those measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pyro_pacbnn.certificates.claims.rates import Rate
from pyro_pacbnn.certificates.claims.results import ProvenClaim
from pyro_pacbnn.certificates.proven import FORMAT_3
from pyro_pacbnn.predictors.familiarity import Familiarity
from pyro_pacbnn.predictors.rule import Rule

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What is claimed, and at what price. `Certificate` explains each field."""

    loss: str
    predictor: str
    n: int
    delta: float
    delta_mc: float
    choices: int
    inequality: str
    loss_range: tuple[float, float]
    by_subject: bool = field(default=False, repr=False, metadata=FORMAT_3)
    held_out: bool = field(default=False, repr=False, metadata=FORMAT_3)
    set_aside: int = field(default=0, repr=False, metadata=FORMAT_3)
    classes: tuple[Any, ...] = field(default=(), repr=False, metadata=FORMAT_3)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What was measured. `Certificate` explains each field."""

    empirical_risk: float
    kl: float
    draws: int
    mc_method: str
    passes: int = field(repr=False)
    batch_size: int = field(repr=False)
    batch_risks: tuple[tuple[float, int], ...] = field(repr=False)
    network: "nn.Module | None" = field(default=None, repr=False, compare=False)
    members: int = field(default=0, repr=False, metadata=FORMAT_3)
    is_hold_out: bool = field(default=False, repr=False, metadata=FORMAT_3)
    grid: int = field(default=1, repr=False, metadata=FORMAT_3)
    claims: tuple[ProvenClaim, ...] = field(default=(), repr=False, metadata=FORMAT_3)
    rule: Rule | None = field(default=None, repr=False, metadata=FORMAT_3)


@dataclass(frozen=True)
class Request:
    """What an ensemble is to prove and at what confidence, and the rule that it starts from."""

    members: int
    delta: float
    choices: int
    rates: Sequence[Rate]
    rule: Rule
    familiarity: Familiarity | None


@dataclass(frozen=True)
class Effort:
    """How much to sample: the arguments of `certify` with these names."""

    passes: int
    mc_method: str
    candidates: int
    request: Request | None = None
