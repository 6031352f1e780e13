"""Run a network's frozen part once for each example, and keep its results in a bounded table."""

import hashlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from pyro_pacbnn._guard import is_in_full_precision
from pyro_pacbnn.data.bundles import MASK, bundled, names_of, parts_of, token_parts
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.forward.recording import SIZE, Recording, mapped, record
from pyro_pacbnn.model.overrides import is_overridden
from pyro_pacbnn.model.tensors import all_tensors, full_name

# The most that the table of one network may hold.
MOST_BYTES = 2**29
_BYTES_OF_A_KEY = 150
# The rows that enter the table from one run.
_AT_ONCE = 128
# The sizes of the two batches from which a template is made.
_FEW = 3
_MORE = 7


def recorded(bnn: BNN, x: Tensor) -> Any:
    """`x`, or something that stands for it in any number of runs and spares them the fixed work."""
    return _record(bnn, x) or x


def _record(bnn: BNN, x: Tensor) -> Recording | None:
    """A recording of one run, unless the user's Pyro code would have to run as well."""
    observer = bnn.observer
    samples = observer is not None and (observer.argument or observer.needs_values)
    if samples or bnn.has_pyro_modules or is_overridden(bnn):
        return None
    return record(bnn.net, _learned(bnn), x)


def _learned(bnn: BNN) -> dict[str, Tensor]:
    """The parameters that may change, once for each slot that holds them."""
    slots = (
        (full_name(path, leaf), parameter)
        for path, module in bnn.net.named_modules()
        for leaf, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    )
    return {
        name: parameter for name, parameter in slots if parameter.requires_grad or name in bnn.slots
    }


@dataclass(frozen=True, eq=False)
class _Template:
    """What the recordings of all batches share. `by_row` tells features from constants."""

    recording: Recording
    by_row: list[bool]

    @classmethod
    def of(cls, bnn: BNN, probe: Tensor) -> "_Template | None":
        """The template of this network, if it has one.

        Two sizes show which numbers are the size, and that no row depends on the others.
        """
        more = _record(bnn, probe)
        few = _record(bnn, probe[:_FEW]) if more else None
        if not more or not few:
            return None
        with suppress(ValueError, TypeError, KeyError):  # The two differ in their form.
            calls = mapped(
                lambda a, b: SIZE if (a, b) == (_MORE, _FEW) else a, more.calls, few.calls
            )
            pairs = zip(more.features, few.features, strict=True)
            by_row = [larger.shape != smaller.shape for larger, smaller in pairs]
            template = cls(replace(more, calls=calls), by_row)
            rows = template.rows_of(few)
            if rows and _are_close(rows, [part[:_FEW] for part in template.rows_of(more) or ()]):
                return template
        return None

    @property
    def rows(self) -> list[Tensor]:
        """The features of its own batch that have a row for each example."""
        return list(compress(self.recording.features, self.by_row))

    def rows_of(self, other: Recording | None) -> list[Tensor] | None:
        """The features of another recording, if it does with them just what this one does."""
        ours = self.recording
        if other is None or len(other.features) != len(ours.features):
            return None
        if other.calls != mapped(lambda a: len(other) if a == SIZE else a, ours.calls):
            return None
        found = []
        for own, theirs, by_row in zip(ours.features, other.features, self.by_row, strict=True):
            shape = (len(other), *own.shape[1:]) if by_row else own.shape
            if (theirs.shape, theirs.dtype) != (shape, own.dtype):
                return None
            if not (by_row or torch.equal(own, theirs)):
                return None
            if by_row:
                found.append(theirs)
        return found

    def at(self, rows: list[Tensor]) -> Any:
        """The recording of a batch whose examples have these features."""
        given = iter(rows)
        pairs = zip(self.recording.features, self.by_row, strict=True)
        features = [next(given) if by_row else own for own, by_row in pairs]
        return self.recording.with_features(features, len(rows[0]))


@dataclass(eq=False)
class _Table:
    """The features of the inputs met so far, and what they were computed under."""

    probe: Tensor
    probe_rows: list[Tensor]
    state: list[object]
    ignores_padding: bool
    places: dict[bytes, int] = field(default_factory=dict)
    columns: list[Tensor] = field(default_factory=list)

    @property
    def capacity(self) -> int:
        return MOST_BYTES // (_BYTES_OF_A_KEY + sum(part[0].nbytes for part in self.probe_rows))

    def add(self, keys: list[bytes], rows: list[Tensor]) -> None:
        """Append the features of some rows. The columns double when they are full."""
        start = len(self.places)
        stop = start + len(keys)
        if not self.columns or stop > len(self.columns[0]):
            size = min(2 * stop, self.capacity)
            old = self.columns
            with torch.inference_mode(False):
                self.columns = [part.new_empty(size, *part.shape[1:]) for part in rows]
            for column, part in zip(self.columns, old, strict=False):
                column[:start] = part[:start]
        for column, part in zip(self.columns, rows, strict=True):
            column[start:stop] = part
        self.places.update(zip(keys, range(start, stop), strict=True))


