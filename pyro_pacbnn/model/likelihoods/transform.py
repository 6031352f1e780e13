"""The scale on which a quantity's noise is Gaussian: for prices and counts, not their own."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_pacbnn._private_names import Bijection

# No value is further out on a logarithmic scale, so that single precision holds it.
_REACH = 50.0
_WIDEST = 10.0


@dataclass(frozen=True)
class Transform:
    """y becomes asinh(y / knee): linear up to about the knee, and logarithmic beyond.

    Unlike a logarithm it takes zeros and negative numbers.

    Attributes:
        knee: None leaves y as it is.
        is_nonnegative: Whether a value that comes back below 0 is raised to 0.
    """

    knee: float | None = None
    is_nonnegative: bool = False

    def applied(self, y: Tensor) -> Tensor:
        return y if self.knee is None else torch.asinh(y / self.knee)

    def undone(self, transformed: Tensor) -> Tensor:
        if self.is_nonnegative:
            # The gradient passes, or training could never raise a prediction that is held at 0.
            transformed = transformed - transformed.detach().clamp_max(0)
        if self.knee is None:
            return transformed
        return self.knee * torch.sinh(transformed.clamp(-_REACH, _REACH))

    @property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest value that `undone` gives."""
        highest = math.inf if self.knee is None else self.knee * math.sinh(_REACH)
        return 0.0 if self.is_nonnegative else -highest, highest

    def log_slope(self, y: Tensor) -> Tensor:
        """What a density of y has beyond that of `applied(y)`, as a logarithm."""
        if self.knee is None:
            return torch.zeros_like(y)
        return -torch.hypot(y, y.new_full((), self.knee)).log()

    def std(self, median: Tensor, spread: Tensor) -> Tensor:
        """That of a y with this median, whose transform is Gaussian with this spread."""
        if self.knee is None:
            return spread
        growth = spread.clamp_max(_WIDEST).square().exp()
        size = growth * (self.knee**2 + 2 * median.square()) + self.knee**2
        return ((growth - 1) * size / 2).sqrt()

    def widened(self, spread: Tensor, factor: Tensor) -> Tensor:
        """The spread at which one step up goes `factor` times as far, in the unit of y."""
        if self.knee is None:
            return spread * factor
        return spread + (1 + (factor - 1) * (1 - (-spread).exp())).log()


class Undoing(Bijection):
    """From the transformed scale to the target's own, for a `TransformedDistribution`."""

    domain = constraints.real
    codomain = constraints.real
    sign = 1

    def __init__(self, knee: float | None) -> None:
        super().__init__()
        self.transform = Transform(knee)

    def forward(self, x: Tensor) -> Tensor:
        return self.transform.undone(x)

    def backward(self, y: Tensor) -> Tensor:
        return self.transform.applied(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.transform.log_slope(y)
