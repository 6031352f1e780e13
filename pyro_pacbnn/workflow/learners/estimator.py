"""Any scikit-learn estimator as a learner."""

from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any

from sklearn import get_config
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from torch import Tensor

from pyro_pacbnn.certificates.holdout.foreign_models import estimator_predictor
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.split import TrainingPart
from pyro_pacbnn.errors import UsageError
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
        fitted.fit(x, y, **_weighing(fitted, train.examples.row_weights))
        predictor = estimator_predictor(fitted, column_names(x))
        predictor.columns_with_gaps = with_gaps
        return predictor


def _weighing(estimator: BaseEstimator, weights: Tensor | None) -> dict[str, Any]:
    """The keyword by which its `fit` takes the weights. In a `Pipeline` the last step does."""
    if weights is None:
        return {}
    steps = []
    while not get_config()["enable_metadata_routing"]:
        if isinstance(estimator, Pipeline):
            name, estimator = estimator.steps[-1]
            steps.append(name)
        elif hasattr(estimator, "param_grid") or hasattr(estimator, "param_distributions"):
            estimator = estimator.estimator  # A search hands its keywords on unchanged.
        else:
            break
    parameters = signature(estimator.fit).parameters.values()
    if not any(p.name == "sample_weight" or p.kind is Parameter.VAR_KEYWORD for p in parameters):
        raise UsageError(f"{type(estimator).__name__} takes no weights: leave them out")
    return {"__".join([*steps, "sample_weight"]): weights.numpy()}
