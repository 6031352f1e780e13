"""From a network's text, such as `mlp:100,100`, to a network."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from pyro_pacbnn import nets
from pyro_pacbnn.data.files import Encoder
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.model.likelihoods.transform import Transform
from pyro_pacbnn.nets.committee import KINDS, Bag, Committee, Knots, Noise, committee_in
from pyro_pacbnn.nets.tables import TableFeatures, table_network
from pyro_pacbnn.tables.encode.columns import CategoryColumn, NumberColumn
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.workflow.skewed_targets import target_units
from pyro_pacbnn.workflow.user_code import import_object, is_user_code

Shape = tuple[int, ...]


def _mlp(shape: Shape, outputs: int, *hidden: int) -> nn.Module:
    return nets.mlp(math.prod(shape), outputs, hidden=hidden or (100,))


def _table(encoder: Encoder, *hidden: int) -> nn.Module:
    features = TableFeatures(*table_columns(encoder, "table"))
    return table_network(features, encoder.outputs, hidden or (256, 256))


def _committee(encoder: Encoder, members: int = 5, width: int = 32, wide: int = 0) -> nn.Module:
    """`members` of each kind. The smooth ones have `width` units, and there are `wide` of them."""
    columns = table_columns(encoder, "committee")
    kinds = KINDS | {"smooth": replace(KINDS["smooth"], hidden=(width, width))}
    counts = dict.fromkeys(kinds, members) | {"smooth": wide or members}
    bags = {name: Bag(kinds[name], counts[name], *columns, encoder.outputs) for name in kinds}
    noise = None if encoder.output.transformed is None else Noise(*columns)
    return nn.Sequential(OrderedDict(committee=Committee(bags, noise)))


def table_columns(encoder: Encoder, net: str) -> tuple[int, Knots, dict[int, int]]:
    """The arguments of `ColumnFeatures`."""
    if not isinstance(encoder.inputs, TableInputs):
        raise UsageError(
            f"{setting('net', net)} needs a table, and these inputs are arrays. Use mlp."
        )
    knots = {}
    categories = {}
    at = 0
    for column in encoder.inputs.columns:
        if isinstance(column, NumberColumn):
            knots[at] = column.knots
        elif isinstance(column, CategoryColumn) and column.indexed:
            categories[at] = len(column.labels.keys) + 1
        at += column.width
    return at, knots, categories


def is_table_network(spec: str) -> bool:
    return spec.partition(":")[0] in ("table", "committee") and not is_user_code(spec)


def is_committee(spec: str) -> bool:
    return spec.partition(":")[0] == "committee" and not is_user_code(spec)


def _linear(shape: Shape, outputs: int) -> nn.Module:
    return nets.mlp(math.prod(shape), outputs, hidden=())


def _cnn(shape: Shape, outputs: int) -> nn.Module:
    if len(shape) != 3:
        raise UsageError(
            f"{setting('net', 'cnn')} needs images, and these inputs have shape {shape}. Use mlp."
        )
    return nets.cnn(shape, outputs)


def _batch_norm_cnn(shape: Shape, outputs: int, width: int = 32) -> nn.Module:
    if len(shape) != 3 or min(shape[1:]) < 8:
        raise UsageError(
            f"{setting('net', 'bn-cnn')} needs images of at least 8x8, not inputs of shape {shape}."
        )
    return nets.batch_norm_cnn(shape, outputs, width=width)


# `name:1,2` calls the entry with (input shape, outputs, 1, 2), and a table's networks get the
# encoder for the first two. Run folders store only that text, so an entry must build the same
# architecture for ever.
NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "linear": _linear,
    "mlp": _mlp,
    "cnn": _cnn,
    "bn-cnn": _batch_norm_cnn,
    "norm-cnn": lambda shape, outputs: nets.normalised_cnn(shape, outputs),
    "table": _table,
    "committee": _committee,
}

# Each entry takes the input shape, and gives a module without parameters that saw no data.
FEATURES: dict[str, Callable[[Shape], nn.Module]] = {
    "scattering": lambda shape: nets.Scattering(grid=6),
    "standardised": lambda shape: nn.LayerNorm(list(shape), elementwise_affine=False),
}


def build_network(spec: str, shape: Shape, encoder: Encoder) -> nn.Module:
    """The network that `spec` names, initialised from the global generator."""
    if is_user_code(spec):
        return _user_network(spec, shape, encoder.outputs)
    name, _, listed = spec.partition(":")
    if name not in NETWORKS:
        raise UsageError(
            f"Unknown {setting('net')} {spec!r}. Use {', '.join(NETWORKS)}, or file.py:factory. "
            "Sizes follow a colon, as in mlp:100,100."
        )
    given = (encoder,) if is_table_network(spec) else (shape, encoder.outputs)
    try:
        sizes = [int(size) for size in listed.split(",")] if listed else []
        inspect.signature(NETWORKS[name]).bind(*given, *sizes)
    except (TypeError, ValueError):
        raise UsageError(f"{setting('net', name)} does not take the sizes {listed!r}.") from None
    if min(sizes, default=1) < 1:
        raise UsageError(f"The sizes in {setting('net', spec)} must be positive.")
    return NETWORKS[name](*given, *sizes)


def _user_network(spec: str, shape: Shape, outputs: int) -> nn.Module:
    factory = import_object(spec, setting("net"))
    rule = (
        f"{setting('net', spec)} must be a function of (input_shape, outputs) that returns an "
        "nn.Module"
    )
    if isinstance(factory, nn.Module) or not callable(factory):
        raise UsageError(f"{rule}.")
    parameters = inspect.signature(factory).parameters.values()
    takes_sizes = len(parameters) >= 2 or any(p.default is p.empty for p in parameters)
    try:
        net = factory(shape, outputs) if takes_sizes else factory()
    except Exception as error:
        raise UsageError(f"{rule}; it raised {type(error).__name__}: {error}") from error
    if not isinstance(net, nn.Module):
        raise UsageError(f"{rule}; it returned {type(net).__name__}.")
    return net


@torch.no_grad()
def apply_features(name: str | None, x: Tensor) -> Tensor:
    if name is None:
        return x
    if name not in FEATURES:
        raise UsageError(f"This release has no features named {name!r}. Upgrade pyro-pacbnn.")
    features = FEATURES[name](tuple(x.shape[1:])).eval()
    return torch.cat([features(batch) for batch in x.split(256)])


class Rescale(nn.Module):
    """A constant map to the target's units, so that model, certificate and report all use them.

    With `has_noise`, a second output is the standardised noise, which stays on the transformed
    scale.
    """

    # A certificate that was pickled before format 8 has a layer without these two.
    transform = Transform()
    has_noise = False

    def __init__(self, mean: float, scale: float, transform: Transform, has_noise: bool) -> None:
        super().__init__()
        self.mean = mean
        self.scale = scale
        self.transform = transform
        self.has_noise = has_noise

    def forward(self, standardised: Tensor) -> Tensor:
        if not self.has_noise:
            return self._restored(standardised)
        centre, noise = standardised.chunk(2, -1)
        return torch.cat([self._restored(centre), noise * self.scale], -1)

    def _restored(self, standardised: Tensor) -> Tensor:
        return self.transform.undone(standardised * self.scale + self.mean)


def in_target_units(net: nn.Module, encoder: Encoder) -> nn.Module:
    committee = committee_in(net)
    has_noise = committee is not None and committee.noise is not None
    if type(net) is not nn.Sequential:
        net = nn.Sequential(OrderedDict(net=net))
    net.add_module("target_units", Rescale(*target_units(encoder), has_noise))
    return net
