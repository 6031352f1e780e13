"""Make sure that a BNN owns every tensor that its network reads.

One that it does not own is neither trained, saved, reset nor paid for in the KL.
"""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from pyro_pacbnn._guard import Watching
from pyro_pacbnn._private_names import forward_hooks
from pyro_pacbnn.model.pyro_models.pyro_module import rebind_priors
from pyro_pacbnn.model.tensors import leaves


def owned_copy(net: nn.Module) -> nn.Module:
    """A deep copy in which each plain tensor attribute has become a buffer."""
    memo: dict[int, Any] = {}
    try:
        twin = copy.deepcopy(net, memo)
    except RuntimeError as error:
        raise ValueError(
            "the network cannot be copied, as it keeps a tensor computed from its parameters. "
            "Make pruning permanent with prune.remove, and use nn.utils.parametrizations for "
            "weight and spectral norm"
        ) from error
    rebind_priors(twin, memo)
    for module in twin.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False  # The KL gives every row a gradient anyway.
        plain_tensors = [name for name, value in vars(module).items() if isinstance(value, Tensor)]
        for name in plain_tensors:
            module.register_buffer(name, vars(module).pop(name), persistent=False)
    return twin


class OnlyOwnParameters(Watching):
    """Refuses a forward pass that reads any parameter but `allowed`."""

    def __init__(self, allowed: Iterable[Tensor]) -> None:
        super().__init__()
        self.allowed = set(map(id, allowed))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        arguments = leaves((*args, *kwargs.values()))
        foreign = [
            argument
            for argument in arguments
            if isinstance(argument, nn.Parameter) and id(argument) not in self.allowed
        ]
        if foreign and any(isinstance(value, Tensor) for value in leaves([result])):
            raise ValueError(
                f"the network reads a parameter of shape {list(foreign[0].shape)} through a plain "
                "list, a lambda or a global, where no prior reaches it. Keep layers in attributes, "
                "nn.ModuleList or nn.ParameterList, and use methods in place of lambdas"
            )
        return result


def keep_dropout_on(layer: nn.Module, _: object) -> None:
    """A forward pre-hook that keeps a dropout layer drawing masks in evaluation mode."""
    layer.training = True


def layers_with_dropout_on(net: nn.Module) -> list[str]:
    """The names of the layers that have the hook `keep_dropout_on`."""
    return [name for name, layer in net.named_modules() if keep_dropout_on in forward_hooks(layer)]
