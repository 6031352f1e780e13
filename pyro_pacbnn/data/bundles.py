"""The inputs of a network that takes several tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

MASK = "attention_mask"
_PER_TOKEN = (MASK, "input_ids", "token_type_ids", "position_ids")


@dataclass(frozen=True, eq=False)
class Bundle:
    """Tensors with a row for each example, and their keywords if they came as a dict.

    It has the methods of a tensor that work along the first axis, and stands in for one wherever
    the package only passes inputs on.
    """

    parts: tuple[Tensor, ...]
    names: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.parts[0])

    @property
    def shape(self) -> torch.Size:
        return self.parts[0].shape[:1]

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def is_floating_point(self) -> bool:
        return False

    def __getitem__(self, rows: Any) -> Tensor:
        return each(self, lambda part: part[rows])

    def index_select(self, axis: int, rows: Tensor) -> Tensor:
        return each(self, lambda part: part.index_select(axis, rows.to(part.device)))

    def clone(self) -> Tensor:
        return each(self, torch.clone)

    def detach(self) -> Tensor:
        return each(self, torch.detach)

    def split(self, size: int) -> list[Tensor]:
        return [self[start : start + size] for start in range(0, len(self), size)]

    def as_given(self) -> dict[str, Tensor] | tuple[Tensor, ...]:
        return self.parts if self.names is None else dict(zip(self.names, self.parts, strict=True))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.cat or len(args) > 1 or kwargs:
            return NotImplemented
        columns = zip(*map(parts_of, args[0]), strict=True)
        return Bundle((*map(torch.cat, columns),), args[0][0].names)


def bundled(parts: Iterable[Tensor], names: Iterable[str] | None = None) -> Tensor:
    """One tensor without a keyword stays as it is. Keywords are put in one order."""
    parts = (*parts,)
    if names is not None:
        names, parts = zip(*sorted(zip(names, parts, strict=True)), strict=True)
    inputs: Any = parts[0] if names is None and len(parts) == 1 else Bundle(parts, names)
    return inputs


def parts_of(x: Any) -> Sequence[Tensor]:
    return x.parts if isinstance(x, Bundle) else (x,)


def names_of(x: Any) -> tuple[str, ...] | None:
    return x.names if isinstance(x, Bundle) else None


def each(x: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    changed: Any = Bundle((*map(function, x.parts),), x.names) if isinstance(x, Bundle) else None
    return function(x) if changed is None else changed


def token_parts(x: Any) -> dict[str, Tensor]:
    """Those that transformers' names and an attention mask show to have an entry for each token."""
    parts = dict(zip(names_of(x) or (), parts_of(x), strict=False))
    if MASK not in parts or parts[MASK].ndim != 2:
        return {}
    return {n: p for n, p in parts.items() if n in _PER_TOKEN and p.shape == parts[MASK].shape}


def as_rows(x: Tensor) -> Tensor:
    """All of each example's values in one row."""
    rows = [part.reshape(part.shape[0], -1) for part in parts_of(x)]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def described(x: Tensor) -> str:
    shapes = (", ".join(["N", *map(str, part.shape[1:])]) for part in parts_of(x))
    texts = [f"shape [{s}] and type {p.dtype}" for s, p in zip(shapes, parts_of(x), strict=True)]
    if names := names_of(x):
        texts = [f"{text} ({name})" for text, name in zip(texts, names, strict=True)]
    return ", and ".join(texts)
