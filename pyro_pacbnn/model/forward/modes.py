"""Training and evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Turn off dropout and batch-norm updates, and put each layer's mode back after."""
    modes = [(layer, layer.training) for layer in module.modules()]
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes:
            layer.training = training


@contextmanager
def recurrent_gradients(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Let gradients pass through recurrent layers that are in evaluation mode.

    cuDNN has a backward pass only in training mode, which without dropout is the same function.
    """
    layers = module.modules() if device.type == "cuda" else ()
    resting = [layer for layer in layers if isinstance(layer, nn.RNNBase) and not layer.training]
    rates = [layer.dropout for layer in resting]
    for layer in resting:
        layer.training = True
        layer.dropout = 0.0
    try:
        yield
    finally:
        for layer, rate in zip(resting, rates, strict=True):
            layer.training = False
            layer.dropout = rate
