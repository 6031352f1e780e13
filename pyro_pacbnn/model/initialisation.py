"""A fresh initialisation that keeps nothing of what a network has learned."""

import copy
import math
from typing import Any

import torch
from torch import nn

from pyro_pacbnn._private_names import buffer_slots, reset_method
from pyro_pacbnn._random import seeded


def fresh_copy(net: nn.Module, seed: int) -> nn.Module:
    """A CPU copy of `net` with each trainable parameter drawn anew. Frozen layers are kept."""
    fresh = copy.deepcopy(net).cpu()
    trainable = {name: p for name, p in fresh.named_parameters() if p.requires_grad}
    frozen = [(p, p.detach().clone()) for p in fresh.parameters() if not p.requires_grad]
    fan_in = fan_ins(fresh)
    with torch.no_grad(), seeded(seed, "initialisation"):
        # `reset_parameters` misses bare Parameters. NaN shows which ones it missed.
        for parameter in trainable.values():
            parameter.fill_(math.nan)
        fresh.apply(_reset)
        for name, parameter in trainable.items():
            if parameter.isnan().any():
                parameter.uniform_(-1, 1).div_(math.sqrt(fan_in[name]))
        for parameter, value in frozen:
            parameter.copy_(value)
    return fresh


def _reset(module: nn.Module) -> None:
    reset = reset_method(module)
    if reset is not None and not is_frozen(module):
        reset()


def is_frozen(module: nn.Module) -> bool:
    """Whether it has parameters, and none of them is trainable."""
    trainable = [parameter.requires_grad for parameter in module.parameters()]
    return bool(trainable) and not any(trainable)


def running_norms(net: nn.Module) -> dict[str, Any]:
    """The layers that keep running statistics, by name."""
    return {
        name: module
        for name, module in net.named_modules()
        if buffer_slots(module).get("running_mean") is not None
    }


def fan_ins(net: nn.Module) -> dict[str, int]:
    """The number of inputs to each parameter's unit. A bias takes its weight's."""
    shapes = {name: p.shape for name, p in net.named_parameters(remove_duplicate=False)}
    result = {}
    for name, shape in shapes.items():
        path, dot, leaf = name.rpartition(".")
        weight_shape = shapes.get(path + dot + leaf.replace("bias", "weight"), shape)
        result[name] = max(1, math.prod(weight_shape[1:]))
    return result
