"""Run the networks that a BNN draws on some inputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from pyro.infer import MCMC
from torch import Tensor
from torch.distributions import Distribution

from pyro_pacbnn._checks import require_count
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._private_names import chain_diagnostics
from pyro_pacbnn._random import derive_seed, seeded
from pyro_pacbnn.data.examples import Data, as_examples
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import is_family, moved
from pyro_pacbnn.model.dry_run import (
    matched,
    prepare,
    require_bnn,
    require_untransformed,
    trial_outputs,
)
from pyro_pacbnn.model.forward.calling import Takes
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.forward.recording import Recording
from pyro_pacbnn.model.likelihoods import TransformedGaussian
from pyro_pacbnn.model.pyro_models.observed_distribution import core_of
from pyro_pacbnn.sampling import frozen
from pyro_pacbnn.sampling.draws import weight_draws
from pyro_pacbnn.uncertainty.any_distribution import MixturePrediction, spread_of
from pyro_pacbnn.uncertainty.classification import ClassificationPrediction
from pyro_pacbnn.uncertainty.regression import RegressionPrediction
from pyro_pacbnn.uncertainty.transformed import TransformedPrediction

Prediction = ClassificationPrediction | RegressionPrediction
Samples: TypeAlias = MCMC | Mapping[str, Tensor]
Weights = Mapping[str, Tensor]

DRAWS = 20
BATCH_SIZE = 1024
# Inputs are read once and held a block at a time, so that a draw serves many batches.
_BLOCK_BYTES = 2**28
# Draws x examples x outputs in one part of a prediction, or else those of one batch.
_NUMBERS_IN_A_PART = 2**24


@in_full_precision()
def predict(
    bnn: BNN,
    x: object,
    *,
    draws: int | None = None,
    smoothing: float = 0.0,
    samples: Samples | None = None,
    source: Literal["posterior", "prior"] = "posterior",
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
) -> Any:
    """Predict with several drawn networks. Draw s is the same network for every example.

    Args:
        bnn: The model. It runs in evaluation mode and is left as it was.
        x: Inputs: a tensor or an array, a tuple or dict of them, a `Dataset` or a `DataLoader`. In
            those two, whatever follows the tensors that the network takes is ignored.
        draws: How many networks to draw. The default is 20, or all of `samples`.
        smoothing: The eps of an NLL certificate. Each draw's probabilities p become
            (1 - k eps) p + eps for k classes, which is the predictor that it covers.
        samples: An `MCMC` that has run on `bnn.model`, or its samples, in place of the guide.
        source: "prior" draws the weights from the prior: the prior predictive distribution.
        batch_size: Examples in one forward pass. Lower it to save memory.
        seed: Fixes the weights, and any noise in the network's layers.

    Returns:
        A `ClassificationPrediction` or a `RegressionPrediction`, as the likelihood has it, with
        its tensors on the CPU.
    """
    samples = samples_of(samples)
    count = draw_count(bnn, draws, samples, DRAWS)
    require_count("batch_size", batch_size)
    if source == "prior" and samples is not None:
        raise ValueError('samples are draws from the posterior: pass them or source="prior"')
    if source == "prior" and not (bnn.latents or bnn.is_hand_written):
        raise ValueError("this model has no random weights, so no prior to draw from")
    return run_draws(
        bnn,
        Takes.of(bnn.net, bnn.input_form).batches(matched(bnn, x), batch_size),
        lambda: weight_draws(bnn, count, seed, "predict", source=source, samples=samples),
        smoothing=smoothing,
        seed=seed,
    )


def predict_labelled(
    bnn: BNN,
    data: Data,
    *,
    draws: int | None,
    smoothing: float = 0.0,
    samples: Samples | None = None,
    batch_size: int = BATCH_SIZE,
    seed: int,
) -> tuple[Any, Tensor]:
    """`predict`, with the same draws, and the targets."""
    samples = samples_of(samples)
    count = draw_count(bnn, draws, samples, DRAWS)
    return run_labelled(
        bnn,
        data,
        lambda: weight_draws(bnn, count, seed, "predict", samples=samples),
        smoothing=smoothing,
        batch_size=batch_size,
        seed=seed,
    )


def predict_in_parts(
    bnn: BNN,
    batches: Iterable[tuple[Tensor, Tensor | None]],
    *,
    draws: int | None,
    smoothing: float,
    samples: Samples | None,
    seed: int,
) -> Iterator[tuple[Any, list[Any]]]:
    """`predict`, with the same draws, in parts of bounded size, each with its batches' targets."""
    samples = samples_of(samples)
    count = draw_count(bnn, draws, samples, DRAWS)
    waiting = iter(batches)
    first = next(waiting, None)
    if first is None:
        raise DataError("there are no examples to predict")
    with torch.no_grad(), evaluating(bnn):
        numbers = count * trial_outputs(bnn, first[0][:2])[0].numel()
    targets: list[Tensor | None] = []

    def inputs(start: tuple[Tensor, Tensor | None]) -> Iterator[Tensor]:
        held = 0
        for x, y in chain([start], waiting):
            targets.append(y)
            yield x
            held += numbers * len(x)
            if held >= _NUMBERS_IN_A_PART:
                return

    def networks() -> Iterable[Weights]:
        return weight_draws(bnn, count, seed, "predict", samples=samples)

    for index, start in enumerate(chain([first], waiting)):
        targets.clear()
        noise = derive_seed(seed, "part", index) if index else seed
        yield run_draws(bnn, inputs(start), networks, smoothing=smoothing, seed=noise), [*targets]


