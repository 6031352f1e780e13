"""An ensemble's predictions from the frozen features that its BNN has kept since training."""

import weakref
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.sampling.frozen import FrozenFeatures


class FrozenShortcut:
    """It does not keep the BNN alive. The rows that are scored again judge what it gives.

    Args:
        bnn: The model that the members were drawn from.
        draws: The weights of each member.
    """

    def __init__(self, bnn: BNN, draws: Sequence[Mapping[str, Tensor]]) -> None:
        self.bnn = weakref.ref(bnn)
        self.draws = draws

    def opened(self, plain: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """A function like `plain`, which gives each member's predictions, for one pass."""
        bnn = self.bnn()
        if bnn is None or bnn.observer is not None:
            return plain
        table: FrozenFeatures | None = None
        is_open = False

        def predictions(x: Tensor) -> Tensor:
            nonlocal table, is_open
            with evaluating(bnn):
                if not is_open:  # It takes some inputs to find the frozen part.
                    bnn.set_up(x)  # It cannot do so from features, and may not have run yet.
                    table = FrozenFeatures.open(bnn, x)
                    is_open = True
                features = x if table is None else table(x)
                if features is x:
                    return plain(x)
                return torch.stack([bnn.run(dict(draw), features) for draw in self.draws])

        return predictions
