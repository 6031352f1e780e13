"""What all backbones share."""

import hashlib
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Self

import torch
from torch import Tensor, nn

# Every backbone but those of `earlier` has this buffer, so stored tensors say which kind is theirs.
MARK = "preprocessed_by_its_library"
_SAMPLE_SIZE = 16


class BackboneError(ValueError):
    """A pretrained network cannot be found, loaded or used."""


class Backbone(nn.Module):
    """What `backbone` returns. It is frozen, and stays in evaluation mode.

    Attributes:
        name: As it was asked for.
        revision: The commit that it was loaded from, if it is on the Hub.
        width: The length of the vector that it gives for each example.
        checksum: The SHA-256 of its weights as they were loaded.
        sample: The start of `sample_outputs` as it was loaded.
    """

    is_earlier = False

    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__()
        self.name = name
        self.revision = revision
        if not self.is_earlier:
            self.register_buffer(MARK, torch.tensor(1), persistent=False)

    def freeze(self) -> None:
        """The last step of construction, once all its parts are there."""
        self.float().requires_grad_(False).eval()
        self.checksum = self.current_checksum()
        outputs = self.sample_outputs()
        self.width = len(outputs)
        self.sample = tuple(outputs[:_SAMPLE_SIZE].tolist())

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def current_checksum(self) -> str:
        """The SHA-256 of its weights as they are now.

        Names and order are left out, as the libraries change them between releases.
        """
        tensors = (t.detach().cpu().float().contiguous() for t in self.state_dict().values())
        parts = sorted({hashlib.sha256(t.reshape(-1).numpy().data).digest() for t in tensors})
        return hashlib.sha256(b"".join(parts)).hexdigest()

    def sample_outputs(self) -> Tensor:
        """Its vector for one fixed input, which shows a change in the code around the weights."""
        raise NotImplementedError

    def outputs_in_a_batch(self) -> Tensor:
        """[2, width]: its vectors for that input and for another, when they share a batch."""
        raise NotImplementedError

    def token_checksum(self) -> str | None:
        """For text, a hash that changes with the vocabulary, and with where a text is cut."""
        return None

    def require_usable(self) -> None:
        """A certificate is about a fixed function of one example."""
        alone = self.sample_outputs()
        beside, other = self.outputs_in_a_batch()
        if not all(features.isfinite().all() for features in (alone, beside, other)):
            flaw = "are not finite"
        elif not _is_close(self.sample_outputs(), alone, 1e-5):
            flaw = "are random: the same input gives others each time"
        elif not _is_close(beside, alone, 1e-3):
            flaw = "depend on the other examples in a batch, or on their padding"
        elif _is_close(other, beside, 1e-6):
            flaw = "are the same for different inputs"
        else:
            return
        raise BackboneError(f"The features of {self.name} {flaw}. Choose another model.")


def is_same_sample(found: Tensor | Sequence[float], stored: Sequence[float]) -> bool:
    """Whether two samples of features are equal, but for another machine's rounding."""
    return _is_close(torch.as_tensor(found), torch.tensor(stored), 0.01)


def _is_close(found: Tensor, expected: Tensor, share: float) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found - expected).norm() <= share * expected.norm())


def library(package: str, extra: str | None = None) -> ModuleType:
    """An optional package, or an error that says how to install it."""
    if not find_spec(package.partition(".")[0]):
        raise BackboneError(
            f'This backbone needs {package}: pip install "pyro-pacbnn[{extra or package}]".'
        )
    return import_module(package)
