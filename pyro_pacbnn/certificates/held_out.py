"""A network that was trained elsewhere, as a model without random weights."""

from typing import Any

import torch
from torch import nn

from pyro_pacbnn.certificates.losses.base import Loss
from pyro_pacbnn.data.bundles import each
from pyro_pacbnn.data.examples import Data, as_examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model import likelihoods
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, trial_outputs
from pyro_pacbnn.model.forward.calling import called
from pyro_pacbnn.model.forward.final_activation import last_squash
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.pyro_models.pyro_module import is_hand_written

_ROWS_READ = 256


def _has_options(likelihood: Any) -> bool:
    """A plain module cannot say where its classes are, or which label to skip."""
    is_categorical = type(likelihood) is likelihoods.Categorical
    return is_categorical and (likelihood.class_axis != -1 or likelihood.ignore_label is not None)


def as_fixed_model(net: Any, data: Data | None, loss: str | Loss | None) -> BNN:
    """The loss tells a classifier from a regression, or else the targets and outputs do."""
    if isinstance(net, BNN) and not net.latents and _has_options(net.likelihood):
        return BNN(net.network(), None, net.likelihood)
    if isinstance(net, BNN) or (isinstance(net, nn.Module) and is_hand_written(net)):
        raise CertificateError(
            "held_out=True is for one fixed network, and this one has random weights: pass a "
            "plain module, such as bnn.network()"
        )
    task = "classification" if isinstance(loss, str) else getattr(loss, "task", None)
    bnn = BNN(net, None, likelihoods.Gaussian())
    if data is None:
        return bnn if task == "regression" else BNN(net, None)
    x, y = as_examples(matched(bnn, data)).take(slice(_ROWS_READ))
    with evaluating(bnn), torch.enable_grad():
        trial_outputs(bnn, x[:8])
        traced = each(bnn.place(x[:8]), lambda t: t.clone().requires_grad_(t.is_floating_point()))
        outputs = called(bnn.net, traced.clone())
    has_one_output = outputs[0].numel() == y[0].numel()
    are_labels = not has_one_output or bool(((y == 0) | (y == 1)).all())
    if task == "regression" or (task is None and not are_labels):
        return bnn
    sums_to_one = (
        not has_one_output and outputs.min() >= 0 and (outputs.sum(-1) - 1).abs().max() < 1e-4
    )
    if squash := "softmax" if sums_to_one else last_squash(outputs):
        raise CertificateError(
            f"the network ends in a {squash}, and its outputs would be read as logits: certify it "
            f"without the {squash}"
        )
    return BNN(net, None, likelihoods.Bernoulli() if has_one_output else None)
