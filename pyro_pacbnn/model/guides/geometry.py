"""The geometry of a prior's latents: their middles and widths, and how they move the weights."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor

from pyro_pacbnn._private_names import Handler, TraceSite
from pyro_pacbnn.model.distributions import elementwise
from pyro_pacbnn.model.priors.latents import Latent
from pyro_pacbnn.model.priors.program import PriorProgram


def widths(prior: object) -> Tensor | None:
    """A prior's standard deviations, or its scales where the variance is infinite."""
    for attribute in ("stddev", "scale"):
        with suppress(AttributeError, NotImplementedError):
            values = getattr(prior, attribute).detach()
            if 0 < float(values.mean()) < math.inf:
                return values
    return None


def spread(prior: object) -> float | None:
    """The mean of a prior's `widths`."""
    values = widths(prior)
    return None if values is None else float(values.mean())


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


def root_mean_square(values: Tensor) -> float:
    return float(values.double().square().mean().sqrt())


def random_signs(like: Tensor) -> Tensor:
    return (
        torch.empty_like(like, memory_format=torch.contiguous_format).bernoulli_().mul_(2).sub_(1)
    )


class Linearised:
    """The weights as a linear function of some latents' unconstrained values, around `values`."""

    def __init__(
        self,
        program: PriorProgram,
        latents: Mapping[str, Latent],
        values: Mapping[str, Tensor],
        weights: Collection[str],
    ) -> None:
        with torch.inference_mode(False), torch.enable_grad(), pyro.validation_enabled(False):
            maps = {name: latent.transform(values[name]) for name, latent in latents.items()}
            self.free = {
                name: to_support.inv(values[name]).detach().clone().requires_grad_()
                for name, to_support in maps.items()
            }
            moving = {name: maps[name](free) for name, free in self.free.items()}
            _, found = program.trace(
                {name: value.clone() for name, value in values.items()} | moving
            )
        self.weights = {name: found[name] for name in weights if found[name].requires_grad}

    def pull(
        self, on_weights: Mapping[str, Tensor], keeps_graph: bool = False
    ) -> dict[str, Tensor]:
        """The transposed Jacobian times a tensor for each weight."""
        return _pulled(self.weights, on_weights, self.free, keeps_graph)

    def push(self, on_latents: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The Jacobian times a tensor for each latent."""
        with torch.inference_mode(False), torch.enable_grad():
            # `pull` is linear in these, so its own transpose is the Jacobian.
            dummies = {n: torch.zeros_like(w, requires_grad=True) for n, w in self.weights.items()}
            return _pulled(self.pull(dummies, keeps_graph=True), on_latents, dummies, False)

    def read_by(self, weights: Collection[str]) -> list[str]:
        """The latents that these weights are computed from, whether or not they move them here."""
        if not weights:
            return []
        outputs = [self.weights[name] for name in weights]
        gradients = torch.autograd.grad(
            outputs, list(self.free.values()), outputs, retain_graph=True, allow_unused=True
        )
        return [name for name, found in zip(self.free, gradients, strict=True) if found is not None]

    def gains(self, sizes: Mapping[str, float]) -> dict[str, float]:
        """How far a unit change in one element of each latent moves the weights, in `sizes`."""
        probe = {name: random_signs(w) / sizes[name] for name, w in self.weights.items()}
        return {name: root_mean_square(effect) for name, effect in self.pull(probe).items()}


def _pulled(
    outputs: Mapping[str, Tensor],
    on_outputs: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    keeps_graph: bool,
) -> dict[str, Tensor]:
    live = [name for name, output in outputs.items() if output.requires_grad]
    if not live or not inputs:
        return {name: torch.zeros_like(tensor) for name, tensor in inputs.items()}
    gradients = torch.autograd.grad(
        [outputs[name] for name in live],
        list(inputs.values()),
        [on_outputs[name] for name in live],
        retain_graph=True,
        create_graph=keeps_graph,
        materialize_grads=True,
    )
    return dict(zip(inputs, gradients, strict=True))
