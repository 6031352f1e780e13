"""A record of everything outside the KL, taken before any training.

A certificate pays only for the guide. Whatever else shapes the predictions must be the same at
certification as it was here, however the model was trained in between.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.data.split import SplitRecord
from pyro_pacbnn.model.distributions import moved
from pyro_pacbnn.model.initialisation import running_norms
from pyro_pacbnn.model.likelihoods import Gaussian, Likelihood
from pyro_pacbnn.model.priors.latents import Latent, latent_sites, probe_values
from pyro_pacbnn.model.priors.program import PriorProgram
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior
from pyro_pacbnn.model.provenance.marks import seen_by
from pyro_pacbnn.model.tensors import digest

_EDITED_PRIOR = (
    "the prior's values and rows are not the ones that fit_prior returned together, so it may "
    "have seen the bound's examples. Use its result as it is, or replace only the scales"
)


@dataclass(frozen=True)
class Provenance:
    """The state of a BNN at its construction.

    Attributes:
        digests: A hash of each tensor of the network and of the prior.
        fingerprint: The prior's log-density, and its weights' size, at a fixed point.
        given: What came from the user's network as it was, and so has an unknown history.
        used_norms: Layers whose running statistics had seen data that no one vouches for.
        seen: The examples on which this library trained the given values.
        split: That of a fitted prior. Without one, every example counts.
        flaw: Why this model can have no certificate, if that is known already.
        is_trained: Whether training has reached the guide since, or may have.
        noise: A Gaussian or Student-t likelihood's scale, which later training may fit freely.
    """

    digests: dict[str, str]
    fingerprint: dict[str, float]
    given: tuple[str, ...]
    used_norms: tuple[str, ...]
    seen: tuple[Seen, ...]
    split: SplitRecord | None
    flaw: str | None
    is_trained: bool = True
    noise: tuple[float, ...] | None = None


def record(
    net: nn.Module,
    unpaid: Mapping[str, Tensor],
    program: PriorProgram,
    latents: Mapping[str, Latent],
    sites: Collection[str],
    pretrained: list[str],
    fitted: FittedPrior | None,
    likelihood: Likelihood,
) -> Provenance:
    used_norms = norms_with_history(net)
    if fitted:
        given, used_norms = list(fitted.given), []
    else:
        given = [name for name, _ in net.named_parameters() if name not in sites] + pretrained
        if given:  # A pretrained network's statistics are vouched for with its weights.
            given, used_norms = given + [f"{name}.running_*" for name in used_norms], []
        given += other_buffers(net)
    return Provenance(
        digests(unpaid),
        fingerprint(program, latents),
        tuple(given),
        tuple(used_norms),
        seen_by(net, given),
        fitted.split if fitted else None,
        _EDITED_PRIOR if fitted and not fitted.is_intact else None,
        is_trained=False,
        noise=_constant_noise(likelihood),
    )


def _constant_noise(likelihood: Likelihood) -> tuple[float, ...] | None:
    if not isinstance(likelihood, Gaussian) or likelihood.scale == "input":
        return None
    is_learned = likelihood.scale == "learned"
    return (*likelihood.log_scale.exp().tolist(),) if is_learned else (float(likelihood.scale),)


def digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return {name: digest(tensor) for name, tensor in tensors.items()}


@torch.no_grad()
def fingerprint(
    program: PriorProgram, latents: Mapping[str, Latent], seed: int = 0, probe: Any = None
) -> dict[str, float]:
    """Numbers that change if the prior does, or if it has randomness outside its latents."""
    with seeded(seed, "fingerprint"):
        trace, weights = program.trace(probe or probe_values(latents, program.anchor))
    marks = {name: float(w.double().abs().sum()) for name, w in weights.items()}
    for name, site in latent_sites(trace).items():
        prior = moved(site["fn"], program.anchor.device, torch.float64)
        inside = bool(prior.support.check(site["value"].double()).all())
        marks[name] = float(prior.log_prob(site["value"].double()).sum()) if inside else 0.0
    return marks


def changed_marks(before: Mapping[str, float], now: Mapping[str, float]) -> list[str]:
    """The sites whose fingerprints differ by more than a change of dtype or device explains."""
    return [
        name
        for name in {**before, **now}
        if name not in before
        or name not in now
        or not abs(before[name] - now[name]) <= 1e-5 * abs(before[name]) + 1e-4
    ]


def norms_with_history(net: nn.Module) -> list[str]:
    return [
        name
        for name, norm in running_norms(net).items()
        if norm.running_mean.any() or (norm.running_var != 1).any()
    ]


def other_buffers(net: nn.Module) -> list[str]:
    """Buffers other than running statistics, such as constants that normalise the inputs."""
    norms = running_norms(net)
    return [name for name, _ in net.named_buffers() if name.rpartition(".")[0] not in norms]
