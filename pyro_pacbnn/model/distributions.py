"""The scale-mixture distribution, and ways to reshape and move any distribution."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, constraints
from torch.distributions.utils import broadcast_all

from pyro_pacbnn._private_names import without_cached_inverse

Thing = TypeVar("Thing")
_CONTAINERS = (Distribution, Transform, constraints.Constraint)


class NormalScaleMixture(dist.TorchDistribution):
    """pi N(0, scale1^2) + (1 - pi) N(0, scale2^2), each element choosing for itself."""

    arg_constraints: ClassVar = {
        "pi": constraints.unit_interval,
        "scale1": constraints.positive,
        "scale2": constraints.positive,
    }
    support = constraints.real

    def __init__(
        self,
        pi: Tensor | float,
        scale1: Tensor | float,
        scale2: Tensor | float,
        validate_args: bool | None = None,
    ) -> None:
        self.pi, self.scale1, self.scale2 = broadcast_all(pi, scale1, scale2)
        super().__init__(self.pi.shape, validate_args=validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "NormalScaleMixture":
        return NormalScaleMixture(
            self.pi.expand(batch_shape),
            self.scale1.expand(batch_shape),
            self.scale2.expand(batch_shape),
            validate_args=False,
        )

    @property
    def mean(self) -> Tensor:
        return torch.zeros_like(self.pi)

    @property
    def variance(self) -> Tensor:
        return self.pi * self.scale1**2 + (1 - self.pi) * self.scale2**2

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = self.pi.new_empty(self.shape(torch.Size(sample_shape))).normal_()
        return noise * torch.where(torch.rand_like(noise) < self.pi, self.scale1, self.scale2)

    def log_prob(self, value: Tensor) -> Tensor:
        half_square = 0.5 * value.square()
        first = (self.pi / self.scale1).log() - half_square / self.scale1**2
        second = ((1 - self.pi) / self.scale2).log() - half_square / self.scale2**2
        return torch.logaddexp(first, second) - 0.5 * math.log(2 * math.pi)


class _MixtureWithPlainSupport(dist.MixtureSameFamily):
    """Autoguides and NUTS have no bijection for a mixture's own constraint."""

    @property
    def support(self) -> constraints.Constraint:
        return self.component_distribution.support


def is_family(distribution: Distribution, name: str) -> bool:
    """Whether it is torch's or Pyro's class itself: a subclass may have another density."""
    return type(distribution) in (getattr(torch.distributions, name), getattr(dist, name))


def is_gaussian_mixture(distribution: dist.Distribution) -> bool:
    """Whether it is a site's mixture of Gaussians, in which each element chooses for itself."""
    return (
        type(distribution) is _MixtureWithPlainSupport
        and is_family(distribution.mixture_distribution, "Categorical")
        and is_family(distribution.component_distribution, "Normal")
    )


def elementwise(distribution: dist.Distribution) -> dist.Distribution:
    """The distribution under its `to_event` and `expand` wrappers."""
    while is_family(distribution, "Independent") or type(distribution) is ExpandedDistribution:
        distribution = distribution.base_dist
    return distribution


def element_support(distribution: Distribution) -> Any:
    """The values that one element can take, whichever axes count as an event."""
    support: Any = distribution.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def as_one_event(distribution: dist.Distribution) -> dist.Distribution:
    """The same law with no batch axes, so that no one has to write `to_event` or a plate."""
    event_dims = len(distribution.batch_shape) + len(distribution.event_shape)
    while is_family(distribution, "Independent"):
        distribution = distribution.base_dist
    if is_family(distribution, "MixtureSameFamily"):
        distribution = _MixtureWithPlainSupport(
            distribution.mixture_distribution, distribution.component_distribution
        )
    return dist.Independent(distribution, event_dims - len(distribution.event_shape))


def parts_of(thing: object) -> Iterator[Any]:
    """A distribution, transform or constraint, and everything that it holds."""
    waiting = [thing]
    while waiting:
        part = waiting.pop()
        yield part
        if isinstance(part, list | tuple):
            waiting += part[::-1]
        elif not isinstance(part, Tensor) and isinstance(part, _CONTAINERS):
            waiting += reversed(_contents(part).values())


def tensors_in(thing: object) -> Iterator[Tensor]:
    """Each tensor in a distribution, a transform or a list of them, however deep it lies."""
    return (part for part in parts_of(thing) if isinstance(part, Tensor))


def moved(thing: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """A distribution or transform with its tensors moved: they do not follow `.to()`."""

    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    def in_place_already(tensor: Tensor) -> bool:
        return tensor.device == device and (tensor.dtype == dtype or not tensor.is_floating_point())

    return thing if all(map(in_place_already, tensors_in(thing))) else _map_tensors(thing, move)


def copy_of(distribution: Thing) -> Thing:
    """A copy with the same tensors, which does not share what either caches later."""
    return _map_tensors(distribution, lambda tensor: tensor)


def with_parameters_read(distribution: Thing) -> Thing:
    """Some classes keep a parameter as it was passed. This has a view of each in its place."""
    if not any(isinstance(tensor, nn.Parameter) for tensor in tensors_in(distribution)):
        return distribution
    return _map_tensors(distribution, lambda tensor: tensor.view_as(tensor))


def _map_tensors(thing: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(thing, Tensor):
        return function(thing)
    if type(thing) in (list, tuple):
        return type(thing)(_map_tensors(item, function) for item in thing)
    if isinstance(thing, _CONTAINERS) and any(True for _ in tensors_in(thing)):
        mapped = copy.copy(thing)
        for name, value in _contents(thing).items():
            vars(mapped)[name] = _map_tensors(value, function)  # `setattr` may meet a property.
        return mapped
    return thing


def _contents(thing: object) -> dict[str, Any]:
    return without_cached_inverse(thing) if isinstance(thing, Transform) else vars(thing)
