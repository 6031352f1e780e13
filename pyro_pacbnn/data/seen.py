"""The examples that a network was trained on, and whether another sample holds some of them."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, WeightedRandomSampler

from pyro_pacbnn.data.bundles import MASK, parts_of, token_parts
from pyro_pacbnn.data.examples import Data, Examples, as_stored, hash_rows, packed, unpacked
from pyro_pacbnn.errors import CertificateError

# Repeats come in pairs, which the test ignores: honest samples fail it up to 100 times as often.
_LEVEL = 1e-5
_FEWEST_SINGLE_ROWS = 4
_MOST_VISITED = 2**20
_ROWS_FOR_VARIETY = 256
_INDEPENDENT_COLUMNS = 8
_VOUCH = "load the trained network's state_dict into a newly built one, and use that"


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

    @classmethod
    def of_training(cls, data: Data | None, examples: Examples) -> "Seen":
        """Each row that some epoch on `data` may hold. `examples` are those of one epoch."""
        rows = examples.rows
        if isinstance(data, DataLoader) and examples.flaw and _has_row_numbers(data):
            rows = _rows_within_reach(data)
        return cls.of(replace(examples, rows=rows.unique()))

    def shared_with(self, other: "Seen") -> int:
        """How many of the other's examples are among these, or 0 if chance explains them."""
        for ours, theirs in self.beside(other):
            if _is_same_sample(ours, theirs) or _Overlap.of(ours, theirs).is_unlikely(_LEVEL):
                return int(torch.isin(theirs, ours).sum())
        return 0

    def beside(self, other: "Seen") -> list[tuple[Tensor, Tensor]]:
        """The hashes of both, for each kind that both have."""
        pairs = ((self.rows, other.rows), (self.inputs, other.inputs))
        return [(unpacked(ours), unpacked(theirs)) for ours, theirs in pairs if ours and theirs]


def require_unseen(samples: Sequence[Seen], examples: Examples, held_rows: Tensor) -> None:
    """Refuse held rows that are among `samples`, on which a model is known to be trained."""
    if not samples:
        return
    held_rows = held_rows.sort().values
    held = examples.subset(held_rows)
    known = _known_rows(samples, held)
    orders = [sample.target_order for sample in samples if sample.target_order]
    if orders and target_order(examples) in orders:
        known[:] = True
    if known.any():
        raise CertificateError(
            "the network's pretrained, frozen or fixed values come from one that was fitted on "
            f"these examples: it has seen at least {int(known.sum()):,} of the bound's, first in "
            f"row {int(held_rows[known][0])}, and repeats in the data do not explain that. Certify "
            "on other data, or use fit_prior on a new network. If the two samples really are "
            f"independent, vouch for that: {_VOUCH}"
        )


def require_recognisable(samples: Sequence[Seen]) -> None:
    """Refuse a model whose training rows would not be known again, unless the caller vouches."""
    if any(sample.target_order for sample in samples):
        raise CertificateError(
            "the network's pretrained, frozen or fixed values were fitted on a Dataset that "
            "changes its inputs at random, so nothing shows whether it was fitted on these "
            "examples. Train on the plain Dataset with augment=, or if it has never seen them, "
            f"vouch for that: certify bnn.network() with held_out=True, or {_VOUCH}"
        )


def target_order(examples: Examples) -> bytes:
    """One hash of all the targets, in their order."""
    return hash_rows(_target_hashes(examples)[None])


def _target_hashes(examples: Examples) -> Tensor:
    batches = examples.batches(1 if examples.has_own_collate else 512)
    return unpacked(b"".join(hash_rows(y) for _, y in batches))


def _has_row_numbers(loader: DataLoader[Any]) -> bool:
    return not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler is not None


def _rows_within_reach(loader: DataLoader[Any]) -> Tensor:
    """A sampler may leave rows out of one epoch and pick them in the next."""
    sampler = loader.sampler
    if isinstance(sampler, SubsetRandomSampler):
        return torch.as_tensor(sampler.indices).long()
    if isinstance(sampler, WeightedRandomSampler):
        return sampler.weights.nonzero().flatten()
    if isinstance(sampler, Sequence | np.ndarray):
        return torch.as_tensor(sampler).long()
    return torch.arange(len(loader.dataset))  # type: ignore[arg-type]


