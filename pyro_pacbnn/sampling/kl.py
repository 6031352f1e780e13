"""KL(guide || prior), and how far the number can be trusted."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoDelta
from torch import Tensor

from pyro_pacbnn._checks import require_count
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._private_names import unexpanded_cholesky, unexpanded_low_rank
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import NormalScaleMixture, is_family, moved
from pyro_pacbnn.model.guides import GaussianPart
from pyro_pacbnn.model.priors.latents import probe_values
from pyro_pacbnn.sampling.density import scored_draws

Kind: TypeAlias = Literal["exact", "upper-bound", "monte-carlo"]

# The bound for a scale mixture cuts each weight's Gaussian into this many intervals.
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
    kind: Kind
    by_site: dict[str, float] = field(default_factory=dict, repr=False)

    def __float__(self) -> float:
        return self.value


@in_full_precision()
def kl(bnn: BNN, *, draws: int = 100, seed: int = 0) -> KL:
    """The KL divergence from the guide to the prior, computed now and in float64.

    Under a Gaussian guide, factorised, low-rank or full-rank, it is exact for Gaussian priors,
    correlated ones included, and an upper bound for the scale mixture, Laplace, Student-t and
    Cauchy. Weights that are a function of other latents get the KL of those latents, which is also
    an upper bound. Anything else is the mean of log q - log p over `draws` draws. Deterministic
    parameters have no share in it.
    """
    require_count("draws", draws)
    known = deterministic_kl(bnn)
    if known is not None:
        return known
    if isinstance(getattr(bnn.variational, "inner", None), AutoDelta):
        return KL(math.inf, "exact")
    total = 0.0
    by_site: dict[str, float] = {}
    for draw in scored_draws(bnn, draws, seed, "kl"):
        total += draw.log_ratio / draws
        for name, share in draw.by_site.items():
            by_site[name] = by_site.get(name, 0.0) + share / draws
    return KL(total, "monte-carlo", by_site)


def certifiable_kl(bnn: BNN) -> float:
    """The KL that a certificate pays, or an upper bound on it.

    Latents that no prediction reads are integrated out of both sides, and cost nothing.
    """
    kl = deterministic_kl(bnn, without=bnn.nuisance_latents)
    if kl is None:
        raise CertificateError(
            "the KL of this prior and guide can only be sampled, and a sampled KL may be too low. "
            'Use predictor="draw", which certifies one drawn network and needs no KL'
        )
    if not math.isfinite(kl.value):
        raise CertificateError("the KL is not finite: some of the guide's scales have collapsed")
    return kl.value


@torch.no_grad()
def deterministic_kl(bnn: BNN, without: Collection[str] = ()) -> KL | None:
    """The KL or an upper bound on it, or None if it can only be sampled.

    With q the guide and q_i its marginals, KL(q || p) = sum_i KL(q_i || p_i) + KL(q || prod q_i)
    for a factorised prior. A correlated one also reads the covariance within each of its events.
    """
    gaussian = bnn.variational.gaussian()
    priors = bnn.fixed_priors(without)
    if gaussian is None or priors is None:
        return None
    parts = {name: part for name, part in gaussian.items() if name not in without}
    is_exact = _weights_determine(bnn, [name for name in parts if name not in bnn.own_latents])
    by_site = {}
    for name, part in parts.items():
        loc = part.loc
        scale = part.marginal_scale
        prior = moved(priors[name], loc.device, torch.float64)
        # A LogNormal prior and its guide are both Gaussian in the logarithm.
        if is_family(prior, "Normal") or is_family(prior, "LogNormal"):
            by_site[name] = float(gaussian_kl(loc, scale, prior.loc, prior.scale).sum())
        elif _is_correlated_gaussian(prior):
            by_site[name] = _correlated_site(part, prior)
        elif _is_gaussian_scale_mixture(prior):
            by_site[name] = _scale_mixture_site(loc, scale, prior)
            is_exact = False
        else:
            return None
    kind: Kind = "exact" if is_exact else "upper-bound"
    if not any(part.factor.shape[-1] for part in parts.values()):
        return KL(math.fsum(by_site.values()), kind, by_site)
    return KL(math.fsum([*by_site.values(), _total_correlation(list(parts.values()))]), kind)


def _weights_determine(bnn: BNN, names: list[str]) -> bool:
    """Whether each of these latents is a weight, perhaps under another name or shape."""
    if bnn.sites.keys() <= bnn.latents.keys():
        return True
    probe = probe_values(bnn.latents, bnn.program.anchor)
    places = {
        (w.data_ptr(), w.numel()) for w in bnn.weights_at(probe).values() if w.is_contiguous()
    }
    return all((probe[name].data_ptr(), probe[name].numel()) in places for name in names)


def _correlated_site(part: GaussianPart, prior: dist.Distribution) -> float:
    """-E log p(z), less the entropy of the guide's marginals."""
    if is_family(prior, "MultivariateNormal"):
        root = unexpanded_cholesky(prior)
        centred = dist.MultivariateNormal(0 * prior.loc, scale_tril=root, validate_args=False)
        precision = torch.cholesky_inverse(root).diagonal(dim1=-2, dim2=-1)
    else:  # Built again, as it keeps a factorisation from before it became float64.
        factor, diagonal = unexpanded_low_rank(prior)
        centred = dist.LowRankMultivariateNormal(
            0 * prior.loc, factor, diagonal, validate_args=False
        )
        scaled = factor / diagonal[..., None]
        inner = factor.mT @ scaled + torch.eye(factor.shape[-1]).to(factor)
        precision = 1 / diagonal - (scaled * torch.linalg.solve(inner, scaled.mT).mT).sum(-1)
    peak = centred.log_prob(torch.zeros_like(part.loc))
    trace = (precision * part.scale.square()).sum() / 2
    if part.factor.shape[-1]:
        for columns in part.factor.movedim(-1, 0).split(CELLS):
            trace += (peak - centred.log_prob(columns)).sum()
    entropy = (0.5 * math.log(2 * math.pi * math.e) + part.marginal_scale.log()).sum()
    return float(trace - centred.log_prob(part.loc - prior.loc).sum() - entropy)


