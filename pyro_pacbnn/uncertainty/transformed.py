"""What a regression predicts when its noise is Gaussian on a transformed scale."""

from dataclasses import dataclass

from numpy.typing import ArrayLike
from torch import Tensor

from pyro_pacbnn.model.likelihoods.transform import Transform
from pyro_pacbnn.uncertainty.regression import NonGaussianPrediction, RegressionPrediction


@dataclass(frozen=True, eq=False, repr=False)
class TransformedPrediction(NonGaussianPrediction):
    """All its figures are in the target's own unit. `draw_means` holds each draw's median.

    Attributes:
        transformed: The mixture of Gaussians on the scale of `transform`.
    """

    transformed: RegressionPrediction
    transform: Transform

    @classmethod
    def of(cls, medians: Tensor, noise: Tensor, transform: Transform) -> "TransformedPrediction":
        """From each draw's medians, and its noise on the transformed scale."""
        transformed = RegressionPrediction(transform.applied(medians.double()), noise.double())
        std = transform.std(medians.double(), noise.double()).to(medians)
        return cls(medians, std, transformed, transform)

    def cdf(self, y: ArrayLike) -> Tensor:
        original = self._original(y)
        below = self.transformed.cdf(self.transform.applied(original))
        below = below.where(original >= self.transform.ends[0], 0.0)
        return below.where(self.scale > 0, 1 - below)

    def quantile(self, q: float) -> Tensor:
        found = self.transformed.quantile(q)
        if (self.scale < 0).any():  # A negative scale swaps the tails.
            found = found.where(self.scale > 0, self.transformed.quantile(1 - q))
        return self._restored(found)

    def log_likelihood(self, y: ArrayLike) -> Tensor:
        original = self._original(y)
        stretch = self.transform.log_slope(original) - self.scale.abs().log()
        gaussian = self.transformed.log_likelihood(self.transform.applied(original))
        return gaussian + stretch.reshape(len(self), -1).sum(1)

    def sample(self, seed: int) -> Tensor:
        return self._restored(self.transformed.sample(seed))

    def _restored(self, transformed: Tensor) -> Tensor:
        return (self.transform.undone(transformed) * self.scale + self.shift).to(self.draw_means)
