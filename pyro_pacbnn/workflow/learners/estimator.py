"""Any scikit-learn estimator as a learner."""

from dataclasses import dataclass

from sklearn.base import BaseEstimator, clone

from pyro_pacbnn.certificates.holdout.foreign_models import estimator_predictor
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.split import TrainingPart
from pyro_pacbnn.predictors.foreign import EstimatorPredictor


@dataclass(frozen=True)
class EstimatorLearner:
    """It fits a clone, so a selector, a resampler or a search inside it sees no counted row."""

    estimator: BaseEstimator

    def fit(self, train: TrainingPart) -> EstimatorPredictor:
        x, y = train.examples.take(slice(None))
        fitted = clone(self.estimator)
        fitted.fit(x, y)
        return estimator_predictor(fitted, column_names(x))
