"""Watch how a forward pass uses its random weights, without patching torch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from pyro_pacbnn._guard import Watching
from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.tensors import METADATA_FUNCTIONS, leaves
from pyro_pacbnn.nets.stacked import stacked_linear

# "dense" is a linear layer on [batch, features]; "tokens" is one with further axes between.
# "stacked" is the dense layers of several networks, on [networks, batch, features].
Kind: TypeAlias = Literal["dense", "tokens", "conv", "stacked"]

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


class UnplannedUseError(RuntimeError):
    """A weight was used in a way that the probe batches did not show."""


@dataclass(frozen=True)
class Layer:
    """One call of a linear or convolutional function, on a batch along the first axis."""

    kind: Kind
    function: Callable[..., Tensor]
    inputs: Tensor
    weight: Tensor
    bias: Tensor | None
    options: dict[str, Any]

    def apply(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        """The same function with the same options, on other tensors."""
        return self.function(inputs, weight, bias, **(self.options | options))

    def per_channel(self, values: Tensor) -> Tensor:
        """[batch, channels] values, shaped to broadcast against the inputs or the outputs."""
        between = (1,) * (self.inputs.ndim - 2)
        shape = (-1, *between) if self.kind == "conv" else (*between, -1)
        return values.view(len(values), *shape)


class WeightWatch(Watching):
    """Hands `layer` each call whose weight or bias is watched. Any other use is unplanned."""

    def __init__(
        self, watched: Mapping[str, Tensor], kinds: Mapping[str, Kind], batch: int
    ) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in watched.items()}
        self.unused = dict(kinds)
        self.batch = batch

    def layer(self, layer: Layer, weight: str | None, bias: str | None) -> Tensor:
        """The layer's outputs. `weight` and `bias` are names, or None where not watched."""
        raise NotImplementedError

    def note_use(self, names: list[str], kind: Kind | None) -> None:
        """Refuse a second use of these weights, or one of another kind. None is no layer at all."""
        for name in names:
            if kind is None or self.unused.pop(name, None) != kind:
                raise UnplannedUseError(f"the network uses {name!r} differently on some batches")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        arguments = leaves((*args, *kwargs.values()))
        used = [self.names[id(value)] for value in arguments if id(value) in self.names]
        if not used:
            return func(*args, **kwargs)
        layer = self._as_layer(func, args, kwargs)
        if layer is not None:
            self.note_use(used, layer.kind)
            weight = self.names.get(id(layer.weight))
            bias = self.names.get(id(layer.bias))
            return self.layer(layer, weight, bias)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) or getattr(func, "__name__", "") not in METADATA_FUNCTIONS:
            self.note_use(used, None)
        return result

    def _as_layer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Layer | None:
        """The call as a layer, if it is one that has the examples along its first axis."""
        if func is stacked_linear and id(args[0]) not in self.names:
            inputs, weight, bias = args
            is_by_example = inputs.shape[1] == self.batch
            return Layer("stacked", func, inputs, weight, bias, {}) if is_by_example else None
        if func is not functional.linear and func not in _CONVOLUTIONS:
            return None
        options = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        inputs = options.pop("input")
        weight = options.pop("weight")
        bias = options.pop("bias", None)
        if id(inputs) in self.names or inputs.ndim < 2 or len(inputs) != self.batch:
            return None
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
        if func is functional.linear and weight.ndim == 2:
            return Layer("dense" if inputs.ndim == 2 else "tokens", func, inputs, weight, bias, {})
        if func in _CONVOLUTIONS and inputs.ndim == weight.ndim:
            return Layer("conv", func, inputs, weight, bias, options)
        return None


@dataclass(frozen=True)
class Usage:
    """The weights that are used once by one layer, and the multiplications an example costs."""

    kinds: dict[str, Kind]
    multiplications: int


class _Probe(WeightWatch):
    """Runs the network unchanged, and lists each use of each weight."""

    def __init__(self, watched: Mapping[str, Tensor], batch: int) -> None:
        super().__init__(watched, {}, batch)
        self.uses: dict[str, list[Kind | None]] = {name: [] for name in watched}
        self.multiplications = 0

    def note_use(self, names: list[str], kind: Kind | None) -> None:
        for name in names:
            self.uses[name].append(kind)

    def layer(self, layer: Layer, weight: str | None, bias: str | None) -> Tensor:
        outputs = layer.apply(layer.inputs, layer.weight, layer.bias)
        self.multiplications += outputs[0].numel() * layer.weight[0].numel()
        return outputs


@torch.no_grad()
def probe_usage(bnn: BNN, x: Tensor) -> Usage:
    """Find out how the network uses its random weights.

    It runs two batch sizes, as an axis of some other meaning may match one of them by chance.
    """
    weights = bnn.mean_weights()
    watched = {name: weights[name] for name in bnn.sites}
    buffers = [(buffer, buffer.clone()) for buffer in bnn.net.buffers()]
    probes = [_Probe(watched, batch) for batch in (3, 7)]
    for probe in probes:
        inputs = x[torch.arange(probe.batch) % len(x)]
        with seeded(0, "probe"), probe:
            bnn.run(weights, inputs)
    for buffer, before in buffers:
        buffer.copy_(before)
    first, second = probes
    kinds = {
        name: uses[0]
        for name, uses in first.uses.items()
        if len(uses) == 1 and uses[0] is not None and uses == second.uses[name]
    }
    return Usage(kinds, first.multiplications)
