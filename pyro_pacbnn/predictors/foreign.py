"""A model that is no network, as a `Predictor`: a fitted scikit-learn estimator, or a function."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.pipeline import Pipeline
from torch import Tensor

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.data.frames import in_order
from pyro_pacbnn.data.user_rows import as_indexable, copy_rows, count_rows, nudged, take_rows
from pyro_pacbnn.errors import CertificateError, DataError, UnusableDataError
from pyro_pacbnn.model.likelihoods import Categorical, Gaussian
from pyro_pacbnn.predictors.base import Predictor, Scores
from pyro_pacbnn.predictors.ensemble import LEAST_LOG_PROBABILITY
from pyro_pacbnn.predictors.gaps import declining_new_gaps
from pyro_pacbnn.predictors.state_digest import state_digest
from pyro_pacbnn.tables.read.typed import array_as_frame

UNKNOWN_LABEL = -1
NEAR_TIE = 1e-6  # Between two log-probabilities.

# These define their prediction as the likeliest class, so asking for it would double the work.
_PREDICT_THE_LIKELIEST = {
    ("sklearn", "HistGradientBoostingClassifier"),
    ("sklearn", "GradientBoostingClassifier"),
    ("sklearn", "RandomForestClassifier"),
    ("sklearn", "ExtraTreesClassifier"),
    ("xgboost", "XGBClassifier"),
    ("lightgbm", "LGBMClassifier"),
}
_SAME_OUTPUTS = 1e-4
_HAS_CHANGED = (
    "the function no longer gives the outputs that were certified: something that it reads has "
    "been fitted again or changed. Certify it anew"
)
_NO_PROBABILITIES = (
    "The model gives no probabilities, so `confidence` at best ranks its predictions, and is not "
    "the chance that one is right. The bounds do not rest on it."
)


class ForeignPredictor(Predictor):
    """It gets its inputs as the user gives them, and is never stored.

    Args:
        model: The user's model.
        classes: The label of each class, or none for a regression.
        columns: The names of its inputs, if it was certified on a DataFrame.
        unit: For a regression, a length in the targets' units in which intervals are measured.
    """

    batch_size = 8192
    rows_tried_alone = 8
    rows_regrouped = 8192
    leeway = 1e-4
    has_exact_digest = False
    assumptions = ("The model is the same function whenever it is called.",)

    def __init__(
        self, model: Any, classes: Sequence[Any], columns: Sequence[str] = (), unit: float = 1.0
    ) -> None:
        if len(classes) == 1:
            raise CertificateError(
                f"the model knows only the class {classes[0]!r}: fit it on rows of each class"
            )
        self.model = model
        self.classes = tuple(classes)
        self.columns = tuple(columns)
        self.unit = unit
        self.likelihood = Categorical(unknown_label=UNKNOWN_LABEL) if classes else Gaussian()

    @in_full_precision()
    @torch.no_grad()
    def __call__(self, x: Any) -> Scores:
        x = self._in_order(x)
        positions = np.arange(count_rows(x))
        if not len(positions):
            raise DataError("the inputs hold no examples")
        # No batch is larger than those that were certified.
        batches = np.split(positions, range(self.batch_size, len(positions), self.batch_size))
        scores = Scores.joined([self._of_rows(x, rows) for rows in batches])
        return declining_new_gaps(scores, x, self.columns_with_gaps)

    def with_other_rounding(self, x: Any, attempt: int) -> Scores:
        """Only torch's own products can be rounded otherwise, so the inputs move too."""
        return super().with_other_rounding(nudged(x, attempt), attempt)

    @cached_property
    def digest(self) -> str:
        return state_digest(self.model)

    @abstractmethod
    def _run(self, x: Any, rows: int) -> tuple[Tensor, Tensor | None]:
        """`Scores.outputs` and `Scores.choice`."""

    def _in_order(self, x: Any) -> Any:
        return as_in_training(x, self.columns)

    def _of_rows(self, x: Any, rows: np.ndarray) -> Scores:
        if len(rows) > 1:
            return self._of_batch(take_rows(x, rows))
        with suppress(Exception):  # A `squeeze()` inside the model takes a lone row's batch axis.
            return self._of_batch(take_rows(x, rows))
        return self._of_batch(take_rows(x, rows.repeat(2))).of_rows(torch.arange(1))

    def _of_batch(self, x: Any) -> Scores:
        rows = count_rows(x)
        outputs, choice = self._run(x, rows)
        if not outputs.isfinite().all():
            raise UnusableDataError("the model gave an output that is not a finite number")
        novelty = outputs.new_full([rows], torch.nan)
        spread = outputs.new_zeros(rows) if self.classes else torch.full_like(outputs, self.unit)
        return Scores(outputs, spread, novelty, choice=choice, knows_its_noise=False)

    def _from_probabilities(self, given: Any, rows: int) -> Tensor:
        values = _numbers(given, rows)
        if values.ndim == 1 and len(self.classes) == 2:
            values = torch.stack([1 - values, values], 1)
        if values.shape != (rows, len(self.classes)):
            raise CertificateError(
                f"the model must give a probability for each of {len(self.classes)} classes, and "
                f"gave outputs of shape {list(values.shape)}"
            )
        if (values < -1e-6).any() or ((values.sum(1) - 1).abs() > 0.02).any():
            raise CertificateError(
                "the model must give probabilities: from 0 to 1, and for each example with a sum "
                "of 1. Apply a softmax to logits, or a sigmoid to a single score. Give labels as "
                "integers or texts"
            )
        return values.clamp(0, 1).log().clamp_min(LEAST_LOG_PROBABILITY)

    def _indices(self, given: Any) -> Tensor:
        labels = as_array(given).reshape(-1)
        indices = class_indices(labels, self.classes)
        if (indices < 0).any():
            raise CertificateError(
                f"the model predicted {labels[indices < 0].tolist()[0]!r}, and the classes are "
                f"{list(self.classes[:20])}"
            )
        return torch.from_numpy(indices).long()

    def _certain_of(self, indices: Tensor) -> Tensor:
        return certain_of(indices, len(self.classes))


