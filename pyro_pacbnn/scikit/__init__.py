"""The workflow of `pacbnn run` as scikit-learn estimators."""

from pyro_pacbnn.scikit.estimators import BNNClassifier, BNNRegressor, as_estimator

__all__ = ["BNNClassifier", "BNNRegressor", "as_estimator"]
