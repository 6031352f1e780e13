"""Likelihoods over numbers."""

import math
from dataclasses import asdict
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.nn import functional

from pyro_pacbnn._checks import require_count, require_positive
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.likelihoods.base import (
    Likelihood,
    shaped,
    sum_per_example,
    without_single_column,
)
from pyro_pacbnn.model.likelihoods.transform import Transform, Undoing


class Gaussian(Likelihood):
    """y ~ N(output, scale^2), independently for each output.

    Args:
        scale: The noise's standard deviation; `"learned"` to fit it; or
            `"input"` for noise that depends on the input. The network then has two outputs a
            target: the means first, then values whose softplus is the noise.
        outputs: With `"learned"`, the number of targets, to give each a noise of its own.
        initial: With `"learned"`, where the noise starts.
    """

    task = "regression"
    transform = Transform()  # The noise is Gaussian on the target's own scale.
    _LEAST_NOISE = 1e-6

    def __init__(self, scale: float | str = 1.0, *, outputs: int = 1, initial: float = 1.0) -> None:
        super().__init__()
        require_positive("initial", initial)
        require_count("outputs", outputs)
        if scale not in ("learned", "input"):
            require_positive('scale, unless it is "learned" or "input",', scale)
        self.scale = scale
        self.outputs = outputs
        if scale == "learned":
            self.log_scale = nn.Parameter(torch.full((outputs,), math.log(initial)))

    def settings(self) -> dict[str, Any]:
        return {"scale": self.scale, "outputs": self.outputs}

    def mean(self, outputs: Tensor) -> Tensor:
        """The predicted targets: shape [N] for one, and [N, d] for several."""
        return without_single_column(self._halves(outputs)[0] if self._has_noise_head else outputs)

    def noise(self, outputs: Tensor) -> Tensor:
        """The noise's standard deviation, in the shape of `mean`."""
        if self._has_noise_head:
            raw = without_single_column(self._halves(outputs)[1])
            return functional.softplus(raw) + self._LEAST_NOISE
        mean = self.mean(outputs)
        if self.scale != "learned":
            return torch.full_like(mean, float(self.scale))
        if self.outputs > 1 and (mean.ndim < 2 or mean.shape[-1] != self.outputs):
            raise DataError(
                f"the likelihood has {self.outputs} noise scales, but the network's outputs have "
                f"shape {list(outputs.shape)}"
            )
        return self.log_scale.to(mean).exp().expand_as(mean)

    def residuals(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # On the scale of the noise.
        return self.transform.applied(targets) - self.transform.applied(self.mean(outputs))

    def distribution(self, outputs: Tensor) -> dist.Distribution:
        mean = self.mean(outputs)
        return dist.Normal(mean, self.noise(outputs)).to_event(mean.ndim - 1)

    def targets(self, outputs: Tensor, y: Tensor) -> Tensor:
        return shaped(y, self.mean(outputs).shape[1:], outputs).to(outputs)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.overrides("distribution") or isinstance(self, StudentT):
            return super().score(outputs, targets)
        noise = self.noise(outputs)
        residual = self.residuals(outputs, targets) / noise
        return sum_per_example(-0.5 * (residual.square() + math.log(2 * math.pi)) - noise.log())

    @property
    def _has_noise_head(self) -> bool:
        return self.scale == "input"

    @staticmethod
    def _halves(outputs: Tensor) -> tuple[Tensor, ...]:
        if outputs.ndim < 2 or outputs.shape[-1] % 2:
            raise DataError(
                'Gaussian(scale="input") needs two outputs a target, a mean and a noise, but the '
                f"network's outputs have shape {list(outputs.shape)}"
            )
        return outputs.chunk(2, -1)


class StudentT(Gaussian):
    """y = output + scale t, where t has `df` degrees of freedom. Outliers sway it little.

    Args:
        df: The lower, the heavier the tails.
        scale: As for `Gaussian`, like the other arguments.
    """

    def __init__(
        self, df: float, scale: float | str = 1.0, *, outputs: int = 1, initial: float = 1.0
    ) -> None:
        super().__init__(scale, outputs=outputs, initial=initial)
        require_positive("df", df)
        self.df = df

    def settings(self) -> dict[str, Any]:
        return {"df": self.df, **super().settings()}

    def distribution(self, outputs: Tensor) -> dist.Distribution:
        mean = self.mean(outputs)
        return dist.StudentT(float(self.df), mean, self.noise(outputs)).to_event(mean.ndim - 1)


class TransformedGaussian(Gaussian):
    """The likelihood of a run's quantity, whose `Transform` has a Gaussian noise.

    The network's output is the median, in the target's own unit. The noise is on the transformed
    scale, and under `"input"` the network gives it as it is, with no softplus.
    """

    def __init__(
        self,
        scale: float | str,
        *,
        knee: float | None,
        is_nonnegative: bool,
        outputs: int = 1,
        initial: float = 1.0,
    ) -> None:
        super().__init__(scale, outputs=outputs, initial=initial)
        self.transform = Transform(knee, is_nonnegative)

    def settings(self) -> dict[str, Any]:
        return super().settings() | asdict(self.transform)

    def noise(self, outputs: Tensor) -> Tensor:
        if self._has_noise_head:
            return without_single_column(self._halves(outputs)[1])
        return super().noise(outputs)

    def distribution(self, outputs: Tensor) -> dist.Distribution:
        normal = dist.Normal(self.transform.applied(self.mean(outputs)), self.noise(outputs))
        law = dist.TransformedDistribution(normal, [Undoing(self.transform.knee)])
        return law.to_event(len(law.batch_shape) - 1)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return super().score(outputs, targets) + sum_per_example(self.transform.log_slope(targets))


class Poisson(Likelihood):
    """Counts. Each output is the logarithm of a rate."""

    task = "regression"

    def distribution(self, outputs: Tensor) -> dist.Distribution:
        rate = without_single_column(outputs).exp()
        return dist.Poisson(rate).to_event(rate.ndim - 1)
