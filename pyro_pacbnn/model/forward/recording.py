"""Split one forward pass in two: what the learned weights reach, and the fixed work before it.

The first part is kept as a list of torch calls, and the second as its results. Replaying the list
at other weights gives the network's outputs on the same batch, without the fixed work.
"""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from pyro_pacbnn._guard import Watching, with_global_lock
from pyro_pacbnn._private_names import KernelWatch, version_of, without_function_modes
from pyro_pacbnn._random import generator_state, seeded
from pyro_pacbnn.data.bundles import parts_of
from pyro_pacbnn.model.forward.calling import arguments, with_rows
from pyro_pacbnn.model.initialisation import running_norms
from pyro_pacbnn.model.tensors import METADATA_FUNCTIONS, all_tensors, leaves

# A recording costs a run of the learned part, which only enough fixed work repays.
_LEAST_FIXED_SHARE = 0.1


@dataclass(frozen=True)
class Ref:
    """An argument that a replay fills in: a network's tensor, a feature, a result, or the size."""

    kind: str
    key: Any = None


SIZE = Ref("size")
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Recording:
    """Stands in for a batch of inputs in `BNN.run` and `BNN.observe`.

    Attributes:
        calls: In order. The last gives the outputs.
        features: The tensors that the fixed work hands to the calls.
    """

    calls: tuple[Call, ...]
    features: tuple[Tensor, ...]
    size: int

    def __len__(self) -> int:
        return self.size

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.size])

    def with_features(self, features: list[Tensor], size: int) -> "Recording":
        """The same calls, for a batch of `size` examples that has these features."""
        return replace(self, features=tuple(features), size=size)

    def replay(self, net: nn.Module, weights: Mapping[str, Tensor]) -> Tensor:
        """The network's outputs at `weights`. A tensor that they lack is read from `net`."""
        features = [feature.clone() for feature in self.features]  # A call may work in place.
        results: list[Tensor] = []

        def filled(value: Any) -> Any:
            if not isinstance(value, Ref):
                return value
            if value.kind == "tensor":
                return weights[value.key] if value.key in weights else attrgetter(value.key)(net)
            if value == SIZE:
                return self.size
            return (features if value.kind == "feature" else results)[value.key]

        for function, args, kwargs in self.calls:
            results += _tensors(function(*mapped(filled, args), **mapped(filled, kwargs)))
        return results[-1]


def mapped(function: Callable[..., Any], value: Any, *others: Any) -> Any:
    """Apply `function` to each entry of nested arguments, beside those of `others`."""
    if isinstance(value, slice):
        ends = ((each.start, each.stop, each.step) for each in (value, *others))
        return slice(*mapped(function, *ends))
    if isinstance(value, dict):
        return {
            key: mapped(function, entry, *(other[key] for other in others))
            for key, entry in value.items()
        }
    if isinstance(value, list | tuple):
        entries = [mapped(function, *each) for each in zip(value, *others, strict=True)]
        return entries if isinstance(value, list) else tuple(entries)
    return function(value, *others)


def _tensors(value: object) -> list[Tensor]:
    entries = leaves(value) if isinstance(value, tuple | list) else [value]
    return [entry for entry in entries if isinstance(entry, Tensor)]


class _UnsplitError(Exception):
    """A replay might not do what the network does."""


