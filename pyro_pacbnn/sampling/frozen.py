"""Run a network's frozen part once for each example, and keep its results in a bounded table."""

import hashlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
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
from pyro_pacbnn.model.tensors import all_tensors

MOST_BYTES = 2**29
_BYTES_OF_A_KEY, _AT_ONCE = 150, 128
_FEW, _MORE = 3, 7


def recorded(bnn: BNN, x: Tensor) -> Any:
    """`x`, or something that stands for it in any number of runs and spares them the fixed work."""
    return _record(bnn, x) or x


def _record(bnn: BNN, x: Tensor) -> Recording | None:
    observer = bnn.observer
    samples = observer is not None and (observer.argument or observer.needs_values)
    if samples or bnn.has_pyro_modules or is_overridden(bnn):
        return None
    return record(bnn.net, _learned(bnn), x)


def _learned(bnn: BNN) -> dict[str, Tensor]:
    # A layer that is used twice has one slot under two names.
    slots = (
        (f"{path}.{leaf}".lstrip("."), parameter)
        for path, module in bnn.net.named_modules()
        for leaf, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    )
    return {name: p for name, p in slots if p.requires_grad or name in bnn.slots}


@dataclass(frozen=True, eq=False)
class _Template:
    """What the recordings of all batches share. `by_row` tells features from constants."""

    recording: Recording
    by_row: list[bool]

    @classmethod
    def of(cls, bnn: BNN, probe: Tensor) -> "_Template | None":
        """Two sizes show which numbers are the size, and that no row depends on the others."""
        if not (more := _record(bnn, probe)) or not (few := _record(bnn, probe[:_FEW])):
            return None
        with suppress(ValueError, TypeError, KeyError):  # The two differ in their form.
            calls = mapped(
                lambda a, b: SIZE if (a, b) == (_MORE, _FEW) else a, more.calls, few.calls
            )
            pairs = zip(more.features, few.features, strict=True)
            self = cls(replace(more, calls=calls), [a.shape != b.shape for a, b in pairs])
            rows = self.rows_of(few)
            if rows and _are_close(rows, [part[:_FEW] for part in self.rows_of(more) or ()]):
                return self
        return None

    @property
    def rows(self) -> list[Tensor]:
        return [f for f, by_row in zip(self.recording.features, self.by_row, strict=True) if by_row]

    def rows_of(self, other: Recording | None) -> list[Tensor] | None:
        """Its features, if it does with them just what this does."""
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
            found += [theirs] * by_row
        return found

    def at(self, rows: list[Tensor]) -> Any:
        given, pairs = iter(rows), zip(self.recording.features, self.by_row, strict=True)
        features = [next(given) if by_row else own for own, by_row in pairs]
        return self.recording.with_features(features, len(rows[0]))


@dataclass(eq=False)
class _Table:
    """The features of the inputs met so far, and what they were computed under."""

    probe: Tensor
    probe_rows: list[Tensor]
    state: list[Any]
    ignores_padding: bool
    places: dict[bytes, int] = field(default_factory=dict)
    columns: list[Tensor] = field(default_factory=list)

    @property
    def capacity(self) -> int:
        return MOST_BYTES // (_BYTES_OF_A_KEY + sum(part[0].nbytes for part in self.probe_rows))

    def add(self, keys: list[bytes], rows: list[Tensor]) -> None:
        start, stop = len(self.places), len(self.places) + len(keys)
        if not self.columns or stop > len(self.columns[0]):
            size, old = min(2 * stop, self.capacity), self.columns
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
    """

    bnn: BNN
    template: _Template
    filling: _Template
    table: _Table
    fills_in_evaluation: bool

    @classmethod
    def open(cls, bnn: BNN, x: Tensor) -> "FrozenFeatures | None":
        """`x` holds some placed inputs. None if no frozen part can be split off."""
        probe, state = x[torch.arange(_MORE) % len(x)], None
        with evaluating(bnn):
            if (filling := _Template.of(bnn, probe)) is None:
                return None
            table, state = _TABLES.get(bnn.net), _state(bnn)
            if not (table and _is_current(table, state, bnn, filling)):
                table = _Table(probe, filling.rows, state, _ignores_padding(bnn, filling, probe))
        _TABLES[bnn.net] = table
        if not any(layer.training for layer in bnn.net.modules()):
            return cls(bnn, filling, filling, table, False)
        if (template := _Template.of(bnn, probe)) is None:
            return None
        if _are_close(template.rows, filling.rows):
            return cls(bnn, template, filling, table, True)
        # Dropout hands on other features than evaluation does, and a certificate must not get them.
        own = _Table(probe, template.rows, state, _ignores_padding(bnn, template, probe))
        return cls(bnn, template, template, own, False)

    def __call__(self, x: Tensor) -> Any:
        places = self.places(x)
        return recorded(self.bnn, x) if places is None else self.at(places)

    def at(self, places: Tensor) -> Any:
        return self.template.at([column.index_select(0, places) for column in self.table.columns])

    def places(self, x: Tensor) -> Tensor | None:
        """Where the table has each row, once the new ones are added. None if they cannot be."""
        table, keys = self.table, [*self._keys(x)]
        new = {key: row for row, key in enumerate(keys) if key not in table.places}
        if len(table.places) + len(new) > table.capacity:
            return None
        for rows in torch.tensor([*new.values()]).split(_AT_ONCE) if new else ():
            with evaluating(self.bnn) if self.fills_in_evaluation else nullcontext():
                found = self.filling.rows_of(_record(self.bnn, x[rows]))
            if found is None:
                return None
            table.add([keys[row] for row in rows.tolist()], found)
        return torch.tensor([table.places[key] for key in keys], device=x.device)

    def _keys(self, x: Tensor) -> Iterator[bytes]:
        parts, names = [part.detach().cpu().contiguous() for part in parts_of(x)], names_of(x) or ()
        tokens = token_parts(x) if self.table.ignores_padding else {}
        arrays = [(p.float() if p.dtype == torch.bfloat16 else p).numpy() for p in parts]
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
    """Batches of other sizes round otherwise."""
    return min(0.03, 300 * torch.finfo(like.dtype).eps) if like.is_floating_point() else 0.0


@torch.no_grad()
def _state(bnn: BNN) -> list[Any]:
    learned = {*map(id, _learned(bnn).values())}
    fixed = [tensor for tensor in all_tensors(bnn.net).values() if id(tensor) not in learned]
    sums = torch.stack([tensor.sum().float() for tensor in fixed]).nan_to_num().tolist()
    return [is_in_full_precision(bnn.device), *zip(map(id, fixed), sums, strict=True)]


def _is_current(table: _Table, state: list[Any], bnn: BNN, template: _Template) -> bool:
    if table.state != state:
        return False
    return _are_close(
        template.rows_of(_record(bnn, bnn.place(table.probe))) or [], table.probe_rows
    )


def _ignores_padding(bnn: BNN, template: _Template, probe: Tensor) -> bool:
    """Whether masked tokens at the end change nothing, so that any batch may share a row."""
    if not (tokens := token_parts(probe)):
        return False
    # A word of another example, since a repeat of its own would not change a maximum.
    longer = {n: torch.cat([p, p.roll((1, -1), (0, 1))[:, :1]], 1) for n, p in tokens.items()}
    longer[MASK] = nn.functional.pad(tokens[MASK], (0, 1))
    parts = dict(zip(names_of(probe) or (), parts_of(probe), strict=True)) | longer
    recording = _record(bnn, bundled(parts.values(), parts))
    return _are_close(template.rows_of(recording) or [], template.rows)
