"""`BNNClassifier` and `BNNRegressor`: the workflow of `pacbnn run` as estimators."""

import copy
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, is_classifier

from pyro_pacbnn._warn import warn_of_cautions
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.row_structure import RowStructure
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.related.of_splits import require_unrelated_rows
from pyro_pacbnn.data.user_rows import as_indexable, take_rows
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.scikit import sources
from pyro_pacbnn.scikit.arguments import FURTHER_OPTIONS
from pyro_pacbnn.scikit.base import FEWEST_ROWS, CertifiedEstimator, Classifying, Regressing
from pyro_pacbnn.scikit.preprocessing import (
    Preprocessing,
    behind,
)
from pyro_pacbnn.scikit.weights import Weights
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.typed import frame_table
from pyro_pacbnn.training.loop import choose_device
from pyro_pacbnn.wording import listed
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.encoded import EncodedPredictor
from pyro_pacbnn.workflow.inputs import Inputs, prepare, require_unrelated_inputs
from pyro_pacbnn.workflow.job import Job
from pyro_pacbnn.workflow.new_inputs import InputReader, as_frame, as_images
from pyro_pacbnn.workflow.training import Trainer

READING_ARGUMENTS = (
    *("categorical", "numeric", "text", "drop", "missing", "not_missing", "exact_labels"),
    *("merge_labels", "decimal", "date_order"),
)