@in_full_precision()
def run_labelled(
    bnn: BNN,
    data: Data,
    networks: Callable[[], Iterable[Weights]],
    *,
    smoothing: float = 0.0,
    batch_size: int = BATCH_SIZE,
    seed: int,
) -> tuple[Any, Tensor]:
    """`run_draws`, and the targets of the same reading of the data."""
    require_count("batch_size", batch_size)
    examples = as_examples(matched(bnn, data))
    targets = []
    require_untransformed(bnn, examples)

    def inputs() -> Iterator[Tensor]:
        for x, y in examples.batches(batch_size):
            targets.append(y.cpu())
            yield x

    return run_draws(bnn, inputs(), networks, smoothing=smoothing, seed=seed), torch.cat(targets)


def run_draws(
    bnn: BNN,
    batches: Iterable[Tensor],
    networks: Callable[[], Iterable[Weights]],
    *,
    smoothing: float = 0.0,
    seed: int,
) -> Any:
    """Run each of `networks()`, which gives the same weights at every call, on all batches."""
    by_block: list[list[_Summary]] = []
    with torch.no_grad(), evaluating(bnn), seeded(seed, "predict", "noise"):
        for block in _blocks(bnn.place(x) for x in batches):
            prepare(bnn, block[0])
            if smoothing and bnn.output_likelihood.task != "classification":
                raise ValueError(
                    "smoothing applies to class probabilities, and this is a regression"
                )
            inputs = _with_fixed_work_done(bnn, block)
            by_block.append([_summary(bnn, weights, inputs, smoothing) for weights in networks()])
    if not by_block:
        raise DataError("there are no examples to predict")
    if bnn.output_likelihood.task == "classification":
        return ClassificationPrediction(_gathered(by_block, 0))
    means = _gathered(by_block, 0)
    noise = _gathered(by_block, 1)
    laws = [
        laws_of_a_batch
        for summaries in by_block
        for laws_of_a_batch in zip(*(summary.laws for summary in summaries), strict=True)
    ]
    if isinstance(bnn.output_likelihood, TransformedGaussian):
        return TransformedPrediction.of(means, noise, bnn.output_likelihood.transform)
    if not laws:
        return RegressionPrediction(means, noise)
    return MixturePrediction(means, noise, laws)


def samples_of(samples: Samples | None) -> Mapping[str, Tensor] | None:
    """The values of each latent, with the chains of an `MCMC` one after the other."""
    if not isinstance(samples, MCMC):
        return samples
    if None in chain_diagnostics(samples):
        raise ValueError("this MCMC has no samples yet: call mcmc.run(x, y) first")
    return samples.get_samples()


