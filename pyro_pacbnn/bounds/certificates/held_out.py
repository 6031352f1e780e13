"""A network that was trained elsewhere, as a model without random weights."""

from typing import Any

from torch import nn

from pyro_pacbnn.bounds.losses.base import Loss
from pyro_pacbnn.data.examples import Data, as_examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model import likelihoods
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.hand_written import is_hand_written
from pyro_pacbnn.model.probing import trial_outputs


def as_fixed_model(net: Any, data: Data | None, loss: str | Loss | None) -> BNN:
    """The loss tells a classifier from a regression, or else whether the targets are integers."""
    if isinstance(net, BNN) or (isinstance(net, nn.Module) and is_hand_written(net)):
        raise CertificateError(
            "held_out=True is for one fixed network, and this one has random weights: pass a "
            "plain module, such as bnn.network()"
        )
    task = "classification" if isinstance(loss, str) else getattr(loss, "task", None)
    x, y = (None, None) if data is None else as_examples(data).take(slice(8))
    if task == "regression" or (task is None and y is not None and y.is_floating_point()):
        return BNN(net, None, likelihoods.Gaussian())
    bnn = BNN(net, None)
    if x is not None and y is not None and trial_outputs(bnn, x)[0].numel() == y[0].numel():
        bnn.likelihood = likelihoods.Bernoulli()
    return bnn