# Beside the model, so that no copy or file of it holds anything of the examples.
_TABLES: WeakKeyDictionary[nn.Module, _Table] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class FrozenFeatures:
    """Gives `BNN.run` recordings in place of inputs. It serves the mode that it was opened in.

    A row enters the table only from a real run of the network that matched the template.

    Attributes:
        template: The calls of a run in that mode.
        filling: Those of the runs that fill the table.
        fills_in_evaluation: Whether those runs must first leave training mode.
    """

    bnn: BNN
    template: _Template
    filling: _Template
    table: _Table
    fills_in_evaluation: bool

    @classmethod
    def open(cls, bnn: BNN, x: Tensor) -> "FrozenFeatures | None":
        """The network's table, or None if no frozen part splits off. `x` has some placed inputs."""
        probe = x[torch.arange(_MORE) % len(x)]
        with evaluating(bnn):
            filling = _Template.of(bnn, probe)
            if filling is None:
                return None
            table = _TABLES.get(bnn.net)
            state = _state(bnn)
            if not (table and _is_current(table, state, bnn, filling)):
                table = _Table(probe, filling.rows, state, _ignores_padding(bnn, filling, probe))
        _TABLES[bnn.net] = table
        if not any(layer.training for layer in bnn.net.modules()):
            return cls(bnn, filling, filling, table, fills_in_evaluation=False)
        template = _Template.of(bnn, probe)
        if template is None:
            return None
        if _are_close(template.rows, filling.rows):
            return cls(bnn, template, filling, table, fills_in_evaluation=True)
        # Dropout hands on other features than evaluation does, and a certificate must not get them.
        own = _Table(probe, template.rows, state, _ignores_padding(bnn, template, probe))
        return cls(bnn, template, template, own, fills_in_evaluation=False)

    def __call__(self, x: Tensor) -> Any:
        places = self.places(x)
        return recorded(self.bnn, x) if places is None else self.at(places)

    def at(self, places: Tensor) -> Any:
        """A recording of the examples at these places of the table."""
        return self.template.at([column.index_select(0, places) for column in self.table.columns])

    def places(self, x: Tensor) -> Tensor | None:
        """Where the table has each row, once the new ones are added. None if they cannot be."""
        table = self.table
        keys = list(self._keys(x))
        new = {key: row for row, key in enumerate(keys) if key not in table.places}
        if len(table.places) + len(new) > table.capacity:
            return None
        chunks = torch.tensor(list(new.values())).split(_AT_ONCE) if new else ()
        for rows in chunks:
            with evaluating(self.bnn) if self.fills_in_evaluation else nullcontext():
                found = self.filling.rows_of(_record(self.bnn, x[rows]))
            if found is None:
                return None
            table.add([keys[row] for row in rows.tolist()], found)
        return torch.tensor([table.places[key] for key in keys], device=x.device)

    def _keys(self, x: Tensor) -> Iterator[bytes]:
        """A hash of each row of inputs, without its padding where that changes nothing."""
        parts = [part.detach().cpu().contiguous() for part in parts_of(x)]
        names = names_of(x) or ()
        tokens = token_parts(x) if self.table.ignores_padding else {}
        arrays = [(p.float() if p.dtype == torch.bfloat16 else p).numpy() for p in parts]
        # Up to the last token that is not masked.
        lengths = ((tokens[MASK] != 0).flip(1).cumsum(1) > 0).sum(1).tolist() if tokens else []
        is_padded = [name in tokens for name in names] or [False] * len(parts)
        start = hashlib.sha256(repr((names, [part.dtype for part in parts])).encode())
        for row in range(len(x)):
            key = start.copy()
            for array, padded in zip(arrays, is_padded, strict=True):
                values = array[row, : lengths[row]] if padded else array[row]
                key.update(repr(values.shape).encode() + values.tobytes())
            yield key.digest()[:16]


def _are_close(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(
        (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
        and bool((a.double() - b.double()).norm() <= _slack(a) * b.double().norm())
        for a, b in zip(first, second, strict=False)
    )


def _slack(like: Tensor) -> float:
    """The relative difference that rounding explains, as batches of other sizes round otherwise."""
    return min(0.03, 300 * torch.finfo(like.dtype).eps) if like.is_floating_point() else 0.0


@torch.no_grad()
def _state(bnn: BNN) -> list[object]:
    """What a table's features depend on: the precision, and the frozen tensors with their sums."""
    learned = {id(tensor) for tensor in _learned(bnn).values()}
    fixed = [tensor for tensor in all_tensors(bnn.net).values() if id(tensor) not in learned]
    sums = torch.stack([tensor.sum().float() for tensor in fixed]).nan_to_num().tolist()
    return [is_in_full_precision(bnn.device), *zip(map(id, fixed), sums, strict=True)]


def _is_current(table: _Table, state: list[object], bnn: BNN, template: _Template) -> bool:
    """Whether the network would still give the features that the table holds."""
    if table.state != state:
        return False
    return _are_close(
        template.rows_of(_record(bnn, bnn.place(table.probe))) or [], table.probe_rows
    )


def _ignores_padding(bnn: BNN, template: _Template, probe: Tensor) -> bool:
    """Whether masked tokens at the end change nothing, so that any batch may share a row."""
    tokens = token_parts(probe)
    if not tokens:
        return False
    # A word of another example, since a repeat of its own would not change a maximum.
    longer = {
        name: torch.cat([part, part.roll((1, -1), (0, 1))[:, :1]], 1)
        for name, part in tokens.items()
    }
    longer[MASK] = nn.functional.pad(tokens[MASK], (0, 1))
    parts = dict(zip(names_of(probe) or (), parts_of(probe), strict=True)) | longer
    recording = _record(bnn, bundled(parts.values(), parts))
    return _are_close(template.rows_of(recording) or [], template.rows)
