"""From a fitted estimator or a function, and its data, to a `Predictor` and a `Split`."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.exceptions import NotFittedError

from pyro_pacbnn.certificates.claims import AUC, F1, Cost, Precision, Recall
from pyro_pacbnn.certificates.holdout.measuring import rule_of_a_quantity
from pyro_pacbnn.certificates.holdout.proof import HoldOut
from pyro_pacbnn.certificates.proof import Terms
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.data.frames import column_names, frame_of
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.data.subjects import subjects_of
from pyro_pacbnn.data.user_rows import (
    as_indexable,
    as_targets,
    take_rows,
    user_examples,
    with_targets,
)
from pyro_pacbnn.errors import CertificateError, DataError, UnusableDataError
from pyro_pacbnn.predictors.foreign import (
    EstimatorPredictor,
    ForeignPredictor,
    FunctionPredictor,
    are_labels,
    as_array,
    class_indices,
    function_of,
)
from pyro_pacbnn.predictors.training_size import training_sizes
from pyro_pacbnn.wording import listed

_ROWS_TRIED = 8
_ROWS_PINNED = 32
_MOVED = (
    "The claims have moved the thresholds. The bounds are about the predictions with these "
    "thresholds, as `decide` gives them, and do not hold for the model's own."
)


def split_of_user_rows(data: Any, groups: Any, seed: int) -> Split:
    """All of a pair (inputs, targets) as held rows. The inputs stay what they are."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise UnusableDataError(
            f"for a model that is no network, data must be a pair (X, y), not {type(data).__name__}"
        )
    if isinstance(groups, str):
        raise UnusableDataError(f"groups lists each row's subject: pass X[{groups!r}] itself")
    try:
        x = as_indexable(data[0])
        y = as_targets(data[1], x)
        subjects = subjects_of(groups, data, len(y))
    except DataError as error:
        raise UnusableDataError(*error.args) from error
    examples = user_examples(x, y)
    details = {"subjects": subjects, "seed": seed, "columns": frame_of(data), "labels": y}
    return Split.undivided(examples, given=(x, data[1]), **details)


def foreign_predictor(model: Any, split: Split, request: Request) -> ForeignPredictor:
    """A fitted estimator or a function, with its task and classes told from it or from the data."""
    x, y = _pair(split)
    if _is_estimator(model):
        return estimator_predictor(model, column_names(x), request.classes)
    if not callable(function_of(model)):
        raise CertificateError(
            "the model must be a BNN, an nn.Module, a fitted scikit-learn estimator or a function, "
            f"not {type(model).__name__}"
        )
    if _is_estimator(getattr(model, "__self__", None)):
        model = copy.deepcopy(model)  # A later `fit` of the method's owner must not change it.
    tried = np.arange(min(len(y), _ROWS_TRIED)) if len(y) > 1 else np.zeros(2, dtype=int)
    outputs = function_of(model)(take_rows(x, tried))
    classes = _classes_of_a_function(model, outputs, y, request)
    return FunctionPredictor(model, classes, column_names(x))


def estimator_predictor(
    model: Any, columns: Sequence[str], classes: tuple[Any, ...] = ()
) -> EstimatorPredictor:
    """It keeps a copy, which a later `fit` of the user's own does not change."""
    has_tags = hasattr(model, "__sklearn_tags__")
    is_classifying = is_classifier(model) if has_tags else hasattr(model, "classes_")
    if has_tags and not is_classifying and not is_regressor(model):
        raise CertificateError(f"{type(model).__name__} is neither a classifier nor a regressor")
    own: tuple[Any, ...] = ()
    if is_classifying:
        if not hasattr(model, "classes_"):
            raise NotFittedError(
                f"this {type(model).__name__} is not fitted. Fit it on other rows, or pass it to "
                "CertifiedClassifier, which does that"
            )
        if isinstance(model.classes_, list) and np.ndim(model.classes_[0]):
            raise CertificateError("a classifier with several targets: certify each on its own")
        own = tuple(np.asarray(model.classes_).tolist())
    if classes and classes != own:
        raise CertificateError(f"the model has classes of its own, {listed(own)}: pass none")
    names = getattr(model, "feature_names_in_", None)
    columns = columns if names is None else [str(name) for name in names]
    return EstimatorPredictor(copy.deepcopy(model), own, columns)


def as_certified(model: Any, terms: Terms, proof: HoldOut) -> ForeignPredictor:
    """The user's model again, read as a certificate of it says."""
    predictor: ForeignPredictor
    if _is_estimator(model):
        predictor = estimator_predictor(model, terms.columns)
    elif callable(function_of(model)):
        predictor = FunctionPredictor(model, terms.classes, terms.columns)
    else:
        raise CertificateError(f"a {type(model).__name__} is not the model that was certified")
    predictor.unit = proof.rule.tolerance or 1.0
    predictor.columns_with_gaps = proof.columns_with_gaps
    return predictor


def ready_to_count(
    predictor: ForeignPredictor, split: Split, request: Request
) -> tuple[Request, Split]:
    """Settle the request, and turn the user's targets into the numbers that a loss reads."""
    x, y = _pair(split)
    labels = None
    if predictor.classes:
        labels = _as_labels(y, predictor)
        targets = _class_indices(labels, predictor.classes)
    else:
        targets = _quantities(y)
    examples = with_targets(split.examples, x, torch.from_numpy(targets))
    split = replace(split, examples=examples, labels=labels)
    request, split = request.settled(split, predictor.likelihood.task, measures_novelty=False)
    predictor.unit = rule_of_a_quantity(request.loss).tolerance or 1.0
    return request, split


