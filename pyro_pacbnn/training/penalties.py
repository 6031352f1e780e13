"""The KL and its gradient in closed form, on spans of the mean-field guide's flat vectors."""

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import NormalScaleMixture, is_family
from pyro_pacbnn.model.guides.mean_field import MeanField


@dataclass(frozen=True)
class Flats:
    """The vectors of one step, where weights = loc + offset and offset = scale x noise."""

    loc: Tensor
    log_scale: Tensor
    scale: Tensor
    offset: Tensor
    weights: Tensor
    loc_grad: Tensor
    log_scale_grad: Tensor

    def span(self, start: int, stop: int) -> "Flats":
        return Flats(*(vector[start:stop] for vector in vars(self).values()))


class GaussianPenalty:
    """The exact KL to N(centre, scale^2)."""

    needs_draw = False

    def __init__(self, flats: Flats, scale: float, centre: Tensor) -> None:
        self.flats, self.prior_scale, self.precision = flats, scale, scale**-2
        self.centre = centre if centre.any() else None
        self.scratch = None if self.centre is None else torch.empty_like(centre)

    def value(self) -> Tensor:
        f, shift = self.flats, self._shift()
        squares = 0.5 * self.precision * (shift.dot(shift).double() + f.scale.dot(f.scale))
        return squares - f.log_scale.sum() + len(shift) * (math.log(self.prior_scale) - 0.5)

    def add_gradients(self, factor: float) -> None:
        f = self.flats
        f.loc_grad.add_(self._shift(), alpha=factor * self.precision)
        f.log_scale_grad.addcmul_(f.scale, f.scale, value=factor * self.precision)

    def _shift(self) -> Tensor:
        if self.centre is None:
            return self.flats.loc
        return torch.sub(self.flats.loc, self.centre, out=self.scratch)


class MixturePenalty:
    """The guide's exact entropy, and -log p of a scale mixture at the step's own draw."""

    needs_draw = True

    def __init__(self, flats: Flats, pi: float, scale1: float, scale2: float) -> None:
        (wide, wide_share), (narrow, narrow_share) = sorted([(scale1, pi), (scale2, 1 - pi)])[::-1]
        self.flats, self.scratch = flats, torch.empty_like(flats.loc)
        self.precision, self.extra_precision = wide**-2, narrow**-2 - wide**-2
        self.log_wide_peak = math.log(wide_share / wide)
        self.odds_at_zero = flats.loc.new_tensor(
            math.log(narrow_share / narrow) - self.log_wide_peak
        )

    def value(self) -> Tensor:
        f = self.flats
        narrow_gain = torch.nn.functional.softplus(self._narrow_log_odds()).sum()
        wide = 0.5 * self.precision * f.weights.dot(f.weights).double()
        return wide - narrow_gain - f.log_scale.sum() - len(f.loc) * (self.log_wide_peak + 0.5)

    def add_gradients(self, factor: float) -> None:
        f = self.flats
        narrow_share = self._narrow_log_odds().sigmoid_()
        if self.extra_precision:
            pull = narrow_share.add_(self.precision / self.extra_precision).mul_(f.weights)
        else:
            pull = f.weights
        factor *= self.extra_precision or self.precision
        f.loc_grad.add_(pull, alpha=factor)
        f.log_scale_grad.addcmul_(pull, f.offset, value=factor)

    def _narrow_log_odds(self) -> Tensor:
        w = self.flats.weights
        torch.addcmul(self.odds_at_zero, w, w, value=-0.5 * self.extra_precision, out=self.scratch)
        return self.scratch.clamp_min_(-40)  # Far below, the sigmoid is a slow denormal.


Penalty = GaussianPenalty | MixturePenalty


def closed_form_priors(bnn: BNN) -> dict[str, Any] | None:
    """The weights' priors, if the guide is mean-field and each has a penalty here."""
    if not isinstance(bnn.variational, MeanField) or bnn.latents.keys() != bnn.sites.keys():
        return None
    is_learnable = any(parameter.requires_grad for parameter in bnn.program.parameters())
    priors = None if is_learnable else bnn.fixed_priors()
    if priors is None or not all(map(_constants, priors.values())):
        return None
    return priors


def build_penalties(bnn: BNN, priors: dict[str, Any], flats: Flats) -> list[Penalty]:
    """One penalty for each run of neighbouring weights whose priors have the same constants.

    The entropy's share of the gradient, -1 for each log-scale, is left to the caller.
    """
    penalties: list[Penalty] = []
    start = 0
    for constants, run in groupby(bnn.latents, key=lambda name: _constants(priors[name])):
        names = list(run)
        stop = start + sum(bnn.sites[name].numel() for name in names)
        if len(constants) == 1:
            centre = torch.cat(
                [priors[n].loc.detach().expand(bnn.sites[n]).flatten() for n in names]
            )
            penalties.append(GaussianPenalty(flats.span(start, stop), constants[0], centre))
        else:
            penalties.append(MixturePenalty(flats.span(start, stop), *constants))
        start = stop
    return penalties


def _constants(prior: Any) -> tuple[float, ...]:
    """(scale,) or (pi, scale1, scale2) if they are the same across the tensor, or else ()."""
    if is_family(prior, "Normal"):
        parts = [prior.scale]
    elif type(prior) is NormalScaleMixture and ((prior.pi > 0) & (prior.pi < 1)).all():
        parts = [prior.pi, prior.scale1, prior.scale2]
    else:
        return ()
    if any(part.min() != part.max() for part in parts):
        return ()
    return tuple(float(part.detach().min()) for part in parts)
