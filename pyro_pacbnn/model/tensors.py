"""A module's tensors, and ways to compare their values."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

# The functions of a tensor that read only its shape or type, and none of its values.
METADATA_FUNCTIONS = frozenset(["__get__", "size", "dim", "numel", "__len__", "is_floating_point"])


def all_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Each parameter and buffer once, those that `state_dict` leaves out included."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def full_name(path: str, leaf: str) -> str:
    """The name of a layer's tensor within the network. The network's own path is empty."""
    return f"{path}.{leaf}" if path else leaf


def digest(tensor: Tensor) -> str:
    """A hash of the values that survives `.double()` and a change of device."""
    values = tensor.detach().cpu()
    values = values.float() if values.is_floating_point() else values
    return hashlib.sha256(values.contiguous().numpy().reshape(-1).data).hexdigest()[:16]


def alike(first: Tensor, second: Tensor, share: float = 1e-5) -> bool:
    """Equal to within a share of each value, or of a typical one: never of the largest."""
    if first.shape != second.shape:
        return False
    sizes = second.abs()
    typical = float(sizes[sizes > 0].median().nan_to_num(0, 0))
    return torch.allclose(first, second, rtol=share, atol=share * typical, equal_nan=True)


def leaves(arguments: Iterable[Any]) -> Iterator[Any]:
    """The arguments of a torch function, with lists such as `torch.cat`'s unpacked."""
    for argument in arguments:
        if type(argument) in (list, tuple):
            yield from leaves(argument)
        else:
            yield argument
