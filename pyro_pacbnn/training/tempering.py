"""`kl_weight="auto"`: train a posterior whose KL weight and noise are chosen on validation rows."""

import math
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from pyro.optim import PyroLRScheduler
from torch import Tensor
from torch.utils.data import DataLoader

from pyro_pacbnn._random import derive_seed, generator, seeded
from pyro_pacbnn.data.examples import Data, Examples, as_examples
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.data.split import split_indices
from pyro_pacbnn.data.subjects import subjects_of
from pyro_pacbnn.errors import TrainingWarning
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, require_targets_fit
from pyro_pacbnn.model.likelihoods import Gaussian
from pyro_pacbnn.model.overrides import is_overridden
from pyro_pacbnn.sampling.draws import weight_draws
from pyro_pacbnn.sampling.frozen import FrozenFeatures
from pyro_pacbnn.storage.migrations import training_defaults
from pyro_pacbnn.training.checkpoints import Origin, restore, snapshot
from pyro_pacbnn.training.defaults import default_epochs
from pyro_pacbnn.training.feeding import Stage
from pyro_pacbnn.training.loop import choose_device, train
from pyro_pacbnn.training.options import Options

# From light to heavy, since a unit that a heavy KL has switched off never comes back.
KL_WEIGHTS = (0.01, 0.03, 0.1, 0.3, 1.0)
_FEWEST_EXAMPLES = 50
_FEWEST_SUBJECTS = 5
_VALIDATION_SHARE = 0.2
_MOST_VALIDATION_ROWS = 2000
_FIRST_STAGE = 1 / 2
_LATER_STAGE = 1 / 6
_BRIEF_STAGE = 1 / 10
_LONG_RUN = 60  # In epochs.
_BUDGET = 1.3
_DRAWS = 20
_CLEARLY_WORSE = 0.05  # In nats. A smaller rise may be the luck of one stage.
_LOG_NOISE_SHIFTS = torch.linspace(-1, 4, 51).tolist()


def train_in_stages(bnn: BNN, data: Data, options: Options, groups: Any) -> pd.DataFrame:
    """Raise the KL's weight in stages, and finish the one of least validation NLL on all rows.

    Each stage has a checkpoint of its own, so a resumed run retraces the choices.
    """
    examples = as_examples(matched(bnn, data))
    bnn.to(choose_device(options.device)).eval()
    require_targets_fit(bnn, *examples.take(slice(8)))  # A model finds its own latents here.
    _require_a_choice(bnn, options)
    bnn.columns = bnn.columns or column_names(data)  # The validation rows are matched by them.
    if isinstance(data, DataLoader) and data.batch_size:
        options = replace(options, batch_size=data.batch_size)
    everything = torch.arange(len(examples))
    if options.validation is not None:
        held = as_examples(matched(bnn, options.validation))
        require_targets_fit(bnn, *held.take(slice(8)))
        kept = everything
    elif parts := _held_and_kept(examples, data, groups, options.seed):
        held = examples.subset(parts[0])
        kept = parts[1]
    else:
        return train(bnn, data, options).assign(stage=1, kl_weight=options.kl_weight)

    steps = math.ceil(len(examples) / options.batch_size)
    first_format = Origin.of(options.checkpoint).format
    length = options.epochs or default_epochs(bnn, steps, checkpoint_format=first_format)
    stages = _Stages(bnn, data, options, first_format, length * steps)
    trial_steps = math.ceil(len(kept) / options.batch_size)
    is_simple = training_defaults(stages.format).has_simple_stages
    *trials, last = _stage_epochs(length, trial_steps / steps, is_simple)
    least = math.inf
    for kl_weight, epochs in zip(KL_WEIGHTS, trials, strict=True):
        with warnings.catch_warnings(action="ignore", category=TrainingWarning):
            history = stages.train(kl_weight, epochs, kept)
        if len(stages.histories) == 1:
            bnn.note_training((Seen.of(held),))  # From here on they steer the weights.
        nll, log_noise = _validated(bnn, held, options.seed)
        history.loc[history.index[-1], "validation_nll"] = nll
        # While a stage overfits, a rise is luck, and a heavier KL may still do far better.
        underfits = is_simple or history["nll"].iloc[-1] > least
        if len(stages.histories) == 1 or nll < least:
            least = nll
            best = (kl_weight, log_noise, snapshot(bnn))
        elif underfits and nll > least + _CLEARLY_WORSE:
            break
    kl_weight, log_noise, state = best
    restore(bnn, state)
    stages.train(kl_weight, last, everything)
    if log_noise is not None:
        restore(bnn, {"likelihood.log_scale": log_noise})
    return pd.concat(stages.histories, ignore_index=True)


def _require_a_choice(bnn: BNN, options: Options) -> None:
    causes = {
        "this model has no random weights, and so no KL": not bnn.latents,
        "an overridden model or guide can only follow its own ELBO": is_overridden(bnn),
        'objective="certificate" weighs the KL as its bound does': (
            options.objective == "certificate"
        ),
        "its stages set their own length: leave out patience": options.patience is not None,
        "each of its stages has a schedule: pass an optimizer without a scheduler": (
            isinstance(options.optimizer, PyroLRScheduler)
        ),
        "the prior has seen some of the data: pass other rows as validation": (
            bnn.provenance.split is not None and options.validation is None
        ),
    }
    for cause, applies in causes.items():
        if applies:
            raise ValueError(f'kl_weight="auto" does not apply, since {cause}')


