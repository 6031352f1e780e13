"""The one function that a certificate is about, and that every way of predicting calls."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn.predictors.base import Predictor, Scores
from pyro_pacbnn.predictors.rule import Rule


@dataclass(frozen=True, eq=False)
class DeployedFunction:
    """From the user's inputs to decisions in the user's labels.

    Attributes:
        predictor: The encoder, if there is one, and the model.
        rule: The thresholds.
        classes: The user's label for each class. Without them the labels are 0, 1, 2, ...
    """

    predictor: Predictor
    rule: Rule
    classes: tuple[Any, ...] = ()

    def __call__(self, x: Any, *, details: bool = False) -> pd.DataFrame:
        """A row of decisions for each example, under the index of `x` if it has one."""
        scores = self.predictor(x)
        table = self.decisions(scores)
        if details:
            table = table.join(self.details(scores))
        return table.set_axis(x.index) if isinstance(x, pd.DataFrame | pd.Series) else table

    def outputs(self, scores: Scores) -> dict[str, Tensor]:
        """The certified decisions as tensors, with classes by their index."""
        rule = self.rule
        found = {"prediction": rule.predictions(scores), "answered": rule.answered(scores)}
        if rule.limit is not None and rule.offsets:
            found["set"] = rule.sets(scores)
        elif rule.limit is not None:
            found["low"], found["high"] = rule.intervals(scores)
        if rule.offsets:
            found["confidence"] = rule.chance_right(scores)
        return found | {"novelty": scores.novelty}

    def decisions(self, scores: Scores) -> pd.DataFrame:
        """`outputs` as a table, in the user's labels."""
        columns: dict[str, Any] = {n: t.numpy() for n, t in self.outputs(scores).items()}
        if self.rule.offsets:
            labels = self.labels
            columns["prediction"] = labels[columns["prediction"]]
            if "set" in columns:
                columns["set"] = [tuple(labels[is_held].tolist()) for is_held in columns["set"]]
        return _table(columns)

    def details(self, scores: Scores, level: float = 0.9) -> pd.DataFrame:
        """What describes the decisions and is not certified. `level` is that of an interval."""
        columns: dict[str, Tensor] = {}
        if self.rule.offsets:
            probabilities = scores.outputs.exp()
            columns["entropy"] = torch.special.entr(probabilities).sum(-1)
            if scores.epistemic is not None:
                columns["mutual_information"] = scores.epistemic
            for index, label in enumerate(self.labels):
                columns[f"p({label})"] = probabilities[..., index]
        elif scores.epistemic is not None:
            if scores.choice is not None:  # The prediction is then one draw's.
                columns["mean"] = scores.outputs
            if self.rule.limit is None:
                half_width = NormalDist().inv_cdf((1 + level) / 2) * scores.spread
                columns["low"], columns["high"] = scores.reaching(half_width)
            columns["std"] = scores.std
            columns["epistemic_std"] = scores.epistemic
        return _table({name: values.numpy() for name, values in columns.items()})

    @property
    def labels(self) -> np.ndarray:
        """The label of each class, in the type that they share."""
        if not self.classes:
            return np.arange(len(self.rule.offsets))
        return pd.Series(self.classes).to_numpy()


def _table(columns: dict[str, Any]) -> pd.DataFrame:
    """An example with several targets has an array in each cell."""
    cells = {n: list(c) if getattr(c, "ndim", 1) > 1 else c for n, c in columns.items()}
    return pd.DataFrame(cells)
