"""The user's own step before the network: fitted on the first part, and then one fixed function."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.user_rows import copy_rows, count_rows, take_rows
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.predictors.base import OuterPredictor, Predictor, Scores
from pyro_pacbnn.predictors.foreign import as_in_training
from pyro_pacbnn.predictors.gaps import columns_with_gaps, declining_new_gaps, rows_with_new_gaps
from pyro_pacbnn.predictors.state_digest import state_digest
from pyro_pacbnn.scikit import sources
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.workflow.inputs import Inputs
from pyro_pacbnn.workflow.learners.cloning import unfitted_clone

_ROWS_TRIED_ALONE = 16


@dataclass(frozen=True, eq=False)
class FittedStep:
    """A fitted transformer, whose result is always a DataFrame.

    Attributes:
        columns: The names of its inputs, if it was fitted on a DataFrame.
        columns_with_gaps: Those that had a missing value then. None allows a gap in any.
    """

    transformer: BaseEstimator
    columns: tuple[str, ...]
    columns_with_gaps: tuple[int, ...] | None = None

    @classmethod
    def fitted(
        cls, transformer: BaseEstimator, X: Any, y: np.ndarray, first_rows: np.ndarray
    ) -> tuple["FittedStep", pd.DataFrame]:
        """A clone that has seen the first rows alone, and all of X as it transforms them."""
        if not hasattr(transformer, "fit_transform") or not hasattr(transformer, "transform"):
            raise DataError(f"preprocess must be a transformer, not {transformer!r}.")
        step = cls(
            unfitted_clone(transformer),
            column_names(X),
            columns_with_gaps(take_rows(X, first_rows)),
        )
        # As in a Pipeline: a target encoder gives its own training rows other values.
        first = step.transformer.fit_transform(take_rows(X, first_rows), y[first_rows])
        other_rows = np.setdiff1d(np.arange(count_rows(X)), first_rows)
        others = take_rows(X, other_rows)
        transformed = step(others)
        step._require_row_by_row(others, transformed)
        whole = pd.concat([_as_frame(first, len(first_rows)), transformed], ignore_index=True)
        order = np.concatenate([first_rows, other_rows]).argsort()
        return step, whole.iloc[order].reset_index(drop=True)

    def __call__(self, X: Any) -> pd.DataFrame:
        X = as_in_training(X, self.columns)
        return _as_frame(self.transformer.transform(X), count_rows(X))

    @property
    def digest(self) -> str:
        return state_digest(self.transformer)

    def _require_row_by_row(self, X: Any, together: pd.DataFrame) -> None:
        rows = np.unique(np.linspace(0, len(together) - 1, _ROWS_TRIED_ALONE).astype(int))
        alone = pd.concat([self(take_rows(X, row.repeat(2)))[:1] for row in rows])
        expected = together.iloc[rows]
        for (_, found), (_, wanted) in zip(alone.items(), expected.items(), strict=False):
            if not _are_alike(found, wanted) or alone.shape != expected.shape:
                raise CertificateError(
                    "what preprocess makes of a row depends on the other rows of its batch, so "
                    "the model is not one function. Learn any mean, rank or category in its fit"
                )


@dataclass(eq=False)
class PreprocessedPredictor(OuterPredictor):
    """A predictor behind the user's fitted step."""

    step: FittedStep
    inner: Predictor

    def __post_init__(self) -> None:
        self.likelihood = self.inner.likelihood

    def __call__(self, x: Any) -> Scores:
        x = as_in_training(x, self.step.columns)
        scores = self.inner(self.step(copy_rows(x)))
        return declining_new_gaps(scores, x, self.step.columns_with_gaps)

    @property
    def device(self) -> torch.device:
        return self.inner.device


def _as_frame(transformed: Any, rows: int) -> pd.DataFrame:
    if hasattr(transformed, "to_pandas"):
        transformed = transformed.to_pandas()
    if sparse.issparse(transformed):
        transformed = transformed.toarray()
    frame = pd.DataFrame(transformed).infer_objects().reset_index(drop=True)
    if len(frame) != rows:
        raise DataError(f"preprocess made {len(frame):,} rows of {rows:,}: it must keep each row.")
    return (
        frame
        if column_names(frame)
        else frame.set_axis(range(frame.shape[1]), axis=1).add_prefix("x")
    )


def _are_alike(found: pd.Series, wanted: pd.Series) -> bool:
    if found.dtype.kind not in "biuf" or wanted.dtype.kind not in "biuf":
        return found.astype(str).tolist() == wanted.astype(str).tolist()
    ours, theirs = (column.to_numpy(float, na_value=np.nan) for column in (found, wanted))
    size = np.abs(np.nan_to_num(theirs)).max()
    return np.allclose(ours, theirs, rtol=0, atol=1e-4 * size + 1e-6, equal_nan=True)


class Preprocessing:
    """Fits the user's step when the workflow says which rows are the first part."""

    fitted: FittedStep
    transformed: pd.DataFrame

    def __init__(self, transformer: BaseEstimator | None, X: Any, y: np.ndarray) -> None:
        self.transformer = transformer
        self.X = X
        self.y = y

    def __call__(self, source: Source, first_rows: np.ndarray) -> Source:
        assert self.transformer is not None
        self.fitted, self.transformed = FittedStep.fitted(
            self.transformer, self.X, self.y, first_rows
        )
        has_names = any(name != f"x{index}" for index, name in enumerate(self.transformed))
        return sources.with_inputs(source, self.transformed, self.y, has_names)

    def with_its_gaps(self, inputs: Inputs) -> Inputs:
        """The step may fill in a gap that it has never seen, and the encoder would not know."""
        split = inputs.split
        assert split.is_declined is not None
        has_gap = rows_with_new_gaps(self.X, self.fitted.columns_with_gaps)[inputs.positions]
        return replace(inputs, split=replace(split, is_declined=split.is_declined | has_gap))


def behind(step: FittedStep, certificate: Certificate) -> Certificate:
    """The certificate, with the step as the start of its function."""
    function = certificate.function
    assert function is not None
    predictor = PreprocessedPredictor(step, function.predictor)
    return replace(certificate, function=replace(function, predictor=predictor))
