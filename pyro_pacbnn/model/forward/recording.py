"""Split one forward pass in two: what the learned weights reach, and the fixed work before it.

The first part is kept as a list of torch calls, and the second as its results. Replaying the list
at other weights gives the network's outputs on the same batch, without the fixed work.
"""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._python_dispatch import TorchDispatchMode

from pyro_pacbnn._guard import Watching, with_global_lock
from pyro_pacbnn._random import generator_state, seeded
from pyro_pacbnn.data.bundles import parts_of
from pyro_pacbnn.model.forward.calling import arguments, with_rows
from pyro_pacbnn.model.initialisation import running_norms
from pyro_pacbnn.model.tensors import all_tensors, leaves

_METADATA = frozenset(["__get__", "size", "dim", "numel", "__len__", "is_floating_point"])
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

    def with_features(self, features: list[Tensor], size: int) -> Any:
        return replace(self, features=(*features,), size=size)

    def replay(self, net: nn.Module, weights: Mapping[str, Tensor]) -> Tensor:
        """A tensor that `weights` lacks is read from `net`."""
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
        return {n: mapped(function, v, *(other[n] for other in others)) for n, v in value.items()}
    if isinstance(value, list | tuple):
        entries = [mapped(function, *each) for each in zip(value, *others, strict=True)]
        return entries if isinstance(value, list) else tuple(entries)
    return function(value, *others)


def _tensors(value: Any) -> list[Tensor]:
    entries = leaves(value) if isinstance(value, tuple | list) else [value]
    return [entry for entry in entries if isinstance(entry, Tensor)]


class _UnsplitError(Exception):
    """A replay might not do what the network does."""


class _Tripwire(TorchDispatchMode):
    """Notices learned values that pass the recorder by, as in TorchScript or `vmap`.

    Their results would count as fixed. Every kernel comes through here, whoever calls it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.memory: set[int] = set()
        self.is_armed, self.is_tripped = True, False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled in a recording, and the compiler is slow to load.

    def watch(self, tensors: Iterable[Tensor]) -> None:
        self.memory |= _memory_of(tensors)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.is_armed:
            with torch._C.DisableTorchFunction():
                self.is_tripped |= bool(
                    self.memory & _memory_of(_tensors([args, [*kwargs.values()]]))
                )
        return func(*args, **kwargs)


def _memory_of(tensors: Iterable[Tensor]) -> set[int]:
    return {t.untyped_storage().data_ptr() for t in tensors if t.layout == torch.strided} - {0}


class _Recorder(Watching):
    def __init__(self, net: nn.Module, learned: Mapping[str, Tensor], device: str) -> None:
        super().__init__()
        self.own = {id(tensor): Ref("tensor", name) for name, tensor in all_tensors(net).items()}
        self.reached = {id(t): (Ref("tensor", name), t, t._version) for name, t in learned.items()}
        self.calls: list[Call] = []
        self.features: list[Tensor] = []
        self.results: list[Tensor] = []  # Kept alive, so that no other tensor takes their ids.
        self.fixed_sizes: dict[int, int] = {}
        self.device, self.autocast = device, torch.is_autocast_enabled(device)
        self.tripwire = _Tripwire()
        self.tripwire.watch(learned.values())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        given = _tensors([args, [*kwargs.values()]])
        is_noise = "dropout" in name and bool(kwargs.get("training")) and kwargs.get("p") != 0
        if not is_noise and not any(id(tensor) in self.reached for tensor in given):
            self.fixed_sizes |= {id(t): t.numel() for t in given if isinstance(t, nn.Parameter)}
            return func(*args, **kwargs)
        count, versions = len(self.features), [tensor._version for tensor in given]
        call = (func, mapped(self.ref, args), mapped(self.ref, kwargs))
        self.tripwire.is_armed = False
        result = func(*args, **kwargs | {"training": False}) if is_noise else func(*args, **kwargs)
        if is_noise and result is args[0] and not kwargs.get("inplace"):
            result = result.clone()
        self.tripwire.is_armed = True
        if not (results := _tensors(result)) and name in _METADATA:
            del self.features[count:]
            return result
        changed = [t for t, version in zip(given, versions, strict=True) if t._version != version]
        if (
            not results  # A value went to Python, which may branch on it.
            or not all(tensor.is_floating_point() for tensor in results)  # It may set a shape.
            or any(id(tensor) not in self.reached for tensor in changed)
            or not torch.is_grad_enabled()  # As in a custom backward pass, which a replay lacks.
            or torch.is_autocast_enabled(self.device) != self.autocast
        ):
            raise _UnsplitError
        self.calls.append(call)
        self.tripwire.watch(results)
        for tensor in results:
            self.reached[id(tensor)] = Ref("result", len(self.results)), tensor, tensor._version
            self.results.append(tensor)
        return result

    def ref(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) in self.reached:
            ref, _, version = self.reached[id(value)]
            if value._version != version:  # It was changed through a view.
                raise _UnsplitError
            return ref
        if id(value) in self.own:
            return self.own[id(value)]
        self.features.append(value.detach().clone())
        return Ref("feature", len(self.features) - 1)


@with_global_lock
def record(net: nn.Module, learned: Mapping[str, Tensor], x: Tensor) -> Recording | None:
    """None where there is little fixed work, or a replay might differ from the network.

    Args:
        learned: The parameters that may change, under each name that they have.
    """
    ids = {id(tensor): tensor.numel() for tensor in learned.values()}
    enough = max(1, _LEAST_FIXED_SHARE * sum(ids.values()))
    if (
        sum(p.numel() for p in net.parameters() if id(p) not in ids) < enough
        or any(norm.training for norm in running_norms(net).values())
        or any(part.requires_grad for part in parts_of(x))
    ):
        return None
    try:
        with torch.inference_mode(False), torch.enable_grad(), seeded(0, "recording"):
            # With gradients, so that a hook on them is seen.
            copies = {n: t.detach().clone().requires_grad_() for n, t in learned.items()}
            before, recorder = _random_state(x.device), _Recorder(net, copies, x.device.type)
            positional, named = arguments(net, x.clone())
            with recorder, recorder.tripwire:
                outputs = functional_call(net, copies, positional, named, tie_weights=False)
                with_rows(outputs, x).contiguous()
            is_noisy = _random_state(x.device) != before
    except Exception:  # The plain run that follows will raise whatever is the network's own.
        return None
    is_whole = bool(recorder.calls) and recorder.calls[-1][0] is Tensor.contiguous
    is_whole &= not recorder.tripwire.is_tripped
    if is_noisy or not is_whole or sum(recorder.fixed_sizes.values()) < enough:
        return None
    return Recording((*recorder.calls,), (*recorder.features,), len(x))


def _random_state(device: torch.device) -> tuple[Any, ...]:
    words, *rest = np.random.get_state()[1:]  # type: ignore[index]
    return generator_state(device), random.getstate(), words.tobytes(), *rest
