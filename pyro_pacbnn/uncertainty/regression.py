"""What a regression predicts: an equal mixture of Gaussians, one for each draw of its weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.special import ndtr, ndtri

from pyro_pacbnn._checks import require_probability
from pyro_pacbnn._random import generator
from pyro_pacbnn.uncertainty import display
from pyro_pacbnn.uncertainty.arrays import as_floats, shaped

__all__ = ["RegressionPrediction"]

_BISECTIONS = 50  # Shrinks the bracket to about the resolution of float64.


def bisect(cdf: Callable[[Tensor], Tensor], q: float, low: Tensor, high: Tensor) -> Tensor:
    """Where the rising function `cdf` reaches q, for each element between its `low` and `high`."""
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        too_low = cdf(middle) < q
        low = middle.where(too_low, low)
        high = high.where(too_low, middle)
    return (low + high) / 2


@dataclass(frozen=True, eq=False, repr=False)
class RegressionPrediction:
    """The mixture (1/S) sum_s Normal(m_s, sigma_s^2) for N examples under S draws.

    With d > 1 outputs, read [N, d] for [N] throughout. Quantiles are then those of each output.

    Under any other likelihood, its own distributions replace the Normals in every method. Where
    they have no `cdf`, quantiles come from 4,000 seeded samples, so counts get whole numbers.

    Attributes:
        draw_means: m_s, [S, N].
        draw_noise: sigma_s, the likelihood's standard deviation, [S, N].
    """

    draw_means: Tensor
    draw_noise: Tensor

    def __len__(self) -> int:
        return self.draw_means.shape[1]

    @property
    def draws(self) -> int:
        """The number of draws, S."""
        return len(self.draw_means)

    @cached_property
    def mean(self) -> Tensor:
        """The mean of m_s, [N]."""
        return self.draw_means.mean(0)

    @cached_property
    def epistemic_variance(self) -> Tensor:
        """The variance of m_s over the draws: what more data would reduce. [N]."""
        return self.draw_means.var(0, correction=0)

    @cached_property
    def aleatoric_variance(self) -> Tensor:
        """The mean of sigma_s^2: the noise in the targets. [N]."""
        return self.draw_noise.square().mean(0)

    @property
    def variance(self) -> Tensor:
        """The mixture's variance, epistemic plus aleatoric, [N]."""
        return self.epistemic_variance + self.aleatoric_variance

    @property
    def std(self) -> Tensor:
        """The root of `variance`, [N]."""
        return self.variance.sqrt()

    def cdf(self, y: ArrayLike) -> Tensor:
        """The mixture's probability of a target of at most y, in float64, [N]."""
        return ndtr(self._standardised(y)).mean(0)

    def quantile(self, q: float) -> Tensor:
        """The y that solves (1/S) sum_s Phi((y - m_s)/sigma_s) = q, by bisection. [N]."""
        require_probability("q", q)
        means = self.draw_means.double()
        noise = self.draw_noise.double()
        # The mixture's quantile lies between the least and the greatest of its components'.
        low, high = (means + noise * ndtri(means.new_tensor(q))).aminmax(dim=0)
        found = bisect(lambda y: ndtr((y - means) / noise).mean(0), q, low, high)
        return found.to(self.draw_means.dtype)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """The central interval that holds `level` of the mixture, with no Gaussian shortcut."""
        require_probability("level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def log_likelihood(self, y: ArrayLike) -> Tensor:
        """log p(y | x, w_s) in float64, [S, N]. Several outputs of one example are summed."""
        log_scale = self.draw_noise.double().log() + 0.5 * math.log(2 * math.pi)
        each = -0.5 * self._standardised(y).square() - log_scale
        return each.reshape(self.draws, len(self), -1).sum(-1)

    def sample(self, seed: int) -> Tensor:
        """A target for each draw and example, [S, N]."""
        noise = generator(seed, "export targets")
        return torch.normal(self.draw_means, self.draw_noise, generator=noise)

    def _standardised(self, y: ArrayLike) -> Tensor:
        targets = torch.tensor(shaped(as_floats(y, "y"), tuple(self.mean.shape), "y"))
        return (targets - self.draw_means) / self.draw_noise

    def rescaled(self, *, scale: ArrayLike = 1.0, shift: ArrayLike = 0.0) -> "RegressionPrediction":
        """The prediction of y * scale + shift, in float64: it undoes a standardised target."""
        scale = torch.tensor(as_floats(scale, "scale or shift"))
        shift = torch.tensor(as_floats(shift, "scale or shift"))
        if (scale == 0).any():
            raise ValueError("scale must not be 0")
        return self._rescaled(scale, shift)

    def _rescaled(self, scale: Tensor, shift: Tensor) -> "RegressionPrediction":
        return RegressionPrediction(
            self.draw_means.double() * scale + shift, self.draw_noise.double() * scale.abs()
        )

    def to_frame(self, level: float = 0.9) -> pd.DataFrame:
        """A row an example: `mean`, `low`, `high`, `epistemic_std` and `aleatoric_std`."""
        low, high = self.interval(level)
        return display.example_frame(
            {
                "mean": self.mean,
                "low": low,
                "high": high,
                "epistemic_std": self.epistemic_variance.sqrt(),
                "aleatoric_std": self.aleatoric_variance.sqrt(),
            }
        )

    def _heading(self) -> str:
        return f"Prediction with 90% intervals for {len(self):,} examples, {self.draws:,} draws"

    def __repr__(self) -> str:
        return display.as_text(self._heading(), self.to_frame())

    def _repr_html_(self) -> str:
        return display.as_html(self._heading(), self.to_frame())


@dataclass(frozen=True, eq=False, repr=False)
class NonGaussianPrediction(RegressionPrediction):
    """Its moments do not fix its distributions, so it remembers how it was rescaled.

    Attributes:
        scale: With `shift`, what `rescaled` has done to their values.
    """

    scale: Tensor = field(default_factory=lambda: torch.ones((), dtype=torch.float64), kw_only=True)
    shift: Tensor = field(
        default_factory=lambda: torch.zeros((), dtype=torch.float64), kw_only=True
    )

    def _rescaled(self, scale: Tensor, shift: Tensor) -> Self:
        moments = super()._rescaled(scale, shift)
        return replace(
            self,
            draw_means=moments.draw_means,
            draw_noise=moments.draw_noise,
            scale=self.scale * scale,
            shift=self.shift * scale + shift,
        )

    def _original(self, y: ArrayLike) -> Tensor:
        """The targets in the distributions' own unit, which undoes `rescaled`."""
        targets = torch.tensor(shaped(as_floats(y, "y"), tuple(self.mean.shape), "y"))
        return (targets - self.shift) / self.scale
