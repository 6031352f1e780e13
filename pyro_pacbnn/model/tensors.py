"""A module's tensors, and hashes of their values."""

import hashlib

from torch import Tensor, nn


def all_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Each parameter and buffer once, those that `state_dict` leaves out included."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def digest(tensor: Tensor) -> str:
    """A hash of the values that survives `.double()` and a change of device."""
    values = tensor.detach().cpu()
    values = values.float() if values.is_floating_point() else values
    return hashlib.sha256(values.contiguous().numpy().reshape(-1).data).hexdigest()[:16]
