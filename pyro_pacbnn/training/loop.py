"""`fit`: stochastic variational inference for a BNN."""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pyro.optim import PyroOptim
from tqdm.auto import tqdm

from pyro_pacbnn._checks import (
    require_count,
    require_non_negative,
    require_one_of,
    require_positive,
)
from pyro_pacbnn._guard import for_training
from pyro_pacbnn._processes import Team, own_gpu
from pyro_pacbnn._random import seeded
from pyro_pacbnn._warn import warn
from pyro_pacbnn.certificates import losses
from pyro_pacbnn.certificates.losses.choosing import as_loss
from pyro_pacbnn.data.examples import Data, Examples, row_hashes
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import NO_MPS, noise_parameters, require_bnn
from pyro_pacbnn.model.forward.modes import evaluating, recurrent_gradients
from pyro_pacbnn.model.initialisation import is_frozen
from pyro_pacbnn.model.priors.patterns import some_names
from pyro_pacbnn.model.tensors import all_tensors
from pyro_pacbnn.sampling.estimators import ESTIMATORS
from pyro_pacbnn.sampling.frozen import FrozenFeatures
from pyro_pacbnn.sampling.reference_forward import outputs_mark
from pyro_pacbnn.training.advice import Adviser
from pyro_pacbnn.training.checkpoints import (
    Checkpoint,
    Progress,
    format_of,
    restore,
    snapshot,
    under_prior_of,
)
from pyro_pacbnn.training.defaults import choose_pace
from pyro_pacbnn.training.epochs import Trainer
from pyro_pacbnn.training.feeding import Augmentation, Feed
from pyro_pacbnn.training.marking import remembering
from pyro_pacbnn.training.objectives import OBJECTIVES, CertificateObjective, Objective
from pyro_pacbnn.training.optimisers import (
    DEFAULT_RATES,
    SCHEDULES,
    Optimiser,
    OptimiserFactory,
)
from pyro_pacbnn.training.pyro_optimisers import PyroOptimiser
from pyro_pacbnn.training.step_choice import build_step

