"""What a regression predicts when its likelihood is not Gaussian."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pyro
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.distributions import Distribution

from pyro_pacbnn._checks import require_probability
from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.distributions import element_support
from pyro_pacbnn.model.likelihoods.base import as_value_of
from pyro_pacbnn.model.pyro_models.observed_distribution import core_of
from pyro_pacbnn.uncertainty.regression import NonGaussianPrediction, bisect

_SAMPLES = 4000
_SAMPLES_FOR_A_BRACKET = 100


@dataclass(frozen=True, eq=False, repr=False)
class MixturePrediction(NonGaussianPrediction):
    """An equal mixture of the likelihood's own distributions, one for each draw.

    Where they have no `cdf`, quantiles come from 4,000 seeded samples, so counts get whole numbers.

    Attributes:
        batches: For each batch of examples, each draw's distribution, in float64.
    """

    batches: Sequence[Sequence[Distribution]]

    def cdf(self, y: ArrayLike) -> Tensor:
        below = []
        for laws, part in self._by_batch(self._original(y)):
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

    def log_likelihood(self, y: ArrayLike) -> Tensor:
        with pyro.validation_enabled(False):
            parts = [
                torch.stack([_log_prob(law, part) for law in laws])
                for laws, part in self._by_batch(self._original(y))
            ]
        stretch = self.scale.abs().log().expand_as(self.mean).reshape(len(self), -1).sum(1)
        return torch.cat(parts, 1) - (0 if self._is_discrete else stretch)

    def sample(self, seed: int) -> Tensor:
        with seeded(seed, "targets"), pyro.validation_enabled(False):
            parts = [torch.stack([law.sample() for law in laws]) for laws in self.batches]
        values = torch.cat(parts, 1).view_as(self.draw_means)
        return (values * self.scale + self.shift).to(self.draw_means)

    @property
    def _is_discrete(self) -> bool:
        return core_of(self.batches[0][0]).support.is_discrete

    def _quantiles(self, *levels: float) -> Tensor:
        both = list(levels)
        if (self.scale < 0).any():  # A negative scale swaps the tails.
            both += [1 - q for q in levels]
        found = torch.cat([_quantiles(laws, both) for laws in self.batches], 1)
        found = found.view(len(both), *self.mean.shape)
        found = found[: len(levels)].where(self.scale > 0, found[-len(levels) :])
        return (found * self.scale + self.shift).to(self.draw_means)

    def _original(self, y: ArrayLike) -> Tensor:
        values = super()._original(y)
        if not self._is_discrete:
            return values
        is_whole = (values - values.round()).abs() < 1e-6
        return values.where(~is_whole, values.round())

    def _by_batch(self, y: Tensor) -> Iterator[tuple[Sequence[Distribution], Tensor]]:
        """Each batch's distributions, with its share of the targets."""
        parts = y.split([laws[0].batch_shape[0] for laws in self.batches])
        for laws, part in zip(self.batches, parts, strict=True):
            yield laws, as_value_of(laws[0], part)


def spread_of(law: Distribution) -> Tensor:
    """The distribution's standard deviation, which is infinite where it has none."""
    with suppress(NotImplementedError):
        return law.stddev.nan_to_num(math.inf, math.inf)
    return _samples([law], _SAMPLES_FOR_A_BRACKET).std(0)


def _log_prob(law: Distribution, y: Tensor) -> Tensor:
    inside = core_of(law).support.check(y).reshape(len(y), -1).all(1)
    return law.log_prob(y).where(inside, -math.inf)


def _samples(laws: Sequence[Distribution], count: int) -> Tensor:
    with seeded(0, "quantiles"), pyro.validation_enabled(False):
        return torch.cat([law.sample((math.ceil(count / len(laws)),)) for law in laws])


def _has_cdf(law: Distribution) -> bool:
    core = core_of(law)
    with suppress(NotImplementedError), pyro.validation_enabled(False):
        core.cdf(_samples([law], 1)[0])
        return not core.support.is_discrete and not core.event_shape
    return False


def _cdf(laws: Sequence[Distribution], y: Tensor, inside: Sequence[Tensor] | None = None) -> Tensor:
    """The mixture's probability of at most y, also outside a distribution's support.

    `inside` holds a point of each support, which tells on what side of it such a y lies.
    """
    total = torch.zeros_like(y)
    with pyro.validation_enabled(False):
        for law, point in zip(laws, inside or _samples(laws, 1), strict=True):
            core = core_of(law)
            is_valid = element_support(core).check(y)
            total += core.cdf(y.where(is_valid, point)).where(is_valid, y > point)
    return total / len(laws)


def _quantiles(laws: Sequence[Distribution], levels: Sequence[float]) -> Tensor:
    if not _has_cdf(laws[0]):
        samples = _samples(laws, _SAMPLES)
        return torch.stack([samples.kthvalue(math.ceil(q * len(samples)), 0)[0] for q in levels])
    low, high = _samples(laws, _SAMPLES_FOR_A_BRACKET).aminmax(dim=0)
    reach = 1000 * (high - low)
    inside = list(_samples(laws, 1))
    cdf = partial(_cdf, laws, inside=inside)
    return torch.stack([bisect(cdf, q, low - reach, high + reach) for q in levels])
