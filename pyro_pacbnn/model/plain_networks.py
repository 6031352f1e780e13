"""Copies of the user's network at given weights, which need no BNN around them."""

import copy
from collections.abc import Collection, Mapping, Sequence

from torch import Tensor, nn


def copies_at(
    net: nn.Module, sites: Collection[str], draws: Sequence[Mapping[str, Tensor]]
) -> list[nn.Module]:
    """A copy of `net` for each draw of the weights `sites`. They share the frozen parameters."""
    frozen = {
        id(parameter): copy.deepcopy(parameter)
        for name, parameter in net.named_parameters()
        if not parameter.requires_grad and name not in sites
    }
    copies = []
    for weights in draws:
        plain = copy.deepcopy(net, dict(frozen)).eval()
        for name in sites:
            parameter = plain.get_parameter(name)
            parameter.detach().copy_(weights[name].detach())
            parameter.requires_grad_(True)
        copies.append(plain)
    return copies
