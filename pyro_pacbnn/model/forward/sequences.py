"""Run a network at given weights, or part of an `nn.Sequential`, so fixed layers can run once."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from pyro_pacbnn._private_names import child_slots, forward_hooks
from pyro_pacbnn.model.forward.calling import arguments
from pyro_pacbnn.model.forward.recording import Recording


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a call of this module runs anything but its class's `forward`."""
    return bool(forward_hooks(module)) or "forward" in vars(module)


def is_stock(net: nn.Module) -> bool:
    """Whether none of the user's code runs in it."""
    return all(
        type(layer).__module__.startswith(("torch.nn.", "pyro_pacbnn."))
        and not has_forward_hooks(layer)
        for layer in net.modules()
    )


def fixed_depth(net: nn.Module, random_names: Iterable[str]) -> int:
    """How many layers of a plain `nn.Sequential` come before the first random parameter."""
    if type(net) is not nn.Sequential or has_forward_hooks(net):
        return 0
    owners = {name.partition(".")[0] for name in random_names}
    return next((depth for depth, name in enumerate(child_slots(net)) if name in owners), 0)


def run_at(
    net: nn.Module,
    slots: Mapping[str, str],
    weights: Mapping[str, Tensor],
    layers: slice | None,
    x: Tensor,
    /,
    **targets: Tensor | None,
) -> Any:
    """The result of the network, or of some of its `layers`, with `weights` in their slots.

    All of `slots` is filled even for a few layers, as one may reach another's weights.
    """
    values = {slot: weights[name] for slot, name in slots.items()}
    if isinstance(x, Recording):
        return x.replay(net, values)
    positional, named = arguments(net, x.clone())  # A first layer may work in place.
    if layers is not None:
        net = _Layers(net, layers)
        values = {f"net.{slot}": weight for slot, weight in values.items()}
    return functional_call(net, values, positional, named | targets, tie_weights=False)


class _Layers(nn.Module):
    """Some layers of an `nn.Sequential`, in a module that still holds them all."""

    def __init__(self, net: nn.Module, layers: slice) -> None:
        super().__init__()
        self.net = net
        self.layers = layers

    def forward(self, input: Any) -> Any:  # The name is that of `nn.Sequential`'s argument.
        for layer in list(child_slots(self.net).values())[self.layers]:
            input = layer(input)
        return input
