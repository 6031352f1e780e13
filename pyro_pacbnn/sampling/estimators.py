"""Gradient estimators that give each example of a batch noise of its own.

Both are unbiased for the expected loss. Layers that they do not cover get a shared weight draw.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.nets.stacked import stacked_linear
from pyro_pacbnn.sampling.layers import Kind, Layer, WeightWatch, probe_usage
from pyro_pacbnn.sampling.noise import fill_with_noise

ESTIMATORS = ("auto", "weights", "local", "flipout")


class Estimator(WeightWatch):
    """Runs a network whose watched weights are means, and adds the noise layer by layer.

    `spreads` holds what each estimator needs of a weight: its variance or its perturbation.
    `homes` may offer memory for the gradients of a weight's mean and spread.
    """

    covers: tuple[Kind, ...]

    def __init__(
        self,
        means: Mapping[str, Tensor],
        spreads: Mapping[str, Tensor],
        kinds: Mapping[str, Kind],
        batch: int,
        homes: Mapping[str, tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__({name: means[name] for name in kinds}, kinds, batch)
        self.spreads = spreads
        self.homes = homes


class LocalReparameterisation(Estimator):
    """Draws a layer's outputs, which are Gaussian, in place of its weights.

    That is the same law only where each weight touches an example once. A convolution's outputs
    share their weights, so it is not covered.
    """

    covers = ("dense", "stacked")

    def layer(self, layer: Layer, weight: str | None, bias: str | None) -> Tensor:
        variance = torch.zeros_like(layer.weight) if weight is None else self.spreads[weight]
        bias_variance = None if bias is None else self.spreads[bias]
        inputs = layer.inputs.to(variance.dtype)
        if layer.kind == "stacked":
            assert layer.bias is not None
            bias_variance = torch.zeros_like(layer.bias) if bias is None else bias_variance
            return _LocalStacked.apply(inputs, layer.weight, variance, layer.bias, bias_variance)
        homes = self.homes.get(weight or "", (None, None))
        return _LocalDense.apply(inputs, layer.weight, variance, layer.bias, bias_variance, homes)


class _LocalDense(torch.autograd.Function):
    """x W' + b + sqrt(x^2 V' + v) noise, in far fewer passes than autograd would make."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, variance, bias, bias_variance, ctx.homes = arguments
        squares = x * x
        spread = functional.linear(squares, variance, bias_variance)
        noise = fill_with_noise(x.new_empty(spread.numel())).view_as(spread)
        # The root has no gradient at 0, which an all-zero input would reach.
        slope = noise.mul_((spread + 1e-16).rsqrt_())
        outputs = functional.linear(x, weight, bias).addcmul_(spread, slope)
        saved: tuple[Tensor, ...] = x, squares, weight, variance, slope.mul_(0.5)
        if outputs.dtype != x.dtype:  # Under autocast, which does not reach the backward pass.
            saved = tuple(tensor.to(outputs.dtype) for tensor in saved)
            ctx.homes = (None, None)
        ctx.save_for_backward(*saved)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, squares, weight, variance, slope = ctx.saved_tensors
        by_mean = gradient.to(x.dtype)
        by_spread = gradient * slope
        needs = ctx.needs_input_grad

        def product(left: Tensor, right: Tensor, home: Tensor | None) -> Tensor:
            # Autograd keeps a new view as the gradient, where it would copy `home` itself.
            return torch.mm(left.T, right, out=home).view_as(weight)

        return (
            (by_mean @ weight).addcmul_(by_spread @ variance, x, value=2) if needs[0] else None,
            product(by_mean, x, ctx.homes[0]) if needs[1] else None,
            product(by_spread, squares, ctx.homes[1]) if needs[2] else None,
            by_mean.sum(0) if needs[3] else None,
            by_spread.sum(0) if needs[4] else None,
            None,
        )


class _LocalStacked(torch.autograd.Function):
    """`_LocalDense` for several networks."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, weight, variance, bias, bias_variance = arguments
        squares = x * x
        # Autocast does not reach the backward pass, which therefore gets the model's own type.
        spread = stacked_linear(squares, variance, bias_variance).to(x.dtype)
        outputs = stacked_linear(x, weight, bias).to(x.dtype)
        noise = fill_with_noise(x.new_empty(spread.numel())).view_as(spread)
        slope = noise.mul_((spread + 1e-16).rsqrt_())
        outputs.addcmul_(spread, slope)
        ctx.save_for_backward(x, squares, weight, variance, slope.mul_(0.5))
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, squares, weight, variance, slope = ctx.saved_tensors
        by_mean = gradient.contiguous()
        by_spread = by_mean * slope
        needs = ctx.needs_input_grad
        of_x = None
        if needs[0]:
            stacked = (len(x), -1, x.shape[2])
            of_squares = by_spread.bmm(variance.view(stacked))
            of_x = by_mean.bmm(weight.view(stacked)).addcmul_(of_squares, x, value=2)
        return (
            of_x,
            by_mean.mT.bmm(x).view_as(weight) if needs[1] else None,
            by_spread.mT.bmm(squares).view_as(weight) if needs[2] else None,
            by_mean.sum(1).flatten() if needs[3] else None,
            by_spread.sum(1).flatten() if needs[4] else None,
        )


class Flipout(Estimator):
    """Shares one perturbation, and flips its signs by row and column for each example."""

    covers = ("dense", "tokens", "conv")

    def layer(self, layer: Layer, weight: str | None, bias: str | None) -> Tensor:
        mean = layer.apply(layer.inputs, layer.weight, layer.bias)
        flipped = layer.inputs * self._signs(layer, layer.inputs)
        offsets = torch.zeros_like(layer.weight) if weight is None else self.spreads[weight]
        perturbation = layer.apply(flipped, offsets, None if bias is None else self.spreads[bias])
        return torch.addcmul(mean, perturbation, self._signs(layer, mean))

    def _signs(self, layer: Layer, like: Tensor) -> Tensor:
        """A random sign for each example and each channel of `like`."""
        channels = like.shape[1 if layer.kind == "conv" else -1]
        return layer.per_channel(like.new_empty(self.batch, channels).random_(2).mul_(2).sub_(1))


def plan_estimator(
    bnn: BNN, name: str, x: Tensor
) -> tuple[type[Estimator] | None, dict[str, Kind]]:
    """The estimator, and the weights that it covers. None means plain weight sampling."""
    gaussian = bnn.weight_normals()
    # A layer that runs again in the backward pass would lack its noise there.
    if bnn.recomputes(x) or name == "weights" or not gaussian:
        return None, {}
    estimator = Flipout if name == "flipout" else LocalReparameterisation
    kinds = {
        weight: kind
        for weight, kind in probe_usage(bnn, x).kinds.items()
        if kind in estimator.covers and weight in gaussian
    }
    return (estimator, kinds) if kinds else (None, {})
