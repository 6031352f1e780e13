"""A Gaussian over one linear layer, whose principal axes are products of two rotations."""

import math
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoContinuous
from torch import Tensor, nn
from torch.distributions import constraints


class KroneckerNormal(dist.TorchDistribution):
    """[W | b] = mean + U (scale * noise) V' for orthogonal U and V, flattened as W and then b.

    The flat vector is rolled by `shift`, which puts b first where the layer lists it first.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self, loc: Tensor, scale: Tensor, left: Tensor, right: Tensor, inputs: int, shift: int = 0
    ):
        self.loc, self.scale, self.left, self.right, self.inputs = loc, scale, left, right, inputs
        self.shift = shift
        super().__init__(torch.Size(), loc.shape, validate_args=False)

    def _flat(self, matrix: Tensor) -> Tensor:
        parts = matrix[..., : self.inputs], matrix[..., self.inputs :]
        return torch.cat([part.flatten(-2) for part in parts], -1).roll(self.shift, -1)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self._flat(self.left.square() @ self.scale.square() @ self.right.square().T)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        noise = self.loc.new_empty(*sample_shape, *self.scale.shape).normal_()
        return self.loc + self._flat(self.left @ (self.scale * noise) @ self.right.T)

    def log_prob(self, value: Tensor) -> Tensor:
        outputs, offset = len(self.left), (value - self.loc).roll(-self.shift, -1)
        parts = offset.tensor_split([outputs * self.inputs], -1)
        matrix = torch.cat([p.unflatten(-1, (outputs, p.shape[-1] // outputs)) for p in parts], -1)
        noise = self.left.T @ matrix @ self.right / self.scale
        return -(0.5 * (noise.square() + math.log(2 * math.pi)) + self.scale.log()).sum((-2, -1))


class AutoKronecker(AutoContinuous):
    """For a model whose latents are a weight matrix and, if it has one, its bias."""

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        shapes = [*self._unconstrained_shapes.values()]
        self.outputs, self.inputs = max(shapes, key=len)
        self.shift = self.outputs if len(shapes[0]) == 1 else 0
        loc, columns = self._init_loc(), self.latent_dim // self.outputs
        self.loc = nn.Parameter(loc)
        self.log_scale = nn.Parameter(loc.new_full((self.outputs, columns), math.log(0.01)))
        self.register_buffer("left", torch.eye(self.outputs).to(loc))
        self.register_buffer("right", torch.eye(columns).to(loc))

    def get_posterior(self, *_: Any, **__: Any) -> KroneckerNormal:
        return KroneckerNormal(
            self.loc, self.log_scale.exp(), self.left, self.right, self.inputs, self.shift
        )

    def _loc_scale(self, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.loc, self.get_posterior().stddev
