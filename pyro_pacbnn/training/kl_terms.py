"""The KL and its gradient on spans of a guide's flat vectors, in closed form where there is one."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, TypeAlias

import pyro
import torch
from pyro.distributions import Distribution
from torch import Tensor

from pyro_pacbnn._private_names import base_of
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import NormalScaleMixture, elementwise, is_family, tensors_in
from pyro_pacbnn.model.priors.latents import followed_priors
from pyro_pacbnn.training.flat_guides import Flats

# The KL's weight in the objective. A CUDA graph reads it from the device.
Factor: TypeAlias = float | Tensor


class GaussianPenalty:
    """The exact KL to N(centre, scale^2)."""

    needs_draw = False

    def __init__(self, flats: Flats, scale: float, centre: Tensor) -> None:
        self.flats = flats
        self.prior_scale = scale
        self.centre = centre if centre.any() else None
        self.scratch = None if self.centre is None else torch.empty_like(centre)

    def value(self) -> Tensor:
        f = self.flats
        scale = self.prior_scale
        spread = 0.5 * self.squares().double() / scale**2
        return spread + len(f.loc) * (torch.as_tensor(scale, dtype=torch.float64).log() - 0.5)

    def squares(self) -> Tensor:
        """E |w - centre|^2: all that the KL's gradient in the prior's scale needs."""
        shift = self._shift()
        scale = self.flats.scale
        return shift.dot(shift) + scale.dot(scale)

    def add_gradients(self, factor: Factor, to_scales: bool) -> None:
        f = self.flats
        pull = factor / self.prior_scale**2
        if isinstance(pull, Tensor):  # A sampled scale stays on the device too.
            f.loc_grad.addcmul_(self._shift(), pull)
            if to_scales:
                f.log_scale_grad.addcmul_(torch.mul(f.scale, pull, out=self._spare), f.scale)
            return
        f.loc_grad.add_(self._shift(), alpha=pull)
        if to_scales:
            f.log_scale_grad.addcmul_(f.scale, f.scale, value=pull)

    @cached_property
    def _spare(self) -> Tensor:
        return torch.empty_like(self.flats.scale)

    def _shift(self) -> Tensor:
        if self.centre is None:
            return self.flats.loc
        return torch.sub(self.flats.loc, self.centre, out=self.scratch)


class ElementwisePenalty:
    """The exact KL to Gaussians that each have a scale of their own."""

    needs_draw = False

    def __init__(self, flats: Flats, scale: Tensor, centre: Tensor) -> None:
        self.flats = flats
        self.centre = centre
        self.precision = scale**-2
        self.constant = (scale.double().log() - 0.5).sum()

    def value(self) -> Tensor:
        f = self.flats
        squares = (f.loc - self.centre).square_().addcmul_(f.scale, f.scale)
        return 0.5 * squares.mul_(self.precision).sum(dtype=torch.float64) + self.constant

    def add_gradients(self, factor: Factor, to_scales: bool) -> None:
        f = self.flats
        precision, number = _with_plain_number(self.precision, factor)
        f.loc_grad.addcmul_(f.loc - self.centre, precision, value=number)
        if to_scales:
            f.log_scale_grad.addcmul_(f.scale.square(), precision, value=number)


class MixturePenalty:
    """The guide's exact entropy, and -log p of a scale mixture at the step's own draw."""

    needs_draw = True

    def __init__(self, flats: Flats, pi: float, scale1: float, scale2: float) -> None:
        (narrow, narrow_share), (wide, wide_share) = sorted([(scale1, pi), (scale2, 1 - pi)])
        self.flats = flats
        self.scratch = torch.empty_like(flats.loc)
        self.precision = wide**-2
        self.extra_precision = narrow**-2 - wide**-2
        self.log_wide_peak = math.log(wide_share / wide)
        self.odds_at_zero = flats.loc.new_tensor(
            math.log(narrow_share / narrow) - self.log_wide_peak
        )

    def value(self) -> Tensor:
        f = self.flats
        narrow_gain = torch.nn.functional.softplus(self._narrow_log_odds()).sum()
        wide = 0.5 * self.precision * f.weights.dot(f.weights).double()
        return wide - narrow_gain - len(f.loc) * (self.log_wide_peak + 0.5)

    def add_gradients(self, factor: Factor, to_scales: bool) -> None:
        f = self.flats
        narrow_share = self._narrow_log_odds().sigmoid_()
        if self.extra_precision:
            pull = narrow_share.add_(self.precision / self.extra_precision).mul_(f.weights)
        else:
            pull = f.weights
        pull, number = _with_plain_number(pull, factor)
        number *= self.extra_precision or self.precision
        f.loc_grad.add_(pull, alpha=number)
        if to_scales:
            f.log_scale_grad.addcmul_(pull, f.offset, value=number)

    def _narrow_log_odds(self) -> Tensor:
        w = self.flats.weights
        torch.addcmul(self.odds_at_zero, w, w, value=-0.5 * self.extra_precision, out=self.scratch)
        return self.scratch.clamp_min_(-40)  # Far below, the sigmoid is a slow denormal.


Penalty = GaussianPenalty | ElementwisePenalty | MixturePenalty


@dataclass(frozen=True)
class Plan:
    """How each latent's share of the KL is found. Those that are in neither dict are sampled.

    Attributes:
        fixed: Priors whose constants a penalty takes.
        conditional: Gaussians whose one scale depends on other latents, or is learned.
    """

    fixed: dict[str, Distribution]
    conditional: dict[str, Distribution]


def plan_penalties(bnn: BNN) -> Plan | None:
    """None unless each Gaussian latent, and each weight that is a latent, has a penalty."""
    priors, follower = followed_priors(bnn.program, bnn.latents, bnn.latents)
    if priors is None:
        return None

    def varies(thing: object) -> bool:
        return follower.marks(thing) or any(tensor.requires_grad for tensor in tensors_in(thing))

    plan = Plan({}, {})
    weights = [name for name in bnn.sites if name in bnn.latents]
    for name, prior in priors.items():
        is_gaussian = is_family(prior, "Normal") or is_family(prior, "LogNormal")
        if not varies(prior) and (_constants(prior) or is_gaussian):
            plan.fixed[name] = prior
        elif is_gaussian and not varies(prior.loc) and _is_one_number(prior.scale):
            plan.conditional[name] = prior
        elif is_gaussian or name in weights:
            return None
    if len(plan.fixed) < len(priors):
        # Under local reparameterisation a weight has no drawn value for another prior to read.
        priors, follower = followed_priors(bnn.program, bnn.latents, weights)
        return None if priors is None or follower.marks([*priors.values()]) else plan
    return plan


def build_penalties(bnn: BNN, plan: Plan, flats: Flats) -> dict[str, Penalty]:
    """One for each run of neighbours whose priors have the same constants, by its first name.

    Minus the sum of the log-scales is part of every KL, and is left to the caller.
    """
    penalties: dict[str, Penalty] = {}
    priors = plan.fixed | plan.conditional
    start = 0
    for constants, run in groupby(bnn.latents, lambda n: _constants(plan.fixed.get(n)) or n):
        shapes = {name: bnn.latents[name].free_shape for name in run}
        span = flats.span(start, start + sum(shape.numel() for shape in shapes.values()))
        start += len(span.loc)
        first = next(iter(shapes))
        if isinstance(constants, tuple) and len(constants) > 1:
            penalties[first] = MixturePenalty(span, *constants)  # type: ignore[arg-type]
        elif first in priors:
            centre = torch.cat([priors[n].loc.expand(shapes[n]).flatten() for n in shapes])
            scale = priors[first].scale
            if first in plan.fixed and constants == first:
                scales = scale.expand(shapes[first]).flatten()
                penalties[first] = ElementwisePenalty(span, scales, centre)
            else:
                penalties[first] = GaussianPenalty(span, float(scale.detach().min()), centre)
    return penalties


class ProgramTerm:
    """Runs the prior at each step, for derived weights and for the KL's part without a formula."""

    def __init__(self, bnn: BNN, plan: Plan, penalties: dict[str, Any]) -> None:
        self.bnn = bnn
        self.conditional = {name: penalties[name] for name in plan.conditional}
        self.sampled = [name for name in bnn.latents if name not in plan.fixed | plan.conditional]
        self.transforms = {n: z.transform(bnn.program.anchor) for n, z in bnn.latents.items()}
        self.sampled_kl = bnn.program.anchor
        # Each weight is a real latent, and the others reach the loss only through the KL.
        is_direct = all(name in bnn.latents and bnn.latents[name].is_real for name in bnn.sites)
        self.only_sets_scales = is_direct and bnn.observer is None
        sizes = [len(penalty.flats.loc) for penalty in self.conditional.values()]
        self.sizes = bnn.program.anchor.new_tensor(sizes)

    def run(self, leaves: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """The weights, and a term with the rest of the KL's gradient in the drawn `leaves`."""
        values = {name: self.transforms[name](leaf) for name, leaf in leaves.items()}
        with pyro.validation_enabled(False):
            trace, weights = self.bnn.program.trace(values)
            term = self.bnn.program.anchor
            for name in self.sampled:
                volume = self.transforms[name].log_abs_det_jacobian(leaves[name], values[name])
                term = term - trace.nodes[name]["fn"].log_prob(values[name]) - volume.sum()
        self.sampled_kl = term.detach()
        if self.conditional:
            priors = (elementwise(trace.nodes[name]["fn"]) for name in self.conditional)
            scales = torch.stack([_one_number(prior.scale) for prior in priors])
            penalties = self.conditional.values()
            for penalty, scale in zip(penalties, scales.detach(), strict=True):
                penalty.prior_scale = scale
            squares = torch.stack([penalty.squares() for penalty in penalties])
            term = term + (self.sizes * scales.log() + 0.5 * squares / scales.square()).sum()
        return weights, term

    def value(self) -> Tensor:
        count = sum(self.bnn.latents[name].free_shape.numel() for name in self.sampled)
        return self.sampled_kl - count * 0.5 * math.log(2 * math.pi * math.e)


def _with_plain_number(values: Tensor, factor: Factor) -> tuple[Tensor, float]:
    """The same product, with a number that torch's fused operations take as `alpha`."""
    return (values * factor, 1.0) if isinstance(factor, Tensor) else (values, factor)


def _is_one_number(tensor: Tensor) -> bool:
    return all(
        size == 1 or not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def _one_number(expanded: Tensor) -> Tensor:
    """Through what was expanded where possible, or the gradient would pass every weight."""
    base = base_of(expanded)
    return base.view(()) if base is not None and base.numel() == 1 else expanded.flatten()[0]


def _constants(prior: Distribution) -> tuple[float, ...]:
    """(scale,) or (pi, scale1, scale2) if they are the same across the tensor, or else ()."""
    if is_family(prior, "Normal") or is_family(prior, "LogNormal"):  # Gaussian when unconstrained.
        parts = [prior.scale]
    elif type(prior) is NormalScaleMixture and ((prior.pi > 0) & (prior.pi < 1)).all():
        parts = [prior.pi, prior.scale1, prior.scale2]
    else:
        return ()
    if any(part.min() != part.max() for part in parts):
        return ()
    return tuple(float(part.detach().min()) for part in parts)
