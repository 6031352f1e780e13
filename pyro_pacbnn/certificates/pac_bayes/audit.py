"""The audit of a model: nothing may have learned from the data but what a bound pays for."""

import math
from contextlib import suppress

import pyro
import torch
from torch import Tensor

from pyro_pacbnn._private_names import is_batch_norm
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import require_bnn
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.priors.latents import probe_values
from pyro_pacbnn.model.priors.learned import overflows
from pyro_pacbnn.model.priors.patterns import some_names
from pyro_pacbnn.model.provenance import record
from pyro_pacbnn.model.tensors import alike, all_tensors
from pyro_pacbnn.predictors.network import tensor_digest
from pyro_pacbnn.sampling.density import require_normalised_prior
from pyro_pacbnn.sampling.draws import weight_draws
from pyro_pacbnn.sampling.point_estimates import (
    fitted_tensors,
    is_read,
    point_estimates,
    unpaid_trace,
)

_OUTSIDE_ITS_DOMAIN = (
    "the prior is not a distribution at all values of its learned parameters. Give each one the "
    "constraint that it needs"
)


def check_model(bnn: BNN) -> None:
    """Refuse a model in which anything but the guide and the prior's paid numbers has learned."""
    require_bnn(bnn)
    if bnn.provenance.flaw:
        raise CertificateError(bnn.provenance.flaw)
    if bnn.dtype not in (torch.float32, torch.float64):
        raise CertificateError(f"{bnn.dtype} is too coarse for exact draws: call bnn.float()")
    if not all(parameter.isfinite().all() for parameter in bnn.variational.parameters()):
        raise CertificateError("the guide's parameters are not finite: train it again")
    _check_learned_numbers(bnn)
    _check_prior_is_fixed(bnn)
    _check_tensors(bnn)
    for name, layer in bnn.net.named_modules():
        if is_batch_norm(layer) and layer.running_mean is None:
            raise CertificateError(
                f"the batch norm {name!r} has no running statistics, so each output depends on its "
                "batch-mates. Use track_running_stats=True, or group or layer norm"
            )
    used = bnn.provenance.used_norms
    if used:
        raise CertificateError(
            f"the batch-norm statistics of {some_names(used)} had seen data before the BNN was "
            'built. Start from a fresh network, use fit_prior, or declare loc="pretrained"'
        )


def what_was_trained(bnn: BNN) -> str:
    """What `check_model` confirms, in words."""
    if bnn.program.learned_numbers:
        return "only its guide and the prior's paid numbers were trained"
    return "only its guide was trained"


def _check_learned_numbers(bnn: BNN) -> None:
    """Refuse what would make the prior more than one of a list that float16 can name."""
    learned = bnn.program.learned_parameters()
    if too_large := [name for name, parameter in learned.items() if overflows(parameter)]:
        raise CertificateError(
            f"the prior's learned {some_names(too_large)} is not finite in float16, which ends at "
            "65,504. Give it constraint=constraints.positive, or rescale it"
        )
    if not learned:
        return
    if not bnn.provenance.fingerprint:
        raise CertificateError(_OUTSIDE_ITS_DOMAIN)
    try:  # Training runs without validation, and every other check here at other values.
        with seeded(0, "prior check"), pyro.validation_enabled(True):
            trace, _ = bnn.program.trace(probe_values(bnn.latents, bnn.program.anchor))
    except (ValueError, torch.linalg.LinAlgError) as error:
        raise CertificateError(_OUTSIDE_ITS_DOMAIN) from error
    require_normalised_prior(bnn, trace)


def _check_prior_is_fixed(bnn: BNN) -> None:
    """Refuse a prior that learns unpaid, that is random outside Pyro, or that has changed."""
    probe = probe_values(bnn.latents, bnn.program.anchor)
    trace, can_learn = unpaid_trace(bnn, probe)
    if can_learn:
        raise CertificateError(
            "the prior is learnable in a way that no certificate pays for: it reads a tensor that "
            "requires gradients. Ask for that with pyro.param inside the prior's function, or "
            "inside the lambda of a PyroSample, and build a new BNN. Or make it a constant"
        )
    require_normalised_prior(bnn, trace)
    fingerprint = record.fingerprint(bnn.program, bnn.latents, 1, probe)
    if fingerprint != record.fingerprint(bnn.program, bnn.latents, 2, probe):
        raise CertificateError(
            "the prior has randomness that Pyro does not see, or a density that is not a number. "
            "Draw every random value with pyro.sample"
        )
    changed = record.changed_marks(bnn.provenance.fingerprint, fingerprint)
    if changed:
        raise CertificateError(
            f"the prior of {some_names(changed)} has changed since the BNN was built, so it may "
            "depend on the data. A prior must be fixed before training"
        )


def _check_tensors(bnn: BNN) -> dict[str, Tensor | None]:
    """Refuse a tensor outside the guide that has changed, and that a prediction reads.

    Returns:
        Those that were fitted without harm, as far as a made-up input shows.
    """
    fitted = fitted_tensors(bnn)
    changed = point_estimates(bnn, fitted)
    if not changed:
        return fitted
    names = some_names(changed)
    if dict(bnn.net.named_buffers()).keys() >= set(changed):
        raise CertificateError(
            f"batch-norm statistics or other buffers were fitted on the data ({names}), "
            'which makes the KL infinite. Train with objective="certificate", which freezes them, '
            "or let fit_prior fit them on its own part of the data"
        )
    raise CertificateError(
        "deterministic values were fitted or changed after the BNN was built "
        f"({names}), which makes the KL infinite. Give them a prior, freeze them "
        "with requires_grad_(False), or let fit_prior train them on its own part of the data. "
        "Only a value that no prediction reads, such as a noise scale, may be fitted freely"
    )


def check_network_is_as_built(bnn: BNN, examples: Examples) -> None:
    """Refuse a change to any attribute that alters an output. Caches and counters alter none."""
    fitted = _check_tensors(bnn)
    inputs = (x for x, _ in examples.batches(512))
    if (fitted or bnn.nuisance_latents) and is_read(bnn, fitted.values(), inputs):
        raise CertificateError(
            f"on some inputs the prediction reads {some_names([*fitted, *bnn.nuisance_latents])}, "
            "which is fitted and outside the KL. Use it in the same way on all inputs"
        )
    _check_attributes(bnn, examples)


def _check_attributes(bnn: BNN, examples: Examples) -> None:
    """Compare the model's outputs with those under the attributes that it was built with."""
    likelihood = None if bnn.observer is None else bnn.likelihood
    changed = bnn.provenance.changed_attributes(bnn.net, likelihood)
    if not changed:
        return
    weights = next(weight_draws(bnn, 1, 0, "attributes"))

    def outputs(model: BNN, x: Tensor) -> Tensor:
        with evaluating(model), seeded(0, "attributes"):
            copies = {name: weight.clone() for name, weight in weights.items()}
            return model.observe(copies, bnn.place(x)).readable

    # A new copy for each of several batches shows a layer that sets itself up on its first.
    for x, _ in examples.batches(min(512, math.ceil(len(examples) / 3))):
        with suppress(Exception):
            if alike(outputs(bnn.as_built(), x), outputs(bnn, x)):
                continue
        raise CertificateError(
            "plain attributes of the model were fitted or changed after the BNN was built "
            f"({some_names(changed)}), and its outputs with them, which makes the KL infinite. "
            "Set them before building it, or make them buffers that fit_prior can fit"
        )


def model_digest(bnn: BNN) -> str:
    """A hash of everything that shapes the predictions and the KL."""
    return tensor_digest(all_tensors(bnn), bnn.output_likelihood)
