"""Weight priors.

A prior is any function of a `Site` that returns the weights' distribution, or the weights. It
may call `pyro.sample` for latents of its own. The ones here are written the same way.
"""

import math
from dataclasses import KW_ONLY, dataclass
from numbers import Real

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_pacbnn._checks import require_positive, require_probability
from pyro_pacbnn.model.distributions import NormalScaleMixture
from pyro_pacbnn.model.priors.site import Site

__all__ = ["Gaussian", "Horseshoe", "Laplace", "ScaleMixture", "Site", "StudentT"]

# A learned scale starts at this many times 1 / sqrt(fan-in). Around a network the guide starts as
# wide as the prior, and must not drown that network's signal.
_FIRST_GAIN = 3.0
_FIRST_GAIN_AROUND_A_NETWORK = 0.5


@dataclass(frozen=True)
class Gaussian:
    """Independent weights w ~ N(loc, scale^2).

    Attributes:
        scale: The standard deviation, or `"learned"` for one in each tensor that training fits. A
            certificate pays 11.1 nats for each.
        loc: A number; `"init"` for a fresh seeded initialisation; or `"pretrained"` for the
            network's own values, which a certificate then assumes to be independent of its data.
        fan_in: Divide `scale`, or `start`, by the square root of each layer's number of inputs.
        start: Where a learned scale starts. It also sets the size of the guide's first steps, so
            it can decide where training ends. By default it follows the layer's number of inputs.
    """

    scale: float | str
    loc: float | str = 0.0
    _: KW_ONLY
    fan_in: bool = False
    start: float | None = None

    def __post_init__(self) -> None:
        if self.start is not None:
            require_positive("start", self.start)
        if not isinstance(self.scale, str):
            require_positive("scale", self.scale)
            if self.start is not None:
                raise ValueError('start applies only to the scale "learned"')
        elif self.scale != "learned":
            raise ValueError(f'scale must be a positive number or "learned", not {self.scale!r}')
        loc: object = self.loc
        is_named = isinstance(loc, str) and loc in ("init", "pretrained")
        if not is_named and not (isinstance(loc, Real) and math.isfinite(loc)):
            raise ValueError(f'loc must be a number, "init" or "pretrained", not {loc!r}')

    def __call__(self, site: Site) -> dist.Distribution:
        loc = getattr(site, self.loc) if isinstance(self.loc, str) else float(self.loc)
        if self.scale == "learned":
            return dist.Normal(loc, self._learned_scale(site))
        return dist.Normal(loc, self._for_layer(self.scale, site))

    def _for_layer(self, scale: float | str, site: Site) -> float:
        return float(scale) / math.sqrt(site.fan_in if self.fan_in else 1)

    def _learned_scale(self, site: Site) -> Tensor:
        gain = _FIRST_GAIN_AROUND_A_NETWORK if isinstance(self.loc, str) else _FIRST_GAIN
        first = self._for_layer(self.start, site) if self.start else gain / math.sqrt(site.fan_in)
        return pyro.param("scale", lambda: torch.tensor(first), constraint=constraints.positive)


@dataclass(frozen=True)
class ScaleMixture:
    """Independent weights w ~ pi N(0, scale1^2) + (1 - pi) N(0, scale2^2)."""

    pi: float
    scale1: float
    scale2: float

    def __post_init__(self) -> None:
        require_probability("pi", self.pi)
        require_positive("scale1", self.scale1)
        require_positive("scale2", self.scale2)

    def __call__(self, site: Site) -> dist.Distribution:
        return NormalScaleMixture(float(self.pi), float(self.scale1), float(self.scale2))


@dataclass(frozen=True)
class Laplace:
    """Independent weights with density exp(-|w| / scale) / (2 scale)."""

    scale: float

    def __post_init__(self) -> None:
        require_positive("scale", self.scale)

    def __call__(self, site: Site) -> dist.Distribution:
        return dist.Laplace(0.0, float(self.scale))


@dataclass(frozen=True)
class StudentT:
    """Independent weights w = scale t, where t has `df` degrees of freedom."""

    df: float
    scale: float

    def __post_init__(self) -> None:
        require_positive("df", self.df)
        require_positive("scale", self.scale)

    def __call__(self, site: Site) -> dist.Distribution:
        return dist.StudentT(float(self.df), 0.0, float(self.scale))


@dataclass(frozen=True)
class Horseshoe:
    """w = tau lambda z: tau ~ HalfCauchy(scale) a tensor, lambda ~ HalfCauchy(1), z ~ N(0, 1)."""

    scale: float = 0.1

    def __post_init__(self) -> None:
        require_positive("scale", self.scale)

    def __call__(self, site: Site) -> Tensor:
        tensor_scale = pyro.sample("tau", dist.HalfCauchy(float(self.scale)))
        weight_scales = pyro.sample("lambda", dist.HalfCauchy(1.0).expand(site.shape))
        noise = pyro.sample("z", dist.Normal(0.0, 1.0).expand(site.shape))
        return tensor_scale * weight_scales * noise
