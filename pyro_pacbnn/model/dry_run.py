"""Try a network on a few inputs, so that a misfit is named before any long run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.batches import as_tensor
from pyro_pacbnn.data.bundles import Bundle, described
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.data.frames import frame_of, in_order
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward import calling
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.likelihoods import is_plain
from pyro_pacbnn.model.overrides import is_overridden, require_the_same_predictions
from pyro_pacbnn.model.provenance.ownership import OnlyOwnParameters
from pyro_pacbnn.model.pyro_models import discovery
from pyro_pacbnn.model.pyro_models.likelihood_runner import Observation
from pyro_pacbnn.model.tensors import alike

NO_MPS = "Apple's GPU has no float64, which the KL and the bounds need: use the CPU"


def require_bnn(bnn: object) -> None:
    """Refuse anything but a BNN on a device that can compute a bound."""
    if not isinstance(bnn, BNN):
        raise TypeError(
            f"expected a BNN, not {type(bnn).__name__}: wrap the network in BNN(net), or in "
            "baselines.maximum_likelihood(net) to keep its weights fixed. To certify a trained "
            "network on data that it has not seen, pass held_out=True"
        )
    if bnn.device.type == "mps":
        raise ValueError(NO_MPS)


def matched(bnn: BNN, data: Any) -> Any:
    """`data`, with a DataFrame's columns in the model's order and of a type that it takes."""
    require_bnn(bnn)
    frame = frame_of(data)
    if frame is None:
        return data
    x = in_order(frame, bnn.columns)
    if len(x) and not _takes_as_they_are(bnn, as_tensor(x.iloc[:2], "inputs")):
        x = x.astype("float64")
    return x if frame is data else (x, data[1])


def _takes_as_they_are(bnn: BNN, x: Tensor) -> bool:
    """Whole numbers may be the indices of an embedding, and must then stay whole."""
    if x.is_floating_point():
        return True
    try:
        with evaluating(bnn):
            trial_outputs(bnn, x)
    except DataError:
        return False
    return True


def require_finite(outputs: Tensor) -> None:
    """Refuse outputs that no loss can be taken of."""
    if not outputs.isfinite().all():
        raise CertificateError(
            "the network gave an output that is not finite, and such an example has no loss. "
            "Check the scale of the inputs, the prior and the guide"
        )


@torch.no_grad()
def trial_outputs(bnn: BNN, x: Tensor) -> Tensor:
    """The outputs at the centre of the posterior. Call it in evaluation mode."""
    prepare(bnn, x)
    weights = bnn.mean_weights()
    random = {id(bnn.net.get_parameter(name)) for name in bnn.sites}
    fixed = [tensor for tensor in bnn.outside_the_guide().values() if id(tensor) not in random]
    with _naming_the_inputs(x), seeded(0, "trial"), OnlyOwnParameters(fixed):
        outputs = bnn.run(weights, bnn.place(x))
        if bnn.observer is not None:
            bnn.observe(weights, bnn.place(x))
    bnn.input_form = calling.form_of(x)
    return outputs


def made_up_inputs(bnn: BNN) -> Tensor:
    """Two inputs of the form that the model last ran on, which hold nothing of any data."""
    assert bnn.input_form is not None
    fill = bnn.observer.fill if bnn.observer else None
    return bnn.place(calling.made_up_inputs(bnn.input_form, 2, fill))


def require_untransformed(bnn: BNN, examples: Examples) -> None:
    """Refuse a likelihood that changes the targets, since scores take them as the data has them."""
    if is_plain(bnn.likelihood) or not bnn.likelihood.overrides("targets"):
        return
    x, y = examples.take(slice(256))
    with evaluating(bnn):
        changed = bnn.likelihood.targets(trial_outputs(bnn, x), y).cpu().flatten()
    if len(changed) != y.numel() or not alike(changed.float(), y.cpu().flatten().float()):
        raise DataError(
            "the likelihood's `targets` changes their values, so its predictions are not about "
            "the data's targets. Transform the data beforehand"
        )


def prepare(bnn: BNN, x: Tensor) -> None:
    """Set the model up. This must come before any use of its latents or `output_likelihood`."""
    require_bnn(bnn)
    with _naming_the_inputs(x):
        bnn.set_up(x)
    if is_overridden(bnn):
        with torch.no_grad(), poutine.block(), evaluating(bnn):
            require_the_same_predictions(bnn, bnn.place(x))


@contextmanager
def _naming_the_inputs(x: Tensor) -> Iterator[None]:
    """Turn a network's failure on these inputs into an error that describes them."""
    try:
        yield
    except NotImplementedError:
        raise
    except (RuntimeError, IndexError, TypeError, AttributeError) as error:
        may_be_the_inputs = isinstance(x, Bundle) or "forward() missing" in str(error)
        if isinstance(error, TypeError | AttributeError) and not may_be_the_inputs:
            raise
        raise DataError(f"the network cannot take inputs of {described(x)}: {error}") from error


@torch.no_grad()
def noise_parameters(bnn: BNN) -> list[Tensor]:
    """The trainable values outside the guide that no prediction reads, such as a noise scale."""
    if bnn.observer is None or bnn.input_form is None:
        return []
    run = partial(bnn.observe, bnn.mean_weights(), made_up_inputs(bnn))
    with evaluating(bnn), seeded(0, "trial"):
        size = run().prediction[0].numel()
        unpaid = bnn.outside_the_guide().values()
        # No noise takes more numbers than a full covariance of one prediction.
        small = [tensor for tensor in unpaid if tensor.requires_grad and tensor.numel() <= size**2]
        return [
            tensor for tensor in small if not discovery.reaches([tensor], lambda: run().readable)
        ]


def require_targets_fit(bnn: BNN, x: Tensor, y: Tensor) -> Observation:
    """A trial with targets, which also shows whether a latent's prior reads them."""
    trial_outputs(bnn, x)
    x = bnn.place(x)
    weights = bnn.mean_weights()
    with torch.no_grad(), seeded(0, "trial"):
        if bnn.observer is not None and bnn.own_latents:
            network = bnn.at(weights)
            priors = partial(discovery.own_latents, bnn.observer, network, bnn.likelihood, x)
            discovery.require_same_priors(priors(), priors(bnn.place(y)))
        return bnn.observe(weights, x, bnn.place(y))
