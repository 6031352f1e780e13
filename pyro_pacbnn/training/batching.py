"""Which examples form each batch of an epoch, and which of those are this process's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_pacbnn._processes import Team, process_count
from pyro_pacbnn._random import derive_seed, reseed
from pyro_pacbnn.data.examples import is_dealt_out


@dataclass(frozen=True)
class Portion:
    """This process's part of a batch.

    Attributes:
        size: That of the whole batch.
        share: The weight of this part in the gradient.
        is_counted: Whether its examples enter the history, where others may have the same ones.
    """

    size: int
    share: float = 1.0
    is_counted: bool = True


class Batching:
    """Batch norm cannot train on one example, so a last one joins the batch before it.

    With `weights`, an epoch takes each example about as often as its weight over their mean.

    Attributes:
        steps: The number of batches in an epoch.
    """

    def __init__(
        self,
        examples: int,
        size: int,
        loader: Any,
        trains_batch_norm: bool,
        weights: Tensor | None = None,
    ) -> None:
        self.weights = weights
        self.loader = loader
        self.follows_loader = loader is not None and not is_dealt_out(loader)
        if loader is not None and not self.follows_loader:
            size = loader.batch_size * process_count()
        self.sizes = [min(size, examples - start) for start in range(0, examples, size)]
        if len(self.sizes) > 1 and self.sizes[-1] == 1 and size > 1:
            self.sizes[-2:] = [size + 1]
        self.joins_last = self.follows_loader and trains_batch_norm and _ends_alone(loader)
        self.steps = len(loader) if self.follows_loader else len(self.sizes)
        if self.joins_last:
            self.steps -= 1

    def is_the_loaders(self, team: Team) -> bool:
        """Whether the user's loader can be read just as it is."""
        return self.follows_loader and team.size == 1 and not self.joins_last

    def epoch(self, team: Team, device: torch.device | str) -> list[tuple[Tensor, Portion]]:
        """Positions among the examples, or with a loader in its data set."""
        if self.follows_loader:
            batches = team.by_first(lambda: [*map(torch.as_tensor, self.loader.batch_sampler)])
            if self.joins_last:
                batches[-2:] = [torch.cat(batches[-2:])]
        else:
            order = torch.randperm(sum(self.sizes))
            if self.weights is not None:
                order = _resampled(self.weights)[order]
            batches = [*order.to(device).split(self.sizes)]
        if team.size > 1:  # The order is the same in all processes, and the noise is not.
            reseed(derive_seed(int(torch.randint(2**62, ())), *team.purpose))
        return [_own_part(rows, team) for rows in batches]

    def loaded(self, batches: list[Tensor]) -> Iterator[object]:
        """These batches, read by a loader with the workers and collation of the user's."""
        kept = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "prefetch_factor")
        options = {name: getattr(self.loader, name) for name in kept}
        rows = [batch.tolist() for batch in batches]
        return iter(DataLoader(self.loader.dataset, batch_sampler=rows, **options))


def _resampled(weights: Tensor) -> Tensor:
    """Systematic resampling: each count is its expectation, rounded up or down at random."""
    ends = weights.cumsum(0)
    points = (torch.arange(len(weights)).to(ends) + torch.rand((), dtype=ends.dtype)) / len(weights)
    return torch.searchsorted(ends, points * ends[-1], right=True).clamp_max(len(ends) - 1)


def _own_part(rows: Tensor, team: Team) -> tuple[Tensor, Portion]:
    """Every process takes all of a batch that is too small to give each two examples."""
    if team.size == 1 or len(rows) < 2 * team.size:
        return rows, Portion(len(rows), 1 / team.size, team.is_first)
    own = rows[team.rank :: team.size]
    return own, Portion(len(rows), len(own) / len(rows))


def _ends_alone(loader: Any) -> bool:
    size = loader.batch_size or 1
    return size > 1 and not loader.drop_last and len(loader) > 1 and len(loader.sampler) % size == 1
