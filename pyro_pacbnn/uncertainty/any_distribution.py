"""What a regression predicts when its likelihood is not Gaussian."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_pacbnn._checks import require_probability
from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.distributions import element_support
from pyro_pacbnn.model.likelihoods.base import as_value_of
from pyro_pacbnn.model.pyro_models.observed_distribution import core_of
from pyro_pacbnn.uncertainty._arrays import as_floats, shaped
from pyro_pacbnn.uncertainty.regression import RegressionPrediction, bisect

_SAMPLES, _SAMPLES_FOR_A_BRACKET = 4000, 100


@dataclass(frozen=True, eq=False, repr=False)
class MixturePrediction(RegressionPrediction):
    """An equal mixture of the likelihood's own distributions, one for each draw.

    Where they have no `cdf`, quantiles come from 4,000 seeded samples, so counts get whole numbers.

    Attributes:
        batches: For each batch of examples, each draw's distribution, in float64.
        scale: With `shift`, what `rescaled` has done to their values.
    """

    batches: Sequence[Sequence[Any]]
    scale: Tensor
    shift: Tensor

    def cdf(self, y: Any) -> Tensor:
        below = []
        for laws, part in self._with(self._original(y)):
            if _has_cdf(laws[0]):
                below.append(_cdf(laws, part))
            else:
                below.append((_samples(laws, _SAMPLES) <= part).double().mean(0))
        shares = torch.cat(below).view_as(self.mean)
        return shares.where(self.scale > 0, 1 - shares)

    def quantile(self, q: float) -> Tensor:
        require_probability("q", q)
        return self._quantiles(q)[0]

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        require_probability("level", level)
        low, high = self._quantiles((1 - level) / 2, (1 + level) / 2)
        return low, high

    def log_likelihood(self, y: Any) -> Tensor:
        with pyro.validation_enabled(False):
            parts = [
                torch.stack([_log_prob(law, part) for law in laws])
                for laws, part in self._with(self._original(y))
            ]
        is_discrete = core_of(self.batches[0][0]).support.is_discrete
        stretch = self.scale.abs().log().expand_as(self.mean).reshape(len(self), -1).sum(1)
        return torch.cat(parts, 1) - (0 if is_discrete else stretch)

    def sample(self, seed: int) -> Tensor:
        with seeded(seed, "targets"), pyro.validation_enabled(False):
            parts = [torch.stack([law.sample() for law in laws]) for laws in self.batches]
        values = torch.cat(parts, 1).view_as(self.draw_means)
        return (values * self.scale + self.shift).to(self.draw_means)

    def _rescaled(self, scale: Tensor, shift: Tensor) -> "MixturePrediction":
        moments = vars(super()._rescaled(scale, shift))
        return replace(self, **moments, scale=self.scale * scale, shift=self.shift * scale + shift)

    def _quantiles(self, *levels: float) -> Tensor:
        both = [*levels, *(1 - q for q in levels if (self.scale < 0).any())]
        found = torch.cat([_quantiles(laws, both) for laws in self.batches], 1)
        found = found.view(len(both), *self.mean.shape)
        found = found[: len(levels)].where(self.scale > 0, found[-len(levels) :])
        return (found * self.scale + self.shift).to(self.draw_means)

    def _original(self, y: Any) -> Tensor:
        targets = torch.tensor(shaped(as_floats(y, "y"), tuple(self.mean.shape), "y"))
        values = (targets - self.shift) / self.scale
        is_whole = core_of(self.batches[0][0]).support.is_discrete & (
            (values - values.round()).abs() < 1e-6
        )
        return values.where(~is_whole, values.round())

    def _with(self, y: Tensor) -> Iterator[tuple[Sequence[Any], Tensor]]:
        parts = y.split([laws[0].batch_shape[0] for laws in self.batches])
        for laws, part in zip(self.batches, parts, strict=True):
            yield laws, as_value_of(laws[0], part)


def spread_of(law: Any) -> Tensor:
    """Its standard deviation, which is infinite where it has none."""
    with suppress(NotImplementedError):
        return law.stddev.nan_to_num(math.inf, math.inf)
    return _samples([law], _SAMPLES_FOR_A_BRACKET).std(0)


def _log_prob(law: Any, y: Tensor) -> Tensor:
    inside = core_of(law).support.check(y).reshape(len(y), -1).all(1)
    return law.log_prob(y).where(inside, -math.inf)


def _samples(laws: Sequence[Any], count: int) -> Tensor:
    with seeded(0, "quantiles"), pyro.validation_enabled(False):
        return torch.cat([law.sample((math.ceil(count / len(laws)),)) for law in laws])


def _has_cdf(law: Any) -> bool:
    core = core_of(law)
    with suppress(NotImplementedError), pyro.validation_enabled(False):
        core.cdf(_samples([law], 1)[0])
        return not core.support.is_discrete and not core.event_shape
    return False


def _cdf(laws: Sequence[Any], y: Tensor, inside: Sequence[Tensor] | None = None) -> Tensor:
    """`inside` holds a point of each one's support, which tells on what side any other lies."""
    total = torch.zeros_like(y)
    with pyro.validation_enabled(False):
        for law, point in zip(laws, inside or _samples(laws, 1), strict=True):
            is_valid = element_support(core := core_of(law)).check(y)
            total += core.cdf(y.where(is_valid, point)).where(is_valid, y > point)
    return total / len(laws)


def _quantiles(laws: Sequence[Any], levels: Sequence[float]) -> Tensor:
    if not _has_cdf(laws[0]):
        samples = _samples(laws, _SAMPLES)
        return torch.stack([samples.kthvalue(math.ceil(q * len(samples)), 0)[0] for q in levels])
    low, high = _samples(laws, _SAMPLES_FOR_A_BRACKET).aminmax(dim=0)
    reach, inside = 1000 * (high - low), [*_samples(laws, 1)]
    cdf = partial(_cdf, laws, inside=inside)
    return torch.stack([bisect(cdf, q, low - reach, high + reach) for q in levels])
