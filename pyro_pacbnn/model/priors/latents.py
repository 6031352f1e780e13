"""What a prior program samples, and whether any latent's prior depends on another latent."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine import Trace
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from pyro_pacbnn._private_names import TraceSite, is_deterministic
from pyro_pacbnn.model.distributions import element_support, elementwise, moved
from pyro_pacbnn.model.priors.dependency_tracking import Follower, PriorFollower
from pyro_pacbnn.model.priors.learned import rounding
from pyro_pacbnn.model.priors.program import PriorProgram


@dataclass(frozen=True, eq=False)
class Latent:
    """A sample site of the prior. Guides work in the space that `transform` maps from."""

    name: str
    shape: torch.Size
    support: Any

    @property
    def is_real(self) -> bool:
        return isinstance(self.support, type(constraints.real))

    @property
    def is_positive(self) -> bool:
        """Whether `transform` is `exp`. Pyro's softplus constraint is a subclass, and is not."""
        lower_only = type(self.support) in (constraints.greater_than, constraints.greater_than_eq)
        return lower_only and not torch.as_tensor(self.support.lower_bound).any()

    @property
    def free_shape(self) -> torch.Size:
        """Its shape in the unconstrained space."""
        return torch.Size(biject_to(self.support).inverse_shape(self.shape))

    def transform(self, like: Tensor) -> Transform:
        """The bijection from that space onto its support, with the device and type of `like`."""
        return moved(biject_to(self.support), like.device, like.dtype)


def latent_sites(trace: Trace) -> dict[str, TraceSite]:
    """The sites of a trace that were sampled, and not observed."""
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample" and not site["is_observed"]
    }


def find_latents(trace: Trace) -> dict[str, Latent]:
    """The latents of a trace of the prior. Discrete ones are refused."""
    latents = {}
    for name, site in latent_sites(trace).items():
        support = element_support(site["fn"])
        if support.is_discrete:
            raise ValueError(
                f"the prior's latent {name!r} is discrete, and SVI here needs continuous ones. "
                "Sum it out, as MixtureSameFamily and priors.ScaleMixture do"
            )
        latents[name] = Latent(name, site["value"].shape, support)
    return latents


def probe_values(latents: Mapping[str, Latent], like: Tensor) -> dict[str, Tensor]:
    """A fixed point inside every latent's support, the same in every process."""
    values = {}
    for name, latent in latents.items():
        steps = torch.arange(latent.free_shape.numel(), dtype=torch.float64)
        free = (0.1 * steps.cos()).reshape(latent.free_shape).to(like)
        values[name] = latent.transform(like)(free)
    return values


def learned_values(program: PriorProgram, latents: Mapping[str, Latent]) -> dict[str, Tensor]:
    """What the prior has learned, by the names of its `param` sites, and as the prior reads it."""
    trace, _ = program.trace(probe_values(latents, program.anchor))
    parameters = program.learned_parameters().values()
    # A plain parameter stays in the trace as it is, and is rounded only where it is read.
    with rounding(parameters):
        return {
            name: site["value"].detach().cpu().clone()
            for name, site in trace.nodes.items()
            if site["type"] == "param" and any(_behind(site) is p for p in parameters)
        }


def _behind(site: TraceSite) -> Tensor:
    """The unconstrained tensor of a `param` site."""
    link = getattr(site["value"], "unconstrained", None)
    return site["value"] if link is None else link()


def fixed_priors(
    program: PriorProgram, latents: Mapping[str, Latent], without: Collection[str] = ()
) -> dict[str, dist.Distribution] | None:
    """The priors of the latents not in `without`, if none depends on any latent's value."""
    priors, follower = followed_priors(program, latents, latents)
    if priors is None:
        return None
    kept = {name: prior for name, prior in priors.items() if name not in without}
    return None if follower.marks(list(kept.values())) else kept


def followed_priors(
    program: PriorProgram, latents: Mapping[str, Latent], followed: Iterable[str]
) -> tuple[dict[str, dist.Distribution] | None, Follower]:
    """Each latent's prior, and a follower that knows which of their tensors read `followed`.

    Comparing two runs would miss a dependence such as `if scale > 10`, so the values are marked
    and followed through every operation instead. The priors are None if that loses track, or if
    they are not the whole density.
    """
    probe = probe_values(latents, program.anchor)
    follower = PriorFollower(probe[name] for name in followed)
    with pyro.validation_enabled(False), follower:
        trace, _ = program.trace(probe)
    sites = latent_sites(trace)
    if follower.escaped or sites.keys() != latents.keys() or weighted_site(trace):
        return None, follower
    priors = {name: elementwise(site["fn"]) for name, site in sites.items()}
    # Only torch's and Pyro's own classes are known to keep all that they read in plain sight.
    trusted = ("torch.distributions", "pyro.distributions", "pyro_pacbnn.")
    is_known = all(type(prior).__module__.startswith(trusted) for prior in priors.values())
    return (priors if is_known else None), follower


def weighted_site(trace: Trace) -> str | None:
    """The first factor, observation, mask or scale, with which a density is not normalised."""
    for name, site in trace.nodes.items():
        if site["type"] == "sample" and not is_deterministic(site):
            rescaled = bool((torch.as_tensor(site["scale"]) != 1).any())
            masked = site["mask"] is not None and site["mask"] is not True
            if site["is_observed"] or rescaled or masked:
                return name
    return None
