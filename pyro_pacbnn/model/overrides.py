"""A subclass of BNN that overrides `model` or `guide`."""

from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.priors.latents import latent_sites
from pyro_pacbnn.model.tensors import alike


def is_overridden(bnn: BNN) -> bool:
    methods = (bnn.model, BNN.model), (bnn.guide, BNN.guide)
    return any(getattr(found, "__func__", None) is not ours for found, ours in methods)


def require_the_same_predictions(bnn: BNN, x: Tensor) -> None:
    """An override may add terms to the objective, but not draw other networks or targets."""

    def draws(model: Any, guide: Any) -> dict[str, Tensor]:
        with seeded(0, "override"):
            guide_trace = poutine.trace(guide).get_trace(x)
            trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(x)
        return {
            name: torch.cat([site["value"].flatten(), site["fn"].log_prob(site["value"]).flatten()])
            for name, site in latent_sites(prune_subsample_sites(trace)).items()
        }

    theirs, ours = (
        draws(bnn.model, bnn.guide),
        draws(partial(BNN.model, bnn), partial(BNN.guide, bnn)),
    )
    if theirs.keys() != ours.keys() or not all(alike(theirs[name], ours[name]) for name in ours):
        raise TypeError(
            f"the model or guide of this {type(bnn).__name__} is overridden, and samples other "
            "latents or targets than BNN's. Pass the change as prior=, likelihood= or guide="
        )
