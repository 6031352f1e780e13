"""What every guide offers: its draws, and its marginals where they are known."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple, TypeAlias

import pyro.distributions as dist
from pyro import poutine
from torch import Tensor, nn

from pyro_pacbnn.model.priors.latents import Latent

Normals: TypeAlias = dict[str, tuple[Tensor, Tensor]]
GuideFactory: TypeAlias = Callable[[Any], Any]


class GaussianPart(NamedTuple):
    """One latent, unconstrained, as loc + scale e + factor @ f, in float64.

    The noise e is each element's own, and f is shared by all latents.
    """

    loc: Tensor
    scale: Tensor
    factor: Tensor

    @property
    def marginal_scale(self) -> Tensor:
        return self.scale.hypot(self.factor.norm(dim=-1)) if self.factor.shape[-1] else self.scale


class Guide(nn.Module):
    """Calling it samples every latent of the prior."""

    latents: Mapping[str, Latent]

    def normals(self) -> Normals | None:
        """(loc, scale) of each latent, unconstrained, if the guide is a factorised Gaussian."""
        raise NotImplementedError

    def gaussian(self) -> dict[str, GaussianPart] | None:
        """The joint law of the unconstrained latents, if it is Gaussian."""
        if (normals := self.normals()) is None:
            return None
        return {
            name: GaussianPart(loc.double(), scale.double(), loc.double().new_empty(*loc.shape, 0))
            for name, (loc, scale) in normals.items()
        }

    def marginals(self) -> dict[str, Any]:
        normals = self.normals()
        assert normals is not None
        return {name: marginal(self.latents[name], *normal) for name, normal in normals.items()}

    def middle(self) -> dict[str, Tensor]:
        """A central value of each latent: the median where it is known."""
        normals = self.normals()
        assert normals is not None
        return {n: self.latents[n].transform(loc)(loc) for n, (loc, _) in normals.items()}

    def take_over(self, smaller: "Guide") -> None:
        """Keep its parameters, grown in place, since an optimiser may hold them already."""
        ours = dict(self.named_parameters())
        for name, old in smaller.named_parameters():
            if name in ours and ours[name].ndim == old.ndim:
                grown, (path, _, leaf) = ours[name].data, name.rpartition(".")
                shared = tuple(map(slice, map(min, old.shape, grown.shape)))
                grown[shared] = old.data[shared]
                old.data, old.grad = grown, None
                self.get_submodule(path)._parameters[leaf] = old

    def trace(self) -> Any:
        """The trace of one draw, hidden from any handler outside."""
        with poutine.block():
            return poutine.trace(self).get_trace()


def __getattr__(name: str) -> Any:
    """Pickles of release 0.1.0 look for these here."""
    homes = {"MeanField": "mean_field", "PyroGuide": "from_pyro", "_StartingModel": "from_pyro"}
    if name not in homes:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.{homes[name]}"), name)


def marginal(latent: Latent, loc: Tensor, scale: Tensor) -> Any:
    if latent.is_real:
        return dist.Normal(loc, scale, validate_args=False)
    if latent.is_positive:
        return dist.LogNormal(loc, scale, validate_args=False)
    normal = dist.Normal(loc, scale, validate_args=False)
    return dist.TransformedDistribution(normal, [latent.transform(loc)])
