"""`BNNClassifier` and `BNNRegressor`."""

import io
import sys
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d

from pyro_pacbnn._warn import warn
from pyro_pacbnn.data.files import ReadOptions, Source
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.subjects import require_aligned
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.scikit.sources import as_cells, as_frame, as_images, new_source, with_claims
from pyro_pacbnn.scikit.wording import errors_with_arguments, warn_of, with_arguments
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.tables.read.cells import Cells, label_cells, name_key
from pyro_pacbnn.tables.read.typed import frame_table
from pyro_pacbnn.training.loop import choose_device
from pyro_pacbnn.wording import listed
from pyro_pacbnn.workflow.deciding import CertifiedModel
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.job import Job

_FEWEST_ROWS = 4
_SUBJECTS = "(groups)"
_NOTHING_FITTED = (
    "Nothing else was fitted or chosen on these rows. An earlier step of a Pipeline that learns "
    "from them, such as a scaler or a feature selector, breaks this. So does a search over the "
    "estimator's arguments, unless `choices` is the size of its grid."
)


class _Certified(BaseEstimator):
    """What the two estimators share. Their arguments are the flags of `pacbnn run`."""

    def __init__(
        self,
        claims: Any = (),
        *,
        delta: float = 0.05,
        choices: int = 1,
        net: str | None = None,
        fraction: float | None = None,
        epochs: int | None = None,
        categorical: Sequence[str] | str = (),
        numeric: Sequence[str] | str = (),
        text: Sequence[str] | str = (),
        backbone: Any = None,
        drop: Sequence[str] | str = (),
        missing: Sequence[Any] | str = (),
        decimal: Any = None,
        date_order: Any = None,
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.claims, self.delta, self.choices = claims, delta, choices
        self.net, self.fraction, self.epochs = net, fraction, epochs
        self.categorical, self.numeric, self.drop = categorical, numeric, drop
        self.missing, self.decimal, self.date_order = missing, decimal, date_order
        self.text, self.backbone = text, backbone
        self.device, self.random_state = device, random_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"text": (), "backbone": None} | state)  # Release 0.3.0 lacks them.

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "certificate_")

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train on one part of the rows, and certify on the other.

        Args:
            X: A DataFrame with numbers, text, categories, dates and missing values, or an array.
                With a `backbone` for images, an array of them or a list of their files.
            y: The target of each row.
            groups: The subject of each row, or the column that has it, if rows share subjects.
        """
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)  # A failed fit must not leave an earlier certificate in place.
        has_text = bool(ReadOptions(text=self.text).text)  # type: ignore[arg-type]
        X = X.to_frame() if has_text and isinstance(X, pd.Series) else X
        has_images = self.backbone is not None and not has_text and not hasattr(X, "columns")
        images = as_images(X) if has_images else None
        rows = X if images is None else np.arange(len(images))[:, None]
        frame = as_frame(rows, self, _FEWEST_ROWS)
        with errors_with_arguments():
            source = self._source(frame, y, is_array=not hasattr(X, "columns"))
            source = source if images is None else replace(source, inputs=images)
            if isinstance(groups, pd.Series) and groups.equals(frame.get(str(groups.name))):
                groups = str(groups.name)  # So that it is no input.
            if not (groups is None or isinstance(groups, str)):
                require_aligned(groups, (X, y), "groups")
                subjects = as_cells("groups", groups, frame, source.options)
                source, groups = replace(source, beside={_SUBJECTS: subjects}), _SUBJECTS
            classes = getattr(self, "classes_", np.empty(0)).tolist()
            source, claims = with_claims(source, frame, self.claims, classes)
            if groups != _SUBJECTS and groups in source.beside:
                raise DataError(f"groups and a GroupError are both called {groups!r}: rename one.")
            given = self._options() | {"claims": claims, "group": groups}
            options = {name: value for name, value in given.items() if value is not None}
            settings = choose_settings(source, None, options)
            device, progress = choose_device(self.device), sys.stderr.isatty()
            job = Job.set_up(source, settings, device=device, progress=progress)
            notes = [*job.inputs.notes]
            warn_of(notes)
            model, self.history_ = job.run(None, notes.append, device=self.device, progress=False)
        warn_of(notes[len(job.inputs.notes) :])
        certificate = model.certificates[None]
        certificate = replace(certificate, assumptions=(*certificate.assumptions, _NOTHING_FITTED))
        names = [] if has_images else frame.columns
        self._adopt(replace(model, certificates={None: certificate}), notes, names)
        if not column_names(X):
            del self.feature_names_in_
        return self

    def _source(self, frame: pd.DataFrame, y: Any, is_array: bool) -> Source:
        if y is None:
            raise DataError("fit requires y to be passed, but the target y is None")
        reading = ("categorical", "numeric", "text", "drop", "missing", "decimal", "date_order")
        options = ReadOptions(**{name: getattr(self, name) for name in reading})
        if is_array:  # It has no names to tell a row number by.
            asked = (*options.categorical, *options.drop)
            filled = frame.dropna(axis=1, how="all")
            options = replace(options, numeric=(*(n for n in filled if n not in asked),))
        table = frame_table(frame, options)
        name = getattr(y, "name", None) or getattr(y, "columns", ["target"])[0]
        if hasattr(y, "index") and not callable(y.index):
            require_aligned(y, (frame, None), "y")
        if isinstance(y, pd.Series) and y.notna().all():  # A nullable type would become float.
            y = y.to_numpy(getattr(y.dtype, "numpy_dtype", None))
        labels = column_or_1d(y, warn=True)
        if len(labels) != len(frame):
            raise DataError(f"X has {len(frame):,} rows, and y has {len(labels):,}.")
        if (absent := pd.isna(labels)).any():
            raise DataError(
                f"y is missing (NaN) in {absent.sum():,} row(s), first in row {absent.argmax()}. "
                "Leave them out."
            )
        target, task = self._target(str(name), labels, frame)
        if table.named(target.name):
            alike = (c for n, c in frame.items() if name_key(str(n)) == name_key(str(name)))
            if any(np.array_equal(np.asarray(column), labels) for column in alike):
                raise DataError(f"X holds the target {name!r}. Leave that column out of it.")
            target = replace(target, name=f"{target.name} (target)")
        return Source(
            inputs=table,
            target=target,
            options=replace(options, task=task),
            lines=range(len(frame)),
            notes=table.notes,
        )

    def _target(self, name: str, y: np.ndarray, frame: pd.DataFrame) -> tuple[Cells, Any]:
        raise NotImplementedError

    def _options(self) -> dict[str, Any]:
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        return {name: getattr(self, name) for name in ("delta", "choices", "net", "fraction")} | {
            "backbone": self.backbone and str(self.backbone),
            "prior_epochs": self.epochs,
            "predictor": "ensemble",
            "test_fraction": 0.0,
            "seed": int(seed),
        }

    def _adopt(self, model: CertifiedModel, notes: Sequence[str], names: Any) -> None:
        self._model, self._names = model, [*map(str, names)]
        self.bnn_, self.certificate_ = model.bnn, model.certificates[None]
        self.notes_ = (*map(with_arguments, notes),)
        self.n_features_in_, self.feature_names_in_ = len(names), np.array(self._names, object)

    def decide(self, X: Any) -> pd.DataFrame:
        """Apply the certified rule, and give the columns that `pacbnn predict` writes."""
        check_is_fitted(self)
        rows = X = X.to_frame() if self._model.encoder.texts and isinstance(X, pd.Series) else X
        if self._names:
            rows = as_frame(X, self)
            is_frame, knows_names = hasattr(X, "columns"), hasattr(self, "feature_names_in_")
            has_names = is_frame and bool(column_names(rows))
            shares_names = is_frame and {*map(str, rows)} & {*self._names}
            if not (shares_names or (has_names and knows_names)):
                rows = self._by_position(rows, is_doubtful=has_names or knows_names)
        with errors_with_arguments():
            options = ReadOptions(decimal=self.decimal, date_order=self.date_order)
            table, notes = self._model.decide(new_source(rows, self._model.encoder, options))
        warn_of(notes)
        return table.set_axis(X.index) if isinstance(X, pd.DataFrame) else table

    def _by_position(self, rows: pd.DataFrame, is_doubtful: bool) -> pd.DataFrame:
        order = f"The columns are taken to be {listed(self._names)}, in that order."
        if rows.shape[1] != self.n_features_in_:
            raise DataError(
                f"X has {rows.shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. {order}"
            )
        if is_doubtful:
            warn(f"Only one of X and the training data has names. {order}")
        return rows.set_axis(self._names, axis=1)


class BNNClassifier(ClassifierMixin, _Certified):
    """A Bayesian neural network for a table, with a certificate of its error and other claims.

    It does its own preprocessing, on the training part alone. Give it the raw columns: a step
    that is fitted on all the rows beforehand voids the certificate.

    Args:
        claims: Objects from `claims`, with labels as `y` has them, or the texts of `--claim`.
        delta: The total probability that a claim fails.
        choices: The size of the grid that the arguments were picked from with these rows in view.
        net: As `--net`, such as `"linear"` or `"mlp:100,100"`.
        fraction: The share of the rows that trains the model. The rest certify it.
        epochs: The length of training.
        categorical: Columns to read as categories.
        numeric: Columns to read as numbers, with any text in them as missing.
        text: Columns to read as sentences, with the backbone.
        backbone: As `--backbone`: the name or folder of a pretrained model. `text` has a default.
        drop: Columns that are no inputs.
        missing: Further values that mean "missing", such as -999.
        decimal: The decimal mark of numbers that come as text.
        date_order: `"dmy"` or `"mdy"`, for dates that come as text.
        device: Where to train.
        random_state: Seeds the split, training and the ensemble.

    Attributes:
        certificate_: What is proven about `predict` and `decide`.
        bnn_: The model, which takes encoded inputs.
        classes_: The labels, in the order of `predict_proba`.
        notes_: How the columns were read, in sentences.
        history_: The training history. A model from `load_run` has it in history.csv.
    """

    def _target(self, name: str, y: np.ndarray, frame: pd.DataFrame) -> tuple[Cells, Any]:
        y = np.asarray(pd.Series(y).infer_objects()) if y.dtype == object else y
        if y.dtype != object:
            check_classification_targets(y)
        codes, classes = pd.factorize(y, sort=True)
        self.classes_ = classes.astype(y.dtype)
        self._texts = [*map(str, self.classes_.tolist())]
        if len({*self._texts}) < len(self._texts):
            raise DataError("y has a label both as a number and as text. Give them one type.")
        if len(self.classes_) == 1:
            raise DataError(f"y has only one class, {self._texts[0]!r}: there is nothing to learn.")
        return label_cells(name, self._texts, codes), "classification"

    def predict(self, X: Any) -> np.ndarray:
        """The certified prediction. Where a target moved a threshold, not the likeliest class."""
        return self.decide(X)["certified_prediction"].to_numpy(self.classes_.dtype)

    def predict_proba(self, X: Any) -> np.ndarray:
        """A column for each of `classes_`. One that the training part lacks has probability 0."""
        table = super().decide(X)
        return table.reindex(columns=[f"p({t})" for t in self._texts], fill_value=0.0).to_numpy()

    def decide(self, X: Any) -> pd.DataFrame:
        """Apply the certified rule, and give the columns that `pacbnn predict` writes."""
        table, places = super().decide(X), pd.Index(self._texts)
        for name in ("prediction", "certified_prediction"):
            table[name] = self.classes_[places.get_indexer(table[name])]
        if "set" in table:
            labels = dict(zip(self._texts, self.classes_.tolist(), strict=True))
            table["set"] = [(*map(labels.get, held),) for held in table["set"]]
        return table


class BNNRegressor(RegressorMixin, _Certified):
    """A Bayesian neural network for a table, certified for how often it misses by much.

    The target may have any unit. The other arguments, and the attributes, are those of
    `BNNClassifier`.

    Args:
        claims: Such as `claims.Coverage(0.9)`, which gives `decide` certified intervals.
        tolerance: A miss by more than this counts as wrong. By default it is half the standard
            deviation of the target.
    """

    def __init__(
        self,
        claims: Any = (),
        *,
        tolerance: float | None = None,
        delta: float = 0.05,
        choices: int = 1,
        net: str | None = None,
        fraction: float | None = None,
        epochs: int | None = None,
        categorical: Sequence[str] | str = (),
        numeric: Sequence[str] | str = (),
        text: Sequence[str] | str = (),
        backbone: Any = None,
        drop: Sequence[str] | str = (),
        missing: Sequence[Any] | str = (),
        decimal: Any = None,
        date_order: Any = None,
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        # scikit-learn reads the arguments from the signature, so they are spelled out again.
        given = {n: v for n, v in locals().items() if n not in ("self", "__class__")}
        self.tolerance = given.pop("tolerance")
        super().__init__(**given)

    def _options(self) -> dict[str, Any]:
        return super()._options() | {"tolerance": self.tolerance}

    def _target(self, name: str, y: np.ndarray, frame: pd.DataFrame) -> tuple[Cells, Any]:
        numbers = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return as_cells(name, pd.Series(numbers), frame, ReadOptions()), "regression"

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The certified prediction, and if asked its standard deviation with the noise."""
        table = self.decide(X)
        mean = table["certified_prediction"].to_numpy(float)
        return (mean, table["std"].to_numpy(float)) if return_std else mean


