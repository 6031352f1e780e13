"""From an ensemble's reading of an example to its prediction, answer, and set or interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.bundles import described, each
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.predictors.ensemble import Ensemble, Reading

_MOST_SPREAD = 0.25
_BATCH_SIZE = 512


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
            Intervals reach this many standard deviations either way. None gives neither.
        tolerance: How far a predicted number may miss and count as right.
    """

    offsets: tuple[float, ...] = ()
    confidence: float = 0.0
    top_probability: float = 0.0
    limit: float | None = None
    tolerance: float | None = None

    def predictions(self, reading: Reading) -> Tensor:
        if not self.offsets:
            return reading.outputs
        return self._moved(reading).argmax(-1)

    def _moved(self, reading: Reading) -> Tensor:
        return reading.outputs + reading.outputs.new_tensor(self.offsets)

    def chance_right(self, reading: Reading) -> Tensor:
        if self.offsets:
            return reading.outputs.gather(-1, self.predictions(reading)[..., None])[..., 0].exp()
        return torch.erf((self.tolerance or torch.inf) / (2**0.5 * reading.spread))

    def answered(self, reading: Reading) -> Tensor:
        is_sure = self.chance_right(reading) >= self.confidence
        if self.top_probability:
            is_sure &= self._moved(reading).softmax(-1).amax(-1) >= self.top_probability
        if self.offsets:
            is_sure &= reading.spread <= _MOST_SPREAD
        return is_sure.reshape(is_sure.shape[0], -1).all(1) & ~(reading.novelty > 1)

    def least_limits(self, reading: Reading, y: Tensor) -> Tensor:
        """For each example, the least `limit` that covers its target, whatever the offsets."""
        if not self.offsets:
            return (y - reading.outputs).abs() / reading.spread
        scores = _class_scores(reading).gather(1, y.clamp_min(0)[:, None])[:, 0]
        return scores.where(y >= 0, torch.inf)  # No set holds a class that has no output.

    def sets(self, reading: Reading) -> Tensor:
        assert self.limit is not None
        return (_class_scores(reading) <= self.limit).scatter(
            1, self.predictions(reading)[:, None], True
        )

    def half_widths(self, reading: Reading) -> Tensor:
        # A row's prediction differs in its last digits from one batch to another.
        assert self.limit is not None
        return self.limit * reading.spread + 1e-6 * reading.outputs.abs()

    def table(self, reading: Reading, classes: Sequence[Any] = ()) -> pd.DataFrame:
        predictions = self.predictions(reading).numpy()
        names = np.array(classes, dtype=object) if classes else np.arange(len(self.offsets))
        columns: dict[str, Any] = {
            "prediction": names[predictions] if self.offsets else predictions,
            "answered": self.answered(reading).numpy(),
        }
        if self.limit is not None and self.offsets:
            columns["set"] = [(*names[row].tolist(),) for row in self.sets(reading).numpy()]
        elif self.limit is not None:
            half = self.half_widths(reading).numpy()
            columns |= {"low": predictions - half, "high": predictions + half}
        if self.offsets:
            columns["confidence"] = self.chance_right(reading).numpy()
        columns["novelty"] = reading.novelty.numpy()
        return pd.DataFrame(
            {n: [*c] if getattr(c, "ndim", 1) > 1 else c for n, c in columns.items()}
        )


def _class_scores(reading: Reading) -> Tensor:
    return (-reading.outputs).scatter(1, reading.outputs.argmax(1, keepdim=True), 0.0)


@in_full_precision()
@torch.no_grad()
def read_all(network: Ensemble, x: Any) -> Reading:
    """`x` is a tensor, an array, a `Dataset` or a `DataLoader`."""
    like, parts = next(network.members.parameters()), []

    def placed(part: Tensor) -> Tensor:
        is_real = part.is_floating_point() or network.takes_reals
        return part.to(like.device, like.dtype if is_real else None)

    with evaluating(network), seeded(0, "decide"):
        for batch in (each(given, placed) for given in network.takes.batches(x, _BATCH_SIZE)):
            try:
                parts.append(network.read(batch, network.predictions(batch)))
            except (RuntimeError, IndexError, TypeError) as error:
                raise DataError(
                    f"the certified model cannot take inputs of {described(batch)}: {error}"
                ) from error
    reading = Reading.joined(parts)
    if not reading.outputs.isfinite().all():
        raise DataError("the network's outputs are not finite: look for huge values in the inputs")
    return reading
