"""Marks on a network's layers that name the examples which each tensor has learned from.

They travel with copies and with single layers, so that a trained network is known again when it
comes back as a pretrained one. A `state_dict` leaves them behind.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

from torch import nn

from pyro_pacbnn._private_names import parameter_slots
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.model.tensors import full_name

# For the name of each tensor, the samples that it has learned from.
Marks: TypeAlias = Mapping[str, tuple[Seen, ...]]

# The attribute in which a layer keeps the marks of its own tensors.
KEY = "_pacbnn_seen"
# In place of a tensor's name: the layer's plain attributes, which nothing resets.
ATTRIBUTES = "*"


def marks_on(net: nn.Module) -> Marks:
    """The marks of all its layers, under the tensors' names within `net`."""
    found: dict[str, tuple[Seen, ...]] = {}
    for path, layer in net.named_modules():
        # A layer's parameters come first, in their own order, which a saved model keeps.
        own = dict.fromkeys(parameter_slots(layer), ()) | vars(layer).get(KEY, {})
        found |= {full_name(path, leaf): seen for leaf, seen in own.items() if seen}
    return found


def add_marks(net: nn.Module, marks: Marks) -> None:
    """Add these marks to those that the tensors have."""
    for name, seen in marks.items():
        path, _, leaf = name.rpartition(".")
        layer = net.get_submodule(path)
        # A new dict, since a shallow copy of the layer may share the old one.
        own = dict(vars(layer).get(KEY, {}))
        own[leaf] = distinct([*own.get(leaf, ()), *seen])
        vars(layer)[KEY] = own


def distinct(samples: Iterable[Seen]) -> tuple[Seen, ...]:
    """Each sample once, in the order in which they first come."""
    return tuple(dict.fromkeys(samples))


def note_training(net: nn.Module, names: Iterable[str], seen: tuple[Seen, ...]) -> None:
    """Mark these tensors, in each layer that they are tied into."""
    tensors = dict(net.named_parameters(remove_duplicate=False)) | dict(net.named_buffers())
    trained = {id(tensors[name]) for name in names}
    marked = [name for name, tensor in tensors.items() if id(tensor) in trained]
    # A parametrisation takes its marks along when it is removed, so its layer gets them too.
    marked += [re.sub(r"parametrizations\.(\w+)\..*", r"\1", name) for name in marked]
    add_marks(net, dict.fromkeys(marked, seen))


def keep_marks(net: nn.Module, given: Collection[str] = ()) -> None:
    """Keep the marks of the `given` tensors alone, because the others have new values."""
    kept = _on_given(net, given)
    for layer in net.modules():
        vars(layer).pop(KEY, None)
    add_marks(net, kept)


def seen_by(net: nn.Module, given: Collection[str] = ()) -> tuple[Seen, ...]:
    """What the `given` tensors, and the plain attributes, have learned from."""
    return distinct(seen for marks in _on_given(net, given).values() for seen in marks)


def _on_given(net: nn.Module, given: Collection[str]) -> Marks:
    present = dict(net.named_parameters(remove_duplicate=False)) | dict(net.named_buffers())

    def counts(name: str) -> bool:
        if name in given or name.endswith(ATTRIBUTES):
            return True
        # "norm.running_*" stands for all the statistics of that layer.
        if name.partition("running_")[0] + "running_*" in given:
            return True
        # Pruning and weight norm rename a layer's tensors, and their values live on.
        layer = name[: name.rfind(".") + 1]
        return name not in present and any(other.startswith(layer) for other in given)

    return {name: seen for name, seen in marks_on(net).items() if counts(name)}
