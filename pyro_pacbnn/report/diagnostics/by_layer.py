"""What the posterior looks like, one weight tensor at a time."""

import math

import pandas as pd
import torch
from torch.distributions import Distribution

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.priors.program import SCOPE_SEPARATOR
from pyro_pacbnn.sampling.kl import kl
from pyro_pacbnn.sampling.moments import weight_moments
from pyro_pacbnn.uncertainty.predicting import Samples, draw_count, samples_of

_SHARED = "(shared latents)"


@in_full_precision()
@torch.no_grad()
def layers(
    bnn: BNN, *, draws: int | None = None, samples: Samples | None = None, seed: int = 0
) -> pd.DataFrame:
    """A row for each random weight tensor, or for each fixed one if none is random.

    With mu and sigma the posterior mean and standard deviation of a weight, the columns are
    `layer`, `weights` (their number), the means over the tensor of mu (`mean`), |mu| (`mean_abs`),
    sigma (`scale`), |mu|/sigma (`signal_to_noise`) and the prior's standard deviation
    (`prior_scale`), then `kl` and `kl_share`. A tensor's KL includes its prior's own latents, and
    shared latents have a last row. What does not exist is nan, such as the KL by layer of a
    guide that does not factorise.

    Args:
        bnn: The model.
        draws: For whatever has no closed form. The default is 100, or all of `samples`.
        samples: An `MCMC` or its samples, to use in place of the guide. There is then no KL.
        seed: Seeds those draws.
    """
    samples = samples_of(samples)
    count = draw_count(bnn, draws, samples, 100)
    moments = weight_moments(bnn, count, seed, samples)
    if not bnn.sites:
        moments = {name: (p, torch.zeros_like(p)) for name, p in bnn.net.named_parameters()}
    priors = bnn.fixed_priors() or {}
    shares = _kl_by_layer(bnn, count, seed) if samples is None else {}

    rows: list[dict[str, str | float]] = []
    for name in bnn.sites or moments:
        mean, scale = moments[name]
        ratio = (mean.abs() / scale).mean().item()
        rows.append(
            {
                "layer": name,
                "weights": mean.numel(),
                "mean": mean.mean().item(),
                "mean_abs": mean.abs().mean().item(),
                "scale": scale.mean().item(),
                "signal_to_noise": ratio if math.isfinite(ratio) else math.nan,
                "prior_scale": _mean_scale(priors[name]) if name in priors else math.nan,
                "kl": shares.get(name, math.nan),
            }
        )
    if _SHARED in shares:
        rows.append({"layer": _SHARED, "weights": 0, "kl": shares[_SHARED]})
    table = pd.DataFrame(rows)
    total = table["kl"].sum()
    return table.assign(kl_share=table["kl"] / total if total > 0 else math.nan)


def _mean_scale(prior: Distribution) -> float:
    try:
        return prior.stddev.mean().item()
    except NotImplementedError:
        return math.nan


def _kl_by_layer(bnn: BNN, draws: int, seed: int) -> dict[str, float]:
    """Each weight tensor's part of the KL, with its prior's own latents, if the KL divides so."""
    if bnn.variational.normals() is None:
        return {}
    try:
        by_site = kl(bnn, draws=draws, seed=seed).by_site
    except CertificateError:  # The prior has no normalised density.
        return {}
    shares: dict[str, float] = {}
    for latent, share in by_site.items():
        owners = [n for n in bnn.sites if latent == n or latent.startswith(n + SCOPE_SEPARATOR)]
        owner = max(owners, key=len, default=_SHARED)
        shares[owner] = shares.get(owner, 0.0) + share
    return shares
