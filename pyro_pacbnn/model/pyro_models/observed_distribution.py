"""What a distribution over the targets predicts, and which targets it allows."""

from contextlib import suppress

import pyro.distributions as dist
import torch
from torch import Tensor, distributions

from pyro_pacbnn._random import seeded
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.distributions import elementwise, tensors_in
from pyro_pacbnn.model.likelihoods.base import as_value_of

_POINTS_FOR_A_MEAN = 256


def core_of(distribution: dist.Distribution) -> dist.Distribution:
    """The distribution under its masks and its `to_event` and `expand` wrappers."""
    core = elementwise(distribution)
    while isinstance(core, dist.MaskedDistribution):
        core = elementwise(core.base_dist)
    return core


def predicted(distribution: dist.Distribution) -> Tensor:
    """The logits over classes; or else the mean, and where there may be none, the centre."""
    core = core_of(distribution)
    shape = distribution.shape()
    if isinstance(core, distributions.Categorical):
        return core.logits.expand(*shape, -1)
    if isinstance(core, distributions.Bernoulli):
        return core.logits.expand(shape)
    if isinstance(core, distributions.StudentT | distributions.Cauchy):
        return core.loc.expand(shape)
    with suppress(NotImplementedError):
        return distribution.mean
    with suppress(NotImplementedError):
        levels = (torch.arange(_POINTS_FOR_A_MEAN) + 0.5) / _POINTS_FOR_A_MEAN
        levels = levels.to(next(tensors_in(core))).view(-1, *(1,) * len(shape))
        return core.icdf(levels.expand(-1, *shape)).mean(0)
    with seeded(0, "mean"):
        return distribution.sample((_POINTS_FOR_A_MEAN,)).mean(0)


def require_in_support(distribution: dist.Distribution, y: Tensor) -> None:
    """Refuse a target that no distribution of this class can give."""
    core = core_of(distribution)
    support = type(core).support  # That of the class, which is the same for every example.
    is_fixed = isinstance(support, distributions.constraints.Constraint)
    if is_fixed and not distributions.constraints.is_dependent(support):
        values = as_value_of(distribution, y)
        inside = support.check(values)
        if not inside.all():
            raise DataError(
                f"the target {values[~inside].flatten()[0]:g} is not a value that a "
                f"{type(core).__name__} distribution can take"
            )
