"""Every private name of torch, Pyro and scikit-learn that we use, behind a name of our own.

A library may change these without notice. `tests/test_private_names.py` fails when one of
them changes, and when a private name is used in any other file.
"""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Self, TypeAlias, TypeVar

import torch
from pyro.distributions import Delta, MaskedDistribution
from pyro.infer import MCMC
from pyro.infer.autoguide import AutoContinuous, AutoGuide, AutoNormal
from pyro.nn.module import PyroModule, _Context
from pyro.optim import PyroOptim
from pyro.poutine.indep_messenger import IndepMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _PYRO_STACK
from torch import Tensor, nn
from torch.distributions import (
    Independent,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Transform,
)
from torch.distributions.transforms import _InverseTransform
from torch.utils._python_dispatch import TorchDispatchMode

Module = TypeVar("Module", bound=nn.Module)
# What Pyro hands to a handler for one `sample` or `param` statement, and keeps in a trace.
TraceSite: TypeAlias = dict[str, Any]

# --- torch's modules ------------------------------------------------------------------------------

# How the attributes begin in which a module lists its tensors and its layers.
TENSOR_REGISTRIES = ("_parameters", "_buffers", "_modules", "_flat_weight")


def is_batch_norm(layer: nn.Module) -> bool:
    """Whether it is a batch norm of any dimension, lazy or synchronised."""
    return isinstance(layer, nn.modules.batchnorm._BatchNorm)


def is_dropout(layer: nn.Module) -> bool:
    """Whether it is any of torch's dropout layers."""
    return isinstance(layer, nn.modules.dropout._DropoutNd)


def is_torch_loss(thing: object) -> bool:
    """Whether it is one of torch's loss modules, such as `nn.CrossEntropyLoss()`."""
    return isinstance(thing, nn.modules.loss._Loss)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own table of parameters. Writing to it bypasses `__setattr__`."""
    return module._parameters


def buffer_slots(module: nn.Module) -> dict[str, Any]:
    """The module's own table of buffers, without those of its layers."""
    return module._buffers


def child_slots(module: nn.Module) -> dict[str, Any]:
    """The module's layers by name. Unlike `named_children`, it lists a repeated layer each time."""
    return module._modules


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """The hooks that run before or after the module's `forward`."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_hooks(layer: nn.Module) -> bool:
    """Whether the layer has a hook of any kind on its forward or its backward pass."""
    return _lists_hooks(layer)


def has_global_hooks() -> bool:
    """Whether torch has such a hook for all layers."""
    return _lists_hooks(nn.modules.module)


def _lists_hooks(owner: object) -> bool:
    return any(
        name.endswith("_hooks") and ("forward" in name or "backward" in name) and hooks
        for name, hooks in vars(owner).items()
    )


def is_stock_function(function: object) -> bool:
    """Whether it is from `torch.nn.functional`, where some functions belong to a private module."""
    return getattr(function, "__module__", None) in ("torch.nn.functional", "torch._C._nn")


def shallow_copy(module: Module) -> Module:
    """A module with the same layers, in which one can be replaced without touching the original."""
    twin = copy.copy(module)
    twin._modules = dict(module._modules)
    return twin


def reset_method(module: nn.Module) -> Callable[[], None] | None:
    """The method that initialises the module's parameters. Attention layers keep theirs private."""
    reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
    return reset if callable(reset) else None


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or else the module itself."""
    return getattr(module, "_orig_mod", module)


def is_compiler_loaded() -> bool:
    """If it is not, nothing has been compiled. Asking the compiler would load it, which is slow."""
    return "torch._dynamo" in sys.modules


class FollowsMoves(nn.Module):
    """A module that is told of each `.to()`, `.double()` or `.cuda()`, its parent's included."""

    def after_move(self) -> None:
        raise NotImplementedError

    def _apply(self, *arguments: Any, **options: Any) -> Self:
        super()._apply(*arguments, **options)
        self.after_move()
        return self


# --- torch's tensors ------------------------------------------------------------------------------


def version_of(tensor: Tensor) -> int:
    """A count that rises whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def base_of(view: Tensor) -> Tensor | None:
    """The tensor that this is a view of, if it is one."""
    return view._base


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Whether a hook runs when its gradient is computed or accumulated."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def without_function_modes() -> AbstractContextManager[Any]:
    """Inside it, no `TorchFunctionMode` sees the calls."""
    return torch._C.DisableTorchFunction()


class KernelWatch(TorchDispatchMode):
    """A mode whose `__torch_dispatch__` sees every kernel, in code that is not compiled."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch loads its compiler to shield the mode from it.


# --- torch's distributions ------------------------------------------------------------------------


