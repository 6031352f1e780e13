"""The examples that a network was trained on, and whether another sample holds some of them."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

import numpy as np
import scipy
import torch
from torch import Tensor

from pyro_pacbnn.data.bundles import MASK, parts_of, token_parts
from pyro_pacbnn.data.examples import Examples, as_stored, hash_rows, packed, unpacked

# Repeats come in pairs, which the test ignores: honest samples fail it up to 100 times as often.
_LEVEL = 1e-5
_FEWEST_SINGLE_ROWS = 4
_MOST_VISITED = 2**20


@dataclass(frozen=True)
class Seen:
    """Hashes of whole examples, and of their inputs alone, which a change of labels keeps.

    Attributes:
        target_order: For a source that augments at random, whose inputs never recur: a hash of all
            its targets in their order.
    """

    rows: bytes
    inputs: bytes = b""
    target_order: bytes = b""

    @classmethod
    def of(cls, examples: Examples) -> "Seen":
        """The hashes of these examples."""
        if examples.keys is not None:
            return cls(packed(examples.keys[examples.rows]))
        batches = examples.batches(1 if examples.has_own_collate else 512)
        hashes = [_hashes(x, y) for x, y in batches]
        rows = b"".join(of_rows for of_rows, _ in hashes)
        inputs = b"".join(of_inputs for _, of_inputs in hashes)
        # Two readings of the same rows differ if the source augments them at random.
        first = hash_rows(examples.take(slice(32))[0])
        again = hash_rows(examples.take(slice(32))[0])
        return cls(rows, inputs, b"" if first == again else target_order(examples))

    def shared_with(self, other: "Seen") -> int:
        """How many of the other's examples are among these, or 0 if chance explains them."""
        for our_bytes, their_bytes in ((self.rows, other.rows), (self.inputs, other.inputs)):
            if not (our_bytes and their_bytes):
                continue
            ours = unpacked(our_bytes)
            theirs = unpacked(their_bytes)
            if (
                _is_same_sample(ours, theirs)
                or _is_drawn_on(ours, theirs)
                or _is_drawn_on(theirs, ours)
            ):
                return int(torch.isin(theirs, ours).sum())
        return 0


def target_order(examples: Examples) -> bytes:
    """One hash of all the targets, in their order."""
    hashes = b"".join(hash_rows(y) for _, y in examples.batches(512))
    return hash_rows(unpacked(hashes)[None])


def _hashes(x: Tensor, y: Tensor) -> tuple[bytes, bytes]:
    """The hashes of the examples, and those of their inputs alone.

    The second leave out what padding adds: masked tokens, and zeros at the end.
    """
    tokens = token_parts(x)

    def unmasked(part: Tensor) -> Iterable[np.ndarray]:
        if not any(part is other for other in tokens.values()):
            return as_stored(part)
        return map(np.extract, as_stored(tokens[MASK]), as_stored(part))

    rows = zip(*map(unmasked, parts_of(x)), strict=True)
    inputs = (b"".join(part.tobytes().rstrip(b"\0") for part in row) for row in rows)
    return hash_rows(x, y), b"".join(hashlib.sha256(row).digest()[:8] for row in inputs)


def _is_same_sample(first: Tensor, second: Tensor) -> bool:
    """Whether both hold the same rows. With a few that do not repeat, that is no chance."""
    single_rows = int((first.unique(return_counts=True)[1] == 1).sum())
    return single_rows >= _FEWEST_SINGLE_ROWS and torch.equal(first.sort()[0], second.sort()[0])


def _is_drawn_on(sample: Tensor, other: Tensor) -> bool:
    """A new row is found in a sample about as often as one of its own rows is found in the rest.

    Fisher's exact test asks whether the other's rows are found more often than that. They
    count as no more than the sample's number, since the luck of that one sample decides them all.
    """
    counts = sample.unique(return_counts=True)[1]
    repeats = int(counts[counts > 1].sum())
    tried = min(len(sample), len(other))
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
        """Count the examples of one batch."""
        total = float(sum(part.detach().sum() for part in (*parts_of(x), y)))
        # MCMC passes one batch for ever, and augmentation makes new rows for ever.
        if total != self.last_sum and len(self.counts) < _MOST_VISITED:
            hashes = (unpacked(part).tolist() for part in _hashes(x, y))
            self.counts.update(zip(*hashes, strict=True))
        self.last_sum = total

    def seen(self) -> Seen:
        """The examples, each as often as one epoch holds it."""
        epochs = median(self.counts.values())
        copies = torch.tensor([max(1, round(count / epochs)) for count in self.counts.values()])
        rows, inputs = torch.tensor(list(self.counts)).repeat_interleave(copies, 0).T
        return Seen(packed(rows), packed(inputs))
