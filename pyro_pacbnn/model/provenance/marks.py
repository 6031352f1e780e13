"""Marks on a network's layers that name the examples which each tensor has learned from.

They travel with copies and with single layers, so that a trained network is known again when it
comes back as a pretrained one. A `state_dict` leaves them behind.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import TypeAlias

import torch
from torch import nn

from pyro_pacbnn.data.examples import packed
from pyro_pacbnn.data.seen import Seen

Marks: TypeAlias = Mapping[str, tuple[Seen, ...]]

KEY, _KEY_OF_FORMAT_1 = "_pacbnn_seen", "_pacbnn_trained_on"
# In place of a tensor's name: the layer's plain attributes, which nothing resets.
ATTRIBUTES = "*"


def marks_on(net: nn.Module) -> Marks:
    found: dict[str, tuple[Seen, ...]] = {}
    for path, layer in net.named_modules():
        pickled = (Seen(packed(torch.tensor(r))) for r in vars(layer).get(_KEY_OF_FORMAT_1, ()))
        own = dict.fromkeys(layer._parameters, (*pickled,)) | vars(layer).get(KEY, {})
        found |= {f"{path}.{leaf}".lstrip("."): seen for leaf, seen in own.items() if seen}
    return found


def add_marks(net: nn.Module, marks: Marks) -> None:
    known = marks_on(net)
    for name, seen in marks.items():
        path, _, leaf = name.rpartition(".")
        layer = vars(net.get_submodule(path))
        layer[KEY] = layer.get(KEY, {}) | {leaf: (*dict.fromkeys([*known.get(name, ()), *seen]),)}


def note_training(net: nn.Module, names: Iterable[str], seen: tuple[Seen, ...]) -> None:
    """Mark these tensors, in each layer that they are tied into."""
    tensors = dict(net.named_parameters(remove_duplicate=False)) | dict(net.named_buffers())
    trained = {id(tensors[name]) for name in names}
    marked = [name for name, tensor in tensors.items() if id(tensor) in trained]
    # A parametrisation takes its marks along when it is removed, so its layer gets them too.
    marked += [re.sub(r"parametrizations\.(\w+)\..*", r"\1", name) for name in marked]
    add_marks(net, dict.fromkeys(marked, seen))


def keep_marks(net: nn.Module, given: Collection[str] = ()) -> None:
    """Forget the history of all other tensors, whose values have been replaced."""
    kept = _on_given(net, given)
    for layer in net.modules():
        for key in (KEY, _KEY_OF_FORMAT_1):
            vars(layer).pop(key, None)
    add_marks(net, kept)


def seen_by(net: nn.Module, given: Collection[str] = ()) -> tuple[Seen, ...]:
    """What the `given` tensors, and the plain attributes, have learned from."""
    return (*dict.fromkeys(seen for marks in _on_given(net, given).values() for seen in marks),)


def _on_given(net: nn.Module, given: Collection[str]) -> Marks:
    present = {*dict(net.named_parameters(remove_duplicate=False)), *dict(net.named_buffers())}

    def lives_on(name: str) -> bool:  # Pruning and weight norm rename a layer's tensors.
        layer = name[: name.rfind(".") + 1]
        return name not in present and any(other.startswith(layer) for other in given)

    return {
        name: seen
        for name, seen in marks_on(net).items()
        if name in given
        or lives_on(name)
        or name.endswith(ATTRIBUTES)
        or name.partition("running_")[0] + "running_*" in given
    }