class EstimatorPredictor(ForeignPredictor):
    """A fitted estimator or `Pipeline`. With no threshold moved, it predicts as `predict` does."""

    @property
    def cautions(self) -> tuple[str, ...]:  # type: ignore[override]
        lacks_probabilities = self.classes and not hasattr(self.model, "predict_proba")
        return (_NO_PROBABILITIES,) if lacks_probabilities else ()

    def own_outputs(self, examples: Examples) -> tuple[Callable[[Tensor], Tensor], Tensor | None]:
        return (torch.exp if self.classes else torch.clone), None

    def _run(self, x: Any, rows: int) -> tuple[Tensor, Tensor | None]:
        model = self.model
        if not self.classes:
            return _numbers(model.predict(x), rows), None
        if _predicts_the_likeliest(model):
            outputs = self._from_probabilities(model.predict_proba(copy_rows(x)), rows)
            return outputs, self._likeliest(x, outputs)
        choice = self._indices(model.predict(copy_rows(x)))
        if hasattr(model, "predict_proba"):
            return self._from_probabilities(model.predict_proba(x), rows), choice
        if hasattr(model, "decision_function"):
            margins = _numbers(model.decision_function(x), rows)
            if margins.ndim == 1:
                margins = torch.stack([torch.zeros_like(margins), margins], 1)
            if margins.shape[1] == len(self.classes):  # Otherwise they are of pairs of classes.
                return margins.log_softmax(1).clamp_min(LEAST_LOG_PROBABILITY), choice
        return self._certain_of(choice), None

    def _likeliest(self, x: Any, outputs: Tensor) -> Tensor:
        """Each library breaks a tie in its own way, so there the model is asked after all."""
        best, choice = outputs.max(1)
        is_tied = (outputs > best[:, None] - NEAR_TIE).sum(1) > 1
        if is_tied.any():
            tied = take_rows(x, np.flatnonzero(is_tied.numpy()))
            choice[is_tied] = self._indices(self.model.predict(tied))
        return choice


