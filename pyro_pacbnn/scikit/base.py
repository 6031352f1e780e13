"""What all the certified estimators share: they predict by their certificate's own function."""

from abc import ABC, abstractmethod
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims import Cost
from pyro_pacbnn.certificates.request import as_claims
from pyro_pacbnn.certificates.row_structure import RowStructure
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.subjects import require_aligned, subjects_column
from pyro_pacbnn.data.user_rows import as_targets
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.predictors.base import Scores
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.scikit.arguments import Arguments
from pyro_pacbnn.scikit.pipelines import refuse_supervised_steps_before
from pyro_pacbnn.scikit.sources import in_stated_unit, refuse_totals
from pyro_pacbnn.scikit.weights import UNWEIGHTED, Weights
from pyro_pacbnn.vocabulary import speaking

FEWEST_ROWS = 4

_NOTHING_FITTED = (
    "Nothing else was fitted or chosen on these rows. An earlier step of a Pipeline that learns "
    "from them, such as a scaler or a feature selector, breaks this. So does a search over the "
    "estimator's arguments, unless `choices` is the size of its grid."
)


class CertifiedEstimator(BaseEstimator, ABC):
    """It trains on one part of the rows, and certifies on the other."""

    claims: Any
    group: str | None
    time: str | None
    distinct: bool
    independent: bool
    random_state: Any
    certificate_: Certificate

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "certificate_")

    def fit(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Self:
        """Train on one part of the rows, and certify on the other.

        Args:
            X: The inputs, as the estimator takes them.
            y: The target of each row.
            groups: The subject of each row, or the column that has it, in place of `group`.
            sample_weight: How much each row weighs in training. No bound is weighted.
        """
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)  # A failed fit must not leave an earlier certificate in place.
        refuse_supervised_steps_before(self)
        if y is None:
            raise DataError("fit requires y to be passed, but the target y is None")
        groups = self.group if groups is None else groups
        groups = subjects_column(groups, X) or groups  # So that it is no input.
        for name in ("group", "time"):
            if not isinstance(getattr(self, name), str | None):
                raise DataError(
                    f"{name} takes the name of a column of X, so that it still fits when a search "
                    "passes only some of the rows. Put its values into a DataFrame with the inputs."
                )
        rows = RowStructure(
            groups=groups, time=self.time, distinct=self.distinct, independent=self.independent
        )
        weights = Weights(sample_weight, getattr(self, "class_weight", None))
        with speaking(Arguments()):
            y, unit_note = self._in_stated_unit(y)
            refuse_totals(X, y)
            certificate = self._certified(X, y, rows, weights)
        certificate = replace(certificate, note=f"{certificate.note} {unit_note}".strip())
        assumptions = (*certificate.assumptions, _NOTHING_FITTED)
        if weights.are_given:
            assumptions += (UNWEIGHTED,)
        self.certificate_ = replace(certificate, assumptions=assumptions)
        return self

    def decide(self, X: Any) -> pd.DataFrame:
        """`certificate_.decide`, with all the columns that `pacbnn predict` writes."""
        with speaking(Arguments()):
            return self._function()(X, details=True)

    @abstractmethod
    def _certified(self, X: Any, y: Any, rows: RowStructure, weights: Weights) -> Certificate:
        """Train and certify, and set the other fitted attributes."""

    @abstractmethod
    def _checked_targets(self, y: np.ndarray) -> np.ndarray: ...

    def _targets(self, y: Any, X: Any) -> np.ndarray:
        if isinstance(y, pd.DataFrame):  # `column_or_1d` drops the index.
            require_aligned(y.index.to_series(), (X, None), "y")
        if not isinstance(y, pd.Series):
            y = column_or_1d(y, warn=True)
        return self._checked_targets(as_targets(y, X))

    def _in_stated_unit(self, y: Any) -> tuple[Any, str]:
        """The targets, and what the certificate must say of their unit."""
        return y, ""

    def _function(self) -> DeployedFunction:
        check_is_fitted(self)
        assert self.certificate_.function is not None
        return self.certificate_.function

    def _scores(self, X: Any) -> Scores:
        with speaking(Arguments()):
            return self._function().predictor(X)

    def _listed_claims(self) -> list[Any]:
        """Texts and objects. A matrix of costs that names no classes is about `classes_`."""
        claims = self.claims if isinstance(self.claims, list | tuple) else [self.claims]
        listed: list[Any] = []
        for claim in () if self.claims is None else claims:
            if isinstance(claim, Cost) and hasattr(self, "classes_"):
                claim = claim.with_labels(self.classes_.tolist())
            listed += [claim] if isinstance(claim, str) else as_claims([claim])
        return listed

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31))

    def _remember_columns(self, X: Any) -> None:
        if len(getattr(X, "shape", ())) > 1:
            self.n_features_in_ = X.shape[1]
        if names := column_names(X):
            self.feature_names_in_ = np.array(names, dtype=object)


class Classifying(ClassifierMixin, CertifiedEstimator):
    """The methods of a certified classifier."""

    classes_: np.ndarray

    def predict(self, X: Any) -> np.ndarray:
        """The certified prediction. Where a target moved a threshold, not the likeliest class."""
        indices = self._function().rule.predictions(self._scores(X)).numpy()
        return self.classes_[self._places()[indices]]

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`. One that the training part lacks has probability 0."""
        known = self._scores(X).outputs.exp().numpy()
        probabilities = np.zeros((len(known), len(self.classes_)))
        probabilities[:, self._places()] = known
        return probabilities

    def _places(self) -> np.ndarray:
        """Where each class of the certified function is in `classes_`."""
        labels = self.classes_.tolist()
        return np.array([labels.index(label) for label in self._function().classes])

    def _checked_targets(self, y: np.ndarray) -> np.ndarray:
        if y.dtype == object:
            y = np.asarray(pd.Series(y).infer_objects())
        if y.dtype != object:
            check_classification_targets(y)
        classes = pd.factorize(y, sort=True)[1].astype(y.dtype)
        texts = [str(label) for label in classes.tolist()]
        if len(set(texts)) < len(texts):
            raise DataError("y has a label both as a number and as text. Give them one type.")
        if len(classes) == 1:
            raise DataError(f"y has only one class, {texts[0]!r}: there is nothing to learn.")
        self.classes_ = classes
        return y


class Regressing(RegressorMixin, CertifiedEstimator):
    """The methods of a certified regressor."""

    def predict(self, X: Any) -> Any:
        """The certified prediction."""
        return self._function().rule.predictions(self._scores(X)).numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R squared, with durations and dates in the unit of `predict`."""
        return super().score(X, self._in_stated_unit(y)[0], sample_weight)

    def _in_stated_unit(self, y: Any) -> tuple[Any, str]:
        return in_stated_unit(y, getattr(self, "date_order", None))

    def _checked_targets(self, y: np.ndarray) -> np.ndarray:
        return check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
