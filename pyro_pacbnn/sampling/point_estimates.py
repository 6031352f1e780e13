"""The values outside the guide that were fitted, and whether a prediction reads them."""

from collections.abc import Iterable, Mapping
from functools import partial

import torch
from pyro.poutine import Trace
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import tensors_in
from pyro_pacbnn.model.dry_run import made_up_inputs
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.priors.latents import latent_sites, probe_values
from pyro_pacbnn.model.priors.learned import forgetting
from pyro_pacbnn.model.provenance import record
from pyro_pacbnn.model.pyro_models.discovery import reaches
from pyro_pacbnn.sampling.draws import weight_draws


def fitted_tensors(bnn: BNN) -> dict[str, Tensor | None]:
    """The tensors outside the guide that are not as they were built. None stands for a lost one.

    The prior's learned parameters always count: only the prior reads them rounded.
    """
    tensors = bnn.outside_the_guide()
    before = bnn.provenance.digests
    now = record.digests(tensors)
    learned = set(map(id, bnn.program.learned_parameters().values()))
    return {
        name: tensors.get(name)
        for name in before | now
        if before.get(name) != now.get(name) or id(tensors.get(name)) in learned
    }


def point_estimates(bnn: BNN, fitted: dict[str, Tensor | None]) -> list[str]:
    """Those of the `fitted_tensors` that a prediction reads, as far as a made-up input shows.

    The posterior of each is a point that its prior misses, so the KL is infinite. A noise scale is
    not among them, nor is what only the prior reads and a certificate pays for.
    """
    learned = set(map(id, bnn.program.learned_parameters().values()))

    def is_point_estimate(name: str, tensor: Tensor | None) -> bool:
        if tensor is None:
            return True
        if id(tensor) in learned:
            if name.startswith("prior:") or bnn.input_form is None:
                return False
        elif bnn.observer is None:
            return True
        return is_read(bnn, [tensor], [made_up_inputs(bnn)])

    return [name for name, tensor in fitted.items() if is_point_estimate(name, tensor)]


def is_read(bnn: BNN, tensors: Iterable[Tensor | None], batches: Iterable[Tensor]) -> bool:
    """Whether a loss can read these, or a latent that the KL leaves out, in any batch."""
    weights = next(weight_draws(bnn, 1, 0, "reach"))
    watched = [tensor for tensor in tensors if tensor is not None]
    watched += [weights[name] for name in bnn.nuisance_latents]

    def readable(x: Tensor) -> Tensor:
        return bnn.observe(weights, bnn.place(x)).readable

    with evaluating(bnn), torch.no_grad(), seeded(0, "reach"):
        return any(reaches(watched, partial(readable, x)) for x in batches)


def unpaid_trace(bnn: BNN, probe: Mapping[str, Tensor]) -> tuple[Trace, bool]:
    """The prior's trace with its paid numbers held fixed, and whether it still has gradients."""
    paid = forgetting(bnn.program.learned_parameters().values())
    with seeded(0, "prior check"), torch.enable_grad(), paid:
        trace, weights = bnn.program.trace(probe)
    distributions = [site["fn"] for site in latent_sites(trace).values()]
    return trace, any(t.requires_grad for t in tensors_in([distributions, [*weights.values()]]))


def prior_learns_unpaid(bnn: BNN) -> bool:
    """Whether the prior can learn, or has changed, by anything but its paid numbers."""
    before = bnn.provenance.fingerprint
    if not before or bnn.dtype not in (torch.float32, torch.float64):
        return False  # There is nothing to compare, or a cast has changed every number.
    probe = probe_values(bnn.latents, bnn.program.anchor)
    now = record.fingerprint(bnn.program, bnn.latents, 1, probe)
    return bool(record.changed_marks(before, now)) or unpaid_trace(bnn, probe)[1]