def _held_and_kept(
    examples: Examples, data: Data, groups: Any, seed: int
) -> tuple[Tensor, Tensor] | None:
    """The validation rows and the rest, or None if there are too few to choose by."""
    count = len(subjects_of(groups, data, len(examples)) or examples.rows.unique())
    if groups is None and count < len(examples):
        groups = examples.rows  # A sampler that repeats a row must not put it on both sides.
    if len(examples) < _FEWEST_EXAMPLES or count < _FEWEST_SUBJECTS:
        return None
    share = max(min(_VALIDATION_SHARE, _MOST_VALIDATION_ROWS / len(examples)), 1 / count)
    return split_indices(len(examples), share, seed, groups)


def _stage_epochs(length: int, share: float, is_simple: bool) -> list[float]:
    """One for each weight, and one for the last stage. A trial's epoch has `share` of the steps."""
    first = math.ceil(length * _FIRST_STAGE)
    later = math.ceil(length * _LATER_STAGE)
    trials: list[float] = [first, *[later] * (len(KL_WEIGHTS) - 1)]
    if is_simple:
        return [*trials, later]
    if length >= _LONG_RUN:
        return [*trials, min(later, math.floor(_BUDGET * length - share * sum(trials)))]
    # A short run is still learning, so it keeps its trials brief and finishes with all the rest.
    parts = (_FIRST_STAGE, *[_BRIEF_STAGE] * (len(KL_WEIGHTS) - 1))
    trials = [math.floor(length * part) or length * part for part in parts]
    rest = _BUDGET * length - share * sum(trials)
    return [*trials, math.floor(rest) or rest]


@dataclass
class _Stages:
    """Trains one stage after another, and numbers their epochs through."""

    bnn: BNN
    data: Data
    options: Options
    format: int
    run_steps: int
    histories: list[pd.DataFrame] = field(default_factory=list)

    def __post_init__(self) -> None:
        for index in range(len(KL_WEIGHTS) + 1):
            replace(self.options, checkpoint=self._checkpoint(index)).require_unused_checkpoint()

    def train(self, kl_weight: float, epochs: float, rows: Tensor) -> pd.DataFrame:
        """Under one epoch, it trains on that share of the rows, which stand for them all."""
        index = len(self.histories)
        seed = derive_seed(self.options.seed, "stage", index)
        stage = Stage(rows, len(rows), self.format, self.run_steps)
        if epochs < 1:
            size = self.options.batch_size
            order = torch.randperm(len(rows), generator=generator(seed, "rows"))
            batches = max(1, math.floor(epochs * len(rows) / size))
            stage = replace(stage, rows=rows[order[: batches * size]])
        before = sum(map(len, self.histories))
        labels = {"stage": index + 1, "kl_weight": kl_weight}
        callback = self.options.callback

        def relay(bnn: BNN, row: dict[str, float]) -> None:
            if callback:
                callback(bnn, row | labels | {"epoch": before + row["epoch"]})

        options = replace(
            self.options,
            epochs=math.ceil(epochs),
            kl_weight=kl_weight,
            warmup=0 if index else self.options.warmup or 0,  # The light start is the warm-up.
            validation=None,
            callback=relay,
            checkpoint=self._checkpoint(index),
            seed=seed,
        )
        history = train(self.bnn, self.data, options, stage).assign(**labels)
        history["epoch"] += before
        self.histories.append(history)
        return history

    def _checkpoint(self, index: int) -> Path | None:
        path = self.options.checkpoint
        return path.with_stem(f"{path.stem}-{index}") if path and index else path


@torch.no_grad()
def _validated(bnn: BNN, held: Examples, seed: int) -> tuple[float, Tensor | None]:
    """The average's NLL, at the best value of a learned noise: a light KL leaves it too small."""
    likelihood = bnn.likelihood
    batches = [*held.batches(512)]
    with seeded(seed, "validation"):
        frozen = FrozenFeatures.open(bnn, bnn.place(batches[0][0]))
        placed = [(bnn.place(x), bnn.place(y)) for x, y in batches]
        placed = [(frozen(x) if frozen else x, y) for x, y in placed]
        runs = [
            bnn.observe(weights, x, y)
            for weights in weight_draws(bnn, _DRAWS, seed, "validation")
            for x, y in placed
        ]
    if bnn.observer is not None:
        return _nll_of_the_average([run.score for run in runs], held), None
    targets = [likelihood.targets(run.outputs, run.targets) for run in runs]

    def nll() -> float:
        outputs = (run.outputs for run in runs)
        return _nll_of_the_average([*map(likelihood.score, outputs, targets)], held)

    if not (isinstance(likelihood, Gaussian) and likelihood.scale == "learned"):
        return nll(), None
    learned = likelihood.log_scale.clone()
    tried = {}
    for shift in _LOG_NOISE_SHIFTS:
        likelihood.log_scale.copy_(learned + shift)
        tried[shift] = nll()
    likelihood.log_scale.copy_(learned)
    shift = min(tried, key=tried.__getitem__)
    return tried[shift], learned + shift


def _nll_of_the_average(scores: list[Any], held: Examples) -> float:
    """`scores` are the log-likelihoods of each batch, for one draw after another."""
    of_each = torch.cat(scores).view(_DRAWS, -1).logsumexp(0)
    if (weights := held.row_weights) is not None:
        of_each = of_each * (weights / weights.mean()).to(of_each)
    return math.log(_DRAWS) - float(of_each.mean())
