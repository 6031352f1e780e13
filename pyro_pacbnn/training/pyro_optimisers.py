"""An object from `pyro.optim` as the optimiser of `fit`."""

import copy
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from pyro import poutine
from pyro.optim import PyroLRScheduler, PyroOptim
from torch import Tensor
from torch.optim import lr_scheduler

from pyro_pacbnn._private_names import optimiser_arguments
from pyro_pacbnn._random import seeded
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.local_params import announce_params, param_name
from pyro_pacbnn.storage.tensor_files import plain_number
from pyro_pacbnn.training.optimisers import Optimiser
from pyro_pacbnn.training.whitening import trainable

# torch's manual steps these after each batch, and all others after each epoch.
_STEPPED_BY_BATCH = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
_CONTAINERS = {kind.__name__: kind for kind in (dict, Counter, tuple, list)}


class PyroOptimiser(Optimiser):
    """Steps the user's own object, which keeps its state afterwards as it would under `SVI`.

    Args:
        bnn: The model.
        optim: An optimiser or a scheduler. It may have served this or another model before.
        x: A few inputs.
    """

    def __init__(self, bnn: BNN, optim: PyroOptim, x: Tensor) -> None:
        self.optim = optim
        self.parameters = list(trainable(bnn).values())
        if not self.parameters:
            raise ValueError("the optimizer has nothing to train: every parameter is frozen")
        # A run gives each parameter the name that it has under stock SVI.
        with poutine.block(), torch.no_grad(), seeded(0, "parameter names"):
            announce_params(bnn, "")
            poutine.replay(bnn.model, poutine.trace(bnn.guide).get_trace(x))(x)
        self.lr = 0.0
        self.clear_gradients()

    @property
    def works_in_place(self) -> bool:
        return False  # It may wrap any class.

    def settings(self) -> dict[str, object]:
        """What tells it from another optimiser, whose checkpoint it must not go on from."""
        optim = self.optim
        settings = {
            "class": optim.pt_optim_constructor,
            "scheduler": getattr(optim, "pt_scheduler_constructor", None),
            "schedule": getattr(optim, "kwargs", None),
            "arguments": {param_name(p): optimiser_arguments(optim, p) for p in self.parameters},
        }
        return json.loads(json.dumps(settings, default=_described))

    def scale_rates(self, factor: float, of_spreads: float = 1.0) -> None:
        """The object sets its own rates."""

    def __call__(self, params: Iterable[Tensor], *args: object, **kwargs: object) -> None:
        # After `p.data = ...`, the fast step would go on reading the memory that p has left.
        homes = {parameter: parameter.data for parameter in self.parameters}
        self.optim(self.parameters)
        for parameter, home in homes.items():
            parameter.data = home.copy_(parameter.data)
        self.clear_gradients()
        steppers = (self.optim.optim_objs[parameter] for parameter in self.parameters)
        self.lr = max(getattr(s, "optimizer", s).param_groups[0].get("lr") or 0.0 for s in steppers)
        if self._has_scheduler(_STEPPED_BY_BATCH):
            self._for_this_model().step()

    def end_epoch(self, row: Mapping[str, float]) -> None:
        """Step a scheduler, given the epoch's row of the history."""
        if self._has_scheduler(lr_scheduler.ReduceLROnPlateau):
            self._for_this_model().step(row.get("validation_nll", row["loss"]))
        elif isinstance(self.optim, PyroLRScheduler) and not self._has_scheduler(_STEPPED_BY_BATCH):
            self._for_this_model().step()

    @property
    def reads_validation(self) -> bool:
        """Whether the validation NLL sets its rates."""
        kind = getattr(self.optim, "pt_scheduler_constructor", None)
        return isinstance(kind, type) and issubclass(kind, lr_scheduler.ReduceLROnPlateau)

    def _has_scheduler(self, kinds: type | tuple[type, ...]) -> bool:
        return isinstance(self.optim.optim_objs[self.parameters[0]], kinds)

    def _for_this_model(self) -> PyroOptim:
        """A view without the parameters of other models, which may have the same names."""
        view = copy.copy(self.optim)
        view.optim_objs = {p: self.optim.optim_objs[p] for p in self.parameters}
        return view

    def get_state(self) -> dict[str, Tensor]:
        """The state's tensors, and the bytes of a JSON text with all the rest."""
        tensors: dict[str, Tensor] = {}
        try:
            text = json.dumps(
                _encoded(self._for_this_model().get_state(), tensors), default=plain_number
            )
        except (AttributeError, TypeError) as error:
            raise StorageError(
                f"a checkpoint cannot hold the state of this optimizer: {error}"
            ) from None
        return tensors | {"structure": torch.tensor([*text.encode()], dtype=torch.uint8)}

    def set_state(self, state_dict: dict[str, Tensor]) -> None:
        structure = json.loads(bytes(state_dict["structure"].tolist()))
        for parameter in self.parameters:  # Pyro loads a state only into a new optimiser.
            self.optim.optim_objs.pop(parameter, None)
        self.optim.set_state(_decoded(structure, state_dict))


def _described(value: Any) -> object:
    """A class or a function by its name, which unlike its `repr` is the same in each process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return getattr(value, "__name__", type(value).__name__)


def _encoded(value: object, tensors: dict[str, Tensor]) -> object:
    """`value` for JSON, as pairs of a type and its content. Its tensors go into `tensors`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value
        return ["tensor", key]
    if isinstance(value, dict):
        kind = "Counter" if isinstance(value, Counter) else "dict"
        return [kind, [_encoded(item, tensors) for item in value.items()]]
    if isinstance(value, tuple | list):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return [kind, [_encoded(item, tensors) for item in value]]
    return value


def _decoded(value: object, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind == "tensor":
        return tensors[content]
    items = [_decoded(item, tensors) for item in content]
    return _CONTAINERS[kind](dict(items) if kind == "Counter" else items)