def as_estimator(model: CertifiedModel, notes: Sequence[str]) -> BNNClassifier | BNNRegressor:
    """A fitted estimator around a model that the command has trained."""
    settings, encoder = model.settings, model.encoder
    estimator = (BNNClassifier if encoder.classes else BNNRegressor)(
        settings.claims,
        delta=settings.delta,
        choices=settings.choices,
        net=settings.net,
        fraction=settings.fraction,
        text=[text.name for text in encoder.texts] or (),
        backbone=encoder.backbone and encoder.backbone.name,
        random_state=settings.seed,
    )
    if isinstance(estimator, BNNClassifier):
        labels = _as_pandas_reads(encoder.classes)
        order = labels.argsort()  # scikit-learn's metrics assume it.
        estimator._texts, estimator.classes_ = [encoder.classes[i] for i in order], labels[order]
    else:
        estimator.tolerance = settings.tolerance
    columns = encoder.inputs.columns if isinstance(encoder.inputs, TableInputs) else ()
    estimator._adopt(model, notes, [column.name for column in columns])
    return estimator


def _as_pandas_reads(texts: Sequence[str]) -> np.ndarray:
    """So that predictions compare equal with the target of the same file in a DataFrame."""
    labels = pd.read_csv(io.StringIO(pd.Series(texts).to_csv(index=False))).iloc[:, 0]
    is_whole = len(labels) == labels.nunique() == len(texts)
    return labels.to_numpy() if is_whole else np.array(texts, object)
