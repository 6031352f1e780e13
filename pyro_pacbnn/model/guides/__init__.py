"""What every guide offers: its draws, and its marginals where they are known."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import pyro.distributions as dist
from pyro import poutine
from torch import Tensor, nn

from pyro_pacbnn._random import seeded as seeded
from pyro_pacbnn.model.distributions import as_one_event as as_one_event
from pyro_pacbnn.model.isolation import ParamShelf as ParamShelf
from pyro_pacbnn.model.isolation import announce_param as announce_param
from pyro_pacbnn.model.isolation import module_local_params as module_local_params
from pyro_pacbnn.model.latents import Latent
from pyro_pacbnn.model.latents import latent_sites as latent_sites
from pyro_pacbnn.model.program import PriorProgram as PriorProgram
from pyro_pacbnn.model.program import Supply as Supply
from pyro_pacbnn.model.start import Start as Start

Normals: TypeAlias = dict[str, tuple[Tensor, Tensor]]
GuideFactory: TypeAlias = Callable[[Any], Any]


class Guide(nn.Module):
    """Calling it samples every latent of the prior."""

    latents: Mapping[str, Latent]

    def normals(self) -> Normals | None:
        """(loc, scale) of each latent, unconstrained, if the guide is a factorised Gaussian."""
        raise NotImplementedError

    def marginals(self) -> dict[str, Any]:
        normals = self.normals()
        assert normals is not None
        return {name: marginal(self.latents[name], *normal) for name, normal in normals.items()}

    def middle(self) -> dict[str, Tensor]:
        """A central value of each latent: the median where it is known."""
        normals = self.normals()
        assert normals is not None
        return {n: self.latents[n].transform(loc)(loc) for n, (loc, _) in normals.items()}

    def trace(self) -> Any:
        """The trace of one draw, hidden from any handler outside."""
        with poutine.block():
            return poutine.trace(self).get_trace()


def marginal(latent: Latent, loc: Tensor, scale: Tensor) -> Any:
    if latent.is_real:
        return dist.Normal(loc, scale, validate_args=False)
    if latent.is_positive:
        return dist.LogNormal(loc, scale, validate_args=False)
    normal = dist.Normal(loc, scale, validate_args=False)
    return dist.TransformedDistribution(normal, [latent.transform(loc)])
