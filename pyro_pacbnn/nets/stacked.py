"""The dense layers of several networks of one shape, computed at once."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function


def stacked_linear(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """From [networks, rows, inputs] to [networks, rows, outputs].

    The networks' weights lie below one another, as [networks x outputs, inputs].
    """
    if has_torch_function((input, weight, bias)):  # A gradient estimator sees it as one layer.
        result: Tensor = handle_torch_function(
            stacked_linear, (input, weight, bias), input, weight, bias
        )
        return result
    networks = input.shape[0]
    weights = weight.view(networks, -1, weight.shape[1])
    return torch.baddbmm(bias.view(networks, 1, -1), input, weights.mT)


class StackedLinear(nn.Module):
    """An `nn.Linear` for each of several networks, each with inputs of its own."""

    def __init__(self, networks: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(networks * outputs, inputs))
        self.bias = nn.Parameter(torch.empty(networks * outputs))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reach = 1 / math.sqrt(self.weight.shape[1])
        nn.init.uniform_(self.weight, -reach, reach)
        nn.init.uniform_(self.bias, -reach, reach)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[0] == 1:
            return functional.linear(x[0], self.weight, self.bias)[None]
        return stacked_linear(x, self.weight, self.bias)
