"""Leave on a network a record of what `fit` has taught it, outside the guide as well."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.tensors import alike
from pyro_pacbnn.training.checkpoints import restore, snapshot

_OUTSIDE_THE_NETWORK = (
    "training changed what the network computes through a global, a class attribute or a "
    "closure, which is outside the KL. Keep that value in a buffer, and let fit_prior fit it"
)


@contextmanager
def remembering(bnn: BNN, seen: tuple[Seen, ...], x: Tensor) -> Iterator[None]:
    """Around training on the examples `seen`, of which `x` holds a few."""
    x = x[len(x) // 2 :]  # Not the network's first batch, from which it may have set itself up.
    start = snapshot(bnn)
    first = _outputs(bnn.as_built(), x)
    bnn.note_training(seen)
    try:
        yield
    finally:
        bnn.note_training(seen)
        end = snapshot(bnn)
        restore(bnn, start)
        as_built = _outputs(bnn.as_built(), x)
        as_trained = _outputs(bnn, x)
        restore(bnn, end)
        if not alike(first, as_built):
            bnn.provenance.note_flaw(_OUTSIDE_THE_NETWORK)
        if not alike(first, as_trained):
            bnn.provenance.note_learning_attributes(bnn.net, seen)


@torch.no_grad()
def _outputs(bnn: BNN, x: Tensor) -> Tensor:
    with evaluating(bnn), seeded(0, "remembering"):
        try:
            return bnn.observe(bnn.mean_weights(), x).readable
        except Exception:  # As built, a network may lack an attribute that it was given later.
            return torch.empty(0)
