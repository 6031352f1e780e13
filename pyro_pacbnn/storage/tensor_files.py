"""safetensors files that carry a JSON header and refuse to open once cut or altered."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pyro_pacbnn._files import write_bytes
from pyro_pacbnn.errors import StorageError


def plain_number(number: Any) -> Any:
    """A numpy number as Python's own, for `json.dumps(default=...)`."""
    return number.item()


def plain_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Contiguous copies on the CPU, since safetensors refuses tensors that share memory."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: object) -> None:
    """Write the tensors and a JSON header at once, with a checksum of both."""
    stored = plain_copies(tensors)
    text = json.dumps(header, default=plain_number)
    write_bytes(path, save(stored, {"header": text, "sha256": _checksum(stored, text)}))


def holds(path: Path, tensors: Mapping[str, Tensor], header: object) -> bool:
    """Whether writing these would change nothing."""
    checksum = _checksum(plain_copies(tensors), json.dumps(header, default=plain_number))
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        return (file.metadata() or {}).get("sha256") == checksum
    return False


def read_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    """The tensors and the header of a file that `write_tensors` wrote, if it is unchanged."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except FileNotFoundError:
        raise StorageError(f"{path} is missing") from None
    except (SafetensorError, OSError) as error:
        raise StorageError(f"{path} is cut short or damaged: {error}") from error
    if metadata.get("sha256") != _checksum(tensors, metadata.get("header", "")):
        raise StorageError(f"{path} has been altered: its checksum does not match")
    return tensors, json.loads(metadata["header"])


def _checksum(tensors: Mapping[str, Tensor], header: str) -> str:
    checksum = hashlib.sha256(header.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        checksum.update(f"{name}:{list(tensor.shape)}:{tensor.dtype}".encode())
        if tensor.numel():
            checksum.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors under the names "PREFIX/NAME", so that several groups can share a file."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One group that `with_prefix` named, under its own names again."""
    start = prefix + "/"
    return {
        name.removeprefix(start): tensor
        for name, tensor in tensors.items()
        if name.startswith(start)
    }
