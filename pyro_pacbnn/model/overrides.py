"""A subclass of BNN that overrides `model` or `guide`."""

from collections.abc import Callable
from functools import partial

import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.priors.latents import latent_sites
from pyro_pacbnn.model.tensors import alike


def is_overridden(bnn: BNN) -> bool:
    """Whether its `model` or its `guide` is not the one that `BNN` defines."""
    has_our_model = getattr(bnn.model, "__func__", None) is BNN.model
    has_our_guide = getattr(bnn.guide, "__func__", None) is BNN.guide
    return not (has_our_model and has_our_guide)


def require_the_same_predictions(bnn: BNN, x: Tensor) -> None:
    """An override may add terms to the objective, but not draw other networks or targets."""

    def draws(model: Callable[..., object], guide: Callable[..., object]) -> dict[str, Tensor]:
        with seeded(0, "override"):
            guide_trace = poutine.trace(guide).get_trace(x)
            trace = poutine.trace(poutine.replay(model, guide_trace)).get_trace(x)
        return {
            name: torch.cat([site["value"].flatten(), site["fn"].log_prob(site["value"]).flatten()])
            for name, site in latent_sites(prune_subsample_sites(trace)).items()
        }

    theirs = draws(bnn.model, bnn.guide)
    ours = draws(partial(BNN.model, bnn), partial(BNN.guide, bnn))
    if theirs.keys() != ours.keys() or not all(alike(theirs[name], ours[name]) for name in ours):
        raise TypeError(
            f"the model or guide of this {type(bnn).__name__} is overridden, and samples other "
            "latents or targets than BNN's. Pass the change as prior=, likelihood= or guide="
        )
