"""How far each of a guide's parameters should move in one step, at a learning rate of 1.

The size of a latent's step follows from its prior. A guide may keep its latents in parameters of
any kind, so their steps are measured: each is the change that moves a mean by its latent's step, or
a spread by its own size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyro
import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import elementwise, is_family
from pyro_pacbnn.model.guides import Guide
from pyro_pacbnn.model.guides.geometry import Linearised, random_signs, typical_trace, widths
from pyro_pacbnn.model.initialisation import fan_ins
from pyro_pacbnn.model.priors.latents import latent_sites

# The step of a parameter that has no prior scale of its own.
PLAIN_UNIT = 0.1
# A noise scale must follow residuals that shrink by orders of magnitude, so it takes long steps.
NOISE_UNIT = 10.0
_PROBES = 8


def noise_latents(bnn: BNN) -> list[str]:
    """Not the layers of a network that gives the noise: those are weights like any others."""
    return [
        name
        for name in bnn.nuisance_latents
        if name in bnn.own_latents or not bnn.latents[name].is_real or "." not in name
    ]


@dataclass(frozen=True)
class LatentStep:
    """One latent's step and the middle of its prior, both in its unconstrained space."""

    unit: Tensor
    middle: Tensor
    grows: bool
    is_half_cauchy: bool

    def at(self, loc: Tensor) -> Tensor:
        """The step from `loc`. It grows far from the middle, so any distance is soon covered."""
        if not self.grows:
            return self.unit.expand(loc.shape)
        return torch.maximum(self.unit, (loc.detach() - self.middle).abs_().div_(2))


def latent_steps(bnn: BNN, is_automatic: bool) -> dict[str, LatentStep]:
    """Each latent's step is the width of its prior.

    If `is_automatic`, it is cut to what keeps a network's signal alive under a vague prior, and
    grows far from the prior's middle.
    """
    with seeded(0, "step sizes"):
        sites = latent_sites(typical_trace(bnn.program)[0])
        middles = {name: sites[name]["value"] for name in bnn.latents}
        limits = _limits(bnn, middles) if is_automatic else {}
    is_hierarchical = bnn.fixed_priors() is None
    noise = noise_latents(bnn)
    steps = {}
    for name, latent in bnn.latents.items():
        middle = latent.transform(middles[name]).inv(middles[name])
        width = widths(elementwise(sites[name]["fn"])) if latent.is_real else None
        if width is None:
            width = middle.new_full((), PLAIN_UNIT if name in bnn.sites else 1.0)
        elif is_hierarchical and name in bnn.sites:  # It may widen as its scale is learned.
            width = width.clamp_min(PLAIN_UNIT)
        unit = width.clamp_max(limits.get(name, math.inf))
        is_scale = not latent.is_real and name not in bnn.sites
        if name in noise:
            unit = middle.new_full((), NOISE_UNIT)
        grows = is_automatic and not is_scale
        is_half_cauchy = is_family(elementwise(sites[name]["fn"]), "HalfCauchy")
        steps[name] = LatentStep(_compact(unit), _compact(middle), grows, is_half_cauchy)
    return steps


def _compact(values: Tensor) -> Tensor:
    """One number in place of a tensor that holds no other."""
    first = values.flatten()[:1]
    return first.reshape(()).clone() if len(first) and (values == first).all() else values


def _limits(bnn: BNN, middles: Mapping[str, Tensor]) -> dict[str, float]:
    """The change in each latent that moves a weight by 2 / sqrt(fan-in)."""
    fan_in = fan_ins(bnn.net)
    sizes = {name: 2 / math.sqrt(fan_in[name]) for name in bnn.sites}
    if all(name in bnn.latents and bnn.latents[name].is_real for name in sizes):
        return sizes
    # The others are scales, whose logarithms may move freely.
    shifts = {name: z for name, z in bnn.latents.items() if z.is_real or name in sizes}
    gains = Linearised(bnn.program, shifts, middles, sizes).gains(sizes)
    return {name: 1 / gain for name, gain in gains.items() if 0 < gain < math.inf}


