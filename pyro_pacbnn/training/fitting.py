"""`fit`: stochastic variational inference for a BNN."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import torch
from pyro.optim import PyroOptim

from pyro_pacbnn._guard import for_training
from pyro_pacbnn.certificates import losses
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import require_bnn
from pyro_pacbnn.model.guides.mixture import mixture_size
from pyro_pacbnn.training.feeding import Augmentation
from pyro_pacbnn.training.loop import train
from pyro_pacbnn.training.mixtures import train_components
from pyro_pacbnn.training.optimisers import OptimiserFactory
from pyro_pacbnn.training.options import Options, chosen_schedule
from pyro_pacbnn.training.tempering import train_in_stages


@for_training()
def fit(
    bnn: BNN,
    data: Data,
    *,
    epochs: int | None = None,
    batch_size: int = 128,
    objective: str = "elbo",
    loss: str | losses.Loss | None = None,
    estimator: str = "auto",
    particles: int = 1,
    kl_weight: float | Literal["auto"] = 1.0,
    optimizer: str | OptimiserFactory | PyroOptim = "auto",
    lr: float | None = None,
    weight_decay: float = 0.0,
    schedule: str | None = None,
    warmup: float | None = None,
    augment: Augmentation | None = None,
    validation: Data | None = None,
    groups: Any = None,
    patience: int | None = None,
    callback: Callable[[BNN, dict[str, float]], object] | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    device: str | torch.device = "auto",
    precision: str = "float32",
    seed: int = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """Train the guide, and any deterministic parameters, in place with `pyro.infer.SVI`.

    Args:
        bnn: The model. It ends on `device`, in evaluation mode.
        data: A pair of tensors or arrays, a `Dataset` or a `DataLoader`.
        epochs: Passes over the data. By default 20 to 2,000: enough for 1,500 steps, or for up to
            6,000 where a small posterior is trained from scratch.
        batch_size: Examples in a step. A `DataLoader` keeps its own.
        objective: `"elbo"` minimises the mean NLL plus KL / n. `"bayes-by-backprop"` is the same
            with the KL sampled as log q - log p. `"certificate"` minimises the bound of
            `certify`, with dropout off and batch-norm statistics frozen.
        loss: For `"certificate"`, the loss to be certified. By default the 0-1 loss, or for
            regression the squared error capped at the targets' variance.
        estimator: `"weights"` shares a draw across the batch; `"local"` and `"flipout"` give
            each example its own noise in the layers that they cover. `"auto"` is `"local"`.
        particles: Draws of the weights in each step, whose gradients are averaged. Each costs
            a pass through the network.
        kl_weight: Multiplies the KL term. `"auto"` chooses it from 0.01 to 1 by the NLL of
            validation rows, in stages that take up to 1.3 times the steps. `bnn.kl_weight` has
            the result.
        optimizer: `"adam"`, `"adamw"`, `"sgd"` (momentum 0.9), `"whitened-adam"`, where a mean
            moves at `lr` times its prior's scale, or a function from a list of tensors to a torch
            optimiser. `"auto"` is `"adam"` if `lr` is given, and otherwise whitened. `"muon"`
            is for `fit_prior`: it orthogonalises the steps of deterministic convolution filters.
            An object from `pyro.optim` sets its own rate, decay and schedule, and follows the loss
            per example. A scheduler steps after each epoch, or if it is cyclic after each batch.
        lr: The peak learning rate.
        weight_decay: Applies to deterministic parameters only.
        schedule: `"one-cycle"` by default, `"cosine"` or `"constant"`.
        warmup: Epochs over which the KL's weight rises from zero. By default half of them where a
            posterior is trained from scratch, and otherwise none.
        augment: A function applied to each batch of inputs.
        validation: Data to score after each epoch, or on which `kl_weight="auto"` chooses. Without
            it, that holds back a fifth of `data`, up to 2,000 rows, until the last stage.
        groups: The subject of each row, if the rows are to be held back by subject.
        patience: Stop after this many epochs without a better validation NLL, and go back to
            the best epoch.
        callback: Called after each epoch with the model and the history's new row.
        checkpoint: A file to write after each epoch. A run of over 100 short epochs writes it
            every 50 steps or so. Later stages write files beside it, with their number in the name.
        resume: Go on from `checkpoint` if it exists. The result equals that of an unbroken run.
        device: `"auto"` is CUDA where there is one.
        precision: `"bfloat16"` runs the network under autocast. The weights, their scales, the KL
            and the optimiser keep the model's own type. An autocast around the call is ignored.
        seed: Seeds the order of the examples and all noise.
        progress: Show a progress bar.

    Returns:
        A row an epoch: `epoch`, `loss`, `nll`, `error` or `rmse`, `kl`, `lr` and `seconds`, and
        where they apply `bound_estimate`, the `validation_` scores, `stage`, `kl_weight` and a
        mixture's `component`. These are running figures of training: use `kl`, `evaluate` and
        `certify` for final ones.

    Raises:
        TrainingError: If the loss stops being finite. The model keeps its last good epoch.

    Warns:
        TrainingWarning: If training is likely to fail, or has ended badly.
    """
    require_bnn(bnn)
    if isinstance(kl_weight, str) and kl_weight != "auto":
        raise ValueError(f'kl_weight must be a number or "auto", not {kl_weight!r}')
    if groups is not None and (kl_weight != "auto" or validation is not None):
        raise ValueError('groups applies only where kl_weight="auto" holds back rows of the data')
    options = Options(
        epochs=epochs,
        batch_size=batch_size,
        objective=objective,
        loss=loss,
        estimator=estimator,
        particles=particles,
        kl_weight=1.0 if isinstance(kl_weight, str) else kl_weight,
        optimizer=optimizer,
        lr=lr,
        weight_decay=weight_decay,
        schedule=chosen_schedule(schedule, optimizer, lr, weight_decay),
        warmup=warmup,
        augment=augment,
        validation=validation,
        patience=patience,
        callback=callback,
        checkpoint=None if checkpoint is None else Path(checkpoint),
        resume=resume,
        device=device,
        precision=precision,
        seed=seed,
        progress=progress,
    )
    train_one = partial(train, bnn, data)
    if kl_weight == "auto":
        train_one = partial(train_in_stages, bnn, data, groups=groups)
    if mixture_size(bnn.guide_spec):
        return train_components(bnn, data, options, train_one)
    return train_one(options)
