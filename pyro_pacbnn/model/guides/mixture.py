"""An even mixture of mean-field posteriors, each of which may sit in another mode."""

import re
from collections.abc import Mapping, Sequence

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_pacbnn.model.guides import Guide
from pyro_pacbnn.model.guides.guide_init import Start
from pyro_pacbnn.model.guides.mean_field import MeanField
from pyro_pacbnn.model.priors.latents import Latent

_DEFAULT_SIZE = 5


def mixture_size(guide: object) -> int | None:
    """The number of components that `"mixture"` or `"mixture:K"` asks for, or else None."""
    if not isinstance(guide, str) or guide.partition(":")[0] != "mixture":
        return None
    if guide == "mixture":
        return _DEFAULT_SIZE
    size = guide.partition(":")[2]
    if not re.fullmatch("[0-9]+", size) or int(size) < 2:
        raise ValueError(f'a mixture has two or more components, as in "mixture:10", not {guide!r}')
    return int(size)


class Mixture(Guide):
    """A draw picks a component k at random, and then draws from its density q_k.

    The trace holds q_k, and not the mixture's density. That is the exact density of the pair (k, z)
    against a prior that picks k evenly too, so every bound and importance weight holds as it is.
    """

    def __init__(self, latents: Mapping[str, Latent], starts: Sequence[Start], like: Tensor):
        super().__init__()
        self.latents = latents
        self.parts = nn.ModuleList(
            MeanField(latents, start, like, f"guide.{index}") for index, start in enumerate(starts)
        )

    def components(self) -> list[Guide]:
        return [part for part in self.parts if isinstance(part, Guide)]

    def normals(self) -> None:
        return None

    def middle(self) -> dict[str, Tensor]:
        """That of the first component. Weights between two modes would make a poor network."""
        return self.components()[0].middle()

    def marginals(self) -> dict[str, dist.Distribution]:
        normals = [part.normals() or {} for part in self.components()]
        marginals = {}
        for name, latent in self.latents.items():
            loc = torch.stack([each[name][0] for each in normals], -1)
            scale = torch.stack([each[name][1] for each in normals], -1)
            even = dist.Categorical(logits=torch.zeros_like(loc))
            family = dist.LogNormal if latent.is_positive else dist.Normal
            mixed = dist.MixtureSameFamily(even, family(loc, scale), validate_args=False)
            if not latent.is_real and not latent.is_positive:
                mixed = dist.TransformedDistribution(mixed, [latent.transform(loc)])
            marginals[name] = mixed
        return marginals

    def forward(self, *_: object, **__: object) -> dict[str, Tensor]:
        return self.parts[int(torch.randint(len(self.parts), (), device="cpu"))]()
