"""A pretrained backbone is saved as its name and a hash, since its weights are kept elsewhere."""

from pathlib import Path

from torch import Tensor, nn

from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.nets.backbones import Backbone

# The name and checksum of each backbone, by its path in the network.
Described = dict[str, dict[str, str]]


def described(bnn: BNN) -> Described:
    """The backbones that are as they were loaded. A fine-tuned one is saved like any layer."""
    random = {id(bnn.net.get_parameter(name)) for name in bnn.sites}
    return {
        path: {"name": _without_folder(layer.name), "checksum": layer.checksum}
        for path, layer in bnn.net.named_modules()
        if isinstance(layer, Backbone)
        and not any(p.requires_grad or id(p) in random for p in layer.parameters())
        and layer.current_checksum() == layer.checksum
    }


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
        if not isinstance(layer, Backbone) or layer.current_checksum() != record["checksum"]:
            raise StorageError(
                f"the model was saved without the weights of its backbone {record['name']}, and "
                f"the layer {path!r} of net has other weights. Build it with nets.backbone from "
                "the same model"
            )
