"""From an example's scores to its prediction, its answer, and its set or interval."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_pacbnn.predictors.base import Scores
from pyro_pacbnn.uncertainty.classification import default_threshold

_LEAST_REGRET = 1e-36


@dataclass(frozen=True)
class Rule:
    """The thresholds of a certified function.

    Attributes:
        offsets: Added to the classes' log-probabilities before the largest is taken. It is empty
            for a regression.
        confidence: An example is answered if it is familiar, the members agree, and its
            prediction is right with at least this probability.
        top_probability: The least probability of the prediction once the offsets are added, which
            keeps answers away from the border between classes.
        limit: Sets hold the classes whose -log p is at most this, the likeliest and the predicted.
            Intervals reach this many spreads either way. None gives neither.
        tolerance: How far a predicted number may miss and count as right.
        clip: The range to which a predicted number is clipped.
        most_spread: The members agree if their standard deviation on the top class's probability
            is at most this.
        costs: `costs[true][predicted]`. With them, minus the logarithm of each prediction's
            expected regret takes the place of its log-probability.
        is_relative: Whether the tolerance is a share of the true value.
    """

    offsets: tuple[float, ...] = ()
    confidence: float = 0.0
    top_probability: float = 0.0
    limit: float | None = None
    tolerance: float | None = None
    clip: tuple[float, float] | None = None
    most_spread: float = 0.25
    costs: tuple[tuple[float, ...], ...] = ()
    is_relative: bool = False

    @classmethod
    def for_classes(cls, count: int) -> "Rule":
        """Predict the likeliest class, and decline a close call."""
        # Just off the round number, which a tie between two classes would hit.
        return cls((0.0,) * count, top_probability=default_threshold(count) + 1e-4)

    @property
    def is_moved(self) -> bool:
        """Whether a target or a matrix of costs has moved the threshold of some class."""
        return any(self.offsets) or bool(self.costs)

    def predictions(self, scores: Scores) -> Tensor:
        """The index of a class, or a number."""
        if scores.choice is not None and not self.is_moved:
            chosen = scores.choice
        elif self.offsets:
            chosen = self._moved(scores).argmax(-1)
        else:
            chosen = scores.outputs
        return chosen if self.clip is None else chosen.clamp(*self.clip)

    def chance_right(self, scores: Scores) -> Tensor:
        """By the model's own probabilities."""
        if self.offsets:
            return scores.outputs.gather(-1, self.predictions(scores)[..., None])[..., 0].exp()
        low, high = self._tolerated(scores.outputs)
        width = 2**0.5 * self._spread(scores).clamp_min(torch.finfo(low.dtype).tiny)
        # Where no target is negative, the chance of one counts toward 0.
        below = torch.erf(scores.steps_to(low) / width).where(low > scores.transform.ends[0], -1.0)
        return (torch.erf(scores.steps_to(high) / width) - below) / 2

    def is_wrong(self, predictions: Tensor, y: Tensor) -> Tensor:
        """Another class, or a number beyond the tolerance. Without one, no number is wrong."""
        if self.offsets:
            return predictions != y
        allowed = (self.tolerance or torch.nan) * (y.abs() if self.is_relative else 1.0)
        return (predictions - y).abs() > allowed

    def answered(self, scores: Scores) -> Tensor:
        """False where the model does not know."""
        is_sure = self.chance_right(scores) >= self.confidence
        if self.top_probability:
            is_sure &= self._moved(scores).softmax(-1).amax(-1) >= self.top_probability
        if self.offsets:
            is_sure &= scores.spread <= self.most_spread
        return is_sure.reshape(is_sure.shape[0], -1).all(1) & ~(scores.novelty > 1)

    def least_limits(self, scores: Scores, y: Tensor) -> Tensor:
        """For each example, the least `limit` that covers its target, whatever the offsets."""
        if not self.offsets:
            lowest, highest = scores.transform.ends
            steps = scores.steps_to(y).abs()
            limits = (steps / self._spread(scores)).where(steps > 0, 0.0)  # The spread may be 0.
            return limits.where((lowest <= y) & (y <= highest), torch.inf)
        limits = _class_limits(scores).gather(1, y.clamp_min(0)[:, None])[:, 0]
        return limits.where(y >= 0, torch.inf)  # No set holds a class that has no output.

    def sets(self, scores: Scores) -> Tensor:
        """For each example and class, whether the example's set holds the class."""
        assert self.limit is not None
        within = _class_limits(scores) <= self.limit
        return within.scatter(1, self.predictions(scores)[:, None], True)

    def intervals(self, scores: Scores) -> tuple[Tensor, Tensor]:
        """The lower and the upper end for each example."""
        assert self.limit is not None
        # A row's prediction differs in its last digits from one batch to another.
        rounding = 1e-6 * scores.transform.applied(scores.outputs).abs()
        return scores.reaching(self.limit * self._spread(scores) + rounding)

    def _spread(self, scores: Scores) -> Tensor:
        """Where the model does not know its noise, a tolerance in per cent says how that grows."""
        if self.is_relative and not scores.knows_its_noise:
            return scores.spread * scores.outputs.abs()
        return scores.spread

    def _tolerated(self, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest target for which each prediction counts as right."""
        tolerance = self.tolerance or torch.inf
        if not self.is_relative:
            return predictions - tolerance, predictions + tolerance
        nearer = predictions / (1 + tolerance)
        further = predictions / (1 - tolerance)
        return nearer.minimum(further), nearer.maximum(further)

    def _moved(self, scores: Scores) -> Tensor:
        merits = scores.outputs
        if self.costs:
            # Beyond the least cost of the true class, so that it has a logarithm.
            costs = merits.new_tensor(self.costs)
            regrets = costs - costs.amin(1, keepdim=True)
            regrets = regrets / regrets.max().clamp_min(_LEAST_REGRET)
            merits = -(merits.exp() @ regrets).clamp_min(_LEAST_REGRET).log()
        return merits + merits.new_tensor(self.offsets)


def _class_limits(scores: Scores) -> Tensor:
    return (-scores.outputs).scatter(1, scores.outputs.argmax(1, keepdim=True), 0.0)