def measured_steps(
    guide: Guide, parameters: Sequence[Tensor], steps: Mapping[str, LatentStep], seed: int
) -> list[Tensor]:
    """The step of each element of each parameter, from how much it now moves the guide's draws."""
    with seeded(seed, "step sizes"), torch.enable_grad(), pyro.validation_enabled(False):
        effects = _Effects(guide, parameters, steps)
        first = effects.squared(0)
        second = effects.squared(1)
        # Where each element moves one number, the signs of a probe change nothing.
        pairs = zip(first, second, strict=True)
        is_exact = bool(torch.stack([torch.isclose(*pair, atol=0).all() for pair in pairs]).all())
        probes = [first, second]
        if not is_exact:
            probes += [effects.squared(index) for index in range(2, _PROBES)]
        totals = [None] * len(parameters) if is_exact else effects.summed()
    count = sum(latent.free_shape.numel() for latent in guide.latents.values())
    longest = torch.stack([step.unit.max() for step in steps.values()]).max().clamp_min(1.0)
    units = []
    for parameter, total, *found in zip(parameters, totals, *probes, strict=True):
        squares = torch.stack(found).mean(0)
        unit = squares.rsqrt()
        if total is not None:  # A scale that many latents share should move each by its own size.
            unit = torch.fmax(unit, total.abs() / squares)
        # An element that has little effect now, as behind a weight of zero, may soon have more.
        unit = torch.fmin(unit, parameter.detach().abs().clamp_min(longest))
        is_live = squares > 0
        # The steps of elements that move the same latent add up, like those of a random walk.
        crowding = (is_live.sum() / count).clamp_min(1.0).sqrt()
        units.append(torch.where(is_live, unit, PLAIN_UNIT) / crowding)
    return units


class _Effects:
    """The guide's centres in units of their steps, and its spreads in units of themselves."""

    def __init__(
        self, guide: Guide, parameters: Sequence[Tensor], steps: Mapping[str, LatentStep]
    ) -> None:
        self.parameters = parameters
        self.centres: list[list[Tensor]] = []
        self.spreads: list[list[Tensor]] = []
        normals = guide.normals()
        if normals is not None:
            self.centres.append([loc / steps[n].at(loc) for n, (loc, _) in normals.items()])
            self.spreads.append([scale / scale.detach() for _, scale in normals.values()])
            return
        draws = [_unconstrained_draw(guide) for _ in range(_PROBES + 1)]
        self.centres = [[] for _ in range(_PROBES)]
        self.spreads = [[] for _ in range(_PROBES)]
        for name, step in steps.items():
            values = [draw[name] for draw in draws]
            scale, loc = torch.std_mean(torch.stack(values).detach(), 0)
            unit = torch.maximum(step.at(loc), scale)
            per_spread = torch.where(scale > 0, 1 / (math.sqrt(2) * scale), 0.0)
            for index in range(_PROBES):
                self.centres[index].append(values[index] / unit)
                self.spreads[index].append((values[index + 1] - values[index]) * per_spread)

    def squared(self, index: int) -> list[Tensor]:
        """One estimate of the squared length of each element's column of the Jacobian."""
        index %= len(self.centres)
        outputs = self.centres[index] + self.spreads[index]
        signed = [output * random_signs(output) for output in outputs]
        return [gradient.square() for gradient in _gradients(signed, self.parameters)]

    def summed(self) -> list[Tensor]:
        """Each element's effect on the sum of all spreads."""
        sizes = [output.abs() for outputs in self.spreads for output in outputs]
        return [gradient / len(self.spreads) for gradient in _gradients(sizes, self.parameters)]


def spread_parameters(guide: Guide, parameters: Sequence[Tensor]) -> list[Tensor]:
    """The parameters that set a guide's spread. In a correlated guide all are taken to."""
    if not parameters:
        return []
    with seeded(0, "step sizes"), torch.enable_grad(), pyro.validation_enabled(False):
        normals = guide.normals()
        if normals is None:
            first = _unconstrained_draw(guide)
            second = _unconstrained_draw(guide)
            is_point = all(torch.equal(first[name], second[name]) for name in first)
            return [] if is_point else list(parameters)
        gradients = _gradients([scale.log() for _, scale in normals.values()], parameters)
    return [p for p, gradient in zip(parameters, gradients, strict=True) if gradient.any()]


def _gradients(outputs: Sequence[Tensor], parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """Those of the sum of all outputs."""
    total = torch.stack([output.sum() for output in outputs]).sum()
    if not total.requires_grad:
        return [torch.zeros_like(parameter) for parameter in parameters]
    return torch.autograd.grad(total, parameters, retain_graph=True, materialize_grads=True)


def _unconstrained_draw(guide: Guide) -> dict[str, Tensor]:
    sites = guide.trace().nodes
    return {
        name: latent.transform(sites[name]["value"]).inv(sites[name]["value"])
        for name, latent in guide.latents.items()
    }
