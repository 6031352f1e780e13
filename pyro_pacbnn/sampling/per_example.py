"""An exact, independent draw of every weight for each example of a batch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward import sequences
from pyro_pacbnn.model.guides import Normals
from pyro_pacbnn.sampling.draws import device_generator
from pyro_pacbnn.sampling.frozen import FrozenFeatures
from pyro_pacbnn.sampling.layers import Layer, UnplannedUseError, Usage, WeightWatch, probe_usage
from pyro_pacbnn.sampling.reference_forward import ReferenceForward, Weights

# A Gaussian number, and its use as a weight of its own, cost about this many multiplications.
_COST_OF_A_WEIGHT = 200
_ALWAYS_CHEAP_WEIGHTS = 20_000
_WEIGHTS_PER_BATCH = 2**22


class PerExampleDraws:
    """Dense layers draw their outputs, which is exact for them. The others draw real weights.

    The first `fixed_depth` layers have no random weights, so many draws can share their `features`.
    With `frozen`, so can all the work that no random weight reaches. If the first random layer is
    dense, its outputs have one law in all draws for a batch, which is computed once.
    """

    def __init__(
        self,
        bnn: BNN,
        normals: Normals,
        usage: Usage,
        fixed_depth: int,
        frozen: FrozenFeatures | None = None,
    ) -> None:
        self.bnn = bnn
        self.normals = normals
        self.kinds = usage.kinds
        self.fixed_depth = fixed_depth
        self.frozen = frozen
        self.variances = {name: scale.square() for name, (_, scale) in normals.items()}
        # If a weight reaches the outputs by a path that is not watched, they come out as NaN.
        self.stand_ins = {
            name: loc.new_full((), math.nan).expand_as(loc) for name, (loc, _) in normals.items()
        }
        self.first_law: _OutputLaw | None = None
        real = _real_weights(bnn, usage)
        self.batch_size = max(2, min(256, _WEIGHTS_PER_BATCH // real)) if real else 1024

    def features(self, x: Tensor) -> Tensor:
        """The part of the work on these inputs that is the same for every draw."""
        self.first_law = None  # The caller may have changed the rounding.
        if not self.fixed_depth:
            return self.frozen(x) if self.frozen else x
        with WeightWatch(self.stand_ins, {}, len(x)):
            return self.bnn.run_layers(self.stand_ins, x, slice(self.fixed_depth))

    def draw(
        self, features: Tensor, generator: torch.Generator, shown: Sequence[int] = ()
    ) -> tuple[Tensor, Iterator[Weights]]:
        """The batch's outputs, and for each row in `shown` weights that should give its own."""
        layers = slice(self.fixed_depth, None) if self.fixed_depth else None
        with _Draw(self, len(features), generator, list(shown)) as draw:
            outputs = self.bnn.run_layers(self.stand_ins, features, layers)
        return outputs, map(draw.weights_of, range(len(shown)))


def plan_per_example(
    definition: ReferenceForward, *, at_any_cost: bool, frozen: FrozenFeatures | None = None
) -> PerExampleDraws | str:
    """Per-example draws for this network, or the reason why it can have none."""
    bnn = definition.bnn
    normals = {
        name: (loc.detach(), scale.detach())
        for name, (loc, scale) in bnn.weight_normals().items()
        if name not in bnn.nuisance_latents
    }
    if definition.is_noisy:
        return "it draws noise of its own, which the examples of a batch may share"
    are_latents = bnn.sites.keys() <= bnn.latents.keys()
    if not are_latents or normals.keys() != bnn.latents.keys() - bnn.nuisance_latents:
        return "its weights are not independent Gaussians under the guide"
    usage = probe_usage(bnn, definition.x)
    kinds = {name: kind for name, kind in usage.kinds.items() if name in normals}
    kinds = {name: kind for name, kind in kinds.items() if kind != "stacked"}
    usage = replace(usage, kinds=kinds)
    others = [name for name in normals if name not in kinds]
    if others:
        return f"{others[0]!r} is not used exactly once, by a linear or convolutional layer"
    affordable = max(_ALWAYS_CHEAP_WEIGHTS, 4 * usage.multiplications / _COST_OF_A_WEIGHT)
    if not at_any_cost and _real_weights(bnn, usage) > affordable:
        return "the noise would cost more than a few forward passes"
    # Wider than the posterior, which may be too narrow to show a mix-up.
    wide = {
        name: (loc, scale.clamp_min(loc.norm() / (2 * loc.numel() ** 0.5)))
        for name, (loc, scale) in normals.items()
    }
    for depth, table in _ways_to_share_work(bnn, frozen):
        if _passes_trial(PerExampleDraws(bnn, wide, usage, depth, table), definition):
            return PerExampleDraws(bnn, normals, usage, depth, table)
    return "its layers do not keep one row for each example"