_STEPS_BETWEEN_CHECKPOINTS = 50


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
    kl_weight: float = 1.0,
    optimizer: str | OptimiserFactory | PyroOptim = "auto",
    lr: float | None = None,
    weight_decay: float = 0.0,
    schedule: str | None = None,
    warmup: float | None = None,
    augment: Augmentation | None = None,
    validation: Data | None = None,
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
        epochs: Passes over the data. By default 20 to 1,000: enough for 1,500 steps, or for up to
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
        kl_weight: Multiplies the KL term.
        optimizer: `"adam"`, `"adamw"`, `"sgd"` (momentum 0.9), `"whitened-adam"`, where a mean
            moves at `lr` times its prior's scale, or a function from a list of tensors to a torch
            optimiser. `"auto"` is `"adam"` if `lr` is given, and otherwise whitened. `"muon"`
            is for `fit_prior`: it orthogonalises the steps of deterministic convolution filters.
            An object from `pyro.optim` sets its own rate, decay and schedule, and follows the loss
            per example. A scheduler steps after each epoch, or if it is cyclic after each batch.
        lr: The peak learning rate.
        weight_decay: Applies to deterministic parameters only.
        schedule: `"one-cycle"` by default, `"cosine"` or `"constant"`.
        warmup: Epochs over which the KL's weight rises from zero. By default none, or half of
            the default length where a posterior is trained from scratch.
        augment: A function applied to each batch of inputs.
        validation: Data to score after each epoch.
        patience: Stop after this many epochs without a better validation NLL, and go back to
            the best epoch.
        callback: Called after each epoch with the model and the history's new row.
        checkpoint: A file to write after each epoch. A run of over 100 short epochs writes it
            every 50 steps or so.
        resume: Go on from `checkpoint` if it exists. The result equals that of an unbroken run.
        device: `"auto"` is CUDA where there is one.
        precision: `"bfloat16"` runs the network under autocast. The weights, their scales, the KL
            and the optimiser keep the model's own type. An autocast around the call is ignored.
        seed: Seeds the order of the examples and all noise.
        progress: Show a progress bar.

    Returns:
        A row an epoch: `epoch`, `loss`, `nll`, `error` or `rmse`, `kl`, `lr` and `seconds`, and
        where they apply `bound_estimate` and the `validation_` scores. These are running figures
        of training: use `kl`, `evaluate` and `certify` for final ones.

    Raises:
        TrainingError: If the loss stops being finite. The model keeps its last good epoch.

    Warns:
        TrainingWarning: If training is likely to fail, or has ended badly.
    """
    require_bnn(bnn)
    schedule = _chosen_schedule(schedule, optimizer, lr, weight_decay)
    options: dict[str, Any] = {
        "epochs": epochs,
        "batch_size": batch_size,
        "objective": objective,
        "estimator": estimator,
        "particles": particles,
        "kl_weight": kl_weight,
        "optimizer": "custom" if callable(optimizer) else optimizer,
        "lr": lr,
        "weight_decay": weight_decay,
        "schedule": schedule,
        "warmup": warmup,
        "patience": patience,
        "precision": precision,
        "seed": seed,
    }
    _check_options(options, loss, validation, checkpoint, resume)
    bnn.to(choose_device(device)).eval()
    for_bound = objective == "certificate"
    path = None if checkpoint is None else Path(checkpoint)
    format_ = format_of(path)
    with seeded(seed, "set-up"), under_prior_of(format_, bnn):
        feed = Feed(bnn, data, batch_size, augment, for_bound)
        team = Team.joined(lambda: _team_identity(bnn, feed, data, options))
        team = _started_as_the_first(bnn, team, feed)
        feed.team = team
        held_out = None if validation is None else feed.checked(validation)
        if for_bound:
            goal = _certificate_objective(bnn, feed, loss, kl_weight)
        else:
            goal = Objective(
                bnn.output_likelihood, feed.n, kl_weight, objective == "bayes-by-backprop"
            )
        pace = choose_pace(bnn, feed.steps, objective, optimizer, epochs, warmup, format_)
        optimiser: Optimiser
        if isinstance(optimizer, PyroOptim):
            optimiser = PyroOptimiser(bnn, optimizer, feed.probe)
            options["optimizer"] = optimiser.settings()
        else:
            optimiser = Optimiser(bnn, optimizer, lr, weight_decay, pace.rate, format_)
        store = None
        done = Progress()
        if path is not None:
            options |= {"epochs": pace.epochs, "warmup": pace.warmup}
            options |= {"loss": loss if isinstance(loss, str) else loss and loss.settings()}
            store = Checkpoint(
                path, format_, options | _identity(bnn, feed, data), bnn, optimiser, goal, team
            )
            done = (store.read() if resume else None) or done
        seen = tuple(dict.fromkeys(team.gathered(feed.seen)))
        # Early stopping lets the validation examples choose the weights.
        if held_out and patience:
            seen += (Seen.of(held_out),)
        adviser = Adviser(bnn, feed)
    adviser.before()

    with remembering(bnn, seen, feed.probe), _training_mode(bnn, for_bound), torch.enable_grad():
        step = build_step(bnn, goal, estimator, feed.probe, optimiser.works_in_place)
        step.is_mixed = precision == "bfloat16"
        progress = progress and team.is_first
        feed.run_frozen_part_once(progress)
        with evaluating(bnn):
            frozen = FrozenFeatures.open(bnn, feed.probe) if held_out and feed.frozen else None
        trainer = Trainer(bnn, feed, step, optimiser, pace, schedule, seed, frozen, team, particles)
        total = pace.epochs * feed.steps
        initial = len(done.rows) * feed.steps
        # On a small table, writing a checkpoint takes longer than an epoch.
        stride = math.ceil(_STEPS_BETWEEN_CHECKPOINTS / feed.steps) if pace.epochs > 100 else 1

        def is_over() -> bool:
            return len(done.rows) >= pace.epochs or done.epochs_since_best >= (patience or math.inf)

        bar = tqdm(total=total, initial=initial, disable=not progress, unit="step", leave=False)
        with bar, closing(step):
            while not is_over():
                row = trainer.epoch(len(done.rows), held_out, bar)
                done.rows.append(row)
                if patience is not None and done.epochs_since_best == 0:
                    done.best_state = snapshot(bnn)
                if store and ((len(done.rows) - 1) % stride == 0 or is_over()):
                    store.write(done)
                if callback:
                    callback(bnn, dict(row))
    restore(bnn, done.best_state)
    # The certificate's surrogate changes as it goes, and validation has its own say on length.
    has_trend = len(trainer.losses) == total and not for_bound and patience is None
    adviser.after(done.rows[-1], trainer.losses if has_trend else [])
    return pd.DataFrame(done.rows)


def choose_device(device: str | torch.device) -> torch.device:
    """The device that a `device` argument stands for in this process."""
    if device == "auto":
        return own_gpu() if torch.cuda.is_available() else torch.device("cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        raise ValueError(
            f'device must be "auto", "cpu", "cuda" or "cuda:N", not {device!r}'
        ) from None
    if chosen.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f'device {device!r} was asked for, but torch finds no CUDA: use "cpu"')
    if chosen.type == "mps":
        raise ValueError(NO_MPS)
    return own_gpu() if chosen.type == "cuda" and chosen.index is None else chosen


@contextmanager
def _training_mode(bnn: BNN, for_bound: bool) -> Iterator[None]:
    """A certificate is about the network in evaluation mode, so that is what it trains."""
    with evaluating(bnn):
        bnn.train(not for_bound)
        # A frozen part trains as it will predict, without dropout, so that its outputs can be kept.
        paths = [slot.split(".") for slot in bnn.slots]
        learning = {".".join(path[:depth]) for path in paths for depth in range(len(path))}
        for name, layer in bnn.net.named_modules():
            if name in bnn.frozen_norms or (name not in learning and is_frozen(layer)):
                layer.eval()
        with recurrent_gradients(bnn.net, bnn.device):
            yield


def _certificate_objective(
    bnn: BNN, feed: Feed, loss: str | losses.Loss | None, kl_weight: float
) -> Objective:
    allowed = set(map(id, [*noise_parameters(bnn), *bnn.program.learned_parameters().values()]))
    own = bnn.net.named_parameters()
    if trained := [name for name, p in own if p.requires_grad and id(p) not in allowed]:
        warn(
            f"{some_names(trained)} will be trained without a prior, so certify will refuse this "
            "model. Give them a prior, or freeze them with requires_grad_(False)"
        )
    if loss is None and bnn.output_likelihood.task == "regression":
        variance = feed.examples.take(slice(4096))[1].double().var(0, correction=0).mean()
        loss = losses.CappedSquaredError(float(variance) or 1.0)
    chosen = as_loss(loss or "zero-one", bnn.output_likelihood)
    return CertificateObjective(bnn.output_likelihood, feed.n, kl_weight, chosen, bnn.program.price)


def _identity(bnn: BNN, feed: Feed, data: Data) -> dict[str, Any]:
    """What tells this model and data from others, without their trained state."""
    # A user's Dataset may augment at random. What fit_prior passes is known to read the same.
    is_stable = feed.examples.in_memory or isinstance(data, Examples)
    hashes = row_hashes(feed.examples).numpy().tobytes() if is_stable else b""
    frozen = [
        n for n, p in bnn.net.named_parameters() if not p.requires_grad and n not in bnn.sites
    ]
    prior = {name: f"{mark:.4g}" for name, mark in bnn.provenance.fingerprint.items()}
    return {
        "data": [len(feed.examples), hashlib.sha256(hashes).hexdigest()],
        "network": {name: list(tensor.shape) for name, tensor in snapshot(bnn).items()},
        "prior": prior,
        "frozen layer": [bnn.provenance.digests[name] for name in frozen],
        "likelihood": repr(bnn.likelihood),
    }


def _team_identity(bnn: BNN, feed: Feed, data: Data, options: dict[str, Any]) -> dict[str, Any]:
    some = Seen.of(feed.examples.subset(slice(None, None, math.ceil(len(feed.examples) / 256))))
    # A Dataset that augments reads differently in each process, but its targets do not.
    examples = some.target_order or some.rows
    return _identity(bnn, feed, data) | {"options": options, "examples": examples}


def _started_as_the_first(bnn: BNN, team: Team, feed: Feed) -> Team:
    """Each process may have initialised its network in its own way."""
    if team.size == 1:
        return team
    team.copy_from_first([*all_tensors(bnn).values()])
    bnn.provenance.note_restored(team.by_first(lambda: bnn.provenance.record))
    x = team.by_first(lambda: feed.examples.take(slice(8))[0])
    return Team.joined(lambda: {"networks' outputs": outputs_mark(bnn, x)})


def _chosen_schedule(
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


def _check_options(
    options: dict[str, Any],
    loss: str | losses.Loss | None,
    validation: Data | None,
    checkpoint: str | Path | None,
    resume: bool,
) -> None:
    for name in ("batch_size", "particles"):
        require_count(name, options[name])
    if options["epochs"] is not None:
        require_count("epochs", options["epochs"])
    for name in ("kl_weight", "weight_decay"):
        require_non_negative(name, options[name])
    require_non_negative("warmup", options["warmup"] or 0)
    require_one_of("objective", options["objective"], OBJECTIVES)
    require_one_of("estimator", options["estimator"], ESTIMATORS)
    require_one_of("precision", options["precision"], ("float32", "bfloat16"))
    require_one_of("schedule", options["schedule"], SCHEDULES)
    if options["optimizer"] != "custom":
        require_one_of("optimizer, unless it is a function,", options["optimizer"], DEFAULT_RATES)
    if options["lr"] is not None:
        require_positive("lr", options["lr"])
    if options["patience"] is not None:
        require_count("patience", options["patience"])
        if validation is None:
            raise ValueError("patience needs validation data to watch")
    if loss is not None and options["objective"] != "certificate":
        raise ValueError('loss applies only to objective="certificate"')
    if resume and checkpoint is None:
        raise ValueError("resume needs the checkpoint file to go on from")
    if checkpoint is not None and Path(checkpoint).is_dir():
        raise StorageError(f"checkpoint must name a file, and {checkpoint} is a folder")
    if checkpoint is not None and Path(checkpoint).exists() and not resume:
        raise StorageError(f"{checkpoint} exists: pass resume=True to go on from it, or remove it")
