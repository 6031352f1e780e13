"""Build a BNN's parts: the prior's program, the guide and the network's slots."""

from collections.abc import Mapping
from typing import Any

import torch
from pyro.infer.autoguide import AutoNormal
from torch import Tensor, nn

from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.arguments import check_prior
from pyro_pacbnn.model.guides import Guide
from pyro_pacbnn.model.guides.from_pyro import PyroGuide
from pyro_pacbnn.model.guides.guide_init import choose_start, typical_trace
from pyro_pacbnn.model.guides.mean_field import MeanField
from pyro_pacbnn.model.initialisation import is_frozen, running_norms
from pyro_pacbnn.model.priors.latents import Latent, find_latents
from pyro_pacbnn.model.priors.patterns import match_patterns
from pyro_pacbnn.model.priors.program import PriorProgram, PriorsOnParameters
from pyro_pacbnn.model.priors.site import Prior
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior
from pyro_pacbnn.model.pyro_models import pyro_module
from pyro_pacbnn.model.tensors import all_tensors


def prior_program(bnn: Any, original: nn.Module) -> PriorProgram:
    if bnn.is_hand_written:
        floats = (t for t in all_tensors(bnn.net).values() if t.is_floating_point())
        return pyro_module.DeclaredPriors(original, bnn.net, next(floats, torch.zeros(())))
    priors: Mapping[str, Prior | None]
    if isinstance(bnn.prior, FittedPrior):
        priors = bnn.prior.install(bnn.net)
    else:
        patterns = bnn.prior if isinstance(bnn.prior, Mapping) else {"*": bnn.prior}
        priors = match_patterns(bnn.net, patterns)
    for prior in priors.values():
        check_prior(prior)
    random = {name: prior for name, prior in priors.items() if prior is not None}
    return PriorsOnParameters(bnn.net, random, bnn.seed)


def new_guide(bnn: Any) -> tuple[dict[str, Latent], Guide, dict[str, Tensor]]:
    with seeded(bnn.seed, "start"):
        trace, weights = typical_trace(bnn.program)
        latents = find_latents(trace)
        own = None
        if not bnn.is_hand_written:
            own = {n: bnn.net.get_parameter(n) for n in weights if n not in bnn.own_latents}
        start = choose_start(bnn.program, trace, latents, own, bnn.init_scale)
    if bnn.guide_spec == "mean-field" or not latents:
        return latents, MeanField(latents, start, bnn.program.anchor), weights
    factory = AutoNormal if isinstance(bnn.guide_spec, str) else bnn.guide_spec
    return latents, PyroGuide(factory, bnn.program, latents, start), weights


def settle_net(bnn: Any, weights: dict[str, Tensor]) -> None:
    """Leave in `net` only what is not random, and note where the random weights go."""
    if isinstance(bnn.program, PriorsOnParameters):
        bnn.program.seal()
    else:
        pyro_module.turn_samples_into_parameters(bnn.net, weights)
    norms = running_norms(bnn.net)
    fitted = isinstance(bnn.prior, FittedPrior)
    bnn.frozen_norms = [name for name, norm in norms.items() if fitted or is_frozen(norm)]
    for name in bnn.centred_on("init"):
        if (layer := name.rpartition(".")[0]) in norms:
            norms[layer].reset_running_stats()
    site_of = {id(bnn.net.get_parameter(name)): name for name in bnn.sites}
    # Tied weights sit in several slots, and a layer used twice is one slot with two names.
    bnn.slots = {
        f"{path}.{leaf}".lstrip("."): site_of[id(parameter)]
        for path, module in bnn.net.named_modules()
        for leaf, parameter in module._parameters.items()
        if id(parameter) in site_of
    }
    for name in bnn.sites:
        bnn.net.get_parameter(name).requires_grad_(False)
