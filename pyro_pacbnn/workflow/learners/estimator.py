"""Any scikit-learn estimator as a learner."""

from dataclasses import dataclass

from sklearn.base import BaseEstimator

from pyro_pacbnn.certificates.holdout.foreign_models import estimator_predictor
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.split import TrainingPart
from pyro_pacbnn.predictors.foreign import EstimatorPredictor
from pyro_pacbnn.predictors.gaps import columns_with_gaps
from pyro_pacbnn.workflow.learners.cloning import unfitted_clone


@dataclass(frozen=True)
class EstimatorLearner:
    """It fits a clone, so a selector, a resampler or a search inside it sees no counted row."""

    estimator: BaseEstimator

    def fit(self, train: TrainingPart) -> EstimatorPredictor:
        x, y = train.examples.take(slice(None))
        with_gaps = columns_with_gaps(x)  # Before a model that works in place fills them in.
        fitted = unfitted_clone(self.estimator)
        fitted.fit(x, y)
        predictor = estimator_predictor(fitted, column_names(x))
        predictor.columns_with_gaps = with_gaps
        return predictor
