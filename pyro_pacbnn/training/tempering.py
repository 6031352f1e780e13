"""Train a posterior whose KL weight and noise are chosen on validation rows of its own data."""

import math
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn._random import derive_seed, seeded
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.data.split import split_indices
from pyro_pacbnn.errors import TrainingWarning
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.likelihoods import Gaussian
from pyro_pacbnn.sampling.draws import weight_draws
from pyro_pacbnn.sampling.frozen import FrozenFeatures
from pyro_pacbnn.training.checkpoints import restore, snapshot
from pyro_pacbnn.training.defaults import default_epochs
from pyro_pacbnn.training.loop import fit

# From light to heavy, since a unit that a heavy KL has switched off never comes back.
KL_WEIGHTS = (0.01, 0.03, 0.1, 0.3, 1.0)
FEWEST_EXAMPLES = 50
_VALIDATION_SHARE = 0.2
_MOST_VALIDATION_ROWS = 2000
_FIRST_STAGE = 1 / 2
_LATER_STAGE = 1 / 6
_DRAWS = 20
_CLEARLY_WORSE = 0.05  # In nats. A smaller rise may be the luck of one stage.
_LOG_NOISE_SHIFTS = torch.linspace(-1, 4, 51).tolist()


def fit_tempered(
    bnn: BNN,
    examples: Examples,
    groups: Tensor | None,
    *,
    epochs: int | None,
    batch_size: int,
    checkpoint: str | Path | None,
    seed: int,
    **options: Any,
) -> pd.DataFrame:
    """Raise the KL's weight in stages, and finish the one of least validation NLL on all rows.

    Each stage is one `fit` with a checkpoint of its own, so a resumed run retraces the choices.
    """
    share = min(_VALIDATION_SHARE, _MOST_VALIDATION_ROWS / len(examples))
    share = share if groups is None else max(share, 1 / len(groups.unique()))
    held, kept = map(examples.subset, split_indices(len(examples), share, seed, groups))
    length = epochs or default_epochs(bnn, math.ceil(len(examples) / batch_size))
    stages: list[pd.DataFrame] = []

    def train(data: Examples, kl_weight: float) -> None:
        path = checkpoint and Path(checkpoint)
        history = fit(
            bnn,
            data,
            epochs=math.ceil(length * (_LATER_STAGE if stages else _FIRST_STAGE)),
            batch_size=batch_size,
            kl_weight=kl_weight,
            checkpoint=path.with_stem(f"{path.stem}-{len(stages)}") if path and stages else path,
            seed=derive_seed(seed, "stage", len(stages)),
            **options,
        )
        stages.append(history.assign(stage=len(stages) + 1, kl_weight=kl_weight))

    least = math.inf
    for kl_weight in KL_WEIGHTS:
        with warnings.catch_warnings(action="ignore", category=TrainingWarning):
            train(kept, kl_weight)
        nll, log_noise = _validated(bnn, held, seed)
        stages[-1].loc[stages[-1].index[-1], "validation_nll"] = nll
        if len(stages) == 1 or nll < least:
            least = nll
            best = (kl_weight, log_noise, snapshot(bnn))
        elif nll > least + _CLEARLY_WORSE:
            break
    kl_weight, log_noise, state = best
    restore(bnn, state)
    train(examples, kl_weight)
    if log_noise is not None:
        restore(bnn, {"likelihood.log_scale": log_noise})
    history = pd.concat(stages, ignore_index=True)
    return history.assign(epoch=history.index + 1)


@torch.no_grad()
def _validated(bnn: BNN, held: Examples, seed: int) -> tuple[float, Tensor | None]:
    """The average's NLL, at the best value of a learned noise: a light KL leaves it too small."""
    likelihood = bnn.likelihood
    batches = [*held.batches(512)]
    with seeded(seed, "validation"):
        frozen = FrozenFeatures.open(bnn, bnn.place(batches[0][0]))
        inputs = [frozen(bnn.place(x)) if frozen else bnn.place(x) for x, _ in batches]
        outputs = [
            torch.cat([bnn.run(weights, x) for x in inputs])
            for weights in weight_draws(bnn, _DRAWS, seed, "validation")
        ]
    y = bnn.place(torch.cat([y for _, y in batches]))
    stacked = torch.cat(outputs)
    targets = torch.cat([likelihood.targets(outputs[0], y)] * _DRAWS)

    def nll() -> float:
        scores = likelihood.score(stacked, targets).view(_DRAWS, -1)
        return math.log(_DRAWS) - float(scores.logsumexp(0).mean())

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
