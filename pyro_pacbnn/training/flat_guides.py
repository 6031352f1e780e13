"""A factorised Gaussian guide as flat vectors, whichever way it keeps its parameters."""

from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoNormal
from torch import Tensor
from torch.nn import functional

from pyro_pacbnn.model.guides import Guide
from pyro_pacbnn.model.guides.mean_field import MeanField


@dataclass(frozen=True)
class Flats:
    """The vectors of one step, where weights = loc + offset and offset = scale x noise."""

    loc: Tensor
    scale: Tensor
    offset: Tensor
    weights: Tensor
    loc_grad: Tensor
    log_scale_grad: Tensor

    @classmethod
    def around(cls, loc: Tensor) -> "Flats":
        return cls(loc, *(torch.zeros_like(loc) for _ in range(5)))

    def span(self, start: int, stop: int) -> "Flats":
        return Flats(*(vector[start:stop] for vector in vars(self).values()))

    def view(self, shape: torch.Size) -> "Flats":
        return Flats(*(vector.view(shape) for vector in vars(self).values()))


class FlatMeanField:
    def __init__(self, guide: MeanField) -> None:
        self.guide, self.flats = guide, Flats.around(guide.loc.data)

    def read(self) -> None:
        torch.exp(self.guide.log_scale, out=self.flats.scale)

    def write_gradients(self) -> None:
        self.guide.loc.grad = self.flats.loc_grad
        self.guide.log_scale.grad = self.flats.log_scale_grad


class FlatAutoNormal:
    """Its scales are the softplus of its parameters."""

    def __init__(self, guide: Guide) -> None:
        inner: AutoNormal = guide.inner
        self.locs = [inner.locs.get_parameter(f"{n}_unconstrained") for n in guide.latents]
        self.frees = [inner.scales.get_parameter(f"{n}_unconstrained") for n in guide.latents]
        self.flats = Flats.around(torch.cat([loc.data.flatten() for loc in self.locs]))
        self.slope = torch.empty_like(self.flats.loc)
        self.sizes = [loc.numel() for loc in self.locs]

    def read(self) -> None:
        torch.cat([loc.flatten() for loc in self.locs], out=self.flats.loc)
        torch.cat([free.flatten() for free in self.frees], out=self.slope)
        functional.softplus(self.slope, out=self.flats.scale)  # type: ignore[call-arg]

    def write_gradients(self) -> None:
        flats = self.flats
        free_grad = self.slope.sigmoid_().div_(flats.scale).mul_(flats.log_scale_grad)
        for parameters, flat in ((self.locs, flats.loc_grad), (self.frees, free_grad)):
            for parameter, part in zip(parameters, flat.split(self.sizes), strict=True):
                parameter.grad = part.view_as(parameter)


FlatGuide = FlatMeanField | FlatAutoNormal


def flatten(guide: Guide) -> FlatGuide | None:
    inner: Any = getattr(guide, "inner", None)
    if type(inner) is AutoNormal and inner.scale_constraint is constraints.softplus_positive:
        return FlatAutoNormal(guide)
    return FlatMeanField(guide) if type(guide) is MeanField else None
