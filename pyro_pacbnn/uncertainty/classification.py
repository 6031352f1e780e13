"""What a classifier predicts: one distribution over the classes for each draw of its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pyro_pacbnn.uncertainty import display
from pyro_pacbnn.uncertainty.arrays import as_array, as_labels

__all__ = ["ClassificationPrediction"]


@dataclass(frozen=True, eq=False, repr=False)
class ClassificationPrediction:
    """Class probabilities for N examples under S draws, and what follows from them.

    With several yes-or-no labels, read [N, labels] for [N] throughout, and k = 2.

    Attributes:
        draw_log_probs: log p(class | x, w_s), [S, N, k].
    """

    draw_log_probs: Tensor

    def __len__(self) -> int:
        return self.draw_log_probs.shape[1]

    @property
    def draws(self) -> int:
        """The number of draws, S."""
        return len(self.draw_log_probs)

    @cached_property
    def draw_probs(self) -> Tensor:
        """p(class | x, w_s), [S, N, k]."""
        return self.draw_log_probs.exp()

    @cached_property
    def probs(self) -> Tensor:
        """The model average: the mean of the draws' probabilities, not of their logs. [N, k]."""
        return self.draw_probs.mean(0)

    @property
    def labels(self) -> Tensor:
        """The most probable class under the model average, [N]."""
        return self.probs.argmax(-1)

    @property
    def vote(self) -> Tensor:
        """The class that most draws rank first, [N]. A tie goes to the first class."""
        choices = self.draw_log_probs.argmax(-1).movedim(0, -1)
        tally = torch.zeros_like(self.probs, dtype=torch.long)
        return tally.scatter_add_(-1, choices, torch.ones_like(choices)).argmax(-1)

    @property
    def confidence(self) -> Tensor:
        """The probability of `labels`, [N]."""
        return self.probs.amax(-1)

    @cached_property
    def entropy(self) -> Tensor:
        """All the uncertainty: -sum_c p_c log p_c of the model average, in nats. [N]."""
        return torch.special.entr(self.probs).sum(-1)

    @cached_property
    def mutual_information(self) -> Tensor:
        """The uncertainty about the weights: `entropy` less the draws' mean entropy. [N]."""
        # A difference of near equals, so in float64; a draw at a time, to need no large copy.
        total = torch.zeros_like(self.probs, dtype=torch.float64)
        within = torch.zeros_like(total)
        for probs in self.draw_probs:
            total += probs
            within += torch.special.entr(probs.double())
        difference = (torch.special.entr(total / self.draws) - within / self.draws).sum(-1)
        return difference.clamp_min(0).to(self.probs.dtype)

    @cached_property
    def median_confidence(self) -> Tensor:
        """The largest, over the classes, of a class's median probability over the draws. [N]."""
        # Not torch's median, which takes the lower of two middle values.
        return torch.from_numpy(np.median(as_array(self.draw_probs), axis=0).max(-1))

    def abstain(self, threshold: float) -> Tensor:
        """Mark with True the examples to answer with "I don't know", [N].

        Those are the ones where no class has a median probability, over the draws, of at least
        `threshold`.
        """
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold is a probability, from 0 to 1, not {threshold!r}")
        return self.median_confidence < threshold

    def log_likelihood(self, y: ArrayLike) -> Tensor:
        """log p(y | x, w_s) in float64, [S, N]. Several labels of one example are summed."""
        draws, *shape, classes = self.draw_log_probs.shape
        labels = torch.from_numpy(as_labels(y, tuple(shape), classes)).unsqueeze(-1)
        rows = []
        for log_probs in self.draw_log_probs:
            log_probs = log_probs.double()
            own = log_probs.gather(-1, labels).squeeze(-1)
            # In float32 a confident log p rounds to 0. The other classes still hold its digits.
            others = log_probs.exp().scatter(-1, labels, 0.0).sum(-1)
            rows.append(torch.where(others < 0.5, torch.log1p(-others), own))
        return torch.stack(rows).reshape(draws, len(self), -1).sum(-1)

    def to_frame(self, class_names: Sequence[str] | None = None) -> pd.DataFrame:
        """A row an example: `label`, `confidence`, `entropy` and `mutual_information`."""
        frame = display.example_frame(
            {
                "label": self.labels,
                "confidence": self.confidence,
                "entropy": self.entropy,
                "mutual_information": self.mutual_information,
            }
        )
        if class_names is not None:
            names = class_labels(class_names, self.probs.shape[-1])
            frame["label"] = [names[label] for label in frame["label"]]
        return frame

    def _heading(self) -> str:
        classes = self.probs.shape[-1]
        return f"Prediction of {classes} classes for {len(self):,} examples, {self.draws:,} draws"

    def __repr__(self) -> str:
        return display.as_text(self._heading(), self.to_frame())

    def _repr_html_(self) -> str:
        return display.as_html(self._heading(), self.to_frame())


def default_threshold(classes: int) -> float:
    """A threshold for `abstain`. Of two classes one median always reaches 0.5, so it is higher."""
    return 0.75 if classes == 2 else 0.5


def class_labels(class_names: Sequence[str] | None, classes: int) -> list[str]:
    """A name for each class: the given one, or its number."""
    if class_names is None:
        return [str(label) for label in range(classes)]
    if len(class_names) != classes:
        raise ValueError(f"there are {len(class_names)} class_names for {classes} classes")
    return [str(name) for name in class_names]
