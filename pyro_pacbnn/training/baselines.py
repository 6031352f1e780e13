"""Point estimates to compare with. Each is a `BNN`, so `fit`, `predict` and `evaluate` take it."""

from pyro.infer.autoguide import AutoDelta
from torch import nn

from pyro_pacbnn._private_names import is_dropout
from pyro_pacbnn.model.bnn import BNN, DEFAULT_PRIOR, LikelihoodSpec, PriorSpec
from pyro_pacbnn.model.provenance.ownership import keep_dropout_on, owned_copy

__all__ = ["maximum_a_posteriori", "maximum_likelihood", "mc_dropout"]


def maximum_likelihood(net: nn.Module, *, likelihood: LikelihoodSpec = None) -> BNN:
    """An ordinary network. With dropout layers it is the paper's "softmax" baseline."""
    return BNN(net, None, likelihood)


def maximum_a_posteriori(
    net: nn.Module, prior: PriorSpec = DEFAULT_PRIOR, *, likelihood: LikelihoodSpec = None
) -> BNN:
    """One set of weights, trained to maximise log p(data | w) + log p(w)."""
    return BNN(net, prior, likelihood, AutoDelta)


def mc_dropout(net: nn.Module, *, likelihood: LikelihoodSpec = None) -> BNN:
    """A network whose dropout stays on in prediction, so that each draw has new masks."""
    net = owned_copy(net)
    layers = [layer for layer in net.modules() if is_dropout(layer)]
    if not layers:
        raise ValueError("MC dropout needs a network with nn.Dropout layers, and this has none")
    for layer in layers:
        layer.register_forward_pre_hook(keep_dropout_on)
    return BNN(net, None, likelihood)
