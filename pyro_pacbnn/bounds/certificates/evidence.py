"""The numbers from which a bound follows: those fixed beforehand, and those measured."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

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


@dataclass(frozen=True)
class Effort:
    """How much to sample: the arguments of `certify` with these names."""

    passes: int
    mc_method: str
    candidates: int
