"""KL(guide || prior), and how far the number can be trusted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoDelta
from torch import Tensor

from pyro_pacbnn._checks import require_count
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import NormalScaleMixture, is_family, moved
from pyro_pacbnn.sampling.density import scored_draws

CELLS = 256
_CHUNK = 2**10


@dataclass(frozen=True)
class KL:
    """KL(q || p) in nats, summed over all weights.

    Attributes:
        value: The divergence.
        kind: `"exact"`; `"upper-bound"`, deterministic and so safe in a certificate; or
            `"monte-carlo"`, a sample mean, which is not.
        by_site: Each latent's share. Empty if the guide does not factorise.
    """

    value: float
    kind: Literal["exact", "upper-bound", "monte-carlo"]
    by_site: dict[str, float] = field(default_factory=dict, repr=False)

    def __float__(self) -> float:
        return self.value


def kl(bnn: BNN, *, draws: int = 100, seed: int = 0) -> KL:
    """The KL divergence from the guide to the prior, computed now and in float64.

    Under a factorised Gaussian guide it is exact for Gaussian priors, and an upper bound for
    the scale mixture, Laplace, Student-t and Cauchy. Weights that are a function of other
    latents get the KL of those latents, which is also an upper bound. Anything else is the mean
    of log q - log p over `draws` draws. Deterministic parameters have no share in it.
    """
    require_count("draws", draws)
    if known := deterministic_kl(bnn):
        return known
    if isinstance(getattr(bnn.variational, "inner", None), AutoDelta):
        return KL(math.inf, "exact")
    total, by_site = 0.0, dict[str, float]()
    for draw in scored_draws(bnn, draws, seed, "kl"):
        total += draw.log_ratio / draws
        by_site = {n: by_site.get(n, 0.0) + share / draws for n, share in draw.by_site.items()}
    return KL(total, "monte-carlo", by_site)


def certifiable_kl(bnn: BNN) -> float:
    kl = deterministic_kl(bnn)
    if kl is None:
        raise CertificateError(
            "the KL of this prior and guide can only be sampled, and a sampled KL may be too low. "
            'Use predictor="draw", which certifies one drawn network and needs no KL'
        )
    if not math.isfinite(kl.value):
        raise CertificateError("the KL is not finite: some of the guide's scales have collapsed")
    return kl.value


@torch.no_grad()
def deterministic_kl(bnn: BNN) -> KL | None:
    """The KL or an upper bound on it, or None if it can only be sampled."""
    normals, priors = bnn.variational.normals(), bnn.fixed_priors()
    if normals is None or priors is None:
        return None
    by_site, exact = {}, bnn.sites.keys() <= bnn.latents.keys()
    for name, normal in normals.items():
        loc, scale = (part.double() for part in normal)
        prior = moved(priors[name], loc.device, torch.float64)
        # A LogNormal prior and its guide are both Gaussian in the logarithm.
        if is_family(prior, "Normal") or is_family(prior, "LogNormal"):
            by_site[name] = float(gaussian_kl(loc, scale, prior.loc, prior.scale).sum())
        elif _is_gaussian_scale_mixture(prior):
            by_site[name], exact = _scale_mixture_site(loc, scale, prior), False
        else:
            return None
    return KL(math.fsum(by_site.values()), "exact" if exact else "upper-bound", by_site)


def gaussian_kl(loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_scale: Tensor) -> Tensor:
    """KL(N(loc, scale^2) || N(prior_loc, prior_scale^2)), element by element."""
    log_ratio = 2 * (scale / prior_scale).log()
    return 0.5 * (log_ratio.expm1() - log_ratio + ((loc - prior_loc) / prior_scale).square())


def scale_mixture_kl(
    loc: Tensor, scale: Tensor, log_density: Callable[[Tensor], Tensor], cells: int = CELLS
) -> Tensor:
    """An upper bound on KL(N(loc, scale^2) || p), element by element, for p centred on zero.

    For a Gaussian scale mixture, log p(w) is convex in w^2. So on each cell of the guide,
    Jensen's inequality puts E log p(w) above log p at the cell's root mean square.
    `log_density` gets those roots with the cells on a new first axis.
    """
    mass, mean, variance = (
        moment.to(loc).view(-1, *(1,) * loc.ndim) for moment in _cell_moments(cells)
    )
    roots = torch.addcmul(loc, scale, mean).square_().addcmul_(scale.square(), variance).sqrt_()
    entropy = 0.5 * math.log(2 * math.pi * math.e) + scale.log()
    return -entropy - (mass * log_density(roots)).sum(0)


def _cell_moments(cells: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mass, mean and variance of a standard normal on each cell."""
    edges = math.sqrt(3) * torch.special.ndtri(torch.arange(cells + 1, dtype=torch.float64) / cells)
    density = (-0.5 * edges.square()).exp() / math.sqrt(2 * math.pi)
    moment = torch.where(edges.isfinite(), edges * density, 0.0)
    # Each side from its own tail: 1 - Phi loses its digits far out.
    below, above = (0.5 * torch.special.erfc(sign * edges / math.sqrt(2)) for sign in (-1, 1))
    mass = torch.where(edges[:-1] >= 0, -above.diff(), below.diff())
    mean = -density.diff() / mass
    return mass, mean, (1 - moment.diff() / mass - mean.square()).clamp_min(0)


def _is_gaussian_scale_mixture(prior: Any) -> bool:
    named = any(is_family(prior, name) for name in ("Laplace", "StudentT", "Cauchy"))
    return named or type(prior) is NormalScaleMixture


def _scale_mixture_site(loc: Tensor, scale: Tensor, prior: Any) -> float:
    """In chunks, as each weight takes `CELLS` numbers."""
    parameters = {
        name: getattr(prior, name).expand(loc.shape).flatten() for name in prior.arg_constraints
    }
    has_centre = "loc" in parameters
    offsets = loc.flatten() - parameters.pop("loc", 0.0)
    scales, total = scale.flatten(), loc.new_zeros(())
    for start in range(0, len(offsets), _CHUNK):
        part = slice(start, start + _CHUNK)
        settings = {name: values[part] for name, values in parameters.items()}
        centre = {"loc": loc.new_zeros(())} if has_centre else {}
        centred: dist.Distribution = type(prior)(**settings, **centre, validate_args=False)
        total += scale_mixture_kl(offsets[part], scales[part], centred.log_prob).sum()
    return float(total)