def _known_rows(samples: Sequence[Seen], held: Examples) -> Tensor:
    """Which of the held rows were trained on, leaving out those that chance explains."""
    hashes = Seen.of(held)
    known = torch.zeros(len(held), dtype=torch.bool)
    for sample in samples:
        for trained, counted in sample.beside(hashes):
            found = torch.isin(counted, trained)
            if not found.any():
                continue
            if sample.shared_with(hashes) or _cannot_recur(trained, counted, held):
                known |= found
            else:
                known |= found & _in_reused_classes(trained, counted, _target_hashes(held))
    return known


def _in_reused_classes(trained: Tensor, counted: Tensor, labels: Tensor) -> Tensor:
    """A few reused rows vanish in a whole sample, and yet may be all that a rare class has."""
    is_found = torch.isin(counted, trained)
    classes, found = labels[is_found].unique(return_counts=True)
    classes = classes[found >= _FEWEST_SINGLE_ROWS]
    repeats = _repeats(trained)
    reused = torch.zeros_like(is_found)
    for label in classes:
        members = labels == label
        overlap = _Overlap.of(trained, counted[members])
        # Hashes do not tell the class of a trained row, so its size there is estimated, and every
        # repeat is taken to be one of its own.
        size = max(overlap.first_found, len(trained) * overlap.second_size // len(counted))
        overlap = replace(overlap, first_size=size, first_repeats=min(repeats, size))
        if overlap.is_unlikely(_LEVEL / len(classes)):
            reused |= members
    return reused


def _cannot_recur(trained: Tensor, counted: Tensor, held: Examples) -> bool:
    """Whether neither sample repeats a row, and the values are too varied to meet by chance."""
    if _repeats(trained) or _repeats(counted) or len(held) < 2:
        return False
    x, _ = held.take(slice(_ROWS_FOR_VARIETY))
    columns = as_stored(x).T
    pairs = math.comb(len(x), 2)
    # The chance that two rows agree in a column, for each of the most varied columns. Those of a
    # wide table or an image move together, so no more than a few count as independent.
    step = math.ceil(len(columns) / _ROWS_FOR_VARIETY)
    counts = (np.unique(column, return_counts=True)[1] for column in columns[::step])
    agreements = [min(1, (1 + scipy.special.comb(count, 2).sum()) / pairs) for count in counts]
    chance = math.prod(sorted(agreements)[:_INDEPENDENT_COLUMNS])
    return chance * len(trained) * len(counted) < _LEVEL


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


def _repeats(hashes: Tensor) -> int:
    """How many of the rows have an equal one among the others."""
    counts = hashes.unique(return_counts=True)[1]
    return int(counts[counts > 1].sum())


@dataclass(frozen=True)
class _Overlap:
    """For each of two samples: its rows, those that repeat in it, and those found in the other."""

    first_size: int
    first_repeats: int
    first_found: int
    second_size: int
    second_repeats: int
    second_found: int

    @classmethod
    def of(cls, first: Tensor, second: Tensor) -> "_Overlap":
        return cls(
            len(first),
            _repeats(first),
            int(torch.isin(first, second).sum()),
            len(second),
            _repeats(second),
            int(torch.isin(second, first).sum()),
        )

    def is_unlikely(self, level: float) -> bool:
        """Whether either sample holds more of the other's rows than independent ones would."""
        chances = (
            _chance(self.first_size, self.first_repeats, self.second_size, self.second_found),
            _chance(self.second_size, self.second_repeats, self.first_size, self.first_found),
        )
        return min(chances) < level


def _chance(size: int, repeats: int, other_size: int, found: int) -> float:
    """A new row is found in a sample about as often as one of its own rows is found in the rest.

    Fisher's exact test asks whether the other's rows are found more often than that. They
    count as no more than the sample's number, since the luck of that one sample decides them all.
    """
    tried = min(size, other_size)
    found = found * tried // other_size
    if not found:
        return 1.0
    return float(scipy.stats.hypergeom.sf(found - 1, size + tried, found + repeats, tried))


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
