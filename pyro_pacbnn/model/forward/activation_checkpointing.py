"""Networks that use activation checkpointing, and so run parts of themselves again in backward.

By then the drawn weights would have left their slots, and the gradients would be those of others.
"""

import traceback
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils import checkpoint

from pyro_pacbnn._guard import Watching
from pyro_pacbnn.model.forward.calling import arguments, with_rows


class _Lookout(Watching):
    """Notices a torch call that is made from inside `torch.utils.checkpoint`."""

    has_seen = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frames = traceback.walk_stack(None)
        self.has_seen |= any(frame.f_code.co_filename == checkpoint.__file__ for frame, _ in frames)
        return func(*args, **(kwargs or {}))


def uses_checkpoints(run: Callable[[], object]) -> bool:
    """Whether `run` passes through `torch.utils.checkpoint`, whether or not it then fails."""
    lookout = _Lookout()
    with suppress(Exception), warnings.catch_warnings(action="ignore"), lookout:
        run()
    return lookout.has_seen


def run_with_recomputation(
    net: nn.Module, slots: Mapping[str, str], weights: Mapping[str, Tensor], x: Tensor
) -> Tensor:
    """The outputs at `weights`, which are put back in their slots for the backward pass."""
    values: dict[str, Tensor] = {name: p for name, p in net.named_parameters() if p.requires_grad}
    values |= {slot: weights[name] for slot, name in slots.items()}
    inputs = [x] if isinstance(x, Tensor) and x.requires_grad else []
    return _WithWeightsInBackward.apply(net, list(values), x, *values.values(), *inputs)


class _WithWeightsInBackward(torch.autograd.Function):
    """Runs the network on a graph of its own, so that it controls the backward pass through it.

    The tensors are the values for `names`, followed by the inputs if those need a gradient.
    """

    @staticmethod
    def forward(ctx: Any, net: nn.Module, names: list[str], x: Tensor, *tensors: Tensor) -> Tensor:
        ctx.leaves = [t.detach().requires_grad_(t.requires_grad) for t in tensors]
        ctx.holder = _Holder(net)
        ctx.values = {f"net.{name}": leaf for name, leaf in zip(names, ctx.leaves, strict=False)}
        with torch.enable_grad():
            x = ctx.leaves[-1] if len(tensors) > len(names) else x
            positional, named = arguments(net, x.clone())
            outputs = functional_call(ctx.holder, ctx.values, (lambda: net(*positional, **named),))
            ctx.outputs = with_rows(outputs, x)
        return ctx.outputs.detach().clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        functional_call(ctx.holder, ctx.values, (lambda: ctx.outputs.backward(gradient),))
        return None, None, None, *(leaf.grad for leaf in ctx.leaves)


class _Holder(nn.Module):
    """Lets `functional_call` hold the weights in place while any function runs."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()
