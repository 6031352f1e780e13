"""The user's own losses, of which nothing is taken on trust."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn._checks import require_positive
from pyro_pacbnn.certificates.losses.base import SHIPPED, Loss, within_limits


@dataclass(frozen=True)
class Bounded(Loss):
    """The user's own loss. Every value is checked against the declared range.

    Attributes:
        function: From the network's outputs and the targets to one loss for each example. An
            example's loss must not depend on the others, nor on anything fitted to the data. Where
            the network observes `y` itself, its outputs are that site's mean or logits.
        low: The least value that it can take, on any example.
        high: The greatest.
        name: What a certificate calls it.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    low: float
    high: float
    _: KW_ONLY
    name: str = "custom"
    reads_predictions = False

    def __post_init__(self) -> None:
        require_positive("high - low", self.high - self.low)
        if self.name in SHIPPED:
            raise ValueError(f"{self.name!r} is the name of a shipped loss: choose another")

    def __call__(self, likelihood: Any, outputs: Tensor, targets: Tensor) -> Tensor:
        values = Bounded.unchecked(self, likelihood, outputs, targets)
        return within_limits(self.name, values, len(outputs), self.low, self.high)

    def unchecked(self, likelihood: Any, outputs: Tensor, targets: Tensor) -> Tensor:
        # A model may give labels, whose type would cut each loss down to a whole number.
        dtype = outputs.dtype if outputs.is_floating_point() else torch.float64
        return torch.as_tensor(self.function(outputs, targets)).to(outputs.device, dtype)

    def limits(self, likelihood: Any, outputs: Tensor) -> tuple[float, float]:
        return float(self.low), float(self.high)

    def settings(self) -> dict[str, float]:
        return {"low": float(self.low), "high": float(self.high)}
