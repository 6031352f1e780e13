"""Whole networks, drawn by Pyro's `Predictive` from the guide, the prior or stored samples."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import pyro
import torch
from pyro import poutine
from pyro.infer import Predictive
from torch import Tensor

from pyro_pacbnn._checks import require_count, require_one_of
from pyro_pacbnn._random import derive_seed, seeded
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.local_params import initialisers
from pyro_pacbnn.model.priors.program import Supply

Values: TypeAlias = dict[str, Tensor]

# `Predictive` keeps several copies of all that it draws, whatever `return_sites` says.
_NUMBERS_IN_A_CHUNK, _DRAWS_IN_A_CHUNK = 2**22, 64


def device_generator(device: torch.device, seed: int, *purpose: str | int) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed, *purpose))


def weight_draws(
    bnn: BNN,
    count: int,
    seed: int,
    *purpose: str | int,
    source: str = "posterior",
    samples: Mapping[str, Tensor] | None = None,
) -> Iterator[Values]:
    """The weights of `latent_draws`."""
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
            given = {"posterior_samples": {n: bnn.place(samples[n][chunk]) for n in bnn.latents}}
        with seeded(seed, *purpose, source, index):
            drawn = _predictive(bnn, len(chunk), stand_ins, given)
        yield from drawn


def _predictive(
    bnn: BNN, count: int, stand_ins: Values, given: dict[str, Any]
) -> list[tuple[Values, Values]]:
    """The network itself runs later, so that one draw can serve many batches, with gradients."""
    runs: list[tuple[Values, Values]] = []

    def model() -> Tensor:
        with poutine.trace() as tracer, Supply(stand_ins if initialisers() else {}):
            weights = bnn.program()
        runs.append(({n: tracer.trace.nodes[n]["value"].detach() for n in bnn.latents}, weights))
        return torch.tensor(len(runs) - 1)  # Returning the weights would copy them once more.

    with poutine.block(), pyro.validation_enabled(False):
        returned = Predictive(model, num_samples=count, return_sites=["_RETURN"], **given)()
    return [runs[index] for index in returned["_RETURN"].tolist()]


def _spaced_rows(bnn: BNN, count: int, samples: Mapping[str, Tensor]) -> Tensor:
    for name, latent in bnn.latents.items():
        if name not in samples or samples[name].shape[1:] != latent.shape:
            raise ValueError(
                f"samples[{name!r}] must have shape {['draws', *latent.shape]}, as "
                "mcmc.get_samples() gives for bnn.model"
            )
    available = min((len(samples[name]) for name in bnn.latents), default=1)
    return torch.linspace(0, available - 1, min(count, available)).round().long()
