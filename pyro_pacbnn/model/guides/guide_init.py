"""Where a guide starts. Pyro's default, all means at zero, barely trains a network."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from pyro_pacbnn._private_names import Handler, TraceSite
from pyro_pacbnn.model.distributions import elementwise, is_family
from pyro_pacbnn.model.priors.latents import Latent, latent_sites
from pyro_pacbnn.model.priors.program import SCOPE_SEPARATOR, PriorProgram

DEFAULT_SCALE = 0.01


@dataclass(frozen=True)
class Start:
    """Each latent's first value, and the guide's first scale for it."""

    values: dict[str, Tensor]
    scales: dict[str, float | Tensor]  # A tensor where the prior has a scale for each weight.


def spread(prior: object) -> float | None:
    """A prior's typical standard deviation, or its scale where the variance is infinite."""
    for attribute in ("stddev", "scale"):
        with suppress(AttributeError, NotImplementedError):
            value = float(getattr(prior, attribute).detach().mean())
            if 0 < value < math.inf:
                return value
    return None


def typical_trace(program: PriorProgram) -> tuple[poutine.Trace, dict[str, Tensor]]:
    """The program's trace and weights with each latent at the middle of its prior."""
    with torch.no_grad(), poutine.block(), poutine.trace() as tracer, _AtTheMiddle():
        weights = program()
    return tracer.trace, weights


class _AtTheMiddle(Handler):
    def on_sample(self, site: TraceSite) -> None:
        if not site["is_observed"]:
            site["value"] = middle_of(site["fn"])
            site["done"] = True


def middle_of(prior: dist.Distribution) -> Tensor:
    """A prior's location, median or mean, whichever is known first, or else a draw from it."""
    base = elementwise(prior)
    if base.support is torch.distributions.constraints.real and hasattr(base, "loc"):
        return base.loc.expand(prior.shape()).clone()
    with suppress(NotImplementedError, ValueError):
        return base.icdf(torch.full_like(prior.sample(), 0.5))
    with suppress(NotImplementedError):
        if prior.mean.isfinite().all():
            return prior.mean.clone()
    return prior.sample()


def choose_start(
    program: PriorProgram,
    trace: poutine.Trace,
    latents: Mapping[str, Latent],
    net_values: Mapping[str, Tensor] | None,
    init_scale: float | None,
) -> Start:
    """Start a prior that has a centre at that centre, and any other at the network's values.

    `net_values` is None for a hand-written module, which has no values of its own.
    """
    sites = latent_sites(trace)
    values = {name: site["value"] for name, site in sites.items()}
    scales: dict[str, float | Tensor] = {}
    targets = dict(net_values or {})
    for name in targets:
        centre = program.centre(name)
        if centre:
            targets[name] = centre.values
    for name, latent in latents.items():
        prior = sites[name]["fn"]
        middle = values[name]
        width = spread(elementwise(prior)) if latent.is_real else None
        is_constant = not (middle != middle.flatten()[:1]).any()
        has_centre = program.centre(name) is not None or not is_constant
        scales[name] = init_scale or _first_scale(prior, width, has_centre)
        if has_centre or not latent.is_real:
            continue
        if name in targets:
            values[name] = targets[name].detach().clone()
        elif net_values is None and middle.ndim > 1:
            # As torch initialises a layer, so that its units do not all start alike.
            limit = min(1 / math.sqrt(middle[0].numel()), width or 1.0)
            values[name] = middle + torch.empty_like(middle).uniform_(-limit, limit)
    derived = {name: target for name, target in targets.items() if name not in latents}
    return Start(values | _solve_for_noise(program, latents, values, derived), scales)


def _first_scale(prior: object, width: float | None, has_centre: bool) -> float | Tensor:
    """The prior's own scale where it is centred on a network, and a small one elsewhere."""
    if has_centre:
        base = elementwise(prior)
        if is_family(base, "Normal") and base.scale.min() != base.scale.max():
            return base.scale.detach().clone()
        if width:
            return width
    return min(width or 1.0, DEFAULT_SCALE)


@torch.no_grad()
def _solve_for_noise(
    program: PriorProgram,
    latents: Mapping[str, Latent],
    values: dict[str, Tensor],
    targets: Mapping[str, Tensor],
) -> dict[str, Tensor]:
    """For non-centred weights a + b z, the z that gives the target weights."""
    noise_of = {
        weight: name
        for weight, target in targets.items()
        for name, latent in latents.items()
        if name.startswith(weight + SCOPE_SEPARATOR)
        and latent.is_real
        and latent.shape == target.shape
    }
    if not noise_of:
        return {}

    def weights_at(level: float) -> dict[str, Tensor]:
        noise = {name: torch.full_like(values[name], level) for name in noise_of.values()}
        _, weights = program.trace(values | noise)
        return weights

    at_zero = weights_at(0.0)
    at_one = weights_at(1.0)
    solved = {
        name: (targets[weight] - at_zero[weight]) / (at_one[weight] - at_zero[weight])
        for weight, name in noise_of.items()
    }
    return {name: value.nan_to_num(0.0, 0.0, 0.0) for name, value in solved.items()}
