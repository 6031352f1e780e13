"""One indexed view of the kinds of data that users pass: arrays, a Dataset or a DataLoader."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    default_collate,
)

from pyro_pacbnn._processes import process_count
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.batches import Batch, as_batch
from pyro_pacbnn.data.bundles import Bundle, parts_of
from pyro_pacbnn.errors import DataError


@dataclass(frozen=True, eq=False)
class Examples:
    """Labelled examples, read on demand, so that a large Dataset is never held in memory.

    Attributes:
        read: Fetches rows of the source.
        rows: The source's rows that these examples are.
        source: The tensors, if the source is in memory and so reads the same every time.
        flaw: Why the source is not one copy of each example, if it is not.
        has_own_collate: Whether the user's code joins examples, so that a batch may change them.
        keys: A hash for each row of the source, where its inputs were computed and so differ in
            their last digits between processors. It stands for the row in place of its values.
        weights: How much each row of the source weighs in training. No bound reads them.
    """

    read: Callable[[Tensor], Batch]
    rows: Tensor
    source: Batch | None
    flaw: str | None = None
    has_own_collate: bool = False
    keys: Tensor | None = None
    weights: Tensor | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def in_memory(self) -> bool:
        return self.source is not None

    @property
    def row_weights(self) -> Tensor | None:
        """One for each of these examples. There are none where all would be zero."""
        if self.weights is None or not self.weights[self.rows].any():
            return None
        return self.weights[self.rows]

    def tensors(self) -> Batch:
        """All the examples at once, without a copy where they are the whole source."""
        if self.source is not None and torch.equal(self.rows, torch.arange(len(self.source[0]))):
            return self.source
        return self.read(self.rows)

    def take(self, indices: Tensor | slice | Sequence[int]) -> Batch:
        return self.read(self.rows[indices])

    def batches(self, size: int) -> Iterator[Batch]:
        return (self.read(rows) for rows in self.rows.split(size))

    def require_equal_targets(self) -> None:
        if self.has_own_collate and len({y.shape for _, y in self.batches(1)}) > 1:
            raise DataError(
                "the examples' targets differ in length. Pad them and their inputs to one length "
                "in the Dataset, with a label that Categorical(ignore_label=...) names"
            )

    def subset(self, indices: Tensor | slice | Sequence[int]) -> "Examples":
        return replace(self, rows=self.rows[indices])


Data: TypeAlias = (
    tuple[Any, ...] | list[Any] | Mapping[str, Any] | Dataset[Any] | DataLoader[Any] | Examples
)


def as_examples(data: Data) -> Examples:
    """Index `data`, or raise a `DataError` that says what is wrong with it."""
    if isinstance(data, Examples):
        return data
    if isinstance(data, DataLoader):
        examples = _from_loader(data)
    elif isinstance(data, Dataset):
        examples = _from_loader(DataLoader(data, batch_size=256))
    else:
        examples = _from_pair(as_batch(data))
    if not len(examples):
        raise DataError("the data holds no examples")
    return examples


def row_hashes(examples: Examples, batch_size: int = 512) -> Tensor:
    """A 64-bit hash of each example's inputs and targets, however its batch pads it."""
    if examples.keys is not None:
        return examples.keys[examples.rows]
    hashes = _hashes_in_batches(examples, batch_size)
    if not examples.has_own_collate or batch_size == 1:
        return hashes
    is_single = not isinstance(examples.take([0])[0], Bundle)
    if is_single and all(
        torch.equal(hashes, _hashes_in_batches(examples, size))
        for size in {512, 383} - {batch_size}
    ):
        return hashes
    if not _is_only_padded(examples):
        return hashes
    return _hashes_at_full_length(examples) if is_single else _hashes_in_batches(examples, 1)


def _hashes_at_full_length(examples: Examples) -> Tensor:
    """Stored models know a single tensor by its rows as the longest example pads them."""
    longest = torch.tensor([x.shape for x, _ in examples.batches(1)]).argmax(0)
    batches = (torch.cat([longest, rows]) for rows in torch.arange(len(examples)).split(512))
    return torch.cat([unpacked(hash_rows(*examples.take(b)))[len(longest) :] for b in batches])


def _hashes_in_batches(examples: Examples, size: int) -> Tensor:
    return unpacked(b"".join(hash_rows(*batch) for batch in examples.batches(size)))


def _is_only_padded(examples: Examples) -> bool:
    """Whether each example is in its batch what it is alone, with more at one end of its inputs."""
    alone = examples.batches(1)
    for x, y in examples.batches(512):
        for row, (own_x, own_y) in zip(range(len(y)), alone, strict=False):
            pairs = zip(parts_of(x[row : row + 1]), parts_of(own_x), strict=True)
            if not (torch.equal(y[row], own_y[0]) and all(starmap(_extends, pairs))):
                return False
    return True


def _extends(padded: Tensor, plain: Tensor) -> bool:
    starts = tuple(slice(size) for size in plain.shape)
    ends = tuple(slice(-size, None) for size in plain.shape)
    return padded.ndim == plain.ndim and any(
        torch.equal(padded[at], plain) for at in (starts, ends)
    )


