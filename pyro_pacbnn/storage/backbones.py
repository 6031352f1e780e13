"""A pretrained backbone is saved as its name and a hash, since its weights are kept elsewhere."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.nets.backbones.base import MARK, Backbone, is_same_sample
from pyro_pacbnn.nets.backbones.loading import load_backbone
from pyro_pacbnn.nets.backbones.vision import VisionBackbone

# The name and checksums of each backbone, by its path in the network.
Described = dict[str, dict[str, Any]]


def described(bnn: BNN) -> Described:
    """The backbones that are as they were loaded. A fine-tuned one is saved like any layer."""
    random = {id(bnn.net.get_parameter(name)) for name in bnn.sites}
    return {
        path: _description(layer)
        for path, layer in bnn.net.named_modules()
        if isinstance(layer, Backbone)
        and not any(p.requires_grad or id(p) in random for p in layer.parameters())
        and layer.current_checksum() == layer.checksum
    }


def _description(layer: Backbone) -> dict[str, Any]:
    weights = {"name": _without_folder(layer.name), "checksum": layer.checksum}
    if layer.is_earlier:
        return weights
    features = {"sample": layer.sample, "tokens": layer.token_checksum()}
    return weights | features | {"revision": layer.revision}


def _without_folder(name: str) -> str:
    """A local model's name without its path, which would say too much of the user's computer."""
    return Path(name).name if Path(name).expanduser().is_dir() else name


def tensors_of(net: nn.Module, backbones: Described) -> dict[str, Tensor]:
    """The parameters of these backbones, under their names in a BNN."""
    own = {id(p) for path in backbones for p in net.get_submodule(path).parameters()}
    return {name: p.detach() for name, p in net.named_parameters("net") if id(p) in own}


def require_the_same(net: nn.Module, backbones: Described) -> None:
    """Refuse a network whose backbones do not have the weights that a model was saved with."""
    layers = dict(net.named_modules())
    for path, record in backbones.items():
        layer = layers.get(path)
        way_out = "Build it with nets.backbone from the same model"
        if record.get("revision"):
            way_out += f", with revision={record['revision']!r}"
        if not isinstance(layer, Backbone) or layer.current_checksum() != record["checksum"]:
            raise StorageError(
                f"the model was saved without the weights of its backbone {record['name']}, and "
                f"the layer {path!r} of net has other weights. {way_out}"
            )
        if "sample" in record and not (
            record["tokens"] == layer.token_checksum()
            and is_same_sample(layer.sample, record["sample"])
        ):
            raise StorageError(
                f"the backbone {record['name']} has the right weights, but gives other features "
                f"than when the model was saved: its tokenizer or settings differ. {way_out}"
            )


def needs_earlier_backbones(net: nn.Module, stored: Iterable[str]) -> bool:
    """Whether `net` has backbones of today, and the tensors with these names are from before."""
    return bool(_of_today(net)) and not any(name.endswith(MARK) for name in stored)


def with_earlier_backbones(net: nn.Module) -> nn.Module:
    """A copy whose backbones give the features that the releases up to 0.6.0 certified."""
    earlier: dict[int, Any] = {}
    for layer in _of_today(net):
        side = layer.side if isinstance(layer, VisionBackbone) else None
        name = layer.name if layer.revision is None else layer.name.partition("@")[0]
        earlier[id(layer)] = load_backbone(name, side, layer.revision, is_earlier=True)
    return copy.deepcopy(net, earlier)


def _of_today(net: nn.Module) -> list[Backbone]:
    return [part for part in net.modules() if isinstance(part, Backbone) and not part.is_earlier]
