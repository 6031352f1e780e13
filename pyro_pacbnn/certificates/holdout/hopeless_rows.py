"""Cautions on counted rows that the model cannot get right, which explain a weak bound."""

from collections.abc import Iterator

from torch import Tensor

from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.predictors.base import Predictor
from pyro_pacbnn.predictors.rule import Rule

# Fewer than this share explain little.
_MANY = 0.02


def cautions_on_rows(
    predictor: Predictor, rows: ScoredRows, rule: Rule, request: Request
) -> Iterator[str]:
    scores = rows.scores
    y = rows.y

    def of_all(marked: Tensor) -> str:
        return f"{int(marked.sum()):,} of the {len(y):,} counted examples"

    def are_many(marked: Tensor) -> bool:
        return float(marked.double().mean()) > _MANY

    if predictor.classes and (y < 0).any():
        yield f"The model does not know the class of {of_all(y < 0)}. They count as errors."
    if scores.transform.is_nonnegative and are_many(y < 0):
        yield (
            f"The target is negative for {of_all(y < 0)}. It never was in training, so no "
            "prediction or interval goes below 0."
        )
    if not rule.is_relative:
        return
    if are_many(missed_zeros := (y == 0) & (scores.outputs != 0)):
        yield (
            f"The target is 0 and the prediction is not for {of_all(missed_zeros)}. Under a "
            "tolerance in per cent each is a miss, however close. A distance suits such a target "
            "better."
        )
    predicts_zero = (scores.outputs == 0) & (y != 0)
    if request.claims and not scores.knows_its_noise and are_many(predicts_zero):
        yield (
            f"The prediction is 0 and the target is not for {of_all(predicts_zero)}. Under a "
            "tolerance in per cent an interval is in proportion to the prediction, so none can "
            "hold those. A distance suits such a model better."
        )
