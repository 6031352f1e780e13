"""Score the counted rows, and refuse a function whose answer depends on its batch-mates."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress

import torch
from torch import Tensor

from pyro_pacbnn._processes import Team
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.base import Predictor, Scores

_FEWEST_BATCHES = 4
_LARGEST_BATCH = 1024
_ROWS_FOR_EACH_TIP = 1000
_ROWS_FOR_EACH_ALONE = 4
_OF_THE_VARIATION = 1e-3
_NEXT_TO_ZERO = 1e-3
_ROUNDING_ATTEMPTS = 6

_DEPENDS_ON_BATCH = (
    "the model's output for an example depends on its batch-mates, or on earlier calls, so it is "
    "not one predictor. Scale, rank and attend within each example, or by values that were fixed "
    "in training; and let a loader's collate_fn keep the order, with a mask on any padding"
)
_NOT_REPEATABLE = (
    "the model gives the same examples other outputs the second time, so it is not one predictor: "
    "it draws noise of its own, or depends on earlier calls"
)


def scored_rows(
    predictor: Predictor,
    split: Split,
    team: Team,
    rounding: AbstractContextManager[object] | None = None,
) -> ScoredRows:
    """The predictor's scores on the counted rows. Under `rounding` it is not tried otherwise."""

    quickly = predictor.for_counting()

    def score(x: object) -> Scores:
        if rounding is None:
            return quickly(x)
        with rounding:
            return predictor(x)

    parts, targets = zip(*split.score(score, predictor.batch_size, team), strict=True)
    scores = Scores.joined(parts)
    y = predictor.likelihood.targets(scores.outputs, torch.cat(targets))
    if rounding is None:
        team.gathered(lambda: require_row_by_row(predictor, split.counted, scores))
    if split.is_declined is not None:
        scores = scores.declining(split.is_declined[split.counted_rows])
    return ScoredRows(scores, y, split.counted_rows)


def require_row_by_row(predictor: Predictor, examples: Examples, scores: Scores) -> None:
    """Score some of the examples again, alone and in other company, and compare with `scores`."""
    values = _comparable(predictor, scores)
    variation = _variation(values)
    choices = _choices(predictor, scores)
    tried = 0
    tipped = 0
    for rows in _other_batches(predictor, values):
        fed, again = _scored_again(predictor, examples, rows, scores)
        found = _comparable(predictor, again)[: len(rows)]
        allowed = _allowed(predictor, values[rows], variation)
        excess = (found - values[rows]).abs() - allowed
        if (excess > 0).any():
            batch = examples.subset(fed)
            repeated = _comparable(predictor, predictor(_inputs(batch)))[: len(rows)]
            if ((repeated - found).abs() > allowed).any():
                raise CertificateError(_NOT_REPEATABLE)
            if not _is_rounding(predictor, batch, found, excess):
                raise CertificateError(_DEPENDS_ON_BATCH)
        # Scores that barely move may still change every prediction.
        is_changed = _choices(predictor, again)[: len(rows)] != choices[rows]
        tipped += int((is_changed.any(1) & (excess <= 0).all(1)).sum())
        tried += len(rows)
    # Rounding may tip a prediction that lies on the border, but not many.
    if tipped > 1 + tried // _ROWS_FOR_EACH_TIP:
        raise CertificateError(_DEPENDS_ON_BATCH)


def _other_batches(predictor: Predictor, values: Tensor) -> Iterator[Tensor]:
    """Single rows from all over the data, and batches of rows that are unusually alike."""
    size = len(values)
    by_value = values[:, -1].argsort()
    alone = _evenly_spaced(size, predictor.rows_tried_alone)
    yield from torch.cat([alone, by_value[:1], by_value[-1:]]).unique().split(1)
    count = max(predictor.rows_regrouped, _ROWS_FOR_EACH_ALONE * predictor.rows_tried_alone)
    regrouped = by_value[_evenly_spaced(size, count)]
    # In reverse, so that rows with equal scores change their places too.
    yield from regrouped.flip(0).chunk(
        max(_FEWEST_BATCHES, math.ceil(len(regrouped) / _LARGEST_BATCH))
    )


def _evenly_spaced(size: int, count: int) -> Tensor:
    return torch.linspace(0, size - 1, min(size, count), dtype=torch.float64).round().long()


def _scored_again(
    predictor: Predictor, examples: Examples, rows: Tensor, scores: Scores
) -> tuple[Tensor, Scores]:
    """The rows as they were fed, and their scores.

    A lone row goes twice only if it fails alone, as when a `squeeze()` takes its batch axis.
    """
    failure = None
    for fed in (rows, rows.repeat(2)) if len(rows) == 1 else (rows,):
        try:
            again = predictor(_inputs(examples.subset(fed)))
        except Exception as error:  # The user's code, which took these rows in other company.
            failure = error
            continue
        if again.outputs.shape == scores.outputs[fed].shape:
            return fed, again
    cause = "" if failure is None else f". In another batch it fails: {failure}"
    raise CertificateError(_DEPENDS_ON_BATCH + cause) from failure


def _inputs(batch: Examples) -> object:
    """A new copy for each call, since a model may work in place."""
    return batch.take(slice(None))[0]


def _comparable(predictor: Predictor, scores: Scores) -> Tensor:
    """A row of outputs an example. A probability next to 0 may have no digits left to compare."""
    outputs = scores.outputs.reshape(len(scores.outputs), -1)
    if predictor.likelihood.task == "regression":
        return outputs
    return (outputs.exp() + _NEXT_TO_ZERO).log() - 1  # Far from 0, where rounding is not relative.


def _choices(predictor: Predictor, scores: Scores) -> Tensor:
    """A row of predicted classes an example. A regression has none."""
    if predictor.likelihood.task == "regression":
        return torch.zeros(len(scores.outputs), 0)
    choices = scores.outputs.argmax(-1) if scores.choice is None else scores.choice
    return choices.reshape(len(choices), -1)


def _variation(values: Tensor) -> Tensor:
    """The spread of each column, which a few outliers cannot widen unless all others are equal."""
    ordered = values[:: 1 + len(values) // 4096].sort(0).values
    spread = ordered[len(ordered) * 9 // 10] - ordered[len(ordered) // 10]
    mean_deviation = (ordered - ordered[len(ordered) // 2]).abs().mean(0)
    return spread.where(spread > 0, mean_deviation)


def _allowed(predictor: Predictor, values: Tensor, variation: Tensor) -> Tensor:
    last_digits = 16 * torch.finfo(predictor.dtype).eps * (values.abs() + variation)
    leeway = 0.0 if predictor.likelihood.task == "regression" else predictor.leeway
    return _OF_THE_VARIATION * variation + last_digits + leeway


def _is_rounding(predictor: Predictor, batch: Examples, found: Tensor, excess: Tensor) -> bool:
    """Large inputs that cancel can leave more rounding than variation in an output."""
    moved = torch.zeros_like(found)
    for attempt in range(_ROUNDING_ATTEMPTS):
        with suppress(Exception):  # A model that looks its inputs up takes no others.
            coarse = predictor.with_other_rounding(_inputs(batch), attempt)
            moved = moved.maximum((_comparable(predictor, coarse)[: len(found)] - found).abs())
        if (excess <= 2 * moved).all():
            return True
    return False
