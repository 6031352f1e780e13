"""Losses on real targets."""

from dataclasses import dataclass
from decimal import Decimal

from torch import Tensor

from pyro_pacbnn._checks import require_positive
from pyro_pacbnn.certificates.losses.base import Loss, mean_per_example
from pyro_pacbnn.errors import CertificateError, UsageError
from pyro_pacbnn.model.likelihoods import Gaussian
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import quantity

_FAR_MISS = 1e4  # In tolerances. Its fourth power does not overflow.


@dataclass(frozen=True)
class ClippedSquaredError(Loss):
    """The squared error of predictions clipped to [low, high], averaged over the outputs.

    Every possible target must lie in that range: know it in advance, never read it off the data.
    """

    low: float
    high: float
    name = "clipped-squared-error"
    task = "regression"

    def __post_init__(self) -> None:
        require_positive("high - low", self.high - self.low)

    def __call__(self, likelihood: Gaussian, outputs: Tensor, targets: Tensor) -> Tensor:
        # A target that equals a limit may have passed it by being rounded to float32.
        rounding = 1e-7 * max(abs(self.low), abs(self.high))
        outside = (targets < self.low - rounding) | (targets > self.high + rounding)
        if outside.any():
            raise CertificateError(
                f"the target {quantity(float(targets[outside][0]), 6)} lies outside the declared "
                f"range {self._range}. If no range is known in advance, certify "
                "losses.Tolerance or losses.CappedSquaredError"
            )
        return ClippedSquaredError.unchecked(self, likelihood, outputs, targets)

    def unchecked(self, likelihood: Gaussian, outputs: Tensor, targets: Tensor) -> Tensor:
        errors = likelihood.mean(outputs).clamp(self.low, self.high) - targets
        return mean_per_example(errors.square()).clamp_max(float(self.high - self.low) ** 2)

    def limits(self, likelihood: Gaussian, outputs: Tensor) -> tuple[float, float]:
        return 0.0, float(self.high - self.low) ** 2

    def surrogate(
        self, likelihood: Gaussian, outputs: Tensor, targets: Tensor, done: float
    ) -> Tensor:
        return _squared_error(likelihood, outputs, targets)

    def promise(self, amount: str, several_targets: bool) -> str:
        clipped = f"with predictions clipped to {self._range}"
        return f"{_mean_square(several_targets)}, {clipped}, of {amount}"

    def assumptions(self, likelihood: Gaussian) -> list[str]:
        return [f"Every target lies in {self._range}, a range known in advance."]

    @property
    def _range(self) -> str:
        return f"[{quantity(self.low)}, {quantity(self.high)}]"


@dataclass(frozen=True)
class CappedSquaredError(Loss):
    """min(squared error, cap), the error averaged over the outputs. It is not the MSE."""

    cap: float
    name = "capped-squared-error"
    task = "regression"

    def __post_init__(self) -> None:
        require_positive("cap", self.cap)

    def __call__(self, likelihood: Gaussian, outputs: Tensor, targets: Tensor) -> Tensor:
        return _squared_error(likelihood, outputs, targets).clamp_max(self.cap)

    def limits(self, likelihood: Gaussian, outputs: Tensor) -> tuple[float, float]:
        return 0.0, float(self.cap)

    def surrogate(
        self, likelihood: Gaussian, outputs: Tensor, targets: Tensor, done: float
    ) -> Tensor:
        square = _squared_error(likelihood, outputs, targets)
        return self.cap * square / (self.cap + square)

    def promise(self, amount: str, several_targets: bool) -> str:
        capped = f"with each one capped at {quantity(self.cap)}"
        return f"{_mean_square(several_targets)}, {capped}, of {amount}"


@dataclass(frozen=True)
class Tolerance(Loss):
    """1 if any output misses its target by more than `tolerance`."""

    tolerance: float
    name = "tolerance"
    task = "regression"
    is_rate = True

    def __post_init__(self) -> None:
        require_positive("tolerance", self.tolerance)

    def __call__(self, likelihood: Gaussian, outputs: Tensor, targets: Tensor) -> Tensor:
        return (_largest_error(likelihood, outputs, targets) > self.tolerance).to(outputs.dtype)

    def surrogate(
        self, likelihood: Gaussian, outputs: Tensor, targets: Tensor, done: float
    ) -> Tensor:
        return _soft_miss(_largest_error(likelihood, outputs, targets) / self.tolerance)

    def promise(self, amount: str, several_targets: bool) -> str:
        allowed = quantity(self.tolerance)
        return f"{_misses(several_targets)} by more than {allowed} {amount} of the time"


@dataclass(frozen=True)
class RelativeTolerance(Loss):
    """1 if any output misses its target by more than this `share` of the target, such as 0.1.

    A target of 0 is missed by every prediction but 0.
    """

    share: float
    name = "relative-tolerance"
    task = "regression"
    is_rate = True

    def __post_init__(self) -> None:
        if not 0 < self.share < 1:
            raise ValueError(f"share must lie between 0 and 1, as 0.1 for 10%, not {self.share!r}")

    def __call__(self, likelihood: Gaussian, outputs: Tensor, targets: Tensor) -> Tensor:
        is_missed = (likelihood.mean(outputs) - targets).abs() > self.share * targets.abs()
        return is_missed.reshape(len(outputs), -1).any(1).to(outputs.dtype)

    def surrogate(
        self, likelihood: Gaussian, outputs: Tensor, targets: Tensor, done: float
    ) -> Tensor:
        errors = (likelihood.mean(outputs) - targets).abs()
        # The second term bounds the ratio, and its gradient, at a target of 0.
        allowed = (self.share * targets.abs()).maximum(errors.detach() / _FAR_MISS)
        ratios = errors / allowed.where(allowed > 0, 1.0)
        return _soft_miss(ratios.reshape(len(outputs), -1).amax(1))

    def promise(self, amount: str, several_targets: bool) -> str:
        allowed = f"{quantity(100 * self.share)}% of the true value"
        return f"{_misses(several_targets)} by more than {allowed} {amount} of the time"


def tolerance_loss(tolerance: float | str) -> Tolerance | RelativeTolerance:
    """The loss of a setting that is a distance, or a share of the true value such as `"10%"`."""
    is_relative = isinstance(tolerance, str) and tolerance.endswith("%")
    try:
        if is_relative:
            return RelativeTolerance(float(Decimal(str(tolerance)[:-1]) / 100))
        return Tolerance(float(tolerance))
    except (ValueError, TypeError, ArithmeticError):
        raise UsageError(
            f"{setting('tolerance')} must be positive: a distance in the target's unit, or a share "
            f"of the true value below 100%, as in {setting('tolerance', '10%')}."
        ) from None


def _soft_miss(ratio: Tensor) -> Tensor:
    """From 0 to 1 as a miss grows past its tolerance."""
    excess = ratio.clamp_max(_FAR_MISS).pow(4)
    return excess / (1 + excess)


def _misses(several_targets: bool) -> str:
    return "misses any of an example's targets" if several_targets else "misses"


def _squared_error(likelihood: Gaussian, outputs: Tensor, targets: Tensor) -> Tensor:
    return mean_per_example((likelihood.mean(outputs) - targets).square())


def _largest_error(likelihood: Gaussian, outputs: Tensor, targets: Tensor) -> Tensor:
    return (likelihood.mean(outputs) - targets).abs().reshape(len(outputs), -1).amax(1)


def _mean_square(several_targets: bool) -> str:
    if several_targets:
        return "has a mean squared error, averaged over an example's targets"
    return "has a mean squared error"