def pin(predictor: ForeignPredictor, split: Split) -> None:
    """Let a function, of which there is no copy, notice if it changes after its certificate."""
    if isinstance(predictor, FunctionPredictor):
        predictor.pin(split.counted.take(slice(_ROWS_PINNED))[0])


def cautions_on_use(predictor: ForeignPredictor, split: Split, proof: HoldOut) -> list[str]:
    """The slips that are easy to make with a model that the user keeps."""
    cautions = [_MOVED] if proof.rule.is_moved else []
    rows = len(split.examples)
    owner = getattr(predictor.model, "__self__", predictor.model)
    if isinstance(owner, BaseEstimator) and rows in training_sizes(owner):
        cautions.append(
            f"The model was fitted on {rows:,} rows, exactly as many as were passed to certify it. "
            "If they are the same rows, none of these bounds holds."
        )
    return cautions


def _is_estimator(model: Any) -> bool:
    """Another object's `predict` may give anything, so it is read as a function is."""
    has_known_task = hasattr(model, "__sklearn_tags__") or hasattr(model, "classes_")
    return hasattr(model, "predict") and has_known_task


def _pair(split: Split) -> tuple[Any, np.ndarray]:
    assert isinstance(split.given, tuple) and split.labels is not None
    return split.given[0], split.labels


def _classes_of_a_function(
    function: Callable[[Any], Any], outputs: Any, y: np.ndarray, request: Request
) -> tuple[Any, ...]:
    """None for a regression."""
    if request.task == "regression":
        return ()
    owner = getattr(function, "__self__", None)
    own = tuple(np.asarray(getattr(owner, "classes_", ())).tolist())
    if request.classes != own and set(request.classes) == set(own):
        raise CertificateError(f"the model has its classes in the order {listed(own)}: pass none")
    if request.classes or own:
        return request.classes or own
    values = as_array(outputs)
    columns = values[0].size if values.ndim else 1
    if isinstance(outputs, pd.DataFrame) and y.ndim == 1 and columns > 1:
        return tuple(outputs.columns.tolist())
    if y.dtype.kind not in "biuf":
        raise CertificateError(
            "the targets are labels, and a function does not say which classes it knows or in "
            "what order: pass them as classes=[...]"
        )
    if y.ndim == 1 and columns <= 2 and np.isin(y, (0, 1)).all():
        return (False, True) if y.dtype == bool else (0, 1)
    if y.ndim == 1 and columns > 1:
        is_index = np.isin(y, range(columns))
        if not is_index.all():
            raise CertificateError(
                f"the function gives {columns} probabilities, and the label {y[~is_index][0]} is "
                f"none of 0 to {columns - 1}: pass the label of each column as classes=[...]"
            )
        return tuple(range(columns))
    asked = (claim.grouping or claim for claim in request.claims)
    asks_for_classes = any(isinstance(c, Recall | Precision | F1 | AUC | Cost) for c in asked)
    may_be_labels = are_labels(values) or len(np.unique(y)) == 2 or _are_all_among(values, y)
    if request.task or asks_for_classes or (request.loss is None and may_be_labels):
        raise CertificateError(
            "the function gives one value for each example, which may be a class or a quantity. "
            "Pass classes=[...] for the first, or a loss such as losses.Tolerance for the second"
        )
    return ()


def _are_all_among(outputs: np.ndarray, y: np.ndarray) -> bool:
    """Whole numbers that all occur as targets may be labels, although their type is float."""
    return bool((y % 1 == 0).all() and np.isin(outputs, y).all())


def _as_labels(y: np.ndarray, predictor: ForeignPredictor) -> np.ndarray:
    """As for a network, texts in `classes` may name a function's targets 0, 1, 2, ..."""
    classes = predictor.classes
    are_names = isinstance(predictor, FunctionPredictor) and all(
        isinstance(c, str) for c in classes
    )
    if not (are_names and y.dtype.kind in "biuf" and np.isin(y, range(len(classes))).all()):
        return y
    if any(name.isdecimal() and name != str(index) for index, name in enumerate(classes)):
        return y  # The numbers might be these labels just as well.
    return np.array(classes, dtype=object)[y.astype(int)]


def _class_indices(y: np.ndarray, classes: tuple[Any, ...]) -> np.ndarray:
    """Each target's index among the classes, or -1 for another."""
    if y.ndim != 1:
        raise UnusableDataError("a classifier needs one label for each example")
    indices = class_indices(y, classes)
    if (indices >= 0).any():
        return indices
    raise UnusableDataError(
        f"none of the targets is among the model's classes: they are {pd.unique(y).tolist()[:4]}, "
        f"and the classes are {list(classes[:4])}. Give the targets as the model has them"
    )


def _quantities(y: np.ndarray) -> np.ndarray:
    if y.dtype.kind in "mM":
        raise UnusableDataError(
            "the targets are durations or dates, and the model's unit is not known: give them as "
            "numbers in the unit that it predicts, such as y / pandas.Timedelta(days=1)"
        )
    try:
        numbers = y.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise UnusableDataError(f"the targets of a regression must be numbers: {error}") from error
    if not np.isfinite(numbers).all():
        raise UnusableDataError("the targets hold infinite values: remove those rows")
    return numbers
