"""A user's table, arrays or images as the tensors of a run."""

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.encode.targets import certificate_note, quantities
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.workflow.named_sets import Pair

# Beyond this, float32 targets keep fewer than three digits of their variation.
_LARGEST_OFFSET = 1e4


def encoded(source: Source, encoder: Encoder) -> tuple[Pair, tuple[str, ...]]:
    """The examples, and what the encoder says of them."""
    arrays = encoder.encode(source)
    assert arrays.y is not None and source.target is not None
    # Undoing the scaling would push a target that lies on a limit of its range beyond it.
    y = arrays.y if encoder.classes else quantities(source.target).astype(np.float32)
    return (torch.from_numpy(arrays.x), torch.from_numpy(y)), arrays.notes


def encoded_with_notes(source: Source, encoder: Encoder) -> tuple[Pair, tuple[str, ...]]:
    """`encoded`, with all that there is to say about how the training data was read."""
    if abs(encoder.target_mean) > _LARGEST_OFFSET * encoder.target_scale:
        raise DataError(
            f"The target varies by about {encoder.target_scale:.3g} around "
            f"{encoder.target_mean:.9g}, too little for single precision. Subtract a round number."
        )
    examples, notes = encoded(source, encoder)
    return examples, (*source.notes, *encoder.notes, *notes)


def note_on_the_unit(source: Source, encoder: Encoder) -> str:
    """What the certificate's statement must add about the target."""
    return certificate_note(source, is_quantity=not encoder.classes)


def declined_rows(source: Source, encoder: Encoder) -> Tensor:
    """True for each row that is left unanswered, whatever the network makes of it."""
    inputs = source.inputs
    if isinstance(inputs, tuple) or (isinstance(inputs, np.ndarray) and inputs.dtype.kind != "f"):
        return torch.zeros(len(source), dtype=torch.bool)  # They cannot have gaps.
    return torch.from_numpy(encoder.encode(source).is_declined)
