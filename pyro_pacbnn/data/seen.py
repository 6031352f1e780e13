"""The examples that a network was trained on, and whether another sample holds some of them."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

import scipy
import torch
from torch import Tensor

from pyro_pacbnn.data.examples import Examples, hash_rows, packed, unpacked

# Repeats come in pairs, which the test ignores: honest samples fail it up to 100 times as often.
_LEVEL = 1e-5
_MOST_VISITED = 2**20


@dataclass(frozen=True)
class Seen:
    """Hashes of whole examples, and of their inputs alone, which a change of labels keeps."""

    rows: bytes
    inputs: bytes = b""

    @classmethod
    def of(cls, examples: Examples) -> "Seen":
        hashes = [(hash_rows(x, y), hash_rows(x)) for x, y in examples.batches(512)]
        return cls(*map(b"".join, zip(*hashes, strict=True)))

    def shared_with(self, other: "Seen") -> int:
        """How many of the other's examples are among these, or 0 if chance explains them."""
        for kinds in ((self.rows, other.rows), (self.inputs, other.inputs)):
            ours, theirs = map(unpacked, kinds)
            if all(kinds) and (_is_drawn_on(ours, theirs) or _is_drawn_on(theirs, ours)):
                return int(torch.isin(theirs, ours).sum())
        return 0


def _is_drawn_on(sample: Tensor, other: Tensor) -> bool:
    """A new row is found in a sample about as often as one of its own rows is found in the rest.

    Fisher's exact test asks whether the other's rows are found more often than that. They
    count as no more than the sample's number, since the luck of that one sample decides them all.
    """
    counts = sample.unique(return_counts=True)[1]
    repeats, tried = int(counts[counts > 1].sum()), min(len(sample), len(other))
    found = int(torch.isin(other, sample).sum()) * tried // len(other)
    return found > 0 and (
        scipy.stats.hypergeom.sf(found - 1, len(sample) + tried, found + repeats, tried) < _LEVEL
    )


class Visits:
    """Collects the examples of a training loop that is not ours, from its batches."""

    def __init__(self) -> None:
        self.counts: Counter[tuple[int, int]] = Counter()
        self.last_sum: float | None = None

    def add(self, x: Tensor, y: Tensor) -> None:
        total = float(x.detach().sum() + y.detach().sum())
        # MCMC passes one batch for ever, and augmentation makes new rows for ever.
        if total != self.last_sum and len(self.counts) < _MOST_VISITED:
            hashes = (unpacked(hash_rows(*parts)).tolist() for parts in ((x, y), (x,)))
            self.counts.update(zip(*hashes, strict=True))
        self.last_sum = total

    def seen(self) -> Seen:
        epochs = median(self.counts.values())
        copies = torch.tensor([max(1, round(count / epochs)) for count in self.counts.values()])
        return Seen(*map(packed, torch.tensor([*self.counts]).repeat_interleave(copies, 0).T))
