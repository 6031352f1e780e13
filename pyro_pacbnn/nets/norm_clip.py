"""A layer that limits the norm of its inputs."""

import torch
from torch import Tensor, nn

from pyro_pacbnn._checks import require_positive


class NormClip(nn.Module):
    """Shrinks each example whose Euclidean norm exceeds `radius` to that norm.

    As a layer, it holds for every future input too. `certify_logistic` needs it before the last
    layer. Fix the radius without looking at the bound's examples.
    """

    radius: Tensor

    def __init__(self, radius: float) -> None:
        super().__init__()
        require_positive("radius", radius)
        self.register_buffer("radius", torch.tensor(float(radius)))

    def forward(self, x: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(x.reshape(len(x), -1), dim=1)
        return x * (self.radius / norms.maximum(self.radius)).view(-1, *(1,) * (x.ndim - 1))

    def extra_repr(self) -> str:
        return f"radius={float(self.radius):g}"
