"""Score the counted rows, and refuse a function whose answer depends on its batch-mates."""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from pyro_pacbnn._processes import Team
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.base import Predictor, Scores
from pyro_pacbnn.sampling.rounding import ANY_PLATFORM, SUMMED_OTHERWISE, CoarseRounding

_REGROUPED_BATCHES = 4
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

    def score(x: object) -> Scores:
        if rounding is None:
            return predictor(x)
        with rounding:
            return predictor(x)

    parts, targets = zip(*split.score(score, predictor.batch_size, team), strict=True)
    scores = Scores.joined(parts)
    y = predictor.likelihood.targets(scores.outputs, torch.cat(targets))
    if rounding is None:
        team.gathered(lambda: require_row_by_row(predictor, split.counted, scores))
    return ScoredRows(scores, y)


def require_row_by_row(predictor: Predictor, examples: Examples, scores: Scores) -> None:
    """Score some of the examples again, alone and in other company, and compare with `scores`."""
    values = _comparable(predictor, scores)
    variation = _variation(values)
    changed_choices = 0
    for rows in _other_batches(values, predictor.rows_tried_alone):
        x = _inputs(examples, rows)
        again = predictor(x)
        found = _comparable(predictor, again)[: len(rows)]
        allowed = _allowed(values[rows], variation, predictor.dtype)
        if found.shape != values[rows].shape:
            raise CertificateError(_DEPENDS_ON_BATCH)
        if not ((found - values[rows]).abs() <= allowed).all():
            if not (
                (_comparable(predictor, predictor(x))[: len(rows)] - found).abs() <= allowed
            ).all():
                raise CertificateError(_NOT_REPEATABLE)
            if not _is_rounding(predictor, x, found, (found - values[rows]).abs() - allowed):
                raise CertificateError(_DEPENDS_ON_BATCH)
        changed_choices += int((_choices(again)[: len(rows)] != _choices(scores)[rows]).sum())
    # Rounding may tip a prediction that lies on the border, but not many.
    if scores.choice is not None and changed_choices > 1:
        raise CertificateError(_DEPENDS_ON_BATCH)


def _other_batches(values: Tensor, alone: int) -> Iterator[Tensor]:
    """Single rows from all over the data, and batches of rows that are unusually alike."""
    size = len(values)
    by_value = values[:, -1].argsort()
    spread = torch.linspace(0, size - 1, min(size, alone)).long()
    yield from torch.cat([spread, by_value[:1], by_value[-1:]]).unique().split(1)
    regrouped = torch.linspace(0, size - 1, min(size, _ROWS_FOR_EACH_ALONE * max(alone, 16))).long()
    yield from by_value[regrouped].chunk(_REGROUPED_BATCHES)


def _inputs(examples: Examples, rows: Tensor) -> object:
    """A lone row goes twice, as a `squeeze()` inside a model would take its batch axis."""
    return examples.take(rows.repeat(2) if len(rows) == 1 else rows)[0]


def _comparable(predictor: Predictor, scores: Scores) -> Tensor:
    """A row of outputs an example. A probability next to 0 may have no digits left to compare."""
    outputs = scores.outputs.reshape(len(scores.outputs), -1)
    if predictor.likelihood.task == "regression":
        return outputs
    return (outputs.exp() + _NEXT_TO_ZERO).log() - 1  # Far from 0, where rounding is not relative.


def _choices(scores: Scores) -> Tensor:
    return torch.zeros(len(scores.outputs)) if scores.choice is None else scores.choice


def _variation(values: Tensor) -> Tensor:
    """The spread of each column, which a few outliers cannot widen."""
    ordered = values[:: 1 + len(values) // 4096].sort(0).values
    return ordered[len(ordered) * 9 // 10] - ordered[len(ordered) // 10]


def _allowed(values: Tensor, variation: Tensor, dtype: torch.dtype) -> Tensor:
    last_digits = 16 * torch.finfo(dtype).eps * (values.abs() + variation)
    return _OF_THE_VARIATION * variation + last_digits


def _is_rounding(predictor: Predictor, x: object, found: Tensor, excess: Tensor) -> bool:
    """Large inputs that cancel can leave more rounding than variation in an output."""
    bits = SUMMED_OTHERWISE if predictor.device.type == "cpu" else ANY_PLATFORM
    moved = torch.zeros_like(found)
    for attempt in range(_ROUNDING_ATTEMPTS):
        with CoarseRounding(predictor.dtype, bits, attempt):
            coarse = _comparable(predictor, predictor(x))[: len(found)]
        moved = moved.maximum((coarse - found).abs())
        if (excess <= 2 * moved).all():
            return True
    return False
