"""The plain definition of a network's outputs, as the judge of every faster way to get them.

By definition, weights are drawn and the user's whole network runs on one example, which the
loader has collated alone. Batches, per-example draws and layers that run once are shortcuts.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from pyro_pacbnn._random import generator_state, seeded
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import require_finite, trial_outputs
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.forward.sequences import is_stock
from pyro_pacbnn.sampling import rounding
from pyro_pacbnn.sampling.draws import weight_draws
from pyro_pacbnn.sampling.frozen import FrozenFeatures

Weights: TypeAlias = Mapping[str, Tensor]
# From outputs and targets as the data has them to losses in [0, 1].
UnitLoss: TypeAlias = Callable[[Tensor, Tensor], Tensor]

# torch's own layers go wrong on all examples or on none. Other code may on a few.
_STOCK_ROWS = 8
_OWN_CODE_ROWS = 256
# Outputs may differ by this share of their spread over the examples, and losses by this much.
_OF_THE_VARIATION = 1e-4
_OF_THE_LOSS_RANGE = 1e-3
_ROUNDING_ATTEMPTS = 6

DEPENDS_ON_BATCH = (
    "the network's output for an example depends on its batch-mates, or on earlier calls, so it "
    "is not one predictor. Normalise and attend within each example, not across the batch, and "
    "let the loader's collate_fn keep their order, with a mask on any padding that it adds"
)


class ReferenceForward:
    """Tries the network on some examples. Use it in evaluation mode and without gradients.

    Attributes:
        rows: The positions of those examples, spread over the data.
        x: Their inputs, as one batch.
        y: Their targets.
        outputs: The batch's outputs under one draw of the weights.
        is_noisy: Whether the network draws random numbers of its own, even at fixed weights.
        loss: If set, a shortcut's losses must agree as well as its outputs.
    """

    def __init__(self, bnn: BNN, examples: Examples, *, thorough: bool = True) -> None:
        self.bnn = bnn
        self.examples = examples
        self._is_thorough = thorough
        has_own_code = thorough and not _is_stock(bnn, examples)
        count = min(len(examples), _OWN_CODE_ROWS if has_own_code else _STOCK_ROWS)
        self.rows = [row * len(examples) // count for row in range(count)]
        x, self.y = examples.take(self.rows)
        trial_outputs(bnn, x[:8])
        self.x = bnn.place(x)
        self.loss: UnitLoss | None = None
        self._drawn = next(weight_draws(bnn, 1, 0, "definition"))
        used = _copy(self._drawn)
        with seeded(0, "definition"):
            before = generator_state(bnn.device)
            self.outputs = bnn.run(used, self.x)
            self.is_noisy = generator_state(bnn.device) != before
        require_finite(self.outputs)
        self._writes_weights = not all(map(torch.equal, used.values(), self._drawn.values()))
        self._variation = _variation(_with_gaps(self.outputs))
        with seeded(1, "definition"):
            self.is_noisy |= not self._is_close(bnn.run(used, self.x), self.outputs)

    def run(self, weights: Weights, x: Tensor) -> Tensor:
        """`bnn.run`, safe from a layer that edits its weights, as `Embedding(max_norm=)` does."""
        return self.bnn.run(_copy(weights) if self._writes_weights else weights, x)

    def frozen_features(self) -> FrozenFeatures | None:
        """The table of the network's frozen part, if it gives these examples their outputs."""
        frozen = None if self.is_noisy else FrozenFeatures.open(self.bnn, self.x)
        if frozen and self._is_close(self.run(self._drawn, frozen(self.x)), self.outputs):
            return frozen
        return None

    def require_separate_examples(self) -> None:
        """Refuse unless an example in a batch gets the outputs that it gets alone."""
        if not self.is_noisy:
            if not self.agrees(self.outputs, self.y, self.rows, [self._drawn] * len(self.rows)):
                raise CertificateError(DEPENDS_ON_BATCH)
            return
        with rounding.WithoutNoise():
            quiet = ReferenceForward(self.bnn, self.examples, thorough=self._is_thorough)
            if not quiet.is_noisy:
                quiet.require_separate_examples()
        for index in {0, len(self.x) // 2, len(self.x) - 1}:
            x = self.bnn.place(self.examples.take(self.rows[index : index + 1])[0])
            with seeded(0, "definition"):  # Noise lines up only between batches of one shape.
                copies = self.run(self._drawn, torch.cat([x] * len(self.x)))
            if not self._is_close(copies[index, None], self.outputs[index, None]):
                raise CertificateError(DEPENDS_ON_BATCH)

    def agrees(
        self, outputs: Tensor, y: Tensor | None, rows: Sequence[int], networks: Iterable[Weights]
    ) -> bool:
        """Whether a shortcut gave these examples, each with its own weights, the right values.

        With the targets `y` that it read, the losses are compared too.
        """
        plain_outputs = []
        plain_targets = []
        for found, row, weights in zip(outputs.split(1), rows, networks, strict=True):
            x, target = self.examples.take([row])
            alone = self._alone(weights, x)
            if not (self._is_close(found, alone) or self._is_rounding(found, alone, weights, x)):
                return False
            plain_outputs.append(alone)
            plain_targets.append(target)
        if self.loss is None or y is None:
            return True
        gaps = self.loss(outputs, y) - self.loss(torch.cat(plain_outputs), torch.cat(plain_targets))
        # Rounding may tip a prediction that lies on the border, but not many.
        return int((gaps.abs() > _OF_THE_LOSS_RANGE).sum()) <= 1 + len(rows) // 128

    def _alone(self, weights: Weights, x: Tensor) -> Tensor:
        """The outputs of one example, as a batch of one row."""
        x = self.bnn.place(x)
        try:
            alone = self.run(weights, x)
            is_one_number = alone.shape == (1,) and self.outputs[0].numel() == 1
            return alone.view_as(self.outputs[:1]) if is_one_number else alone
        except (RuntimeError, IndexError, ValueError, TypeError):
            # A `squeeze()` may have taken the batch axis too, which two rows keep.
            try:
                return self.run(weights, torch.cat([x, x]))[:1]
            except (RuntimeError, IndexError, ValueError) as error:
                raise CertificateError(f"the network fails on an example alone: {error}") from error

    def _is_close(self, found: Tensor, plain: Tensor, slack: Tensor | float = 0.0) -> bool:
        """Whether two sets of outputs agree.

        Each output is judged on its own scale, so that no large one can hide the others.
        """
        if not found.shape[1:] == plain.shape[1:] == self.outputs.shape[1:]:
            return False
        last_digits = 2 * torch.finfo(self.bnn.dtype).eps * _with_gaps(plain.abs(), sign=1)
        allowed = _OF_THE_VARIATION * self._variation + last_digits + slack
        return bool(((_with_gaps(found) - _with_gaps(plain)).abs() <= allowed).all())

    def _is_rounding(self, found: Tensor, plain: Tensor, weights: Weights, x: Tensor) -> bool:
        """Whether coarser rounding moves the plain outputs as far as the shortcut did.

        Large inputs that cancel can leave more rounding than variation in an output.
        """
        bits = rounding.ANY_PLATFORM if plain.is_cuda else rounding.SUMMED_OTHERWISE
        moved = torch.zeros_like(_with_gaps(plain))
        for attempt in range(_ROUNDING_ATTEMPTS):
            with rounding.CoarseRounding(self.bnn.dtype, bits, attempt):
                coarse = self._alone(weights, x)
            moved = moved.maximum((_with_gaps(coarse) - _with_gaps(plain)).abs())
            if self._is_close(found, plain, 2 * moved):
                # A network with state moves on any rerun, and that is no rounding.
                return self._is_close(self._alone(weights, x), plain)
        return False


def _is_stock(bnn: BNN, examples: Examples) -> bool:
    """Whether none of the user's code runs, in the loader, the network or the likelihood."""
    return examples.in_memory and bnn.observer is None and is_stock(bnn.net)


def _copy(weights: Weights) -> dict[str, Tensor]:
    return {name: weight.clone() for name, weight in weights.items()}


def _with_gaps(outputs: Tensor, sign: int = -1) -> Tensor:
    """A row's outputs, and the gaps between neighbours, which an offset common to all hides."""
    flat = outputs.reshape(len(outputs), -1).double()
    return torch.cat([flat, flat[:, 1:] + sign * flat[:, :-1]], 1)


def _variation(values: Tensor) -> Tensor:
    """The spread of each column, from its typical step, which a mask on some rows cannot widen."""
    steps = values.sort(0).values.diff(dim=0)
    if not len(steps):
        return torch.zeros_like(values[0])
    # The median by sorting, as CUDA refuses `nanmedian(dim)` in deterministic mode.
    counts = (steps > 0).sum(0, keepdim=True)
    rising = steps.where(steps > 0, torch.nan).sort(0).values
    typical = rising.gather(0, (counts - 1).clamp_min(0) // 2).nan_to_num(0.0)
    return (typical * counts)[0]


@torch.no_grad()
def outputs_mark(bnn: BNN, x: Tensor) -> list[str]:
    """Two numbers that tell apart networks with equal tensors, and other code or attributes."""
    with evaluating(bnn), seeded(0, "mark"):
        outputs = bnn.run(_copy(next(weight_draws(bnn, 1, 0, "mark"))), bnn.place(x))
        values = outputs.double().nan_to_num(0, 0, 0).flatten().cpu()
        projections = torch.randn(2, len(values)).double() @ values
        return [f"{projection:.4g}" for projection in projections]
