"""The default guide."""

from collections.abc import Mapping

import pyro
import torch
from torch import Tensor, nn

from pyro_pacbnn.model.distributions import as_one_event
from pyro_pacbnn.model.guides import Guide, Normals, marginal
from pyro_pacbnn.model.guides.guide_init import Start
from pyro_pacbnn.model.local_params import announce_param
from pyro_pacbnn.model.priors.latents import Latent


class MeanField(Guide):
    """Independent Gaussians on the unconstrained latents, held in two flat vectors."""

    def __init__(
        self, latents: Mapping[str, Latent], start: Start, like: Tensor, name: str = "guide"
    ) -> None:
        super().__init__()
        self.name = name
        self.latents = latents
        self.sizes = [latent.free_shape.numel() for latent in latents.values()]
        self.loc = nn.Parameter(like.new_empty(sum(self.sizes)))
        self.log_scale = nn.Parameter(like.new_empty(sum(self.sizes)))
        locs = self.unflatten(self.loc.data)
        log_scales = self.unflatten(self.log_scale.data)
        for name, latent in latents.items():
            locs[name].copy_(latent.transform(like).inv(start.values[name]))
            log_scales[name].copy_(torch.as_tensor(start.scales[name], dtype=torch.float64).log())

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a flat vector, one for each latent."""
        parts = flat.split(self.sizes) if self.sizes else ()
        return {
            name: part.view(latent.free_shape)
            for (name, latent), part in zip(self.latents.items(), parts, strict=True)
        }

    def normals(self) -> Normals:
        return self._normals(self.loc, self.log_scale)

    def _normals(self, loc: Tensor, log_scale: Tensor) -> Normals:
        scales = self.unflatten(log_scale.exp())
        return {name: (part, scales[name]) for name, part in self.unflatten(loc).items()}

    def forward(self, *_: object, **__: object) -> dict[str, Tensor]:
        loc = announce_param(f"{self.name}.loc", self.loc)
        log_scale = announce_param(f"{self.name}.log_scale", self.log_scale)
        return {
            name: pyro.sample(name, as_one_event(marginal(self.latents[name], *normal)))
            for name, normal in self._normals(loc, log_scale).items()
        }
