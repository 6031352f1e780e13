"""Measure empirical risks by shortcuts, with the reference forward pass looking over each."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pyro_pacbnn._processes import Team
from pyro_pacbnn._random import generator_state, seeded
from pyro_pacbnn.certificates.losses.base import Loss, is_shipped, require_one_by_one, within_limits
from pyro_pacbnn.certificates.losses.constant import best_constant_risk
from pyro_pacbnn.data.bundles import as_rows
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.errors import CertificateError, NoisyNetworkError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import require_finite
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.predictors.network import DRAWS_NOISE
from pyro_pacbnn.sampling.draws import device_generator, weight_draws
from pyro_pacbnn.sampling.layers import UnplannedUseError
from pyro_pacbnn.sampling.per_example import PerExampleDraws, plan_per_example
from pyro_pacbnn.sampling.reference_forward import DEPENDS_ON_BATCH, ReferenceForward, Weights
from pyro_pacbnn.stats.scalars import positive

# From the outputs of some independent draws, and the targets, to a value in [0, 1] an example.
Statistic: TypeAlias = Callable[[list[Tensor], Tensor], Tensor]
# One batch's outputs under a fresh draw, and the weights that the given rows of it had.
Sampler: TypeAlias = Callable[[Sequence[int]], tuple[Tensor, Iterable[Weights]]]

_SHARED_BATCH = 100
_FIXED_BATCH = 512
_JUDGED_BATCHES = 3
_TARGETS_KEPT = 2**22
_USE_SHARED_DRAWS = 'pass mc_method="shared-betting"'


@dataclass(frozen=True)
class _Sweep:
    """One way to run through the examples.

    Attributes:
        statistic: What is summed.
        start: From a batch of inputs to its sampler.
        batch_size: The number of examples in a batch.
        passes: How often each batch is sampled.
        at_once: The number of independent draws that the statistic takes.
        per_example: Whether each example of a batch has a draw of its own.
        may_be_noisy: Whether the network may draw noise of its own.
    """

    statistic: Statistic
    start: Callable[[Tensor], Sampler]
    batch_size: int
    passes: int = 1
    at_once: int = 1
    per_example: bool = False
    may_be_noisy: bool = False


class Risks:
    """One model, loss and sample. All risks are scaled to [0, 1].

    Attributes:
        stream: The seed of all draws.
        team: The processes that share out the batches. Each has draws of its own.
        reference: The plain forward pass, which judges each shortcut.
    """

    def __init__(self, bnn: BNN, examples: Examples, loss: Loss, stream: int, team: Team) -> None:
        self.team = team
        bnn = bnn.predicting() if loss.reads_predictions else bnn
        self.bnn = bnn
        self.examples = examples
        self.loss = loss
        self.stream = stream
        self.likelihood: Any = bnn.output_likelihood
        self.reference = ReferenceForward(bnn, examples)
        self.outputs = self.reference.outputs.double()
        self.predictions = self.outputs
        if bnn.observer is not None:
            self.predictions = bnn.observe(bnn.mean_weights(), self.reference.x).prediction.double()
        self.limits = loss.limits(self.likelihood, self.outputs)
        positive("the width of the loss's range", self.limits[1] - self.limits[0])
        targets = self._checked(self.reference.y)
        self.several_targets = targets[0].numel() > 1
        self.rounding: AbstractContextManager[object] | None = None
        # Filled while measuring, which saves a reading of the data.
        kept = min(len(examples), 1 + _TARGETS_KEPT // targets[0].numel())
        self._targets = targets.new_empty(kept, *targets.shape[1:])
        if not is_shipped(loss):
            require_one_by_one(loss, self.likelihood, self.outputs, targets, self.limits)
        self.reference.loss = self._loss_of_one_draw
        self.reference.require_separate_examples()
        self.frozen = self.reference.frozen_features()

    @contextmanager
    def under(self, rounding: AbstractContextManager[object] | None) -> Iterator[None]:
        """Inside it the network runs under this other rounding, and is not judged."""
        self.rounding = rounding
        try:
            yield
        finally:
            self.rounding = None

    def inputs(self, x: Tensor) -> Any:
        """What `bnn.run` may take in place of `x`. Other rounding must reach the whole network."""
        return self.frozen(x) if self.frozen and self.rounding is None else x

    def unit_loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        """The loss of each example under the first draw, scaled to [0, 1]."""
        low, high = self.limits
        values = self.loss(self.likelihood, outputs[0], targets).double()
        values = within_limits(self.loss.name, values, len(targets), low, high)
        return (values - low) / (high - low)

    def best_constant(self) -> float:
        """The best constant's risk, in the loss's own units. A risk must be measured first."""
        return best_constant_risk(
            self.loss, self.likelihood, self.outputs, self.predictions, self._targets
        )

    def fixed(self, weights: Weights) -> float:
        """The exact empirical risk of one deterministic network."""
        start = partial(self._whole_networks, repeat(weights))
        sums = self._all_sums(_Sweep(self.unit_loss, start, _FIXED_BATCH))
        return min(1.0, math.fsum(sums) / len(self))

    def require_no_noise(self) -> None:
        """Refuse a network that is no fixed function even at fixed weights."""
        if self.reference.is_noisy:
            raise NoisyNetworkError(DRAWS_NOISE)

    def per_example(
        self, plan: PerExampleDraws, statistic: Statistic, passes: int, at_once: int
    ) -> float:
        """Every example gets `passes` independent draws, so there are passes x n in all."""
        generator = device_generator(
            self.bnn.device, self.stream, "per-example", *self.team.purpose
        )

        def start(x: Tensor) -> Sampler:
            return partial(self._rounded, plan.draw, self._rounded(plan.features, x), generator)

        sweep = _Sweep(statistic, start, plan.batch_size, passes, at_once, per_example=True)
        try:
            sums = self._all_sums(sweep)
        except UnplannedUseError as error:
            raise CertificateError(f"{error}: {_USE_SHARED_DRAWS}") from error
        return min(1.0, math.fsum(sums) / (passes * len(self)))

    def plan(self, at_any_cost: bool) -> PerExampleDraws | str:
        """How to give each example a draw of its own, or the reason why that cannot be done."""
        frozen = self.frozen if self.rounding is None else None
        return plan_per_example(self.reference, at_any_cost=at_any_cost, frozen=frozen)

    def shared(self, statistic: Statistic, passes: int, at_once: int) -> tuple[int, Counter[float]]:
        """The size of a batch that shares a draw, and how often each mean occurred.

        A short last batch is padded with zeros.
        """
        batches = math.ceil(len(self) / _SHARED_BATCH)
        size = math.ceil(len(self) / batches)
        count = at_once * passes * math.ceil(batches / self.team.size)
        networks = weight_draws(self.bnn, count, self.stream, "shared", *self.team.purpose)
        start = partial(self._whole_networks, networks)
        sums = self._all_sums(_Sweep(statistic, start, size, passes, at_once, may_be_noisy=True))
        return size, Counter(min(1.0, total / size) for total in sums)

    def __len__(self) -> int:
        return len(self.examples)

    def _whole_networks(self, networks: Iterator[Weights], x: Tensor) -> Sampler:
        x = self.inputs(x)

        def sample(shown: Sequence[int]) -> tuple[Tensor, Iterable[Weights]]:
            weights = next(networks)
            return self._rounded(self.reference.run, weights, x), [weights] * len(shown)

        return sample

    def _rounded(self, run: Callable[..., Any], *arguments: Any) -> Any:
        with self.rounding or nullcontext():
            return run(*arguments)

    def _all_sums(self, sweep: _Sweep) -> list[float]:
        """Those of every process, in no particular order."""
        self._targets.zero_()
        shares = self.team.gathered(lambda: list(self._sums(sweep)))
        self.team.summed(self._targets)
        return [total for share in shares for total in share]

    def _sums(self, sweep: _Sweep) -> Iterator[float]:
        """The statistic's sum over each of this process's batches, for each pass."""
        size = sweep.batch_size
        judged_every = math.ceil(len(self) / size / _JUDGED_BATCHES)
        for index in self.team.share(range(math.ceil(len(self) / size))):
            is_judged = index % judged_every == 0 and self.rounding is None
            yield from self._sums_of_a_batch(sweep, index * size, is_judged)

    def _sums_of_a_batch(self, sweep: _Sweep, first: int, is_judged: bool) -> Iterator[float]:
        """The sums of the batch that starts at the row `first`.

        In a judged batch the last pass, in which stale values would have piled up, is compared
        with the reference on its smallest and largest inputs. By then it is too late to fall back:
        a method chosen by its own noise would not have its own chance of failure.
        """
        rows = slice(first, first + sweep.batch_size)
        x, y = self.examples.take(rows)
        x = self.bnn.place(x)
        targets = self._checked(y)
        self._targets[rows] = targets[: max(0, len(self._targets) - first)]

        noise_before = generator_state(self.bnn.device)
        for copies, runs in _runs_by_copies(sweep, len(x)).items():
            sample = sweep.start(_repeated(x, copies))
            labels = _repeated(targets, copies)
            for run in range(runs):
                shown = _extremes(x) if is_judged and run == runs - 1 else []
                drawn = [sample(shown) for _ in range(sweep.at_once)]
                outputs = [_finite(of_a_draw) for of_a_draw, _ in drawn]
                yield float(sweep.statistic(outputs, labels).sum())

            is_noisy = self.reference.is_noisy or generator_state(self.bnn.device) != noise_before
            if is_noisy and not sweep.may_be_noisy:
                raise CertificateError(
                    "the network draws noise of its own on some batches: use "
                    f'predictor="gibbs" and {_USE_SHARED_DRAWS}'
                )
            if is_noisy or not shown:
                continue
            places = torch.tensor(shown)
            positions = [first + row for row in shown]
            networks = drawn[0][1]
            if not self.reference.agrees(outputs[0][places], y[places], positions, networks):
                or_else = f". Or else per-example draws fail on it: {_USE_SHARED_DRAWS}"
                raise CertificateError(DEPENDS_ON_BATCH + (or_else if sweep.per_example else ""))

    def _loss_of_one_draw(self, outputs: Tensor, y: Tensor) -> Tensor:
        return self.unit_loss([outputs.double()], self._checked(y))

    def _checked(self, y: Tensor) -> Tensor:
        return self.likelihood.targets(self.predictions, y)


@contextmanager
def measuring(
    bnn: BNN, examples: Examples, loss: Loss, stream: int, team: Team | None = None
) -> Iterator[Risks]:
    """The `Risks` of a model, which inside it is in evaluation mode and has its noise seeded."""
    team = team or Team()
    with evaluating(bnn), torch.no_grad(), seeded(stream, "network noise", *team.purpose):
        yield Risks(bnn, examples, loss, stream, team)


def _runs_by_copies(sweep: _Sweep, rows: int) -> Counter[int]:
    """A small data set repeats to fill a batch. This counts the runs with each number of copies."""
    most = max(1, sweep.batch_size // rows) if sweep.per_example else 1
    return Counter(min(most, sweep.passes - done) for done in range(0, sweep.passes, most))


def _repeated(batch: Tensor, copies: int) -> Tensor:
    return torch.cat([batch] * copies) if copies > 1 else batch


def _extremes(x: Tensor) -> list[int]:
    """The rows with the smallest and the largest input."""
    sizes = as_rows(x).float().abs().amax(1)
    return list({int(sizes.argmin()), int(sizes.argmax())})


def _finite(outputs: Tensor) -> Tensor:
    require_finite(outputs)
    return outputs.double()
