"""Measure the empirical risk: under per-example draws, shared draws, or fixed weights."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.bounds import losses
from pyro_pacbnn.bounds.certificates.audit import generator_state, require_finite
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.sampling.draws import device_generator, weight_draws
from pyro_pacbnn.sampling.layers import UnplannedUseError
from pyro_pacbnn.sampling.per_example import PerExampleDraws

# Each call gives the batch's outputs under a fresh draw.
Sampler: TypeAlias = Callable[[], Tensor]
_SHARED_BATCH = 100
_FIXED_BATCH = 512


@dataclass(frozen=True)
class Measurement:
    """A mean loss in [0, 1], and the independent draws behind it."""

    risk: float
    draws: int
    batch_size: int
    batch_risks: tuple[tuple[float, int], ...] = ()


@dataclass(frozen=True)
class UnitLoss:
    """The quantity in [0, 1] whose Gibbs risk bounds the predictor's risk."""

    bnn: BNN
    loss: losses.Loss
    limits: tuple[float, float]
    predictor: str = "gibbs"

    def __call__(self, sample: Sampler, y: Tensor) -> Tensor:
        likelihood: losses.Classification = self.bnn.likelihood  # type: ignore[assignment]
        outputs = _finite(sample())
        targets = likelihood.targets(outputs, y)
        if self.predictor == "tandem-vote":
            first, second = (
                losses.mistakes(likelihood, o, targets) for o in (outputs, _finite(sample()))
            )
            return losses.mean_per_example((first & second).double())
        if self.predictor == "average" and isinstance(self.loss, losses.ZeroOne):
            return losses.mean_per_example(
                1 - losses.label_probability(likelihood, outputs, targets)
            )
        low, high = self.limits
        return ((self.loss(likelihood, outputs, targets) - low) / (high - low)).clamp(0, 1)


def _finite(outputs: Tensor) -> Tensor:
    require_finite(outputs)
    return outputs.double()


def per_example_risk(
    unit_loss: UnitLoss, examples: Examples, draw: PerExampleDraws, passes: int, seed: int
) -> Measurement:
    """Every example gets `passes` independent draws, so there are passes x n in all."""
    bnn, total = unit_loss.bnn, 0.0
    generator = device_generator(bnn.device, seed, "per-example")
    for x, y in _batches(bnn, examples, draw.batch_size):
        # A small data set repeats within a batch, to fill it.
        at_once = max(1, draw.batch_size // len(x))
        before = generator_state(bnn.device)
        rounds = Counter(min(at_once, passes - done) for done in range(0, passes, at_once))
        for copies, repeats in rounds.items():
            inputs, targets = (
                torch.cat([part] * copies) if copies > 1 else part for part in (x, y)
            )
            try:
                sample = partial(draw.from_features, draw.features(inputs), generator)
                for _ in range(repeats):
                    total += float(unit_loss(sample, targets).sum())
                if generator_state(bnn.device) != before:
                    raise UnplannedUseError("the network draws noise of its own on some batches")
            except UnplannedUseError as error:
                raise CertificateError(f'{error}: pass mc_method="shared-betting"') from error
    draws = passes * len(examples)
    return Measurement(min(1.0, total / draws), draws, 1)


def shared_risk(unit_loss: UnitLoss, examples: Examples, passes: int, seed: int) -> Measurement:
    """Each batch shares a draw, and so counts as one. A short last batch is padded with zeros."""
    bnn, n = unit_loss.bnn, len(examples)
    batch_size = math.ceil(n / math.ceil(n / _SHARED_BATCH))
    draws = passes * math.ceil(n / batch_size)
    networks = weight_draws(bnn, 2 * draws, seed, "shared")  # a tandem loss takes two at a time
    counts: Counter[float] = Counter()

    def sample(x: Tensor) -> Tensor:
        return bnn.run(next(networks), x)

    for x, y in _batches(bnn, examples, batch_size):
        for _ in range(passes):
            counts[min(1.0, float(unit_loss(partial(sample, x), y).sum()) / batch_size)] += 1
    total = batch_size * math.fsum(risk * count for risk, count in counts.items())
    return Measurement(
        min(1.0, total / (passes * n)), draws, batch_size, tuple(sorted(counts.items()))
    )


def fixed_risk(unit_loss: UnitLoss, examples: Examples, weights: Mapping[str, Tensor]) -> float:
    """The exact empirical risk of one deterministic network."""
    bnn, total = unit_loss.bnn, 0.0
    for x, y in _batches(bnn, examples, _FIXED_BATCH):
        with seeded(0, "fixed risk"):
            before = generator_state(bnn.device)
            total += float(unit_loss(partial(bnn.run, weights, x), y).sum())
            if generator_state(bnn.device) != before:
                raise CertificateError("the network draws noise of its own on some batches")
    return min(1.0, total / len(examples))


def _batches(bnn: BNN, examples: Examples, size: int) -> Iterator[tuple[Tensor, Tensor]]:
    return ((bnn.place(x), y.to(bnn.device)) for x, y in examples.batches(size))
