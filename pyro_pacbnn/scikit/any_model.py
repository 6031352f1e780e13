"""`CertifiedClassifier` and `CertifiedRegressor`: a certificate for any scikit-learn estimator."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import get_tags

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.certify import checked_request
from pyro_pacbnn.certificates.fixed_models import certify_predictor
from pyro_pacbnn.certificates.holdout.foreign_models import ready_to_count, split_of_user_rows
from pyro_pacbnn.certificates.losses import Loss
from pyro_pacbnn.certificates.losses.regression import tolerance_loss
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.certificates.row_structure import RowStructure, as_declared
from pyro_pacbnn.data.related.of_splits import require_unrelated_rows
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.data.subjects import row_labels
from pyro_pacbnn.data.user_rows import as_indexable, count_rows
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.scikit.base import FEWEST_ROWS, CertifiedEstimator, Classifying, Regressing
from pyro_pacbnn.scikit.sources import refuse_the_target, target_name
from pyro_pacbnn.scikit.weights import Weights
from pyro_pacbnn.workflow.claims import for_a_rare_class, grouping_columns, parse_claims
from pyro_pacbnn.workflow.defaults import first_share
from pyro_pacbnn.workflow.learners.estimator import EstimatorLearner


class _AroundAnEstimator(CertifiedEstimator):
    """What the two share."""

    def __init__(
        self,
        estimator: BaseEstimator,
        claims: Any = (),
        *,
        loss: str | Loss | None = None,
        group: str | None = None,
        time: str | None = None,
        distinct: bool = False,
        independent: bool = False,
        delta: float = 0.05,
        choices: int = 1,
        fraction: float | None = None,
        class_weight: Any = None,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.class_weight = class_weight
        self.claims = claims
        self.loss = loss
        self.group = group
        self.time = time
        self.distinct = distinct
        self.independent = independent
        self.delta = delta
        self.choices = choices
        self.fraction = fraction
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.estimator).input_tags
        return tags

    def _certified(self, X: Any, y: Any, rows: RowStructure, weights: Weights) -> Certificate:
        if is_classifier(self.estimator) != is_classifier(self):
            wanted = "classifier" if is_classifier(self) else "regressor"
            raise ValueError(f"{type(self).__name__} needs a {wanted}, not {self.estimator!r}")
        X = as_indexable(X)
        targets = self._targets(y, X)
        refuse_the_target(X, target_name(y), targets)
        split = self._split(X, targets, rows)
        request = self._request(split)
        if not rows.independent:
            require_unrelated_rows(split, "classification" if is_classifier(self) else "regression")

        train = weights.put_on(split, X, targets, np.arange(len(targets))).train
        predictor = EstimatorLearner(self.estimator).fit(train)
        request, split = ready_to_count(predictor, split, request)
        certificate = certify_predictor(predictor, split, request)

        self.estimator_ = copy.deepcopy(predictor.model)  # The user may fit it again.
        self._remember_columns(X)
        return as_declared(certificate, distinct=rows.distinct, independent=rows.independent)

    def _split(self, X: Any, y: np.ndarray, rows: RowStructure) -> Split:
        if count_rows(X) < FEWEST_ROWS:
            raise DataError(f"X has {count_rows(X)} sample(s), and needs {FEWEST_ROWS} or more.")
        inputs, rows = rows.taken_out_of(X)
        split = split_of_user_rows((inputs, y), rows.groups, self._seed())
        if isinstance(X, pd.DataFrame):
            split = replace(split, columns=X)
        share = first_share(len(y)) if self.fraction is None else self.fraction
        if not 0 < share < 1:
            raise ValueError(f"fraction must lie strictly between 0 and 1, not {share}")
        return rows.arranged(split, share)

    def _request(self, split: Split) -> Request:
        """Texts are read as the command reads them, and a rare class gets claims of its own."""
        assert split.labels is not None
        labels = {str(label): label for label in getattr(self, "classes_", np.empty(0)).tolist()}
        asked = self._listed_claims()
        if labels:
            first = pd.Index(labels.values()).get_indexer(split.labels[split.first_rows.numpy()])
            asked += for_a_rare_class(asked, labels, first)
        columns = {name: _column(split, name) for name in grouping_columns(asked)}
        claims = parse_claims(asked, labels, columns)
        return checked_request(self._loss(), claims, (), self.delta, self.choices, split.seed)

    def _loss(self) -> str | Loss | None:
        return self.loss


class CertifiedClassifier(_AroundAnEstimator, Classifying):
    """Any classifier or `Pipeline`, with a certificate of its error and other claims.

    It fits a clone on one part of the rows and counts on the other, so a selector, a resampler or
    a search inside the estimator cannot see the rows that certify it.

    Args:
        estimator: An unfitted classifier. It gets the first part's rows as they were passed.
        claims: Objects from `claims`, with labels as `y` has them, or the command's texts of them.
        loss: As in `certify`. The default is the error.
        group: The column that names each row's subject, if rows share subjects. It is no input.
        time: For a time series, the column with each row's time, which is no input, or
            `"row-order"`. The past then trains the model, and a later period certifies it.
        distinct: Keep one of each set of equal rows.
        independent: Your word that the rows are independent. Without it they are checked for
            repeated subjects, copies and time order, and refused if they show any.
        delta: The total probability that a claim fails.
        choices: The size of the grid that the arguments were picked from with these rows in view.
        fraction: The share of the rows that trains the model: by default half of 200 rows, and up
            to three quarters of 20,000. The rest certify it.
        class_weight: `"balanced"`, or a weight for each label. The estimator gets it as
            `sample_weight`, and no bound is weighted.
        random_state: Seeds the split.

    Attributes:
        certificate_: What is proven about `predict` and `decide`.
        estimator_: A copy of the fitted clone, without the thresholds that a target may have moved.
        classes_: The labels, in the order of `predict_proba`.
    """


class CertifiedRegressor(_AroundAnEstimator, Regressing):
    """Any regressor or `Pipeline`, certified for how often it misses by much.

    The other arguments, and the attributes, are those of `CertifiedClassifier`.

    Args:
        claims: Such as `claims.Coverage(0.9)`, which gives `decide` certified intervals.
        tolerance: A miss by more than this counts as wrong. It is a distance, or a share of the
            true value such as `"10%"`. By default it is half the standard deviation of the first
            part's targets, without their outliers. `loss` certifies another loss in its place.
    """

    def __init__(
        self,
        estimator: BaseEstimator,
        claims: Any = (),
        *,
        tolerance: float | str | None = None,
        loss: Loss | None = None,
        group: str | None = None,
        time: str | None = None,
        distinct: bool = False,
        independent: bool = False,
        delta: float = 0.05,
        choices: int = 1,
        fraction: float | None = None,
        random_state: Any = 0,
    ) -> None:
        super().__init__(
            estimator,
            claims,
            loss=loss,
            group=group,
            time=time,
            distinct=distinct,
            independent=independent,
            delta=delta,
            choices=choices,
            fraction=fraction,
            random_state=random_state,
        )
        self.tolerance = tolerance

    def _loss(self) -> str | Loss | None:
        if self.tolerance is None:
            return self.loss
        if self.loss is not None:
            raise ValueError("give tolerance or loss, not both")
        return tolerance_loss(self.tolerance)


def _column(split: Split, name: str) -> np.ndarray:
    if split.columns is None or name not in split.columns:
        raise DataError(f"X has no column {name!r} to group by.")
    return row_labels(split.columns[name], len(split.columns), name)