def draw_count(
    bnn: BNN, draws: int | None, samples: Mapping[str, Tensor] | None, default: int
) -> int:
    """How many networks to use: `draws` if given, else all of `samples`, else `default`."""
    if isinstance(bnn, MCMC):
        raise TypeError("pass the BNN first, and the MCMC that ran on its model as samples=")
    require_bnn(bnn)
    if draws is None:
        draws = max(map(len, samples.values())) if samples else default
    require_count("draws", draws)
    return draws


def _blocks(batches: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    block = []
    size = 0
    for x in batches:
        block.append(x)
        size += x.nbytes
        if size >= _BLOCK_BYTES:
            yield block
            block = []
            size = 0
    if block:
        yield block


def _with_fixed_work_done(bnn: BNN, block: list[Tensor]) -> list[Any]:
    """The batches, with what no draw changes recorded in as many as fit in memory."""
    done: list[Any] = []
    room = frozen.MOST_BYTES if bnn.sites else 0  # Without random weights, no work is shared.
    while room > 0 and len(done) < len(block):
        recording = frozen.recorded(bnn, block[len(done)])
        done.append(recording)
        if not isinstance(recording, Recording):
            break
        room -= sum(feature.nbytes for feature in recording.features)
    return done + block[len(done) :]


class _Summary(NamedTuple):
    fields: list[Tensor]  # The log-probabilities, or else the means and the noise.
    laws: list[Distribution]  # Each batch's distribution, unless the fields say it all.


def _gathered(by_block: list[list[_Summary]], field: int) -> Tensor:
    """One field of every draw on every block, [draws, examples, ...]."""
    blocks = [torch.stack([summary.fields[field] for summary in block]) for block in by_block]
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)


def _summary(bnn: BNN, weights: Weights, block: list[Tensor], smoothing: float) -> _Summary:
    """One network's log-probabilities, or its means and noise, on a block."""
    try:
        runs = [bnn.observe(weights, x) for x in block]
    except (RuntimeError, IndexError, TypeError):
        if not isinstance(block[0], Recording):
            trial_outputs(bnn, block[0][:2])  # Names the cause, if the inputs do not fit.
        raise
    if len({run.prediction.shape[1:] for run in runs}) > 1:
        raise DataError(
            "the outputs differ in length between batches: pad all inputs to one length"
        )
    likelihood = bnn.output_likelihood
    outputs = torch.cat([run.prediction for run in runs])
    laws = []
    if likelihood.task == "classification":
        fields = [_smoothed(likelihood.log_probs(outputs), smoothing)]
        sound = not fields[0].isnan().any()  # -inf is a class ruled out.
    elif bnn.observer is None:
        fields = list(torch.broadcast_tensors(likelihood.mean(outputs), likelihood.noise(outputs)))
        sound = all(field.isfinite().all() for field in fields)
    else:
        laws = [moved(run.distribution, torch.device("cpu"), torch.float64) for run in runs]
        means = likelihood.mean(outputs)
        sound = bool(outputs.isfinite().all())
        fields = [means, torch.cat([spread_of(law) for law in laws]).to(means).view_as(means)]
        laws = [] if is_family(core_of(laws[0]), "Normal") else laws
    if not sound:
        raise DataError(
            "the network's outputs are not finite. Look for nan or huge values in the inputs, "
            "and scale them as they were scaled for training"
        )
    dtype = torch.promote_types(outputs.dtype, torch.float32)
    return _Summary([field.to("cpu", dtype) for field in fields], laws)


def _smoothed(log_probs: Tensor, smoothing: float) -> Tensor:
    classes = log_probs.shape[-1]
    if not 0 <= smoothing < 1 / classes:
        raise ValueError(f"smoothing must be from 0 to below 1/{classes}, not {smoothing!r}")
    if smoothing == 0:
        return log_probs
    floor = log_probs.new_tensor(math.log(smoothing))
    return torch.logaddexp(log_probs + math.log1p(-classes * smoothing), floor)
