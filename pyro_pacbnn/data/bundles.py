"""The inputs of a network that takes several tensors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, cast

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

    def __getitem__(self, rows: int | slice | Tensor | Sequence[int]) -> Tensor:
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
        """The inputs as the network's `forward` takes them."""
        return self.parts if self.names is None else dict(zip(self.names, self.parts, strict=True))

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, object] | None = None,
    ) -> "Bundle":
        """Let `torch.cat` join bundles along the examples."""
        if func is not torch.cat or len(args) > 1 or kwargs:
            return NotImplemented
        columns = zip(*map(parts_of, args[0]), strict=True)
        return Bundle(tuple(map(torch.cat, columns)), args[0][0].names)


def bundled(parts: Iterable[Tensor], names: Iterable[str] | None = None) -> Tensor:
    """One tensor without a keyword stays as it is. Keywords are put in one order."""
    if names is None:
        parts = tuple(parts)
        return parts[0] if len(parts) == 1 else cast(Tensor, Bundle(parts))
    by_name = dict(zip(names, parts, strict=True))
    ordered = tuple(sorted(by_name))
    return cast(Tensor, Bundle(tuple(by_name[name] for name in ordered), ordered))


def parts_of(x: Any) -> Sequence[Tensor]:
    """The tensors of a bundle, or the one tensor."""
    return x.parts if isinstance(x, Bundle) else (x,)


def names_of(x: object) -> tuple[str, ...] | None:
    """The keywords of a bundle, if it has any."""
    return x.names if isinstance(x, Bundle) else None


def each(x: Tensor | Bundle, function: Callable[[Tensor], Tensor]) -> Tensor:
    """The inputs, with `function` applied to each of their tensors."""
    if isinstance(x, Bundle):
        return cast(Tensor, Bundle(tuple(map(function, x.parts)), x.names))
    return function(x)


def token_parts(x: Tensor | Bundle) -> dict[str, Tensor]:
    """The inputs that have an entry for each token, by transformers' names and a mask's shape."""
    parts = dict(zip(names_of(x) or (), parts_of(x), strict=False))
    if MASK not in parts or parts[MASK].ndim != 2:
        return {}
    return {n: p for n, p in parts.items() if n in _PER_TOKEN and p.shape == parts[MASK].shape}


def as_rows(x: Tensor) -> Tensor:
    """All of each example's values in one row."""
    rows = [part.reshape(part.shape[0], -1) for part in parts_of(x)]
    return rows[0] if len(rows) == 1 else torch.cat(rows, 1)


def described(x: Tensor) -> str:
    """The shape and type of each input, for a message."""
    texts = []
    for part in parts_of(x):
        shape = ", ".join(["N", *map(str, part.shape[1:])])
        texts.append(f"shape [{shape}] and type {part.dtype}")
    if names := names_of(x):
        texts = [f"{text} ({name})" for text, name in zip(texts, names, strict=True)]
    return ", and ".join(texts)
