"""One run of training: its set-up, its epochs and its checkpoints."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pandas as pd
import torch
from pyro.optim import PyroOptim
from tqdm.auto import tqdm

from pyro_pacbnn._processes import Team, own_gpu
from pyro_pacbnn._random import seeded
from pyro_pacbnn._warn import warn
from pyro_pacbnn.certificates import losses
from pyro_pacbnn.certificates.losses.choosing import as_loss
from pyro_pacbnn.data.examples import Data, Examples, row_hashes
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import NO_MPS, noise_parameters
from pyro_pacbnn.model.forward.modes import evaluating, recurrent_gradients
from pyro_pacbnn.model.initialisation import is_frozen
from pyro_pacbnn.model.priors.patterns import some_names
from pyro_pacbnn.model.tensors import all_tensors
from pyro_pacbnn.sampling.frozen import FrozenFeatures
from pyro_pacbnn.sampling.reference_forward import outputs_mark
from pyro_pacbnn.training.advice import Adviser
from pyro_pacbnn.training.checkpoints import (
    FORMAT,
    Checkpoint,
    Origin,
    Progress,
    restore,
    snapshot,
    under_prior_of,
)
from pyro_pacbnn.training.defaults import choose_pace
from pyro_pacbnn.training.epochs import Trainer
from pyro_pacbnn.training.feeding import Feed, Stage
from pyro_pacbnn.training.marking import remembering
from pyro_pacbnn.training.objectives import CertificateObjective, Objective
from pyro_pacbnn.training.optimisers import (
    Optimiser,
)
from pyro_pacbnn.training.options import Options
from pyro_pacbnn.training.pyro_optimisers import PyroOptimiser
from pyro_pacbnn.training.step_choice import build_step

_STEPS_BETWEEN_CHECKPOINTS = 50


def train(bnn: BNN, data: Data, options: Options, stage: Stage | None = None) -> pd.DataFrame:
    """`fit` at one weight of the KL."""
    options.require_unused_checkpoint()
    bnn.to(choose_device(options.device)).eval()
    for_bound = options.objective == "certificate"
    settings = options.settings()
    patience = options.patience
    origin = Origin.of(options.checkpoint, stage.format if stage else FORMAT)
    with seeded(options.seed, "set-up"), under_prior_of(origin.format, bnn):
        feed = Feed(bnn, data, options.batch_size, options.augment, for_bound, stage)
        team = Team.joined(lambda: _team_identity(bnn, feed, data, settings))
        team = _started_as_the_first(bnn, team, feed)
        feed.team = team
        held_out = None if options.validation is None else feed.checked(options.validation)
        goal = _objective(bnn, feed, options)
        pace = choose_pace(bnn, feed.steps, options, origin, stage)
        optimiser: Optimiser
        if isinstance(options.optimizer, PyroOptim):
            optimiser = PyroOptimiser(bnn, options.optimizer, feed.probe)
            settings["optimizer"] = optimiser.settings()
        else:
            optimiser = Optimiser(
                bnn,
                options.optimizer,
                options.lr,
                options.weight_decay,
                pace.rate,
                origin.format,
                pace.spread_interval,
            )
        seen = tuple(dict.fromkeys(team.gathered(feed.seen)))
        # Early stopping lets the validation examples choose the weights, and so may a scheduler.
        is_steered = isinstance(optimiser, PyroOptimiser) and optimiser.reads_validation
        if held_out and (patience or is_steered):
            seen += (Seen.of(held_out),)
        store = None
        done = Progress()
        if options.checkpoint is not None:
            loss = options.loss
            settings |= {"epochs": pace.epochs, "warmup": pace.warmup}
            settings |= {"loss": loss if isinstance(loss, str) else loss and loss.settings()}
            settings |= _identity(bnn, feed, data)
            # A model that resumed from other rows would have learned from them unrecorded.
            marks = (sample.target_order or sample.rows for sample in seen)
            settings["set of examples"] = sorted({hashlib.sha256(m).hexdigest() for m in marks})
            store = Checkpoint(
                options.checkpoint, origin.format, settings, bnn, optimiser, goal, team, seen
            )
            done = (store.read() if options.resume else None) or done
        adviser = Adviser(bnn, feed, options)
    adviser.before()

    bnn.kl_weight = float(options.kl_weight) if bnn.latents else None
    with remembering(bnn, seen, feed.probe), _training_mode(bnn, for_bound), torch.enable_grad():
        step = build_step(bnn, goal, options.estimator, feed.probe, optimiser.works_in_place)
        step.is_mixed = options.precision == "bfloat16"
        progress = options.progress and team.is_first
        feed.run_frozen_part_once(progress)
        with evaluating(bnn):
            frozen = FrozenFeatures.open(bnn, feed.probe) if held_out and feed.frozen else None
        trainer = Trainer(
            bnn,
            feed,
            step,
            optimiser,
            pace,
            options.schedule,
            options.seed,
            frozen,
            team,
            options.particles,
        )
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
                if options.callback:
                    options.callback(bnn, dict(row))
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


def _objective(bnn: BNN, feed: Feed, options: Options) -> Objective:
    kl_weight = options.kl_weight
    if options.objective != "certificate":
        is_sampled = options.objective == "bayes-by-backprop"
        return Objective(bnn.output_likelihood, feed.n, kl_weight, is_sampled)
    loss = options.loss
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
