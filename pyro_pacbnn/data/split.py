"""The split between the prior's examples and the bound's, and how it is recognised later."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn._random import generator
from pyro_pacbnn.data.examples import unpacked
from pyro_pacbnn.data.subjects import Subjects
from pyro_pacbnn.errors import DataError


@dataclass(frozen=True)
class SplitRecord:
    """Hashes of the examples that a prior has seen, and of those that a bound may count.

    They are bytes, so that nothing can edit them. If the split went by subject, `tagged` has a
    hash of each of those rows with its subject, the prior's first.
    """

    prior: bytes
    bound: bytes
    tagged: bytes = b""

    @property
    def n(self) -> int:
        return len(self.bound) // 8

    def held_back(self, hashes: Tensor) -> tuple[Tensor, str | None]:
        """Where the bound's examples are among `hashes`, and a sentence if some are missing."""
        rows, missing = locate(unpacked(self.bound), hashes)
        lack = f"{missing} of the {self.n} examples that fit_prior held back are not in this data"
        return rows, lack if missing else None


def split_indices(n: int, fraction: float, seed: int, groups: Any = None) -> tuple[Tensor, Tensor]:
    """The prior's rows and the bound's, by a uniform permutation that ignores their content.

    It is the split that `fit_prior` makes of `n` examples with that `fraction` and `seed`. Fit
    any preprocessing on the first part alone, and keep the rows in their order. With `groups`, the
    subject of each row, it is the subjects that are permuted and cut.
    """
    if not 0 < fraction < 1:
        raise ValueError(f"fraction must lie strictly between 0 and 1, not {fraction}")
    if groups is not None:
        subjects = Subjects.of(groups, n)
        if not 0 < round(len(subjects) * fraction) < len(subjects):
            raise DataError(
                f"too few subjects: a share of {fraction} of {len(subjects)} leaves one part empty"
            )
        is_first = torch.isin(subjects.codes, split_indices(len(subjects), fraction, seed)[0])
        order = torch.randperm(n, generator=generator(seed, "rows of a split"))
        return order[is_first[order]], order[~is_first[order]]
    prior_size = round(n * fraction)
    if not 0 < prior_size < n:
        raise DataError(f"too few rows: a share of {fraction} of {n} leaves one part empty")
    order = torch.randperm(n, generator=generator(seed, "split"))
    return order[:prior_size], order[prior_size:]


def locate(wanted: Tensor, hashes: Tensor) -> tuple[Tensor, int]:
    """Find the multiset `wanted` in `hashes`: the positions found, and how many are missing.

    A hash wanted twice is found at two positions, since true repeats are part of a sample.
    """
    wanted = wanted.sort().values
    available, positions = hashes.sort(stable=True)
    repeat_number = torch.arange(len(wanted)) - torch.searchsorted(wanted, wanted)
    slots = torch.searchsorted(available, wanted) + repeat_number
    found = slots < torch.searchsorted(available, wanted, right=True)
    return positions[slots[found]], int((~found).sum())
