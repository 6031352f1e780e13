"""Learners: each turns the first part of the rows into one fixed function."""

from typing import Protocol

from pyro_pacbnn.data.split import TrainingPart
from pyro_pacbnn.predictors.base import Predictor


class Learner(Protocol):
    """It gets the first part alone, so nothing that it does can see the counted rows."""

    def fit(self, train: TrainingPart) -> Predictor: ...
