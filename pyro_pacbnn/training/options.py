"""The arguments of `fit`, checked once."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pyro.optim import PyroOptim

from pyro_pacbnn._checks import (
    require_count,
    require_non_negative,
    require_one_of,
    require_positive,
)
from pyro_pacbnn.certificates.losses import Loss
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.sampling.estimators import ESTIMATORS
from pyro_pacbnn.training.feeding import Augmentation
from pyro_pacbnn.training.objectives import OBJECTIVES
from pyro_pacbnn.training.optimisers import DEFAULT_RATES, SCHEDULES, OptimiserFactory

# A checkpoint resumes only under the same values of these, and a team's processes agree on them.
_SETTINGS = (
    *("epochs", "batch_size", "objective", "estimator", "particles", "kl_weight", "optimizer"),
    *("lr", "weight_decay", "schedule", "warmup", "patience", "precision", "seed"),
)


@dataclass(frozen=True, kw_only=True, eq=False)
class Options:
    """Those of one run at one weight of the KL. `fit` explains each."""

    epochs: int | None
    batch_size: int
    objective: str
    loss: str | Loss | None
    estimator: str
    particles: int
    kl_weight: float
    optimizer: str | OptimiserFactory | PyroOptim
    lr: float | None
    weight_decay: float
    schedule: str
    warmup: float | None
    augment: Augmentation | None
    validation: Data | None
    patience: int | None
    callback: Callable[[BNN, dict[str, float]], object] | None
    checkpoint: Path | None
    resume: bool
    device: str | torch.device
    precision: str
    seed: int
    progress: bool
    starts_afresh: bool = False  # The guide is untrained, though another of the model's is not.

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size)
        require_count("particles", self.particles)
        if self.epochs is not None:
            require_count("epochs", self.epochs)
        require_non_negative("kl_weight", self.kl_weight)
        require_non_negative("weight_decay", self.weight_decay)
        require_non_negative("warmup", self.warmup or 0)
        require_one_of("objective", self.objective, OBJECTIVES)
        require_one_of("estimator", self.estimator, ESTIMATORS)
        require_one_of("precision", self.precision, ("float32", "bfloat16"))
        require_one_of("schedule", self.schedule, SCHEDULES)
        if not callable(self.optimizer):
            require_one_of("optimizer, unless it is a function,", self.optimizer, DEFAULT_RATES)
        if self.lr is not None:
            require_positive("lr", self.lr)
        if self.patience is not None:
            require_count("patience", self.patience)
            if self.validation is None:
                raise ValueError("patience needs validation data to watch")
        if self.loss is not None and self.objective != "certificate":
            raise ValueError('loss applies only to objective="certificate"')
        self._check_checkpoint()

    def _check_checkpoint(self) -> None:
        path = self.checkpoint
        if self.resume and path is None:
            raise ValueError("resume needs the checkpoint file to go on from")
        if path is not None and path.is_dir():
            raise StorageError(f"checkpoint must name a file, and {path} is a folder")

    def require_unused_checkpoint(self) -> None:
        """Only a run that resumes may replace one."""
        path = self.checkpoint
        if path is not None and path.exists() and not self.resume:
            raise StorageError(f"{path} exists: pass resume=True to go on from it, or remove it")

    def settings(self) -> dict[str, Any]:
        """The options that decide the result, as plain values."""
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return settings | ({"optimizer": "custom"} if callable(self.optimizer) else {})


def chosen_schedule(
    schedule: str | None, optimizer: object, lr: float | None, weight_decay: float
) -> str:
    if isinstance(optimizer, PyroOptim):
        if lr is not None or weight_decay or schedule not in (None, "constant"):
            raise ValueError(
                "with an optimizer from pyro.optim, set lr, weight_decay and schedule in it"
            )
        return "constant"
    if getattr(optimizer, "__module__", "") in (
        "pyro.optim.optim",
        "pyro.optim.pytorch_optimizers",
    ):
        raise TypeError('build the optimizer first, as in pyro.optim.Adam({"lr": 0.01})')
    return schedule or "one-cycle"
