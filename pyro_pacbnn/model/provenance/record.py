"""A record of everything outside the KL, taken before any training.

A certificate pays for the guide, and for a prior's learned numbers. Whatever else shapes the
predictions must be the same at certification as it was here, however the model was trained.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.data.split import SplitRecord
from pyro_pacbnn.model.distributions import moved
from pyro_pacbnn.model.initialisation import running_norms
from pyro_pacbnn.model.likelihoods import Gaussian, Likelihood
from pyro_pacbnn.model.priors.latents import Latent, latent_sites, probe_values
from pyro_pacbnn.model.priors.learned import forgetting
from pyro_pacbnn.model.priors.program import PriorProgram
from pyro_pacbnn.model.provenance.fitted_prior import FittedPrior
from pyro_pacbnn.model.provenance.marks import seen_by
from pyro_pacbnn.model.tensors import digest

_EDITED_PRIOR = (
    "the prior's values and rows are not the ones that fit_prior returned together, so it may "
    "have seen the bound's examples. Use its result as it is. Only its scales may be replaced, and "
    "only without bayesian=True"
)


@dataclass(frozen=True)
class Record:
    """The state of a BNN at its construction, and what has been noted since.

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
    is_trained: bool
    noise: tuple[float, ...] | None


def first_record(
    net: nn.Module,
    *,
    unpaid: Mapping[str, Tensor],
    program: PriorProgram,
    latents: Mapping[str, Latent],
    sites: Collection[str],
    pretrained: list[str],
    fitted: FittedPrior | None,
    likelihood: Likelihood,
) -> Record:
    """The record of a BNN that has just been built from these parts.

    Args:
        net: Its network.
        unpaid: Its tensors that the KL does not pay for.
        program: Its prior.
        latents: What that prior samples.
        sites: The names of its random weights.
        pretrained: Those of them whose prior is centred on the network's own values.
        fitted: Its prior, if `fit_prior` made it.
        likelihood: Its likelihood.
    """
    if fitted:
        given = list(fitted.given)
        used_norms = []
    else:
        paid = set(map(id, program.learned_parameters().values()))
        given = [n for n, p in net.named_parameters() if n not in sites and id(p) not in paid]
        given += pretrained
        used_norms = norms_with_history(net)
        if given:  # A pretrained network's statistics are vouched for with its weights.
            given += [f"{name}.running_*" for name in used_norms]
            used_norms = []
        given += other_buffers(net)
    return Record(
        digests=digests(unpaid),
        fingerprint=fingerprint(program, latents),
        given=tuple(given),
        used_norms=tuple(used_norms),
        seen=seen_by(net, given),
        split=fitted.split if fitted else None,
        flaw=_EDITED_PRIOR if fitted and not fitted.is_intact else None,
        is_trained=False,
        noise=_constant_noise(likelihood),
    )


def _constant_noise(likelihood: Likelihood) -> tuple[float, ...] | None:
    if not isinstance(likelihood, Gaussian) or likelihood.scale == "input":
        return None
    if likelihood.scale == "learned":
        return tuple(likelihood.log_scale.exp().tolist())
    return (float(likelihood.scale),)


def digests(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """A hash of each tensor's values."""
    return {name: digest(tensor) for name, tensor in tensors.items()}


@torch.no_grad()
def fingerprint(
    program: PriorProgram,
    latents: Mapping[str, Latent],
    seed: int = 0,
    probe: Mapping[str, Tensor] | None = None,
) -> dict[str, float]:
    """Numbers that change if the prior does, or if it has randomness outside its latents.

    They are each latent's log-density at the point `probe`, and the size of each derived weight.
    What the prior learns is held at fixed values. There are no numbers if it is invalid at those.
    """
    if not program.learned_names:
        return _fingerprint(program, latents, seed, probe)
    try:
        with forgetting(program.learned_parameters().values()):
            numbers = _fingerprint(program, latents, seed, probe)
    except (ValueError, torch.linalg.LinAlgError):
        return {}
    return numbers if all(map(math.isfinite, numbers.values())) else {}


def _fingerprint(
    program: PriorProgram,
    latents: Mapping[str, Latent],
    seed: int,
    probe: Mapping[str, Tensor] | None,
) -> dict[str, float]:
    with seeded(seed, "fingerprint"):
        trace, weights = program.trace(probe or probe_values(latents, program.anchor))
    numbers = {name: float(weight.double().abs().sum()) for name, weight in weights.items()}
    for name, site in latent_sites(trace).items():
        prior = moved(site["fn"], program.anchor.device, torch.float64)
        value = site["value"].double()
        is_inside = bool(prior.support.check(value).all())
        numbers[name] = float(prior.log_prob(value).sum()) if is_inside else 0.0
    return numbers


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
    """The layers whose running statistics are no longer the initial ones."""
    return [
        name
        for name, norm in running_norms(net).items()
        if norm.running_mean.any() or (norm.running_var != 1).any()
    ]


def other_buffers(net: nn.Module) -> list[str]:
    """Buffers other than running statistics, such as constants that normalise the inputs."""
    norms = running_norms(net)
    return [name for name, _ in net.named_buffers() if name.rpartition(".")[0] not in norms]
