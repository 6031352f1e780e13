"""log q(z) - log p(z) at draws z from the guide, in float64."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import autoguide
from pyro.poutine import Trace
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import (
    AffineTransform,
    PowerTransform,
    TransformedDistribution,
    constraints,
)

from pyro_pacbnn._private_names import Handler, TraceSite
from pyro_pacbnn._random import seeded
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import (
    element_support,
    elementwise,
    moved,
    parts_of,
    tensors_in,
)
from pyro_pacbnn.model.guides import Guide
from pyro_pacbnn.model.priors.latents import latent_sites, weighted_site
from pyro_pacbnn.model.priors.learned import rounding
from pyro_pacbnn.model.priors.program import tensor_defaults

_CPU = torch.device("cpu")
_WITHOUT_DENSITY = (dist.Delta, dist.MaskedDistribution, dist.ImproperUniform, dist.Unit)
# Their supports are continuous, and yet single values have a probability.
_WITH_ATOMS = (
    dist.ZeroInflatedDistribution,
    dist.Empirical,
    dist.RelaxedBernoulliStraightThrough,
    dist.RelaxedOneHotCategoricalStraightThrough,
)


@dataclass(frozen=True)
class ScoredDraw:
    """One draw: its log-ratio, the latents' shares of it if q factorises, and its weights."""

    log_ratio: float
    by_site: dict[str, float]
    weights: dict[str, Tensor]


@torch.no_grad()
def scored_draws(bnn: BNN, count: int, seed: int, *purpose: str | int) -> Iterator[ScoredDraw]:
    """Yield `count` draws from the guide, each with its log-ratio.

    The guide runs on the CPU, so that a seed names the same draw on any device.

    Raises:
        CertificateError: Unless both densities are known and normalised.
    """
    guide = copy.deepcopy(bnn.variational).to(_CPU, torch.float64)
    with tensor_defaults(_CPU, torch.float64):
        marginals = guide.marginals() if guide.normals() is not None else {}
    for index in range(count):
        with seeded(seed, *purpose, index):
            with tensor_defaults(_CPU, torch.float64):
                guide_trace = guide.trace() if marginals else _unchanged_trace(guide)
            if not marginals:
                _require_density(bnn, guide_trace)
            values = {name: guide_trace.nodes[name]["value"].double() for name in bnn.latents}
            placed = {name: bnn.place(value) for name, value in values.items()}
            prior_trace, weights = bnn.program.trace(placed)
        require_normalised_prior(bnn, prior_trace)
        # A transform that is a module reads its parameters only now.
        with rounding(bnn.program.learned_parameters().values()):
            log_p = {
                name: _log_density(name, site["fn"], values[name])
                for name, site in latent_sites(prior_trace).items()
            }
        log_q = {
            name: _log_density(name, marginal, values[name]) for name, marginal in marginals.items()
        }
        by_site = {name: share - log_p[name] for name, share in log_q.items()}
        if not marginals:
            log_q = {
                name: _log_density(name, site["fn"], site["value"].double())
                for name, site in latent_sites(guide_trace).items()
            }
        yield ScoredDraw(math.fsum(log_q.values()) - math.fsum(log_p.values()), by_site, weights)


