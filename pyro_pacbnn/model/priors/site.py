"""What a prior is told about the weight tensor that it models."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import pyro.distributions as dist
import torch
from torch import Tensor


@dataclass(frozen=True)
class Site:
    """One weight tensor of a network, as a prior function sees it.

    Attributes:
        name: The parameter's name, such as `"fc1.weight"`.
        shape: Its shape.
        fan_in: The number of inputs to one of its units. A bias has its weight's.
    """

    name: str
    shape: torch.Size
    fan_in: int
    _centre: Callable[[str, str], Tensor] = field(repr=False)
    _shared: Callable[[str, dist.Distribution], Tensor] = field(repr=False)

    @property
    def init(self) -> Tensor:
        """A fresh initialisation, drawn from the BNN's seed. It has seen no data."""
        return self._centre("init", self.name)

    @property
    def pretrained(self) -> Tensor:
        """The values in the user's network. A certificate lists their use as an assumption."""
        return self._centre("pretrained", self.name)

    def shared(self, name: str, distribution: dist.Distribution) -> Tensor:
        """One latent for the whole network: the first tensor to ask samples it."""
        return self._shared(name, distribution)


# It returns a distribution of the weights, or the weights themselves.
Prior: TypeAlias = Callable[[Site], dist.Distribution | Tensor]
