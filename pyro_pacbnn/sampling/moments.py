"""The posterior mean and standard deviation of each weight, under any prior and guide."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.sampling.draws import Values, weight_draws


@torch.no_grad()
def weight_moments(
    bnn: BNN, draws: int, seed: int, samples: Mapping[str, Tensor] | None = None
) -> dict[str, tuple[Tensor, Tensor]]:
    """The mean and standard deviation of each weight, by name.

    They are exact for independent Gaussians, and otherwise from `draws` networks, one at a time.
    """
    exact = bnn.weight_normals() if samples is None else {}
    means: Values = {name: bnn.program.anchor for name in bnn.sites if name not in exact}
    squares = dict(means)
    drawn = weight_draws(bnn, draws, seed, "layers", samples=samples) if means else ()
    count = 0
    for count, weights in enumerate(drawn, start=1):  # Welford's update.
        for name, mean in means.items():
            step = weights[name] - mean
            means[name] = mean + step / count
            squares[name] = squares[name] + step * (weights[name] - means[name])
    sampled = {name: (means[name], (squares[name] / max(1, count - 1)).sqrt()) for name in means}
    return sampled | {name: (loc.detach(), scale) for name, (loc, scale) in exact.items()}