class _Copies(Handler):
    """Keeps each site's value and its distribution's tensors, beside copies of them as it drew."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def on_sample(self, site: TraceSite) -> None:
        if site["is_observed"] or site_is_subsample(site):
            return
        if site["value"] is not None:
            raise CertificateError(
                f"the guide is given its value of {site['name']!r}, as by poutine.replay, and so "
                "has no density there. Let it draw the value"
            )
        site["value"] = site["fn"](*site["args"], **site["kwargs"])
        tensors = tensors_in([site["fn"], site["value"]])
        self.pairs += [(tensor, tensor.clone()) for tensor in tensors]


def _unchanged_trace(guide: Guide) -> Trace:
    """A trace whose distributions are still the ones that drew its values."""
    with poutine.block(), poutine.trace() as tracer, _Copies() as copies:
        guide()
    if not all(torch.allclose(now, then, 0, 0, equal_nan=True) for now, then in copies.pairs):
        raise CertificateError(
            "the guide changes a drawn value, or a tensor of its distribution, in place, so its "
            "density is lost. Write `a = a * b`, and not `a *= b`"
        )
    return tracer.trace


def _lacks_density(distribution: object) -> bool:
    """Whether it has no normalised density, or wraps a part that has none."""
    for part in parts_of(distribution):
        # HalfNormal and its kin fold their base, but bring a log_prob of their own.
        changes_variables = (
            getattr(type(part), "log_prob", None) is TransformedDistribution.log_prob
        )
        if isinstance(part, _WITHOUT_DENSITY) or (changes_variables and _folds(part)):
            return True
    return False


def _folds(distribution: Any) -> bool:
    """Whether two values of its base may become one. A power is one to one only above zero."""
    transforms = distribution.transforms
    first = next((each for each in transforms if not isinstance(each, AffineTransform)), None)
    is_power = isinstance(first, PowerTransform)
    if is_power and element_support(distribution.base_dist) is constraints.real:
        return True
    return not all(transform.bijective for transform in transforms)


def _is_singular(distribution: Any, support: Any) -> bool:
    """Whether it has mass where a prior on `support` has none: on points, a simplex or a sphere.

    Its `log_prob` is then of another measure than the prior's, and their difference means nothing.
    """
    distribution = elementwise(distribution)
    if isinstance(distribution, _WITH_ATOMS):
        return True
    own = element_support(distribution)
    if own.is_discrete or (own.event_dim and type(own) is not type(support)):
        return True
    inner = ("base_dist", "component_distribution", "component0", "component1")
    parts = [getattr(distribution, name, None) for name in inner]
    return any(_is_singular(part, support) for part in parts if part is not None)


def _log_density(name: str, distribution: dist.Distribution, value: Tensor) -> float:
    distribution = moved(distribution, _CPU, torch.float64)
    if distribution.shape() != value.shape or not distribution.support.check(value).all():
        raise CertificateError(
            f"the guide drew a value of {name!r} that is not finite or lies outside the shape or "
            "the support of its prior, so the KL is infinite. Give each latent a fixed support"
        )
    return float(distribution.log_prob(value).sum())


def require_normalised_prior(bnn: BNN, trace: Trace) -> None:
    """Refuse unless this trace of the prior has a density that integrates to one."""
    _require_plain_sites("prior", trace)
    sites = latent_sites(trace)
    if sites.keys() != bnn.latents.keys():
        raise CertificateError("the prior must sample the same latents on every run")
    for name, site in sites.items():
        if _lacks_density(site["fn"]):
            raise CertificateError(
                f"the prior of {name!r} has no normalised density. Use a proper distribution, or "
                "leave the parameter out with requires_grad=False"
            )


def _require_plain_sites(owner: str, trace: Trace) -> None:
    name = weighted_site(trace)
    if name:
        raise CertificateError(
            f"the {owner} has a factor, an observation, a mask or a scale at {name!r}, so its "
            "density is not normalised. Write it with plain pyro.sample statements"
        )


def _require_density(bnn: BNN, trace: Trace) -> None:
    """Refuse unless this trace of the guide has a known density on the latents.

    A Delta scores 0 in silence. It is sound only as a known bijection of auxiliary sites.
    """
    _require_plain_sites("guide", trace)
    sites = latent_sites(trace)
    auxiliary = [name for name in sites if name not in bnn.latents]
    points = [name for name, site in sites.items() if _lacks_density(site["fn"])]
    for name, site in sites.items():
        support = bnn.latents[name].support if name in bnn.latents else None
        if name not in points and _is_singular(site["fn"], support):
            raise CertificateError(
                f"the guide puts {name!r} on single values or on a surface, where its prior has no "
                "mass, so the KL is infinite. Give it a density on the prior's own support"
            )
    if not auxiliary and not points:
        return
    free = sum(bnn.latents[name].free_shape.numel() for name in points if name in bnn.latents)
    if (
        not _is_bijective(getattr(bnn.variational, "inner", None))
        or set(points) & set(auxiliary)
        or free != sum(sites[name]["value"].numel() for name in auxiliary)
    ):
        culprit = f"a point mass at {points[0]!r}" if points else f"an extra site {auxiliary[0]!r}"
        raise CertificateError(
            f"the guide has no known density on the prior's latents: it has {culprit}. Use "
            '"mean-field", AutoNormal, AutoLowRankMultivariateNormal or another guide with one'
        )


def _is_bijective(guide: Any) -> bool:
    """Whether it is one of Pyro's autoguides that map auxiliary sites one to one onto latents."""
    if type(guide) is autoguide.AutoGuideList:
        return all(map(_is_bijective, guide))
    known = (autoguide.AutoNormal.forward, autoguide.AutoContinuous.forward)
    return getattr(type(guide), "forward", None) in known