def _ways_to_share_work(
    bnn: BNN, frozen: FrozenFeatures | None
) -> Iterator[tuple[int, FrozenFeatures | None]]:
    """The `fixed_depth` and `frozen` of each plan that is worth a trial, the fastest first."""
    if frozen:
        yield 0, frozen
    depth = sequences.fixed_depth(bnn.net, bnn.sites)
    if depth:
        yield depth, None
    yield 0, None


def _real_weights(bnn: BNN, usage: Usage) -> int:
    """How many weights are really drawn for each example."""
    return sum(bnn.sites[name].numel() for name, kind in usage.kinds.items() if kind != "dense")


def _passes_trial(plan: PerExampleDraws, definition: ReferenceForward) -> bool:
    """Whether the plan gives some examples what the whole network does at the same weights."""
    generator = device_generator(plan.bnn.device, 0, "per-example trial")
    # Too few examples repeat, as they will when a small data set fills a batch.
    batch = [index % len(definition.x) for index in range(max(8, min(32, len(definition.x))))]
    shown = range(0, len(batch), 2)
    try:
        features = plan.features(definition.x[torch.tensor(batch)])
        for _ in range(3 if plan.fixed_depth else 1):  # The features must outlast their uses.
            outputs, networks = plan.draw(features, generator, shown)
    except Exception as error:
        # A network need not work in two parts: its features may be a tuple, say.
        if plan.fixed_depth or isinstance(error, UnplannedUseError):
            return False
        raise
    rows = [definition.rows[index] for index in batch[::2]]
    return bool(outputs.isfinite().all()) and definition.agrees(outputs[::2], None, rows, networks)


class _OutputLaw(NamedTuple):
    """The mean and spread of a dense layer's outputs, and all that they were computed from."""

    weight: str
    bias: Tensor | None
    inputs: Tensor
    mean: Tensor
    spread: Tensor

    def is_that_of(self, layer: Layer, weight: str) -> bool:
        is_same_layer = self.weight == weight and self.bias is layer.bias
        return is_same_layer and torch.equal(self.inputs, layer.inputs)


class _DenseDraw(NamedTuple):
    """The names of a dense layer's tensors, and the inputs and noise of the rows that are shown."""

    weight: str
    bias: str | None
    inputs: Tensor
    noise: Tensor


