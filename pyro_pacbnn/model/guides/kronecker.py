"""A Gaussian over one linear layer, whose principal axes are products of two rotations."""

import math
from collections.abc import Sequence
from typing import ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import constraints

from pyro_pacbnn._private_names import FlatAutoGuide


class KroneckerNormal(dist.TorchDistribution):
    """[W | b] = mean + U (scale * noise) V' for orthogonal U and V, flattened as W and then b.

    The flat vector is rolled by `shift`, which puts b first where the layer lists it first.
    U is `left`, V is `right`, and W has `inputs` columns.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self, loc: Tensor, scale: Tensor, left: Tensor, right: Tensor, inputs: int, shift: int = 0
    ) -> None:
        self.loc = loc
        self.scale = scale
        self.left = left
        self.right = right
        self.inputs = inputs
        self.shift = shift
        super().__init__(torch.Size(), loc.shape, validate_args=False)

    def _flat(self, matrix: Tensor) -> Tensor:
        weight = matrix[..., : self.inputs].flatten(-2)
        bias = matrix[..., self.inputs :].flatten(-2)
        return torch.cat([weight, bias], -1).roll(self.shift, -1)

    def _matrix(self, flat: Tensor) -> Tensor:
        outputs = len(self.left)
        parts = flat.roll(-self.shift, -1).tensor_split([outputs * self.inputs], -1)
        return torch.cat(
            [part.unflatten(-1, (outputs, part.shape[-1] // outputs)) for part in parts], -1
        )

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self._flat(self.left.square() @ self.scale.square() @ self.right.square().T)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self.loc.new_empty(*sample_shape, *self.scale.shape).normal_()
        return self.loc + self._flat(self.left @ (self.scale * noise) @ self.right.T)

    def log_prob(self, value: Tensor) -> Tensor:
        noise = self.left.T @ self._matrix(value - self.loc) @ self.right / self.scale
        return -(0.5 * (noise.square() + math.log(2 * math.pi)) + self.scale.log()).sum((-2, -1))


class AutoKronecker(FlatAutoGuide):
    """The guide of a model whose latents are a weight matrix and, if it has one, its bias."""

    def set_up(self, shapes: list[torch.Size], start: Tensor) -> None:
        self.outputs, self.inputs = max(shapes, key=len)
        is_bias_first = len(shapes[0]) == 1
        self.shift = self.outputs if is_bias_first else 0
        columns = self.latent_dim // self.outputs
        self.loc = nn.Parameter(start)
        self.log_scale = nn.Parameter(start.new_full((self.outputs, columns), math.log(0.01)))
        self.register_buffer("left", torch.eye(self.outputs).to(start))
        self.register_buffer("right", torch.eye(columns).to(start))

    def get_posterior(self, *_: object, **__: object) -> KroneckerNormal:
        return KroneckerNormal(
            self.loc, self.log_scale.exp(), self.left, self.right, self.inputs, self.shift
        )