def _total_correlation(parts: list[GaussianPart]) -> float:
    """KL(q || the product of its marginals) = -log det(q's correlation matrix) / 2."""
    units = torch.cat([part.marginal_scale.flatten() for part in parts])
    scale = torch.cat([part.scale.flatten() for part in parts]) / units
    factor = (
        torch.cat([part.factor.reshape(part.loc.numel(), -1) for part in parts]) / units[:, None]
    )
    if not scale.any():  # Full rank.
        return -float(torch.linalg.qr(factor.T, mode="r").R.diagonal().abs().log().sum())
    stacked = torch.cat([factor / scale[:, None], torch.eye(factor.shape[1]).to(factor)])
    inner = torch.linalg.qr(stacked, mode="r").R.diagonal().abs().log().sum()
    return -float(inner + scale.log().sum())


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
    on_first_axis = (-1,) + (1,) * loc.ndim
    moments = [moment.to(loc).view(on_first_axis) for moment in _cell_moments(cells)]
    mass, mean, variance = moments
    roots = torch.addcmul(loc, scale, mean).square_().addcmul_(scale.square(), variance).sqrt_()
    entropy = 0.5 * math.log(2 * math.pi * math.e) + scale.log()
    return -entropy - (mass * log_density(roots)).sum(0)


def _cell_moments(cells: int) -> tuple[Tensor, Tensor, Tensor]:
    """The mass, mean and variance of a standard normal on each cell."""
    edges = math.sqrt(3) * torch.special.ndtri(torch.arange(cells + 1, dtype=torch.float64) / cells)
    density = (-0.5 * edges.square()).exp() / math.sqrt(2 * math.pi)
    moment = torch.where(edges.isfinite(), edges * density, 0.0)
    # Each side from its own tail: 1 - Phi loses its digits far out.
    below = 0.5 * torch.special.erfc(-edges / math.sqrt(2))
    above = 0.5 * torch.special.erfc(edges / math.sqrt(2))
    mass = torch.where(edges[:-1] >= 0, -above.diff(), below.diff())
    mean = -density.diff() / mass
    return mass, mean, (1 - moment.diff() / mass - mean.square()).clamp_min(0)


def _is_correlated_gaussian(prior: dist.Distribution) -> bool:
    return is_family(prior, "MultivariateNormal") or is_family(prior, "LowRankMultivariateNormal")


def _is_gaussian_scale_mixture(prior: dist.Distribution) -> bool:
    named = any(is_family(prior, name) for name in ("Laplace", "StudentT", "Cauchy"))
    return named or type(prior) is NormalScaleMixture


def _scale_mixture_site(loc: Tensor, scale: Tensor, prior: dist.Distribution) -> float:
    """The sum of `scale_mixture_kl` over a latent, in chunks: each weight takes `CELLS` numbers."""
    parameters = {
        name: getattr(prior, name).expand(loc.shape).flatten() for name in prior.arg_constraints
    }
    has_centre = "loc" in parameters
    offsets = loc.flatten() - parameters.pop("loc", 0.0)
    scales = scale.flatten()
    total = loc.new_zeros(())
    for start in range(0, len(offsets), _CHUNK):
        part = slice(start, start + _CHUNK)
        settings = {name: values[part] for name, values in parameters.items()}
        centre = {"loc": loc.new_zeros(())} if has_centre else {}
        centred: dist.Distribution = type(prior)(**settings, **centre, validate_args=False)
        total += scale_mixture_kl(offsets[part], scales[part], centred.log_prob).sum()
    return float(total)