class FunctionPredictor(ForeignPredictor):
    """A function that gives probabilities, or numbers, or the labels themselves.

    An object that has a `predict` and is no estimator stands for that method.
    """

    # A few inputs with their certified outputs. A function cannot be copied, so it may change.
    _pinned: tuple[Any, Tensor] | None = None

    def __call__(self, x: Any) -> Scores:
        if self._pinned is not None:
            inputs, certified = self._pinned
            outputs = self._plain_outputs(inputs)
            scale = certified.abs().max()
            if (outputs - certified).abs().max() > _SAME_OUTPUTS * scale:
                raise CertificateError(_HAS_CHANGED)
        return super().__call__(x)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds none of the user's rows."""
        return vars(self) | {"_pinned": None}

    def pin(self, x: Any) -> None:
        """From now on, refuse to score if the function gives these inputs other outputs."""
        self._pinned = x, self._plain_outputs(x)

    def own_outputs(self, examples: Examples) -> tuple[Callable[[Tensor], Tensor], Tensor | None]:
        x = examples.take([0, len(examples) - 1])[0]
        given = as_array(function_of(self.model)(self._in_order(x)))
        shape = given.shape[1:]

        def as_given(outputs: Tensor) -> Tensor:
            if self.classes and self._are_labels(given):
                return outputs.argmax(1).reshape(-1, *shape)
            values = outputs.exp() if self.classes else outputs
            is_second_of_two = values[0].numel() > np.prod(shape)
            return (values[:, 1] if is_second_of_two else values).reshape(-1, *shape)

        return as_given, None

    def _plain_outputs(self, x: Any) -> Tensor:
        outputs = super().__call__(x).outputs
        return outputs.exp() if self.classes else outputs

    def _are_labels(self, given: np.ndarray) -> bool:
        """Even floats are, from a classifier's `predict` or as one number for several classes."""
        is_a_classifiers = hasattr(getattr(self.model, "__self__", None), "classes_")
        is_predict = is_a_classifiers and self.model.__name__ == "predict"
        has_one_value = given.shape[1:] in ((), (1,))
        return are_labels(given) or (has_one_value and (is_predict or len(self.classes) > 2))

    def _run(self, x: Any, rows: int) -> tuple[Tensor, Tensor | None]:
        given = function_of(self.model)(x)
        if not self.classes:
            return _numbers(given, rows), None
        values = as_array(given)
        if rows == 1 and values.shape[:1] != (1,):  # A final `squeeze()` took the batch axis too.
            values = values[None]
        if self._are_labels(values):
            self.cautions = (_NO_PROBABILITIES,)
            indices = _numbers(self._indices(values), rows).long()
            return self._certain_of(indices), None
        if isinstance(given, pd.DataFrame) and set(given) == set(self.classes):
            given = given.iloc[:, class_indices(given.columns.to_numpy(), self.classes).argsort()]
        return self._from_probabilities(given, rows), None


def as_in_training(x: Any, columns: Sequence[str]) -> Any:
    """The inputs for a user's own code, which was given a DataFrame of these `columns` if any."""
    if isinstance(x, pd.DataFrame):
        return in_order(x, columns)
    is_mixed = isinstance(x, np.ndarray) and x.dtype.kind in "OU"
    if is_mixed and x.shape[1:] == (len(columns),):
        return array_as_frame(x).set_axis(list(columns), axis=1)
    return as_indexable(x)


def function_of(model: Any) -> Callable[[Any], Any]:
    return getattr(model, "predict", model)


def class_indices(labels: np.ndarray, classes: Sequence[Any]) -> np.ndarray:
    """Each label's index among the classes, or `UNKNOWN_LABEL`. True, 1 and 1.0 are one label."""
    codes, distinct = pd.factorize(labels, use_na_sentinel=False)
    index_of = {label: index for index, label in enumerate(classes)}
    return np.array([index_of.get(label, UNKNOWN_LABEL) for label in distinct.tolist()])[codes]


def _predicts_the_likeliest(model: Any) -> bool:
    """A subclass may predict in any way, so only the very classes count."""
    if type(model) is Pipeline:
        return _predicts_the_likeliest(model.steps[-1][1])
    library = type(model).__module__.partition(".")[0]
    return (library, type(model).__name__) in _PREDICT_THE_LIKELIEST


def certain_of(indices: Tensor, classes: int) -> Tensor:
    """Log-probabilities that leave no doubt about these classes."""
    is_chosen = torch.arange(classes) == indices[..., None]
    return torch.where(is_chosen, 0.0, LEAST_LOG_PROBABILITY).double()


def are_labels(outputs: np.ndarray) -> bool:
    """One value for each example, of a type that cannot be a probability."""
    return outputs.dtype.kind != "f" and outputs.shape[1:] in ((), (1,))


def as_array(values: Any) -> np.ndarray:
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values  # NumPy has no bfloat16.
    return np.asarray(values)


def _numbers(given: Any, rows: int) -> Tensor:
    """A model's outputs, with a row for each example and no axis of length one after it."""
    try:
        values = torch.from_numpy(as_array(given).astype(np.float64))
    except (TypeError, ValueError) as error:
        raise DataError(f"the model must give an array of numbers: {error}") from error
    if rows == 1 and values.shape[:1] != (1,):  # A final `squeeze()` took the batch axis too.
        values = values[None]
    if values.shape[:1] != (rows,):
        raise DataError(
            f"the model must give a row for each of its {rows:,} inputs, and gave outputs of shape "
            f"{list(values.shape)}"
        )
    return values[:, 0] if values.shape[1:] == (1,) else values
