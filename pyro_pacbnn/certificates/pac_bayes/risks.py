"""Measure empirical risks by shortcuts, with the reference forward pass looking over each."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
        self.rounding: AbstractContextManager[Any] | None = None
        # Filled while measuring, which saves a reading of the data.
        kept = min(len(examples), 1 + _TARGETS_KEPT // targets[0].numel())
        self._targets = targets.new_empty(kept, *targets.shape[1:])
        if not is_shipped(loss):
            require_one_by_one(loss, self.likelihood, self.outputs, targets, self.limits)
        self.reference.loss = lambda o, y: self.unit_loss([o.double()], self._checked(y))
        self.reference.require_separate_examples()
        self.frozen = self.reference.frozen_features()

    @contextmanager
    def under(self, rounding: AbstractContextManager[Any] | None) -> Iterator[None]:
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
        low, high = self.limits
        values = self.loss(self.likelihood, outputs[0], targets).double()
        return (within_limits(self.loss.name, values, len(targets), low, high) - low) / (high - low)

    def best_constant(self) -> float:
        """In the loss's own units. Call it after a risk has been measured."""
        return best_constant_risk(
            self.loss, self.likelihood, self.outputs, self.predictions, self._targets
        )

    def fixed(self, weights: Weights) -> float:
        """The exact empirical risk of one deterministic network."""
        start = partial(self._whole_networks, repeat(weights))
        return min(1.0, math.fsum(self._all_sums(self.unit_loss, start, _FIXED_BATCH)) / len(self))

    def require_no_noise(self) -> None:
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

        try:
            sums = self._all_sums(
                statistic, start, plan.batch_size, passes, at_once, per_example=True
            )
            return min(1.0, math.fsum(sums) / (passes * len(self)))
        except UnplannedUseError as error:
            raise CertificateError(f"{error}: {_USE_SHARED_DRAWS}") from error

    def plan(self, at_any_cost: bool) -> PerExampleDraws | str:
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
        sums = self._all_sums(statistic, start, size, passes, at_once, may_be_noisy=True)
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

    def _all_sums(self, *arguments: Any, **options: Any) -> list[float]:
        """Those of every process, in no particular order."""
        self._targets.zero_()
        shares = self.team.gathered(lambda: [*self._sums(*arguments, **options)])
        self.team.summed(self._targets)
        return [total for share in shares for total in share]

    def _sums(
        self,
        statistic: Statistic,
        start: Callable[[Tensor], Sampler],
        size: int,
        passes: int = 1,
        at_once: int = 1,
        *,
        per_example: bool = False,
        may_be_noisy: bool = False,
    ) -> Iterator[float]:
        """The statistic's sum over each of this process's batches, for each pass.

        In a few batches the last pass, in which stale values would have piled up, is judged on
        its smallest and largest inputs. By then it is too late to fall back: a method chosen by
        its own noise would not have its own chance of failure.
        """
        judged_every = math.ceil(len(self) / size / _JUDGED_BATCHES)
        for index in self.team.share(range(math.ceil(len(self) / size))):
            x, y = self.examples.take(slice(index * size, (index + 1) * size))
            x = self.bnn.place(x)
            targets = self._checked(y)
            first = index * size
            self._targets[first : first + size] = targets[: max(0, len(self._targets) - first)]
            is_judged = index % judged_every == 0 and self.rounding is None
            # A small data set repeats within a batch, to fill it.
            fill = max(1, size // len(x)) if per_example else 1
            rounds = Counter(min(fill, passes - done) for done in range(0, passes, fill))
            before = generator_state(self.bnn.device)
            for copies, repeats in rounds.items():
                inputs, labels = (
                    torch.cat([t] * copies) if copies > 1 else t for t in (x, targets)
                )
                sample = start(inputs)
                for turn in range(repeats):
                    shown = _extremes(x) if is_judged and turn == repeats - 1 else []
                    drawn = [sample(shown) for _ in range(at_once)]
                    outputs = [_finite(outputs) for outputs, _ in drawn]
                    yield float(statistic(outputs, labels).sum())
                if generator_state(self.bnn.device) != before or self.reference.is_noisy:
                    if not may_be_noisy:
                        raise CertificateError(
                            "the network draws noise of its own on some batches: use "
                            f'predictor="gibbs" and {_USE_SHARED_DRAWS}'
                        )
                elif shown and not self.reference.agrees(
                    outputs[0][torch.tensor(shown)],
                    y[torch.tensor(shown)],
                    [first + row for row in shown],
                    drawn[0][1],
                ):
                    other_cause = f". Or else per-example draws fail on it: {_USE_SHARED_DRAWS}"
                    raise CertificateError(DEPENDS_ON_BATCH + (other_cause if per_example else ""))

    def _checked(self, y: Tensor) -> Tensor:
        return self.likelihood.targets(self.predictions, y)


@contextmanager
def measuring(
    bnn: BNN, examples: Examples, loss: Loss, stream: int, team: Team | None = None
) -> Iterator[Risks]:
    team = team or Team()
    with evaluating(bnn), torch.no_grad(), seeded(stream, "network noise", *team.purpose):
        yield Risks(bnn, examples, loss, stream, team)


def _extremes(x: Tensor) -> list[int]:
    sizes = as_rows(x).float().abs().amax(1)
    return [*{int(sizes.argmin()), int(sizes.argmax())}]


def _finite(outputs: Tensor) -> Tensor:
    require_finite(outputs)
    return outputs.double()
