"""What earlier releases stored, brought up to the present format.

This is the only file that knows how the formats differ. It has a section for each kind of stored
thing. A migration works on plain stored values, before any object is built from them.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# --- Models ---------------------------------------------------------------------------------------


def upgrade_model(
    description: dict[str, Any], tensors: dict[str, Tensor], buffer_names: Container[str]
) -> None:
    """Change a stored model's description and tensors, in place, into the present format.

    Args:
        description: The header of `model.safetensors`.
        tensors: The tensors of that file.
        buffer_names: Which of the network's tensors are buffers, which format 1 does not say.
    """
    if description["format"] == 1:
        _mark_each_parameter(description, tensors, buffer_names)
    description.setdefault("observer", None)
    provenance = description["provenance"]
    # A model that does not say so may have been trained, which is the cautious reading.
    provenance.setdefault("is_trained", True)
    provenance.setdefault("noise", None)


def _mark_each_parameter(
    description: dict[str, Any], tensors: dict[str, Tensor], buffer_names: Container[str]
) -> None:
    """Format 1 lists up to 64 row hashes from each training, for the network as a whole.

    Later formats keep the hashes among the tensors, and say which tensor learned from which.
    """
    provenance = description["provenance"]
    own = description["trained_on"]
    samples = own + provenance.pop("seen_rows")
    for index, rows in enumerate(samples):
        tensors[f"seen/{index}/rows"] = torch.tensor(rows)

    prefix = "model/net."
    names = [name.removeprefix(prefix) for name in tensors if name.startswith(prefix)]
    parameters = [name for name in names if name not in buffer_names]
    description["trained_on"] = {name: list(range(len(own))) for name in parameters}
    provenance["seen"] = list(range(len(own), len(samples)))
    provenance["flaw"] = None


# --- Checkpoints ----------------------------------------------------------------------------------


@dataclass(frozen=True)
class TrainingDefaults:
    """The defaults that a run began with, and so keeps when it resumes from its checkpoint.

    Attributes:
        prior_scale: The scale of the default Gaussian prior, if it is not the present default.
        epochs: The default number of epochs, if it is the same for all networks and data.
        paces_posteriors: Whether a posterior that is trained from scratch gets a longer run, a
            warm-up of the KL and a higher rate.
    """

    prior_scale: float | None = None
    epochs: int | None = None
    paces_posteriors: bool = True


def training_defaults(checkpoint_format: int) -> TrainingDefaults:
    """The defaults of the releases that wrote checkpoints of this format."""
    if checkpoint_format == 1:
        return TrainingDefaults(prior_scale=0.1, epochs=20, paces_posteriors=False)
    return TrainingDefaults()
