"""Whole networks, drawn by Pyro's `Predictive` from the guide, the prior or stored samples."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import pyro
import torch
from pyro import poutine
from pyro.infer import Predictive
from torch import Tensor

from pyro_pacbnn._checks import require_count, require_one_of
from pyro_pacbnn._private_names import RETURN_SITE
from pyro_pacbnn._random import derive_seed, seeded
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.local_params import initialisers
from pyro_pacbnn.model.priors.program import Supply

Values: TypeAlias = dict[str, Tensor]

# `Predictive` keeps several copies of all that it draws, whatever `return_sites` says.
_NUMBERS_IN_A_CHUNK = 2**22
_DRAWS_IN_A_CHUNK = 64


def device_generator(device: torch.device, seed: int, *purpose: str | int) -> torch.Generator:
    """A private generator on this device, for one purpose."""
    return torch.Generator(device).manual_seed(derive_seed(seed, *purpose))


def weight_draws(
    bnn: BNN,
    count: int,
    seed: int,
    *purpose: str | int,
    source: str = "posterior",
    samples: Mapping[str, Tensor] | None = None,
) -> Iterator[Values]:
    """Yield the weights alone of each draw that `latent_draws` makes."""
    draws = latent_draws(bnn, count, seed, *purpose, source=source, samples=samples)
    return (weights for _, weights in draws)


def latent_draws(
    bnn: BNN,
    count: int,
    seed: int,
    *purpose: str | int,
    source: str = "posterior",
    samples: Mapping[str, Tensor] | None = None,
) -> Iterator[tuple[Values, Values]]:
    """Yield `count` independent pairs of latents and weights, without gradients.

    With `samples`, such as `mcmc.get_samples()`, yield at most `count` of those, evenly spaced.
    """
    require_count("draws", count)
    require_one_of("source", source, ("posterior", "prior"))
    numbers = sum(latent.shape.numel() for latent in bnn.latents.values())
    at_once = min(_DRAWS_IN_A_CHUNK, max(1, _NUMBERS_IN_A_CHUNK // max(1, numbers)))
    rows = torch.arange(count) if samples is None else _spaced_rows(bnn, count, samples)
    with torch.no_grad():
        stand_ins = bnn.variational.middle()

    def guide() -> None:
        # `Predictive` first makes two runs to learn the shapes. They need no random numbers.
        with Supply(stand_ins if initialisers() else {}):
            bnn.variational()

    for index, chunk in enumerate(rows.split(at_once)):
        given: dict[str, Any] = {"guide": guide if source == "posterior" else None}
        if samples is not None:
            chosen = {name: bnn.place(samples[name][chunk]) for name in bnn.latents}
            given = {"posterior_samples": chosen}
        with seeded(seed, *purpose, source, index):
            drawn = _predictive(bnn, len(chunk), stand_ins, given)
        yield from drawn


def _predictive(
    bnn: BNN, count: int, stand_ins: Values, given: dict[str, Any]
) -> list[tuple[Values, Values]]:
    """Draw `count` pairs of latents and weights. `given` is the guide or the samples.

    The network itself runs later, so that one draw can serve many batches, with gradients.
    """
    runs: list[tuple[Values, Values]] = []

    def model() -> Tensor:
        with poutine.trace() as tracer, Supply(stand_ins if initialisers() else {}):
            weights = bnn.program()
        latents = {name: tracer.trace.nodes[name]["value"].detach() for name in bnn.latents}
        runs.append((latents, weights))
        return torch.tensor(len(runs) - 1)  # Returning the weights would copy them once more.

    with poutine.block(), pyro.validation_enabled(False):
        returned = Predictive(model, num_samples=count, return_sites=[RETURN_SITE], **given)()
    return [runs[index] for index in returned[RETURN_SITE].tolist()]


def _spaced_rows(bnn: BNN, count: int, samples: Mapping[str, Tensor]) -> Tensor:
    """The positions of at most `count` of the samples, evenly spaced."""
    for name, latent in bnn.latents.items():
        if name not in samples or samples[name].shape[1:] != latent.shape:
            raise ValueError(
                f"samples[{name!r}] must have shape {['draws', *latent.shape]}, as "
                "mcmc.get_samples() gives for bnn.model"
            )
    available = min((len(samples[name]) for name in bnn.latents), default=1)
    return torch.linspace(0, available - 1, min(count, available)).round().long()
