"""Train a mixture guide: one component after another, each as if it were the whole guide."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pandas as pd
import torch
from pyro.optim import PyroOptim

from pyro_pacbnn._random import derive_seed
from pyro_pacbnn.data.examples import Data, as_examples
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import matched, noise_parameters, require_targets_fit
from pyro_pacbnn.model.guides import Guide
from pyro_pacbnn.model.initialisation import running_norms
from pyro_pacbnn.model.likelihoods import Gaussian
from pyro_pacbnn.model.priors.patterns import some_names
from pyro_pacbnn.training.checkpoints import Origin, restore
from pyro_pacbnn.training.loop import choose_device
from pyro_pacbnn.training.options import Options
from pyro_pacbnn.training.whitening import trainable


def train_components(
    bnn: BNN, data: Data, options: Options, train_one: Callable[[Options], pd.DataFrame]
) -> pd.DataFrame:
    """Each has its own seed and checkpoint. They end with one learned noise."""
    bnn.to(choose_device(options.device)).eval()
    # A model finds its own latents here, and builds its guide anew for them.
    require_targets_fit(bnn, *as_examples(matched(bnn, data)).take(slice(8)))
    noise = {n: p for n, p in trainable(bnn).items() if not n.startswith("variational.")}
    _require_nothing_shared(bnn, noise, options)
    mixture = bnn.variational
    # If the first component has warmed up, the model was untrained when the run began.
    was_untrained = not bnn.provenance.is_trained or bool(Origin.of(options.checkpoint).warmup)
    count = len(mixture.components())
    runs = [_options_of(bnn, index, options, was_untrained) for index in range(count)]
    for run in runs:
        run.require_unused_checkpoint()

    first_noise = {name: values.detach().clone() for name, values in noise.items()}
    noises = []
    histories = []
    kl_weights = []
    for index, (component, run) in enumerate(zip(mixture.components(), runs, strict=True)):
        try:
            with _guided_by(bnn, component):
                histories.append(train_one(run).assign(component=index + 1))
            noises.append({name: values.detach().clone() for name, values in noise.items()})
        finally:  # The next one starts from it, also when this model resumes.
            restore(bnn, first_noise)
        kl_weights.append(bnn.kl_weight or 0.0)
    restore(bnn, {name: _pooled(bnn, name, [each[name] for each in noises]) for name in noise})
    bnn.kl_weight = min(kl_weights) if bnn.latents else None
    return pd.concat(histories, ignore_index=True)


def _pooled(bnn: BNN, name: str, values: list[torch.Tensor]) -> torch.Tensor:
    """For a Gaussian noise the mean variance, where the ELBO is highest, and else the mean."""
    stacked = torch.stack(values)
    if name == "likelihood.log_scale" and isinstance(bnn.likelihood, Gaussian):
        return ((2 * stacked).logsumexp(0) - math.log(len(values))) / 2
    return stacked.mean(0)


def _require_nothing_shared(bnn: BNN, others: dict[str, torch.Tensor], options: Options) -> None:
    """A value that one component has fitted would not suit the others."""
    if isinstance(options.optimizer, PyroOptim):
        raise ValueError(
            "an optimizer from pyro.optim keeps the state of one run, and a mixture takes several: "
            "pass a name, or a function that builds a torch optimiser"
        )
    noise = noise_parameters(bnn) if bnn.observer else bnn.likelihood.parameters()
    allowed = set(map(id, noise)) - set(map(id, bnn.program.learned_parameters().values()))
    shared = [name for name, values in others.items() if id(values) not in allowed]
    shared += [f"net.{name}" for name in running_norms(bnn.net) if name not in bnn.frozen_norms]
    if shared:
        raise ValueError(
            f"each component of a mixture would need its own {some_names(shared)}, and they share "
            "all but the random weights. Give each trainable weight a prior that does not learn, "
            "or freeze it, and use GroupNorm or LayerNorm in place of batch norm"
        )


def _options_of(bnn: BNN, index: int, options: Options, was_untrained: bool) -> Options:
    """The first has the user's own seed and checkpoint."""
    if options.callback:
        callback = partial(_relay, options.callback, bnn.variational, index)
        options = replace(options, callback=callback)
    if index == 0:
        return options
    path = options.checkpoint
    return replace(
        options,
        seed=derive_seed(options.seed, "component", index),
        checkpoint=path and path.with_stem(f"{path.stem}-component{index + 1}"),
        starts_afresh=was_untrained,
    )


def _relay(
    callback: Callable[[BNN, dict[str, float]], object],
    mixture: Guide,
    index: int,
    bnn: BNN,
    row: dict[str, float],
) -> None:
    with _guided_by(bnn, mixture):  # The callback may save the model.
        callback(bnn, row | {"component": index + 1})


@contextmanager
def _guided_by(bnn: BNN, guide: Guide) -> Iterator[None]:
    before = bnn.variational
    bnn.variational = guide
    try:
        yield
    finally:
        bnn.variational = before
