"""What `BNN` accepts."""

import copy
import inspect
from functools import partial

import torch
from torch import nn

from pyro_pacbnn._checks import require_one_of, require_positive
from pyro_pacbnn._private_names import is_torch_loss
from pyro_pacbnn.model.guides.mixture import mixture_size
from pyro_pacbnn.model.likelihoods import Likelihood
from pyro_pacbnn.model.likelihoods.base import FromFunction
from pyro_pacbnn.model.local_params import keep_params_local
from pyro_pacbnn.model.pyro_models import pyro_module

GUIDES = ("mean-field", "auto-normal", "mixture")
_AS_A_MODULE = """net must be a torch.nn.Module, not a function. Make a Pyro model one like this:

    class Model(pyro.nn.PyroModule):
        def forward(self, x, y=None):
            return {name}(x, y)

    bnn = BNN(Model())

Any layers that the function uses must be attributes of that module."""


def check_arguments(net: object, guide: object, init_scale: float | None) -> None:
    """Refuse a network, guide or first scale that a BNN cannot be built from, and say why."""
    if inspect.isroutine(net) or isinstance(net, partial):
        raise TypeError(_AS_A_MODULE.format(name=_name_in_code(net)))
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be a torch.nn.Module, not {type(net).__name__}")
    if isinstance(net, torch.jit.ScriptModule):
        raise TypeError("the weights of a TorchScript module cannot be swapped: pass it unscripted")
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise TypeError("a BNN runs on one device: pass net.module, without the parallel wrapper")
    if any(map(nn.parameter.is_lazy, net.parameters())):
        raise ValueError("the network has lazy layers: run it on one batch first")
    if next(net.parameters(), None) is None and not pyro_module.is_hand_written(net):
        raise ValueError("the network has no parameters")
    if not callable(guide) and mixture_size(guide) is None:
        require_one_of("guide, unless it is a function,", guide, GUIDES)
    if init_scale is not None:
        require_positive("init_scale", init_scale)


def _name_in_code(function: object) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() else "model"


def check_prior(prior: object) -> None:
    """Refuse anything but a function of a site, or None for a deterministic parameter."""
    if isinstance(prior, torch.distributions.Distribution):
        raise TypeError("pass a distribution as a prior with `lambda site: distribution`")
    if prior is not None and (isinstance(prior, type) or not callable(prior)):
        raise TypeError(
            "a prior is a function of a site, such as priors.Gaussian(0.1) or `lambda "
            f"site: dist.Normal(0.0, 0.1)`, and fit_prior's stands alone; got {prior!r}"
        )


def own_likelihood(likelihood: object) -> Likelihood:
    """A `Likelihood` that does what the user's does, and shares no parameter with it."""
    if (
        is_torch_loss(likelihood)
        or isinstance(likelihood, type | torch.distributions.Distribution)
        or not callable(likelihood)
    ):
        raise TypeError(
            "likelihood must be one such as likelihoods.Categorical(), or a function from the "
            f"outputs to a distribution, not {likelihood!r}"
        )
    twin = copy.deepcopy(likelihood)
    if isinstance(twin, nn.Module) and not isinstance(twin, FromFunction):
        keep_params_local(twin)
    return twin if isinstance(twin, Likelihood) else FromFunction(twin)
