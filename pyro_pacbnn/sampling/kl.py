"""KL(guide || prior), and how far the number can be trusted."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoDelta

from pyro_pacbnn._checks import require_count
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._private_names import unexpanded_cholesky, unexpanded_low_rank
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import is_family, moved
from pyro_pacbnn.model.guides import GaussianPart, Guide
from pyro_pacbnn.model.priors.latents import probe_values
from pyro_pacbnn.sampling.density import scored_draws
from pyro_pacbnn.sampling.elementwise_kl import elementwise_kl
from pyro_pacbnn.sampling.point_estimates import (
    fitted_tensors,
    point_estimates,
    prior_learns_unpaid,
)

Kind: TypeAlias = Literal["exact", "upper-bound", "monte-carlo"]

_COLUMNS_AT_ONCE = 256


@dataclass(frozen=True)
class KL:
    """KL(q || p) in nats, summed over all weights.

    Attributes:
        value: The divergence.
        kind: `"exact"`; `"upper-bound"`, deterministic and so safe in a certificate; or
            `"monte-carlo"`, a sample mean, which is not.
        by_site: Each latent's share. Empty if the guide does not factorise.
        prior_price: What a certificate adds to `value` for a prior that learns: 11.1 nats for each
            of its learned numbers. It is infinite if the prior can learn, or has changed, in any
            other way. `value` is then the KL to the prior as it is now, and bounds nothing.
        point_estimates: The values that were fitted without a prior, and so make `value` infinite.
    """

    value: float
    kind: Kind
    by_site: dict[str, float] = field(default_factory=dict, repr=False)
    prior_price: float = 0.0
    point_estimates: tuple[str, ...] = ()

    def __float__(self) -> float:
        return self.value


@in_full_precision()
def kl(bnn: BNN, *, draws: int = 100, seed: int = 0) -> KL:
    """The KL divergence from the guide to the prior, computed now and in float64.

    Under a Gaussian guide, factorised, low-rank or full-rank, it is exact for Gaussian priors,
    correlated ones included, and for LogNormal, Gamma, InverseGamma, Exponential and HalfNormal.
    It is an upper bound for mixtures of Gaussians, Laplace, Student-t, Cauchy and HalfCauchy.
    Weights that are a function of other latents get the KL of those latents, which is also an
    upper bound, as is the mean KL of a mixture guide's components. Anything else is the mean of
    log q - log p over `draws` draws.

    It is infinite once a value without a prior has been fitted, if a prediction reads that value.
    Frozen layers and a fitted noise scale have no share in it.
    """
    require_count("draws", draws)
    found = _of_the_latents(bnn, draws, seed)
    found = replace(found, prior_price=math.inf if prior_learns_unpaid(bnn) else bnn.program.price)
    if points := point_estimates(bnn, _fitted_in_the_posterior(bnn)):
        return replace(found, value=math.inf, kind="exact", point_estimates=tuple(points))
    return found


def _fitted_in_the_posterior(bnn: BNN) -> dict[str, torch.Tensor | None]:
    """Not the prior's own tensors, nor those that only hold the place of a random weight."""
    fitted = {
        name: tensor
        for name, tensor in fitted_tensors(bnn).items()
        if not name.startswith("prior:") and name not in bnn.sites
    }
    if bnn.dtype in (torch.float32, torch.float64):
        return fitted
    # A cast to fewer digits changes the frozen tensors too.
    return {name: t for name, t in fitted.items() if t is not None and t.requires_grad}


def _of_the_latents(bnn: BNN, draws: int, seed: int) -> KL:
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
    """The KL that a certificate pays, or an upper bound on it, with a learned prior's price.

    That sum bounds the KL to the even mixture of all the priors that could have been learned.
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
    return kl.value + bnn.program.price


@torch.no_grad()
def deterministic_kl(bnn: BNN, without: Collection[str] = ()) -> KL | None:
    """The KL or an upper bound on it, or None if it can only be sampled.

    The KL is convex, so a mixture's is at most the mean of its K components', and by at most log K.
    """
    components = bnn.variational.components()
    found = [_gaussian_kl(bnn, component, without) for component in components]
    known = [each for each in found if each is not None]
    if len(known) < len(found):
        return None
    if len(known) == 1:
        return known[0]
    return KL(math.fsum(each.value for each in known) / len(known), "upper-bound")


def _gaussian_kl(bnn: BNN, guide: Guide, without: Collection[str]) -> KL | None:
    """That of one Gaussian guide.

    With q the guide and q_i its marginals, KL(q || p) = sum_i KL(q_i || p_i) + KL(q || prod q_i)
    for a factorised prior. A correlated one also reads the covariance within each of its events.
    """
    gaussian = guide.gaussian()
    priors = bnn.fixed_priors(without)
    if gaussian is None or priors is None:
        return None
    parts = {name: part for name, part in gaussian.items() if name not in without}
    is_exact = _weights_determine(bnn, [name for name in parts if name not in bnn.own_latents])
    by_site = {}
    for name, part in parts.items():
        prior = moved(priors[name], part.loc.device, torch.float64)
        if _is_correlated_gaussian(prior):
            by_site[name] = _correlated_site(part, prior)
            continue
        site = elementwise_kl(part.loc, part.marginal_scale, prior)
        if site is None:
            return None
        by_site[name] = site.value
        is_exact = is_exact and site.is_exact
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
        for columns in part.factor.movedim(-1, 0).split(_COLUMNS_AT_ONCE):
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


def _is_correlated_gaussian(prior: dist.Distribution) -> bool:
    return is_family(prior, "MultivariateNormal") or is_family(prior, "LowRankMultivariateNormal")