def hash_rows(*parts: Tensor) -> bytes:
    """Eight bytes for each row's values, whatever their dtype and shape.

    Stored models hold these hashes, so the recipe must never change: the start of the SHA-256 of
    the parts in turn, as little-endian float32.
    """
    return b"".join([hashlib.sha256(row).digest()[:8] for row in as_stored(*parts)])


def as_stored(*parts: Tensor) -> np.ndarray:
    tensors = (tensor.detach() for part in parts for tensor in parts_of(part))
    flat = [tensor.reshape(len(tensor), -1).to("cpu", torch.float32) for tensor in tensors]
    rows = torch.cat(flat, 1).add_(0.0).numpy().astype("<f4", copy=False)  # + 0.0 turns -0 to 0
    return np.ascontiguousarray(rows)


def packed(hashes: Tensor) -> bytes:
    return hashes.numpy().astype("<i8").tobytes()


def unpacked(hashes: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(hashes, "<i8").astype(np.int64))


def _from_pair(pair: Batch) -> Examples:
    return Examples(partial(_read_tensors, pair), torch.arange(len(pair[0])), pair)


def _read_tensors(pair: Batch, rows: Tensor) -> Batch:
    x, y = pair
    return x.index_select(0, rows.to(x.device)), y.index_select(0, rows.to(y.device))


def _read_dataset(dataset: Any, collate: Callable[[list[Any]], Any], rows: Tensor) -> Batch:
    x, y = as_batch(collate([dataset[row] for row in rows.tolist()]), is_collated=True)
    if len(x) != len(rows):
        raise DataError(
            f"the loader's collate_fn made {len(x)} examples out of {len(rows)}: "
            "it must neither drop nor repeat any"
        )
    return x, y


def is_dealt_out(loader: DataLoader[Any]) -> bool:
    """Whether its sampler divides the data among the processes, which we then do in its place."""
    sampler = loader.sampler
    return type(sampler) is DistributedSampler and sampler.num_replicas == process_count() > 1


def _from_loader(loader: DataLoader[Any]) -> Examples:
    if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
        return _from_stream(loader)
    is_whole = is_dealt_out(loader)
    flaw = None
    if is_whole:  # Not the sampler's share, which is padded with repeats.
        rows = again = torch.arange(len(loader.dataset))  # type: ignore[arg-type]
    else:
        rows, again = (_sampled_rows(loader, attempt) for attempt in range(2))
    if not is_whole and loader.drop_last and len(rows) != len(loader.sampler):  # type: ignore[arg-type]
        flaw = "drops its last batch (drop_last=True)"
    elif getattr(loader.sampler, "replacement", False) or len(rows.unique()) < len(rows):
        flaw = "has a sampler that repeats examples"
    elif not torch.equal(rows, again):
        flaw = "has a sampler that picks other examples each time"
    elif len(_source_rows(loader.dataset, {})[rows].unique()) < len(rows):
        flaw = "holds some examples twice, through a Subset or a ConcatDataset"
    return _collated(loader.dataset, loader, rows, flaw)


def _collated(items: Any, loader: DataLoader[Any], rows: Tensor, flaw: str | None) -> Examples:
    collate = loader.collate_fn or default_collate
    read = partial(_read_dataset, items, collate)
    return Examples(read, rows, None, flaw, collate is not default_collate)


def _sampled_rows(loader: DataLoader[Any], attempt: int) -> Tensor:
    with seeded(attempt, "sampler"):
        rows = (int(row) for batch in loader.batch_sampler or () for row in batch)
        return torch.from_numpy(np.sort(np.fromiter(rows, np.int64)))


def _source_rows(dataset: Any, offsets: dict[int, int]) -> Tensor:
    """A number for each row that is the same wherever wrappers expose one stored row twice."""
    if isinstance(dataset, Subset):
        return _source_rows(dataset.dataset, offsets)[torch.as_tensor(dataset.indices).long()]
    if isinstance(dataset, ConcatDataset):
        return torch.cat([_source_rows(part, offsets) for part in dataset.datasets])
    return torch.arange(len(dataset)) + offsets.setdefault(id(dataset), len(offsets) << 40)


def _from_stream(loader: DataLoader[Any]) -> Examples:
    """A source without row numbers has to be read into memory."""

    def read(attempt: int) -> Examples:
        with seeded(attempt, "stream"):
            if loader.batch_size and loader.collate_fn is not default_collate:
                items = [*iter(loader.dataset)]  # type: ignore[call-overload]
                return _collated(items, loader, torch.arange(len(items)), None)
            batches = [as_batch(batch, is_collated=True) for batch in loader]
        if not batches:
            raise DataError("the data holds no examples")
        return _from_pair((torch.cat([x for x, _ in batches]), torch.cat([y for _, y in batches])))

    examples = read(0)
    if not len(examples):
        return examples
    readings = (row_hashes(e, 1 if e.has_own_collate else 512) for e in (examples, read(1)))
    first, second = (hashes.sort().values for hashes in readings)
    flaw = None
    if loader.drop_last:
        flaw = "drops its last batch (drop_last=True)"
    elif loader.num_workers > 1 and isinstance(loader.dataset, IterableDataset):
        flaw = "reads an IterableDataset in several workers, each of which may repeat it"
    elif not torch.equal(first, second):
        flaw = "gives other examples each time it is read"
    return replace(examples, flaw=flaw)
