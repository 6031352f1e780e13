"""An optimiser that trains small convolutional networks in few epochs."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.8
_FILTER_RATE = 6.0
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.AdamW):
    """Orthogonalised momentum (Muon) for convolution filters, and AdamW for everything else.

    A bank of filters, read as a matrix with a row for each, keeps its norm, so it needs no weight
    decay. Its step has the singular vectors of the Nesterov momentum, and singular values of
    about 6 `lr` times the root mean square of the filters' norms. This suits filters that feed a
    batch norm, which undoes their scale.
    """

    def __init__(self, groups: Iterable[Any], lr: float) -> None:
        super().__init__(groups, lr=lr, weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if closure is not None:
            raise ValueError("Muon takes no closure: call backward, then step")
        for group in self.param_groups:
            for filters in group["params"]:
                if filters.ndim > 2 and filters.grad is not None:
                    self._turn(filters, filters.grad, _FILTER_RATE * group["lr"])
                    filters.grad = None  # AdamW skips what has no gradient.
        super().step()

    def _turn(self, filters: Tensor, gradient: Tensor, rate: float) -> None:
        state = self.state[filters]
        if not state:
            # Adam's load_state_dict wants a "step" in every parameter's state.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(filters))
        momentum = state["momentum"].mul_(_MOMENTUM).add_(gradient)
        direction = orthogonalised((gradient + _MOMENTUM * momentum).flatten(1))
        norm = filters.norm()
        has_norm = norm > 0  # Filters that start at zero have none to keep yet.
        length = torch.where(has_norm, rate * norm / len(filters) ** 0.5, rate)
        filters.sub_(direction.view_as(filters) * length)
        filters.mul_(torch.where(has_norm, norm / filters.norm(), 1.0))


def orthogonalised(matrix: Tensor, steps: int = 3) -> Tensor:
    """The matrix with its singular values pushed toward 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T, steps).T.contiguous()
    linear, cubic, quintic = _NEWTON_SCHULZ
    result = matrix / matrix.norm().clamp_min(torch.finfo(matrix.dtype).tiny)
    for _ in range(steps):
        gram = result @ result.T
        result = linear * result + (cubic * gram + quintic * gram @ gram) @ result
    return result
