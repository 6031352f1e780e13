"""A factorised Gaussian guide as flat vectors, whichever way it keeps its parameters."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from pyro.distributions import constraints
from pyro.infer.autoguide import AutoNormal
from torch import Tensor

from pyro_pacbnn._private_names import unconstrained_name
from pyro_pacbnn.errors import TrainingError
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
    """Our own guide, whose parameters are flat vectors already."""

    def __init__(self, guide: MeanField) -> None:
        self.guide = guide
        self.flats = Flats.around(guide.loc.data)

    def read_means(self) -> None:
        """They share the guide's memory."""

    def read_scales(self) -> None:
        _exp(self.guide.log_scale, out=self.flats.scale)

    def log_scales(self) -> Tensor:
        return self.guide.log_scale.data

    def ceiling(self, name: str, scale: float) -> tuple[Tensor, float]:
        """The parameters of one latent's scales, and their value at this scale."""
        return self.guide.unflatten(self.guide.log_scale.data)[name], math.log(scale)

    def write_gradients(self, to_scales: bool) -> None:
        self.guide.loc.grad = self.flats.loc_grad
        if to_scales:
            self.guide.log_scale.grad = self.flats.log_scale_grad


class FlatAutoNormal:
    """Its scales are the softplus of its parameters."""

    def __init__(self, guide: Guide) -> None:
        inner: AutoNormal = guide.inner
        self.names = list(guide.latents)
        self.locs = [inner.locs.get_parameter(unconstrained_name(n)) for n in guide.latents]
        self.frees = [inner.scales.get_parameter(unconstrained_name(n)) for n in guide.latents]
        self.flats = Flats.around(torch.cat([loc.data.flatten() for loc in self.locs]))
        self.free, self.growth, self.sum = (torch.empty_like(self.flats.loc) for _ in range(3))
        self.sizes = [loc.numel() for loc in self.locs]

    def read_means(self) -> None:
        torch.cat([loc.flatten() for loc in self.locs], out=self.flats.loc)

    def read_scales(self) -> None:
        torch.cat([free.flatten() for free in self.frees], out=self.free)
        _exp(torch.clamp_max(self.free, 40, out=self.growth), out=self.growth)
        # log(s) less what rounding added to s = 1 + e. `log1p` takes up to six times as long.
        scale = torch.log(torch.add(self.growth, 1, out=self.sum), out=self.flats.scale)
        scale.clamp_min_(self.free)
        rounding = torch.sub(self.sum, 1, out=self.free).sub_(self.growth)
        scale.addcdiv_(rounding, self.sum, value=-1)

    def log_scales(self) -> Tensor:
        return self.flats.scale.log()

    def ceiling(self, name: str, scale: float) -> tuple[Tensor, float]:
        return self.frees[self.names.index(name)].data, math.log(math.expm1(scale))

    def write_gradients(self, to_scales: bool) -> None:
        flats = self.flats
        self._deal_out(flats.loc_grad, self.locs)
        if to_scales:
            # With e = exp(u), the derivative of log softplus(u) is e / ((1 + e) softplus(u)).
            below = self.sum.mul_(flats.scale)
            self._deal_out(flats.log_scale_grad.mul_(self.growth).div_(below), self.frees)

    def _deal_out(self, gradient: Tensor, parameters: Sequence[Tensor]) -> None:
        for parameter, part in zip(parameters, gradient.split(self.sizes), strict=True):
            parameter.grad = part.view_as(parameter)


class FlatFactorised:
    """Any other factorised guide. Autograd carries the gradients back to its own parameters."""

    def __init__(self, guide: Guide) -> None:
        self.guide = guide
        self.parameters = [p for p in guide.parameters() if p.requires_grad]
        self.flats = Flats.around(self._vectors()[0].detach().clone())

    @torch.enable_grad()
    def _vectors(self) -> tuple[Tensor, Tensor]:
        normals = self.guide.normals()
        if normals is None:
            raise TrainingError("the guide stopped being independent Gaussians as it trained")
        locs, scales = zip(*normals.values(), strict=True)
        return _joined(locs), _joined(scales).log()

    def read_means(self) -> None:
        self.loc, self.log_scale = self._vectors()
        self.flats.loc.copy_(self.loc)

    def read_scales(self) -> None:
        _exp(self.log_scale, out=self.flats.scale)

    def log_scales(self) -> Tensor:
        return self.log_scale.detach()

    def write_gradients(self, to_scales: bool) -> None:
        assert to_scales, "one parameter may set both means and scales"
        for parameter in self.parameters:
            parameter.grad = None
        pairs = ((self.loc, self.flats.loc_grad), (self.log_scale, self.flats.log_scale_grad))
        live = [pair for pair in pairs if pair[0].requires_grad]  # A guide may fix its scales.
        if live:
            vectors, gradients = zip(*live, strict=True)
            torch.autograd.backward(vectors, gradients)


def _joined(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])


def _exp(values: Tensor, out: Tensor) -> None:
    """`exp2` is several times faster than `exp` on some processors."""
    torch.mul(values, math.log2(math.e), out=out).exp2_()


FlatGuide = FlatMeanField | FlatAutoNormal | FlatFactorised


def flatten(guide: Guide) -> FlatGuide | None:
    """The guide as flat vectors, or None if it is not a factorised Gaussian."""
    if type(guide) is MeanField:
        return FlatMeanField(guide)
    inner: AutoNormal = guide.inner
    if type(inner) is AutoNormal and inner.scale_constraint is constraints.softplus_positive:
        return FlatAutoNormal(guide)
    return None if guide.normals() is None else FlatFactorised(guide)
