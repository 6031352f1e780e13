"""What every likelihood has, and the one that is made from a function."""

from collections.abc import Callable
from typing import Any, ClassVar

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.distributions import elementwise, is_family, tensors_in


class Likelihood(nn.Module):
    """A likelihood with parameters or settings. A subclass need only define `distribution`."""

    task: ClassVar[str]

    def distribution(self, outputs: Tensor) -> dist.Distribution:
        """The distribution of the targets, with the examples along its first axis."""
        raise NotImplementedError(f"{type(self).__name__} must define distribution(outputs)")

    def log_prob(self, outputs: Tensor, y: Tensor) -> Tensor:
        """log p(y | outputs) for each example."""
        return self.score(outputs, self.targets(outputs, y))

    def targets(self, outputs: Tensor, y: Tensor) -> Tensor:
        # `y`, checked and given the shape and dtype that suit one row of `outputs`.
        return y

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # `log_prob` for targets that are already checked.
        distribution = by_example(self.distribution(outputs), len(outputs))
        return distribution.log_prob(as_value_of(distribution, targets))

    def settings(self) -> dict[str, Any]:
        # The arguments that build this likelihood again.
        return {}

    def observe(self, outputs: Tensor, y: Tensor | None) -> None:
        # The Pyro statements that observe `y`, or sample targets if there are none.
        distribution = by_example(self.distribution(outputs), len(outputs))
        value = None
        if y is not None:
            distribution, value = self._observed(distribution, self.targets(outputs, y))
        pyro.sample("obs", distribution, obs=value)
        if y is not None and self._is_reweighted():
            pyro.factor("obs_weight", self.log_prob(outputs, y) - distribution.log_prob(value))

    def _observed(
        self, distribution: dist.Distribution, targets: Tensor
    ) -> tuple[dist.Distribution, Tensor]:
        return distribution, as_value_of(distribution, targets)

    def _is_reweighted(self) -> bool:
        return self.overrides("score") or self.overrides("log_prob")

    def overrides(self, method: str) -> bool:
        # Whether this method is the user's own.
        return not getattr(getattr(self, method), "__module__", "").startswith(f"{__package__}.")

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in self.settings().items())


class FromFunction(Likelihood):
    """A user's function from the outputs to a distribution."""

    def __init__(self, function: Callable[[Tensor], dist.Distribution]) -> None:
        super().__init__()
        self.function = function

    def distribution(self, outputs: Tensor) -> dist.Distribution:
        return self.function(outputs)


class InModel(Likelihood):
    """Stands in where the network's `forward` observes the targets itself."""

    def distribution(self, outputs: Tensor) -> dist.Distribution:
        raise TypeError("this model's likelihood is inside its forward: use predict or bnn.model")


def by_example(distribution: dist.Distribution, count: int) -> dist.Distribution:
    """The same law, with one batch axis over the examples."""
    if not hasattr(distribution, "batch_shape"):
        raise TypeError(
            "a likelihood must return a distribution, as in `lambda outputs: "
            f"dist.Poisson(outputs.exp())`, but returned {type(distribution).__name__}"
        )
    event_dims = len(distribution.event_shape)
    while is_family(distribution, "Independent"):
        distribution = distribution.base_dist
    if count == 1 and distribution.batch_shape[:1] != (1,):  # `squeeze()` took the batch axis too.
        distribution = distribution.expand((1, *distribution.batch_shape))
    if distribution.batch_shape[:1] != (count,):
        raise DataError(
            f"the observed distribution must have a row for each of the {count} examples along its "
            f"first axis, but has shape {[*distribution.batch_shape, *distribution.event_shape]} "
            f"with {event_dims} event axes. Leave minibatches to fit: use no subsample_size"
        )
    return dist.Independent(distribution, len(distribution.batch_shape) - 1)


def as_value_of(distribution: dist.Distribution, targets: Tensor) -> Tensor:
    """The targets in the shape, type and device that this distribution scores."""
    like = next((t for t in tensors_in(distribution) if t.is_floating_point()), targets)
    value = shaped(targets, distribution.event_shape, like).to(like)
    is_label = isinstance(elementwise(distribution), torch.distributions.Categorical)
    return value.long() if is_label else value


def without_single_column(values: Tensor) -> Tensor:
    """Turn [N, 1] into [N], and leave any wider shape as it is."""
    return values.squeeze(-1) if values.ndim > 1 else values


def sum_per_example(values: Tensor) -> Tensor:
    """Sum over all axes but the first."""
    return values.flatten(1).sum(1) if values.ndim > 1 else values


def shaped(y: Tensor, row_shape: torch.Size, outputs: Tensor) -> Tensor:
    """The targets, with each row in `row_shape`.

    [N, 1] and [N] are the same targets. Anything else must match: broadcasting would hide it.
    """
    found = [size for size in y.shape[1:] if size != 1]
    expected = [size for size in row_shape if size != 1]
    if y.ndim == 0 or found != expected:
        raise DataError(
            f"targets of shape {list(y.shape)} do not fit outputs of shape "
            f"{batch_shape_in_words(outputs.shape[1:])}: expected {batch_shape_in_words(row_shape)}"
        )
    return y.reshape(len(y), *row_shape)


def batch_shape_in_words(row_shape: torch.Size) -> str:
    """The shape of any number of such rows, as in "[N, 3]"."""
    return f"[{', '.join(['N', *map(str, row_shape)])}]"
