"""What a network keeps beside its tensors: numbers, lists, arrays, hooks, other objects."""

import copy
from collections.abc import Mapping
from itertools import zip_longest
from numbers import Number
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pyro_pacbnn._private_names import TENSOR_REGISTRIES
from pyro_pacbnn.model.provenance import marks
from pyro_pacbnn.model.tensors import all_tensors, full_name

_NOT_STATE = (*TENSOR_REGISTRIES, marks.KEY)
# Objects that are nested deeper than this count as changed.
_DEPTH = 8
Module = TypeVar("Module", bound=nn.Module)


def copy_around(net: Module, tensors: Mapping[str, Tensor]) -> Module:
    """A copy of everything but the parameters and buffers, for which it takes `tensors`."""
    return copy.deepcopy(net, {id(t): tensors[name] for name, t in all_tensors(net).items()})


def copy_attributes(net: Module) -> Module:
    """A copy that has attributes of its own, and shares its parameters and buffers with `net`."""
    return copy_around(net, all_tensors(net))


def changed_attributes(before: nn.Module, now: nn.Module) -> list[str]:
    """The names of the plain attributes that may differ between two copies of a network."""
    first = _attributes(before)
    second = _attributes(now)
    return [name for name in first | second if _differ(first.get(name), second.get(name), _DEPTH)]


def _attributes(net: nn.Module) -> dict[str, object]:
    return {
        full_name(path, name): value
        for path, layer in net.named_modules()
        for name, value in (vars(layer) | {"__class__": type(layer)}).items()
        if name != "training" and not name.startswith(_NOT_STATE)
    }


def _differ(first: Any, second: Any, depth: int) -> bool:
    """Compare two values. Where in doubt they differ, which only costs a closer look."""
    if first is second:
        return False
    if type(first) is not type(second) or not depth or callable(first):
        return True
    if isinstance(first, Number | str | bytes):
        return bool(first != second)
    if isinstance(first, Tensor):
        return first.device != second.device or not torch.equal(first, second)
    if isinstance(first, Mapping):
        first = list(first.items())
        second = list(second.items())
    if isinstance(first, list | tuple):
        return any(_differ(a, b, depth - 1) for a, b in zip_longest(first, second, fillvalue=...))
    if isinstance(first, set | frozenset):
        return bool(first != second)
    try:  # Any other object, such as a configuration, is what a copy of it would be made from.
        return _differ(first.__reduce_ex__(4), second.__reduce_ex__(4), depth - 1)
    except Exception:
        return True
