"""What every guide offers: its draws, and its marginals where they are known."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import pyro.distributions as dist
from pyro import poutine
from torch import Tensor, nn

from pyro_pacbnn._private_names import parameter_slots
from pyro_pacbnn.model.priors.latents import Latent

# The location and scale of independent Gaussians, by name.
Normals: TypeAlias = dict[str, tuple[Tensor, Tensor]]
# From a Pyro model to a guide, as an autoguide's class is.
GuideFactory: TypeAlias = Callable[[Callable[..., object]], Callable[..., object]]


class GaussianPart(NamedTuple):
    """One latent, unconstrained, as loc + scale e + factor @ f, in float64.

    The noise e is each element's own, and f is shared by all latents.
    """

    loc: Tensor
    scale: Tensor
    factor: Tensor

    @property
    def marginal_scale(self) -> Tensor:
        """Each element's standard deviation."""
        return self.scale.hypot(self.factor.norm(dim=-1)) if self.factor.shape[-1] else self.scale


class Guide(nn.Module):
    """Calling it samples every latent of the prior."""

    latents: Mapping[str, Latent]

    def normals(self) -> Normals | None:
        """(loc, scale) of each latent, unconstrained, if the guide is a factorised Gaussian."""
        raise NotImplementedError

    def components(self) -> "list[Guide]":
        """The guides that it is an even mixture of."""
        return [self]

    def gaussian(self) -> dict[str, GaussianPart] | None:
        """The joint law of the unconstrained latents, if it is Gaussian."""
        normals = self.normals()
        if normals is None:
            return None
        return {
            name: GaussianPart(loc.double(), scale.double(), loc.double().new_empty(*loc.shape, 0))
            for name, (loc, scale) in normals.items()
        }

    def marginals(self) -> dict[str, dist.Distribution]:
        """The distribution of each latent, element by element."""
        normals = self.normals()
        assert normals is not None
        return {name: marginal(self.latents[name], *normal) for name, normal in normals.items()}

    def middle(self) -> dict[str, Tensor]:
        """A central value of each latent: the median where it is known."""
        normals = self.normals()
        assert normals is not None
        return {name: self.latents[name].transform(loc)(loc) for name, (loc, _) in normals.items()}

    def take_over(self, smaller: "Guide") -> None:
        """Go on with the parameters of a guide for fewer latents.

        They are grown in place, since an optimiser may hold them already.
        """
        ours = dict(self.named_parameters())
        for name, old in smaller.named_parameters():
            if name not in ours or ours[name].ndim != old.ndim:
                continue
            grown = ours[name].data
            shared = tuple(slice(min(sizes)) for sizes in zip(old.shape, grown.shape, strict=True))
            grown[shared] = old.data[shared]
            old.data = grown
            old.grad = None
            path, _, leaf = name.rpartition(".")
            parameter_slots(self.get_submodule(path))[leaf] = old

    def trace(self) -> poutine.Trace:
        """The trace of one draw, hidden from any handler outside."""
        with poutine.block():
            return poutine.trace(self).get_trace()


def marginal(latent: Latent, loc: Tensor, scale: Tensor) -> dist.Distribution:
    """The distribution of a latent that is N(loc, scale^2) in its unconstrained space."""
    if latent.is_real:
        return dist.Normal(loc, scale, validate_args=False)
    if latent.is_positive:
        return dist.LogNormal(loc, scale, validate_args=False)
    normal = dist.Normal(loc, scale, validate_args=False)
    return dist.TransformedDistribution(normal, [latent.transform(loc)])