class Bijection(Transform):
    """A transform whose subclass defines `forward`, `backward` and `log_abs_det_jacobian`."""

    bijective = True

    def forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def backward(self, y: Tensor) -> Tensor:
        raise NotImplementedError

    def _call(self, x: Tensor) -> Tensor:
        return self.forward(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.backward(y)


def without_cached_inverse(transform: Transform) -> dict[str, Any]:
    """A transform's attributes, with its cached inverse blanked, since that points back at it."""
    if isinstance(transform, _InverseTransform):  # Here the same attribute holds what it inverts.
        return dict(vars(transform))
    return vars(transform) | {"_inv": None}


def unexpanded_cholesky(normal: MultivariateNormal) -> Tensor:
    """Its `scale_tril`, without a copy for each element of the batch that shares it."""
    return normal._unbroadcasted_scale_tril


def unexpanded_low_rank(normal: LowRankMultivariateNormal) -> tuple[Tensor, Tensor]:
    """Its `cov_factor` and `cov_diag`, without copies for the elements that share them."""
    return normal._unbroadcasted_cov_factor, normal._unbroadcasted_cov_diag


# --- Pyro's handlers ------------------------------------------------------------------------------

# The name under which `Predictive` reports what the model returned.
RETURN_SITE = "_RETURN"


class Handler(Messenger):
    """An effect handler. A subclass overrides the methods for the statements that it handles."""

    def on_sample(self, site: TraceSite) -> None:
        """Called for each `pyro.sample`, before a value is drawn."""

    def on_param(self, site: TraceSite) -> None:
        """Called for each `pyro.param`, before the store is asked."""

    def _pyro_sample(self, site: TraceSite) -> None:
        self.on_sample(site)

    def _pyro_param(self, site: TraceSite) -> None:
        self.on_param(site)


def active_handlers() -> list[Messenger]:
    """The handlers that surround the present statement, the outermost first."""
    return list(_PYRO_STACK)


def is_deterministic(site: TraceSite) -> bool:
    """Whether this sample site comes from `pyro.deterministic`, or from `poutine.reparam`."""
    distribution = site["fn"]
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    is_masked_out = isinstance(distribution, MaskedDistribution) and distribution._mask is False
    is_derived = site["is_observed"] and is_masked_out and isinstance(distribution.base_dist, Delta)
    return bool(site["infer"].get("_deterministic") or is_derived)


def vectorised_plates() -> list[str]:
    """The names of the plates around the present statement that give its draws a batch axis."""
    plates = (handler for handler in _PYRO_STACK if isinstance(handler, IndepMessenger))
    return [plate.name for plate in plates if plate._vectorized and plate.size > 1]


# --- Pyro's optimisers and samplers ---------------------------------------------------------------


def optimiser_arguments(optim: PyroOptim, parameter: Tensor) -> dict[str, Any]:
    """The arguments that the user gave for this parameter's optimiser, and for its clipping."""
    return optim._get_optim_args(parameter) | optim._get_grad_clip_args(parameter)


def chain_diagnostics(mcmc: MCMC) -> list[dict[str, Any]]:
    """What the kernel reported of each chain. `mcmc.diagnostics()` adds slow statistics."""
    return mcmc._diagnostics


# --- Pyro's modules -------------------------------------------------------------------------------

# What a PyroModule enters at each call. It has the attributes `active`, `used` and `cache`.
PyroModuleContext: TypeAlias = _Context


def sample_slots(module: PyroModule) -> dict[str, Any]:
    """The module's own table of `PyroSample` priors: a distribution or a function for each name."""
    return module._pyro_samples


def set_context(module: PyroModule, context: PyroModuleContext) -> None:
    """Replace the context of this module alone, and not of its layers."""
    module._pyro_context = context


def set_site_prefix(module: PyroModule, prefix: str) -> None:
    """Set what the names of this module's sites begin with."""
    module._pyro_name = prefix


# --- Pyro's autoguides ----------------------------------------------------------------------------


def unconstrained_name(name: str) -> str:
    """The name of the `nn.Parameter` that holds the `PyroParam` called `name`."""
    return f"{name}_unconstrained"


def init_scale_of(guide: object) -> Any:
    """The `init_scale` that an autoguide was built with, or None for any other guide."""
    return getattr(guide, "_init_scale", None)


def set_init_scale(guide: AutoGuide, scale: float) -> None:
    """Change an autoguide's `init_scale`. It has an effect only before the guide's first call."""
    guide._init_scale = scale


def loc_and_scale(guide: AutoNormal, name: str) -> tuple[Tensor, Tensor]:
    """The Gaussian of one latent, in the unconstrained space."""
    return guide._get_loc_and_scale(name)


def by_latent(guide: AutoContinuous, flat: Tensor) -> dict[str, Tensor]:
    """The parts of a vector that is laid out like the guide's own, in their latents' shapes."""
    parts: Iterator[tuple[TraceSite, Tensor]] = guide._unpack_latent(flat)
    return {site["name"]: part for site, part in parts}


class FlatAutoGuide(AutoContinuous):
    """An autoguide over one flat vector. A subclass defines `set_up` and `get_posterior`."""

    def set_up(self, shapes: list[torch.Size], start: Tensor) -> None:
        """Create the parameters, given each latent's unconstrained shape and the first values."""
        raise NotImplementedError

    def _setup_prototype(self, *arguments: Any, **options: Any) -> None:
        super()._setup_prototype(*arguments, **options)
        self.set_up(list(self._unconstrained_shapes.values()), self._init_loc())

    def _loc_scale(self, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        posterior = self.get_posterior()
        return posterior.mean, posterior.stddev


# --- scikit-learn ---------------------------------------------------------------------------------


def rows_at_the_first_root(model: object) -> int | None:
    """How many rows a histogram boosting model was fitted on. None for any other model."""
    rounds = getattr(model, "_predictors", None)
    return int(rounds[0][0].nodes["count"][0]) if rounds else None