class _Draw(WeightWatch):
    """One forward pass. It keeps what the rows in `shown` were given, so they can be rerun."""

    def __init__(
        self, plan: PerExampleDraws, batch: int, generator: torch.Generator, shown: list[int]
    ) -> None:
        super().__init__(plan.stand_ins, plan.kinds, batch)
        self.plan = plan
        self.normals = plan.normals
        self.variances = plan.variances
        self.has_drawn = False
        self.generator = generator
        self.shown = torch.tensor(shown) if shown else None
        self.real: dict[str, Tensor] = {}
        self.dense: list[_DenseDraw] = []

    def layer(self, layer: Layer, weight: str | None, bias: str | None) -> Tensor:
        inputs = layer.inputs
        if weight is None:
            outputs = layer.apply(inputs, layer.weight, None)
        elif layer.kind == "dense":
            return self._dense_outputs(layer, weight, bias)
        elif layer.kind == "conv":
            # Each example becomes a group of channels of one wide image.
            wide = layer.apply(
                inputs.reshape(1, -1, *inputs.shape[2:]),
                self._values(weight).flatten(0, 1),
                None,
                groups=self.batch * layer.options.get("groups", 1),
            )
            outputs = wide.reshape(self.batch, -1, *wide.shape[2:])
        else:
            rows = inputs.reshape(self.batch, -1, inputs.shape[-1])
            outputs = (rows @ self._values(weight).mT).view(*inputs.shape[:-1], -1)
        if layer.bias is None:
            return outputs
        return outputs.add_(layer.per_channel(self._values(bias) if bias else layer.bias[None]))

    def _values(self, name: str) -> Tensor:
        """A draw of this weight for each example, along a new first axis."""
        loc, scale = self.normals[name]
        self.has_drawn = True
        values = loc.new_empty(self.batch, *loc.shape).normal_(generator=self.generator)
        values.mul_(scale).add_(loc)
        if self.shown is not None:
            self.real[name] = values[self.shown]
        return values

    def _dense_outputs(self, layer: Layer, weight: str, bias: str | None) -> Tensor:
        """Draw the outputs, which are Gaussian given the inputs, in place of the weights."""
        if self.has_drawn:
            mean, spread = self._moments(layer, weight, bias)
        else:
            mean, spread = self._first_moments(layer, weight, bias)
        self.has_drawn = True
        noise = torch.empty_like(mean).normal_(generator=self.generator)
        if self.shown is not None:
            self.dense.append(_DenseDraw(weight, bias, layer.inputs[self.shown], noise[self.shown]))
        return torch.addcmul(mean, spread, noise, out=noise)

    def _first_moments(self, layer: Layer, weight: str, bias: str | None) -> tuple[Tensor, Tensor]:
        law = self.plan.first_law
        if law is None or not law.is_that_of(layer, weight):
            moments = self._moments(layer, weight, bias)
            # A copy, since the network may change its inputs in place.
            law = _OutputLaw(weight, layer.bias, layer.inputs.clone(), *moments)
            self.plan.first_law = law
        return law.mean, law.spread

    def _moments(self, layer: Layer, weight: str, bias: str | None) -> tuple[Tensor, Tensor]:
        inputs = layer.inputs
        weight_loc, weight_scale = self.normals[weight]
        bias_loc = self.normals[bias][0] if bias else layer.bias
        bias_variance = self.variances[bias] if bias else None
        mean = layer.apply(inputs, weight_loc, bias_loc)
        spread = layer.apply(inputs.square(), self.variances[weight], bias_variance).sqrt_()
        least = torch.finfo(mean.dtype).tiny ** 0.25
        lowest, highest = spread.aminmax()
        if not (lowest > least and highest < math.inf):
            # The squares may have left the type's range, so those rows are done again in float64.
            rows = ~((spread.amin(1) > least) & spread.amax(1).isfinite())
            sizes = inputs[rows].abs().amax(1, keepdim=True).double().clamp_min(1e-300)
            scaled = (inputs[rows] / sizes).square() @ weight_scale.double().square().T
            spread[rows] = self._with_bias(sizes * scaled.sqrt(), bias).to(spread)
        return mean, spread

    def _with_bias(self, spread: Tensor, bias: str | None) -> Tensor:
        return spread.hypot(self.normals[bias][1].double()) if bias else spread

    def weights_of(self, index: int) -> Weights:
        """Weights that give the shown row `index` the outputs that it was drawn.

        In a dense layer they are the likeliest among all that do.
        """
        weights = {name: loc for name, (loc, _) in self.normals.items()}
        weights |= {name: values[index] for name, values in self.real.items()}
        for weight, bias, inputs, noise in self.dense:
            size = inputs[index].abs().max().clamp_min(torch.finfo(inputs.dtype).tiny)
            loc, scale = self.normals[weight]
            terms = scale * (inputs[index] / size)
            norms = torch.linalg.vector_norm(terms, dim=1, dtype=torch.float64)
            pull = (noise[index] / self._with_bias(size * norms, bias)).nan_to_num(0.0, 0.0, 0.0)
            weights[weight] = loc.addcmul(terms.mul_((size * pull).to(terms)[:, None]), scale)
            if bias:
                loc, scale = self.normals[bias]
                weights[bias] = loc + scale * (scale * pull).to(scale)
        return weights