class _AroundOurNetwork(CertifiedEstimator):
    """What the two share. Their arguments are the settings of `pacbnn run`."""

    def __init__(
        self,
        claims: Any = (),
        *,
        group: str | None = None,
        time: str | None = None,
        distinct: bool = False,
        independent: bool = False,
        preprocess: BaseEstimator | None = None,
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
        not_missing: Sequence[str] | str = (),
        exact_labels: bool = False,
        merge_labels: bool = False,
        decimal: str | None = None,
        date_order: str | None = None,
        options: Mapping[str, Any] | None = None,
        class_weight: Any = None,
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.claims = claims
        self.class_weight = class_weight
        self.group = group
        self.time = time
        self.distinct = distinct
        self.independent = independent
        self.preprocess = preprocess
        self.delta = delta
        self.choices = choices
        self.net = net
        self.fraction = fraction
        self.epochs = epochs
        self.categorical = categorical
        self.numeric = numeric
        self.text = text
        self.backbone = backbone
        self.drop = drop
        self.missing = missing
        self.not_missing = not_missing
        self.exact_labels = exact_labels
        self.merge_labels = merge_labels
        self.decimal = decimal
        self.date_order = date_order
        self.options = options
        self.device = device
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _certified(self, X: Any, y: Any, structure: RowStructure, weights: Weights) -> Certificate:
        rows, images = self._rows(X)
        targets = self._targets(y, rows)
        source = self._source(rows, images, y, targets, has_names=hasattr(X, "columns"))
        inputs_given = rows
        if self.preprocess is not None:  # The table that it makes may lack those columns.
            inputs_given, structure = structure.taken_out_of(rows)
            source = sources.with_times_and_copies(source, structure, inputs_given, targets)
        groups = structure.groups
        if groups is not None and not isinstance(groups, str):
            source = sources.with_subjects(source, groups, (X, y))
            groups = sources.SUBJECTS
        source, claims = sources.with_groupings(source, rows, self._listed_claims())
        settings = choose_settings(source, None, self._options(claims=claims, group=groups))

        device = choose_device(self.device)
        step = Preprocessing(self.preprocess, inputs_given, targets)
        inputs = prepare(
            source,
            settings,
            device=device,
            progress=sys.stderr.isatty(),
            preprocess=None if self.preprocess is None else step,
        )
        inputs = self._in_the_users_terms(inputs, rows if images is None else None, targets)
        if self.preprocess is None:
            require_unrelated_inputs(source, settings, inputs)
        elif not self.independent:
            self._require_unrelated_rows(inputs, inputs_given, targets)
        if self.preprocess is not None:
            inputs = step.with_its_gaps(inputs)
        weighted = weights.put_on(inputs.split, X, targets, inputs.positions.numpy())
        inputs = replace(inputs, split=weighted)
        job = Job.set_up(inputs, settings)
        notes = list(inputs.notes)
        warn_of_cautions(notes)
        trainer = Trainer(job.settings, inputs.encoder, device, tell=notes.append)
        model, self.history_ = job.run(trainer)
        warn_of_cautions(trainer.cautions)

        self.bnn_ = model.bnn
        self.notes_ = tuple(map(str, notes))
        is_array = images is None and self.preprocess is None and not hasattr(X, "columns")
        self._remember_columns(rows.to_numpy() if is_array else X)
        table = step.transformed if self.preprocess is not None else rows
        names = () if images is not None else tuple(map(str, table.columns))
        knows_names = self.preprocess is not None or bool(column_names(X))
        reader = InputReader(names, knows_names, self._notation(), type(self).__name__)
        certificate = model.certificate(classes=inputs.classes, reader=reader)
        if self.preprocess is None:
            return certificate
        self.preprocess_ = copy.deepcopy(step.fitted.transformer)
        return behind(step.fitted, certificate)

    def _require_unrelated_rows(self, inputs: Inputs, X: Any, y: np.ndarray) -> None:
        """The rows as they were passed, before `preprocess` could hide an id or a date."""
        at = inputs.positions.numpy()
        given = take_rows(X, at), y[at]
        task = "classification" if is_classifier(self) else "regression"
        require_unrelated_rows(inputs.split.changed(given=given, labels=given[1]), task)

    def _rows(self, X: Any) -> tuple[Any, Any]:
        """The inputs with an entry for each row, and the images if that is what they are."""
        if self.preprocess is not None:
            return as_indexable(X), None
        has_text = bool(self._read_options().text)
        if has_text and isinstance(X, pd.Series):
            X = X.to_frame()
        if self.backbone is None or has_text or hasattr(X, "columns"):
            return as_frame(X, type(self).__name__, FEWEST_ROWS), None
        images = as_images(X)
        return as_frame(np.arange(len(images))[:, None], type(self).__name__, FEWEST_ROWS), images

    def _source(
        self, rows: Any, images: Any, y: Any, targets: np.ndarray, has_names: bool
    ) -> Source:
        name = sources.target_name(y)
        task: Any = "classification" if is_classifier(self) else "regression"
        options = replace(self._read_options(), task=task)
        source = Source(
            inputs=frame_table(pd.DataFrame(index=range(len(targets))), options),
            target=sources.target_cells(name, targets, getattr(self, "classes_", None)),
            options=options,
            lines=range(len(targets)),
        )
        if images is not None:
            return replace(source, inputs=images)
        if self.preprocess is not None:  # Its table comes once the first part is known.
            sources.refuse_the_target(rows, name, targets)
            return source
        return sources.with_inputs(source, rows, targets, has_names)

    def _read_options(self) -> ReadOptions:
        arguments = {name: getattr(self, name) for name in READING_ARGUMENTS}
        return ReadOptions(**arguments, image_size=(self.options or {}).get("image_size"))

    def _notation(self) -> ReadOptions:
        given: dict[str, Any] = {"decimal": self.decimal, "date_order": self.date_order}
        return ReadOptions(**given)

    def _options(self, **more: Any) -> dict[str, Any]:
        """Those of `choose_settings`."""
        if not isinstance(self.net, str | None):
            raise DataError(
                f"net takes a text such as 'mlp:100,100', not a {type(self.net).__name__}. For a "
                "model of your own, use CertifiedClassifier or CertifiedRegressor."
            )
        further = dict(self.options or {})
        for name in further.keys() - set(FURTHER_OPTIONS):
            if name in self.get_params(deep=False):
                raise DataError(f"{name} is an argument of its own: take it out of options.")
            raise DataError(
                f"options has no setting {name!r}. It takes {listed(FURTHER_OPTIONS, 20)}."
            )
        further.pop("image_size", None)
        given = {
            "time": self.time,
            "distinct": bool(self.distinct),
            "independent": bool(self.independent),
            "delta": self.delta,
            "choices": self.choices,
            "net": self.net,
            "fraction": self.fraction,
            "epochs": self.epochs,
            "backbone": self.backbone and str(self.backbone),
            "tolerance": getattr(self, "tolerance", None),
            "test_fraction": 0.0,
            "seed": self._seed(),
            **more,
        }
        return {name: value for name, value in given.items() if value is not None} | further

    def _in_the_users_terms(self, inputs: Inputs, rows: Any, targets: np.ndarray) -> Inputs:
        """So that claims see the labels of `y` and the columns of `X`."""
        at = inputs.positions.numpy()
        split = inputs.split
        if isinstance(rows, pd.DataFrame):
            split = replace(split, columns=rows.iloc[at])
        if not is_classifier(self):
            return replace(inputs, split=split)
        labels = {str(label): label for label in self.classes_.tolist()}  # type: ignore[attr-defined]
        classes = tuple(labels[text] for text in inputs.encoder.classes)
        return replace(inputs, split=replace(split, labels=targets[at]), classes=classes)

    def _function(self) -> DeployedFunction:
        """New rows may be written in another notation, which `set_params` then states."""
        function = super()._function()
        predictor = function.predictor
        if not isinstance(predictor, EncodedPredictor):
            return function
        reader = replace(predictor.reader, options=self._notation())
        return replace(function, predictor=replace(predictor, reader=reader))


class BNNClassifier(_AroundOurNetwork, Classifying):
    """A Bayesian neural network for a table, with a certificate of its error and other claims.

    It does its own preprocessing, on the training part alone. Give it the raw columns, and any
    step of your own as `preprocess`: one that is fitted on all the rows voids the certificate.
    `X` is a DataFrame with numbers, text, categories, dates and missing values, or an array. With
    a `backbone` for images, it is an array of them or a list of their files.

    Args:
        claims: Objects from `claims`, with labels as `y` has them, or the command's texts of them.
        group: The column that names each row's subject, if rows share subjects. It is no input.
        time: For a time series, the column with each row's time, which is no input, or
            `"row-order"`. The past then trains the model, and a later period certifies it.
        distinct: Keep one of each set of equal rows.
        independent: Your word that the rows are independent. Without it they are checked for
            repeated subjects, copies and time order, and refused if they show any.
        preprocess: A transformer, of which a clone is fitted on the training part. The arguments
            that name columns then refer to its result.
        delta: The total probability that a claim fails.
        choices: The size of the grid that the arguments were picked from with these rows in view.
        net: As the command takes it, such as `"linear"` or `"mlp:100,100"`.
        fraction: The share of the rows that trains the model. The rest certify it.
        epochs: The length of training.
        categorical: Columns to read as categories.
        numeric: Columns to read as numbers, with any text in them as missing.
        text: Columns to read as sentences, with the backbone.
        backbone: The name or folder of a pretrained model. `text` has a default.
        drop: Columns that are no inputs.
        missing: Further values that mean "missing", such as -999.
        not_missing: Spellings that are real values here, such as `"NA"`.
        exact_labels: Keep apart categories that differ only in spelling, like Yes and yes.
        merge_labels: Read as one the spellings that are otherwise refused, like AA and Aa.
        decimal: The decimal mark of numbers that come as text.
        date_order: `"dmy"` or `"mdy"`, for dates that come as text.
        options: Further settings of a run, such as `{"batch_size": 64}`: `method`, `predictor`,
            `objective`, `inequality`, `passes`, `prior`, `prior_scale`, `prior_epochs`,
            `batch_size`, `lr`, `init_scale`, `precision`, `features`, `cap`, `target_range`,
            `transform` and `image_size`.
        class_weight: `"balanced"`, or a weight for each label. It shapes training, and so shifts
            the probabilities toward the heavy classes. No bound is weighted.
        device: Where to train and predict.
        random_state: Seeds the split, training and the ensemble.

    Attributes:
        certificate_: What is proven about `predict` and `decide`.
        bnn_: The model, which takes encoded inputs.
        classes_: The labels, in the order of `predict_proba`.
        preprocess_: The fitted clone of `preprocess`.
        notes_: How the columns were read, in sentences.
        history_: The training history. A model from `load_run` has it in history.csv.
    """


class BNNRegressor(_AroundOurNetwork, Regressing):
    """A Bayesian neural network for a table, certified for how often it misses by much.

    The target may have any unit. A skewed one is learned on a logarithmic scale, and a prediction
    is then its median: `options={"transform": "none"}` predicts means instead. The other
    arguments, and the attributes, are those of `BNNClassifier`.

    Args:
        claims: Such as `claims.Coverage(0.9)`, which gives `decide` certified intervals.
        tolerance: A miss by more than this counts as wrong. It is a distance, or a share of the
            true value such as `"10%"`. By default it is half the standard deviation of the first
            part's targets, without their outliers.
    """

    def __init__(
        self,
        claims: Any = (),
        *,
        tolerance: float | str | None = None,
        group: str | None = None,
        time: str | None = None,
        distinct: bool = False,
        independent: bool = False,
        preprocess: BaseEstimator | None = None,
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
        not_missing: Sequence[str] | str = (),
        exact_labels: bool = False,
        merge_labels: bool = False,
        decimal: str | None = None,
        date_order: str | None = None,
        options: Mapping[str, Any] | None = None,
        device: str = "auto",
        random_state: Any = 0,
    ) -> None:
        # scikit-learn reads the arguments from the signature, so they are spelled out again.
        given = {n: v for n, v in locals().items() if n not in ("self", "__class__")}
        self.tolerance = given.pop("tolerance")
        super().__init__(**given)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The certified prediction, and if asked its standard deviation with the noise."""
        scores = self._scores(X)
        predictions = self._function().rule.predictions(scores).numpy()
        return (predictions, scores.std.numpy()) if return_std else predictions
