"""The KL from Gaussians to priors with independent elements: exact, or bounded from above.

The Gaussians are a guide's marginals in the unconstrained space. For a positive latent z that is
log z ~ N(loc, scale^2).
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_pacbnn.model.distributions import NormalScaleMixture, is_family, is_gaussian_mixture

# The bounds cut each element's Gaussian into this many intervals.
CELLS = 256
_CHUNK = 2**10


class SiteKL(NamedTuple):
    """The sum over one latent's elements. Unless it is exact, it is an upper bound."""

    value: float
    is_exact: bool


def elementwise_kl(loc: Tensor, scale: Tensor, prior: dist.Distribution) -> SiteKL | None:
    """The KL to this prior, or None if it can only be sampled."""
    # A LogNormal prior and its guide are both Gaussian in the logarithm.
    if is_family(prior, "Normal") or is_family(prior, "LogNormal"):
        return SiteKL(float(gaussian_kl(loc, scale, prior.loc, prior.scale).sum()), True)
    mean_log_density = _mean_log_density(loc, scale, prior)
    if mean_log_density is not None:
        # The entropy of z is that of log z, plus the mean of log z.
        return SiteKL(-float((_entropy(scale) + loc + mean_log_density).sum()), True)
    if is_family(prior, "HalfCauchy"):
        return SiteKL(_half_cauchy_bound(loc, scale, prior), False)
    if _is_gaussian_scale_mixture(prior):
        return SiteKL(_scale_mixture_bound(loc, scale, prior), False)
    if is_gaussian_mixture(prior):
        return SiteKL(_gaussian_mixture_bound(loc, scale, prior), False)
    return None


def gaussian_kl(loc: Tensor, scale: Tensor, prior_loc: Tensor, prior_scale: Tensor) -> Tensor:
    """KL(N(loc, scale^2) || N(prior_loc, prior_scale^2)), element by element."""
    log_ratio = 2 * (scale / prior_scale).log()
    return 0.5 * (log_ratio.expm1() - log_ratio + ((loc - prior_loc) / prior_scale).square())


def _entropy(scale: Tensor) -> Tensor:
    return 0.5 * math.log(2 * math.pi * math.e) + scale.log()


def _mean_log_density(loc: Tensor, scale: Tensor, prior: dist.Distribution) -> Tensor | None:
    """E log p(z) for a log-normal z, where the prior is one that gives it in closed form."""

    def moment(power: int) -> Tensor:
        return (power * loc + (power * scale).square() / 2).exp()

    if is_family(prior, "Exponential"):
        return prior.rate.log() - prior.rate * moment(1)
    if is_family(prior, "HalfNormal"):
        variance = prior.scale.square()
        return 0.5 * (2 / (math.pi * variance)).log() - moment(2) / (2 * variance)
    if is_family(prior, "Gamma") or is_family(prior, "Chi2"):
        power = 1
    elif is_family(prior, "InverseGamma"):
        power = -1
    else:
        return None
    # A learned shape may have left its domain, where lgamma would still give a number.
    shape = torch.where(prior.concentration > 0, prior.concentration, math.nan)
    constant = shape * prior.rate.log() - shape.lgamma()
    return constant + (power * shape - 1) * loc - prior.rate * moment(power)


# --- Bounds by Jensen's inequality on cells of the guide ------------------------------------------


def scale_mixture_kl(
    loc: Tensor, scale: Tensor, log_density: Callable[[Tensor], Tensor], cells: int = CELLS
) -> Tensor:
    """An upper bound on KL(N(loc, scale^2) || p), element by element, for p centred on zero.

    For a Gaussian scale mixture, log p(w) is convex in w^2. So on each cell of the guide,
    Jensen's inequality puts E log p(w) above log p at the cell's root mean square.
    `log_density` gets those roots with the cells on a new first axis.
    """
    mass, mean, variance = _cell_moments(cells, loc)
    roots = torch.addcmul(loc, scale, mean).square_().addcmul_(scale.square(), variance).sqrt_()
    return -_entropy(scale) - (mass * log_density(roots)).sum(0)