class _Tripwire(KernelWatch):
    """Notices learned values that pass the recorder by, as in TorchScript or `vmap`.

    Their results would count as fixed. Every kernel comes through here, whoever calls it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.memory: set[int] = set()
        self.is_armed = True
        self.is_tripped = False

    def watch(self, tensors: Iterable[Tensor]) -> None:
        self.memory |= _memory_of(tensors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_armed:
            with without_function_modes():
                read = _memory_of(_tensors([args, list(kwargs.values())]))
            self.is_tripped |= bool(self.memory & read)
        return func(*args, **kwargs)


def _memory_of(tensors: Iterable[Tensor]) -> set[int]:
    return {t.untyped_storage().data_ptr() for t in tensors if t.layout == torch.strided} - {0}


class _Reached(NamedTuple):
    """A tensor that the learned weights reach, its name in a replay, and its version then."""

    ref: Ref
    tensor: Tensor
    version: int


class _Recorder(Watching):
    """Keeps each torch call that reads a learned tensor or a result of one, and each dropout.

    Attributes:
        fixed_sizes: The size of each parameter that the other calls read, by its id.
    """

    def __init__(self, net: nn.Module, learned: Mapping[str, Tensor], device: str) -> None:
        super().__init__()
        self.own = {id(tensor): Ref("tensor", name) for name, tensor in all_tensors(net).items()}
        self.reached: dict[int, _Reached] = {}
        for name, tensor in learned.items():
            self._reach(tensor, Ref("tensor", name))
        self.calls: list[Call] = []
        self.features: list[Tensor] = []
        self.results: list[Tensor] = []  # Kept alive, so that no other tensor takes their ids.
        self.fixed_sizes: dict[int, int] = {}
        self.device = device
        self.autocast = torch.is_autocast_enabled(device)
        self.tripwire = _Tripwire()
        self.tripwire.watch(learned.values())

    def _reach(self, tensor: Tensor, ref: Ref) -> None:
        self.reached[id(tensor)] = _Reached(ref, tensor, version_of(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        given = _tensors([args, list(kwargs.values())])
        is_noise = "dropout" in name and bool(kwargs.get("training")) and kwargs.get("p") != 0
        if not is_noise and not any(id(tensor) in self.reached for tensor in given):
            self.fixed_sizes |= {id(t): t.numel() for t in given if isinstance(t, nn.Parameter)}
            return func(*args, **kwargs)

        features_before = len(self.features)
        versions = [version_of(tensor) for tensor in given]
        call = (func, mapped(self.ref, args), mapped(self.ref, kwargs))
        self.tripwire.is_armed = False
        result = _without_noise(func, args, kwargs) if is_noise else func(*args, **kwargs)
        self.tripwire.is_armed = True
        results = _tensors(result)
        if not results and name in METADATA_FUNCTIONS:
            del self.features[features_before:]
            return result

        pairs = zip(given, versions, strict=True)
        changed = [tensor for tensor, version in pairs if version_of(tensor) != version]
        self._require_replayable(results, changed)
        self.calls.append(call)
        self.tripwire.watch(results)
        for tensor in results:
            self._reach(tensor, Ref("result", len(self.results)))
            self.results.append(tensor)
        return result

    def _require_replayable(self, results: list[Tensor], changed: list[Tensor]) -> None:
        if (
            not results  # A value went to Python, which may branch on it.
            or not all(tensor.is_floating_point() for tensor in results)  # It may set a shape.
            or any(id(tensor) not in self.reached for tensor in changed)
            or not torch.is_grad_enabled()  # As in a custom backward pass, which a replay lacks.
            or torch.is_autocast_enabled(self.device) != self.autocast
        ):
            raise _UnsplitError

    def ref(self, value: object) -> object:
        """What stands for this argument in the recording. An unknown tensor becomes a feature."""
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.reached:
            reached = self.reached[id(value)]
            if version_of(value) != reached.version:  # It was changed through a view.
                raise _UnsplitError
            return reached.ref
        if id(value) in self.own:
            return self.own[id(value)]
        self.features.append(value.detach().clone())
        return Ref("feature", len(self.features) - 1)


def _without_noise(
    dropout: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """Its result if it dropped nothing. The replay draws the masks."""
    result = dropout(*args, **kwargs | {"training": False})
    return result.clone() if result is args[0] and not kwargs.get("inplace") else result


@with_global_lock
def record(net: nn.Module, learned: Mapping[str, Tensor], x: Tensor) -> Recording | None:
    """Record one run. None where there is little fixed work, or a replay might differ from it.

    Args:
        net: The network.
        learned: The parameters that may change, under each name that they have.
        x: A batch of inputs.
    """
    learned_sizes = {id(tensor): tensor.numel() for tensor in learned.values()}
    enough = max(1, _LEAST_FIXED_SHARE * sum(learned_sizes.values()))
    if (
        sum(p.numel() for p in net.parameters() if id(p) not in learned_sizes) < enough
        or any(norm.training for norm in running_norms(net).values())
        or any(part.requires_grad for part in parts_of(x))
    ):
        return None
    try:
        with torch.inference_mode(False), torch.enable_grad(), seeded(0, "recording"):
            # With gradients, so that a hook on them is seen.
            copies = {name: t.detach().clone().requires_grad_() for name, t in learned.items()}
            before = random_state(x.device)
            recorder = _Recorder(net, copies, x.device.type)
            positional, named = arguments(net, x.clone())
            with recorder, recorder.tripwire:
                outputs = functional_call(net, copies, positional, named, tie_weights=False)
                with_rows(outputs, x).contiguous()  # A last call, whose result is the outputs.
            is_noisy = random_state(x.device) != before
    except Exception:  # The plain run that follows will raise whatever is the network's own.
        return None
    ends_in_outputs = bool(recorder.calls) and recorder.calls[-1][0] is Tensor.contiguous
    if is_noisy or recorder.tripwire.is_tripped or not ends_in_outputs:
        return None
    if sum(recorder.fixed_sizes.values()) < enough:
        return None
    return Recording(tuple(recorder.calls), tuple(recorder.features), len(x))


def random_state(device: torch.device) -> tuple[object, ...]:
    """The state of the global generators of torch, Python and numpy."""
    words, *rest = np.random.get_state()[1:]  # type: ignore[index]
    return generator_state(device), random.getstate(), words.tobytes(), *rest
