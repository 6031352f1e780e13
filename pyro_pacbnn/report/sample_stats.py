"""The `sample_stats` group of ArviZ, for a run of Pyro's `MCMC`."""

import numpy as np
import pyro
import torch
import xarray
from numpy.typing import NDArray
from pyro import poutine
from pyro.infer import HMC, MCMC

from pyro_pacbnn._private_names import chain_diagnostics
from pyro_pacbnn._random import derive_seed, seeded

_DIMS = ("chain", "draw")
_HIGHEST_CORRELATION = 0.99
_ABOUT_ENERGY = "-lp plus a simulated kinetic energy, because Pyro does not keep the momenta"


def sample_stats(mcmc: MCMC, seed: int) -> xarray.Dataset:
    """`diverging`, `lp` and `energy` of each draw, as far as the kernel has them."""
    shape = (mcmc.num_chains, mcmc.num_samples)
    coords = {dim: np.arange(size) for dim, size in zip(_DIMS, shape, strict=True)}
    stats = xarray.Dataset(coords=coords)
    is_hamiltonian = isinstance(mcmc.kernel, HMC)
    if is_hamiltonian:
        chains = chain_diagnostics(mcmc)
        stats["diverging"] = (_DIMS, [np.isin(coords["draw"], c["divergences"]) for c in chains])
    if getattr(mcmc.kernel, "potential_fn", None) is None:
        return stats
    potentials, dimension = _potential_energies(mcmc)
    stats["lp"] = (_DIMS, -potentials)
    if is_hamiltonian:
        noise = np.random.default_rng(derive_seed(seed, "kinetic energy"))
        energy = [chain + kinetic_energies(chain, dimension, noise) for chain in potentials]
        stats["energy"] = (_DIMS, energy, {"description": _ABOUT_ENERGY})
    return stats


@torch.no_grad()
def _potential_energies(mcmc: MCMC) -> tuple[NDArray[np.float64], int]:
    """The kernel's own potential at each draw, and the dimension of the space that it moves in."""
    free = {
        name: mcmc.transforms[name](values) if name in mcmc.transforms else values
        for name, values in mcmc.get_samples().items()
    }
    with poutine.block(), pyro.validation_enabled(False), seeded(0, "potential"):
        potentials = [
            mcmc.kernel.potential_fn(dict(zip(free, point, strict=True))).item()
            for point in zip(*free.values(), strict=True)
        ]
    dimension = sum(values[0].numel() for values in free.values())
    return np.reshape(potentials, (mcmc.num_chains, mcmc.num_samples)), dimension


def kinetic_energies(
    potentials: NDArray[np.float64], dimension: int, noise: np.random.Generator
) -> NDArray[np.float64]:
    """A series K for one chain, with which U + K has the two laws that an energy plot compares.

    In d dimensions K is Gamma(d / 2) whatever the position, which fixes the marginal law of the
    energy. From draw to draw the energy changes by the difference of two such K, so with variance
    d. Independent K would add the variance V of the potential's own changes to that, and would
    flatter the BFMI. Successive K with a correlation of V / d make up for it.
    """
    changes = np.square(np.diff(potentials)).sum() / max(1, len(potentials) - 1)
    correlation = min(changes / dimension, _HIGHEST_CORRELATION)
    # The squared length of a momentum that is only partly drawn afresh at each step.
    squares = [noise.chisquare(dimension)]
    for _ in potentials[1:]:
        kept = correlation * squares[-1] / (1 - correlation)
        squares.append((1 - correlation) * noise.noncentral_chisquare(dimension, kept))
    return np.array(squares) / 2
