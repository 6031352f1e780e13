"""Try a network on a few inputs, so that a misfit is named before any long run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.model import discovery
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.latents import latent_sites
from pyro_pacbnn.model.likelihoods.base import as_value_of
from pyro_pacbnn.model.modes import evaluating
from pyro_pacbnn.model.observing import Observation
from pyro_pacbnn.model.ownership import OnlyOwnParameters


def require_bnn(bnn: Any) -> None:
    if not isinstance(bnn, BNN):
        raise TypeError(
            f"expected a BNN, not {type(bnn).__name__}: wrap the network in BNN(net), or in "
            "baselines.maximum_likelihood(net) to keep its weights fixed"
        )


def require_finite(outputs: Tensor) -> None:
    if not outputs.isfinite().all():
        raise CertificateError(
            "the network gave an output that is not finite, and such an example has no loss. "
            "Check the scale of the inputs, the prior and the guide"
        )


def alike(first: Tensor, second: Tensor, share: float = 1e-5) -> bool:
    """Equal to within a share of each value, or of a typical one: never of the largest."""
    if first.shape != second.shape:
        return False
    sizes = second.abs()
    typical = float(sizes[sizes > 0].median().nan_to_num(0, 0))
    return torch.allclose(first, second, share, share * typical, equal_nan=True)


@torch.no_grad()
def trial_outputs(bnn: BNN, x: Tensor) -> Tensor:
    """The outputs at the centre of the posterior. Call it in evaluation mode."""
    prepare(bnn, x)
    weights, random = bnn.mean_weights(), {id(bnn.net.get_parameter(name)) for name in bnn.sites}
    fixed = [tensor for tensor in bnn.outside_the_guide().values() if id(tensor) not in random]
    with _naming_the_inputs(x), seeded(0, "trial"), OnlyOwnParameters(fixed):
        outputs = bnn.run(weights, bnn.place(x))
        if bnn.observer is not None:
            bnn.observe(weights, bnn.place(x))
    bnn.input_form = discovery.form_of(x)
    return outputs


def prepare(bnn: BNN, x: Tensor) -> None:
    """What must come before any use of a model's latents or of its `reader`."""
    require_bnn(bnn)
    with _naming_the_inputs(x):
        bnn.set_up(x)
    if is_overridden(bnn):
        with torch.no_grad(), poutine.block(), evaluating(bnn):
            _require_the_same_predictions(bnn, bnn.place(x))


@contextmanager
def _naming_the_inputs(x: Tensor) -> Iterator[None]:
    try:
        yield
    except NotImplementedError:
        raise
    except (RuntimeError, IndexError) as error:
        shape = ", ".join(["N", *map(str, x.shape[1:])])
        raise DataError(
            f"the network cannot take inputs of shape [{shape}] and type {x.dtype}: {error}"
        ) from error


def is_overridden(bnn: BNN) -> bool:
    methods = (bnn.model, BNN.model), (bnn.guide, BNN.guide)
    return any(getattr(found, "__func__", None) is not ours for found, ours in methods)


def _require_the_same_predictions(bnn: BNN, x: Tensor) -> None:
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


@torch.no_grad()
def noise_parameters(bnn: BNN) -> list[Tensor]:
    """The trainable values outside the guide that no prediction reads, such as a noise scale."""
    if bnn.observer is None or bnn.input_form is None:
        return []
    x, weights = bnn.place(discovery.made_up_inputs(bnn.input_form)), bnn.mean_weights()
    run = partial(bnn.predicting().run, weights, x)
    with evaluating(bnn), seeded(0, "trial"):
        size, unpaid = run()[0].numel(), bnn.outside_the_guide().values()
        small = [tensor for tensor in unpaid if tensor.requires_grad and tensor.numel() <= size**2]
        return [tensor for tensor in small if not discovery.reaches([tensor], run)]


def require_targets_fit(bnn: BNN, x: Tensor, y: Tensor) -> Observation:
    """A trial with targets, which also shows whether a latent's prior reads them."""
    trial_outputs(bnn, x)
    x, weights = bnn.place(x), bnn.mean_weights()
    with torch.no_grad(), seeded(0, "trial"):
        if (observer := bnn.observer) is not None and bnn.own_latents:
            network = partial(bnn.call, bnn.net, weights, None)
            priors = partial(discovery.own_latents, observer, network, bnn.likelihood, x)
            discovery.require_same_priors(priors(), priors(bnn.place(y)))
        return bnn.observe(weights, x, bnn.place(y))


@torch.no_grad()
def signature_outputs(bnn: BNN) -> Tensor | None:
    """Outputs on a made-up input, which tell two networks with the same tensors apart.

    None if the inputs' form is unknown, or if the network has noise or rejects that input.
    """
    if bnn.input_form is None:
        return None
    x, runs = bnn.place(discovery.made_up_inputs(bnn.input_form)), []
    for seed in (0, 1):
        try:
            with seeded(seed, "signature"):
                runs.append(_signature(bnn.observe(bnn.mean_weights(), x)).cpu())
        except (RuntimeError, IndexError, ValueError, AssertionError):
            return None
    return runs[0] if torch.equal(*runs) else None


def _signature(seen: Observation) -> Tensor:
    if (law := seen.distribution) is None:
        return seen.outputs
    with pyro.validation_enabled(False):
        density = law.log_prob(as_value_of(law, seen.outputs.new_ones(law.shape())))
    return torch.cat([seen.prediction.flatten(), density]).nan_to_num(0.0, 0.0, 0.0)
