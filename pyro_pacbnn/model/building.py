"""Build a BNN's parts: the prior's program, the guide and the network's slots."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch
from pyro.infer.autoguide import AutoNormal
from torch import Tensor, nn

from pyro_pacbnn._private_names import parameter_slots
from pyro_pacbnn._random import derive_seed, seeded
from pyro_pacbnn.model.arguments import check_prior
from pyro_pacbnn.model.guides import Guide, GuideFactory
from pyro_pacbnn.model.guides.from_pyro import PyroGuide
from pyro_pacbnn.model.guides.geometry import typical_trace
from pyro_pacbnn.model.guides.guide_init import Start, choose_start
from pyro_pacbnn.model.guides.mean_field import MeanField
from pyro_pacbnn.model.guides.mixture import Mixture, mixture_size
from pyro_pacbnn.model.initialisation import fresh_copy, is_frozen, running_norms
from pyro_pacbnn.model.priors.latents import Latent, find_latents
from pyro_pacbnn.model.priors.patterns import match_patterns
from pyro_pacbnn.model.priors.program import PriorProgram, PriorsOnParameters
from pyro_pacbnn.model.priors.site import Prior
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior, PriorSpec
from pyro_pacbnn.model.pyro_models import pyro_module
from pyro_pacbnn.model.tensors import all_tensors, full_name


def declared_program(original: nn.Module, net: nn.Module) -> PriorProgram:
    """The program of a `PyroModule` that has priors of its own. `net` is the BNN's copy of it."""
    floats = (tensor for tensor in all_tensors(net).values() if tensor.is_floating_point())
    return pyro_module.DeclaredPriors(original, net, next(floats, torch.zeros(())))


def prior_program(net: nn.Module, prior: PriorSpec, seed: int) -> PriorProgram:
    """The program that puts `prior` on a plain module. A fitted prior fills in its values too."""
    priors: Mapping[str, Prior | None]
    if isinstance(prior, FittedPrior):
        priors = prior.install(net)
    else:
        priors = match_patterns(net, prior if isinstance(prior, Mapping) else {"*": prior})
    for each_prior in priors.values():
        check_prior(each_prior)
    random = {name: each_prior for name, each_prior in priors.items() if each_prior is not None}
    return PriorsOnParameters(net, random, seed)


class NewGuide(NamedTuple):
    """A guide, the latents that it samples, and the weights at the middle of the prior."""

    guide: Guide
    latents: dict[str, Latent]
    weights: dict[str, Tensor]


def new_guide(
    program: PriorProgram,
    net: nn.Module,
    kind: str | GuideFactory,
    init_scale: float | None,
    seed: int,
    own_latents: Collection[str] = (),
) -> NewGuide:
    """A guide for all that `program` samples. `own_latents` names those that are no weights."""
    with seeded(seed, "start"):
        trace, weights = typical_trace(program)
        latents = find_latents(trace)
        middles = {name: weight for name, weight in weights.items() if name not in own_latents}
        has_values = isinstance(program, PriorsOnParameters)
        if not has_values:
            middles = weights  # Its `forward` may sample a layer's weights too.

        def start_at(network: nn.Module | None) -> Start:
            values = None
            if network is not None:
                values = {name: network.get_parameter(name).to(middles[name]) for name in middles}
            return choose_start(program, trace, latents, middles, values, init_scale)

        starts = [start_at(net if has_values else None)]
        for index in range(1, mixture_size(kind) or 1):
            other_seed = derive_seed(seed, "component", index)
            starts.append(start_at(fresh_copy(net, other_seed) if has_values else None))
    start = starts[0]
    if kind == "mean-field" or not latents:
        return NewGuide(MeanField(latents, start, program.anchor), latents, weights)
    if len(starts) > 1:
        return NewGuide(Mixture(latents, starts, program.anchor), latents, weights)
    factory = AutoNormal if isinstance(kind, str) else kind
    return NewGuide(PyroGuide(factory, program, latents, start), latents, weights)


def settle_weights(net: nn.Module, program: PriorProgram, weights: dict[str, Tensor]) -> None:
    """Give each random weight a parameter in `net` to stand in for, and fix the prior's centres."""
    if isinstance(program, PriorsOnParameters):
        program.seal()
    else:
        pyro_module.turn_samples_into_parameters(net, weights)


def frozen_norms(net: nn.Module, prior: PriorSpec) -> list[str]:
    """The layers whose running statistics no training may change."""
    is_fitted = isinstance(prior, FittedPrior)
    return [name for name, norm in running_norms(net).items() if is_fitted or is_frozen(norm)]


def reset_statistics(net: nn.Module, fresh_weights: Iterable[str]) -> None:
    """A layer whose weights start from a fresh initialisation forgets its running statistics."""
    norms = running_norms(net)
    for name in fresh_weights:
        layer = name.rpartition(".")[0]
        if layer in norms:
            norms[layer].reset_running_stats()


def weight_slots(net: nn.Module, sites: Iterable[str]) -> dict[str, str]:
    """For each place in the network that holds a random weight, the name of that weight.

    Tied weights sit in several slots, and a layer that is used twice is one slot with two names.
    """
    site_of = {id(net.get_parameter(name)): name for name in sites}
    return {
        full_name(path, leaf): site_of[id(parameter)]
        for path, module in net.named_modules()
        for leaf, parameter in parameter_slots(module).items()
        if id(parameter) in site_of
    }