def _cell_moments(cells: int, like: Tensor) -> list[Tensor]:
    """The mass, mean and variance of a standard normal on each cell, along a new first axis."""
    edges = math.sqrt(3) * torch.special.ndtri(torch.arange(cells + 1, dtype=torch.float64) / cells)
    density = (-0.5 * edges.square()).exp() / math.sqrt(2 * math.pi)
    moment = torch.where(edges.isfinite(), edges * density, 0.0)
    # Each side from its own tail: 1 - Phi loses its digits far out.
    below = 0.5 * torch.special.erfc(-edges / math.sqrt(2))
    above = 0.5 * torch.special.erfc(edges / math.sqrt(2))
    mass = torch.where(edges[:-1] >= 0, -above.diff(), below.diff())
    mean = -density.diff() / mass
    variance = (1 - moment.diff() / mass - mean.square()).clamp_min(0)
    on_first_axis = (-1,) + (1,) * like.ndim
    return [values.to(like).view(on_first_axis) for values in (mass, mean, variance)]


def _in_chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """A few rows of each at a time, because each element takes `CELLS` numbers."""
    return zip(*(tensor.split(_CHUNK) for tensor in tensors), strict=True)


def _is_gaussian_scale_mixture(prior: dist.Distribution) -> bool:
    named = any(is_family(prior, name) for name in ("Laplace", "StudentT", "Cauchy"))
    return named or type(prior) is NormalScaleMixture


def _scale_mixture_bound(loc: Tensor, scale: Tensor, prior: dist.Distribution) -> float:
    parameters = {
        name: getattr(prior, name).expand(loc.shape).flatten() for name in prior.arg_constraints
    }
    centre = {"loc": loc.new_zeros(())} if "loc" in parameters else {}
    offsets = loc.flatten() - parameters.pop("loc", 0.0)
    total = loc.new_zeros(())
    for offset, spread, *values in _in_chunks(offsets, scale.flatten(), *parameters.values()):
        settings = dict(zip(parameters, values, strict=True))
        centred: dist.Distribution = type(prior)(**settings, **centre, validate_args=False)
        total += scale_mixture_kl(offset, spread, centred.log_prob).sum()
    return float(total)


def _half_cauchy_bound(loc: Tensor, scale: Tensor, prior: dist.Distribution) -> float:
    """Under the prior, u = log(z / its scale) has density 1 / (pi cosh u): a scale mixture too."""

    def log_density(u: Tensor) -> Tensor:
        return math.log(2 / math.pi) - torch.logaddexp(u, -u)

    chunks = _in_chunks((loc - prior.scale.log()).flatten(), scale.flatten())
    sums = [scale_mixture_kl(offset, spread, log_density).sum() for offset, spread in chunks]
    return float(sum(sums))


def _gaussian_mixture_bound(loc: Tensor, scale: Tensor, prior: dist.Distribution) -> float:
    """log p is the log-sum-exp of the parts' log-densities, and that function is convex.

    So on each cell, E log p(w) is above the log-sum-exp of their means there. The parts may have
    different centres.
    """
    shares = prior.mixture_distribution.probs
    parts = prior.component_distribution
    count = shares.shape[-1]
    settings = [
        values.expand(*loc.shape, count).reshape(-1, count)
        for values in (shares / shares.sum(-1, keepdim=True), parts.loc, parts.scale)
    ]
    mass, mean, variance = _cell_moments(CELLS, loc.flatten())
    total = _entropy(scale).sum()
    chunks = _in_chunks(loc.flatten(), scale.flatten(), *settings)
    for mu, sigma, weights, centres, widths in chunks:
        means = (mu + sigma * mean)[..., None]
        variances = (sigma.square() * variance)[..., None]
        squares = ((means - centres).square() + variances) / widths.square()
        log_parts = (weights / widths).log() - 0.5 * (squares + math.log(2 * math.pi))
        total += (mass * log_parts.logsumexp(-1)).sum()
    return -float(total)
