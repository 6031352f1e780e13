"""Missing values in the inputs of a user's own model or transformer, which may fill them in."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn._warn import warn
from pyro_pacbnn.data.user_rows import count_rows
from pyro_pacbnn.predictors.base import Scores
from pyro_pacbnn.tables.encode.declining import Declined


def columns_with_gaps(x: Any) -> tuple[int, ...] | None:
    """The positions of the columns that have a missing value, or None if `x` is no table."""
    is_missing = _missing(x)
    return None if is_missing is None else tuple(np.flatnonzero(is_missing.any(0)).tolist())


def rows_with_new_gaps(x: Any, known: tuple[int, ...] | None) -> Tensor:
    """True for each row that lacks a value outside the `known` columns. None allows any gap."""
    return torch.from_numpy(_declined(x, known).rows)


def declining_new_gaps(scores: Scores, x: Any, known: tuple[int, ...] | None) -> Scores:
    """The scores of `x`, with those rows unanswered and with a warning of them."""
    declined = _declined(x, known)
    for note in declined.notes(as_cautions=True):
        warn(note)
    return scores.declining(torch.from_numpy(declined.rows))


def _declined(x: Any, known: tuple[int, ...] | None) -> Declined:
    declined = Declined.none_of(count_rows(x))
    is_missing = None if known is None else _missing(x)
    if known is not None and is_missing is not None:
        for index in np.setdiff1d(np.flatnonzero(is_missing.any(0)), known).tolist():
            name = str(x.columns[index]) if hasattr(x, "columns") else f"X[:, {index}]"
            declined.for_a_gap(name, is_missing[:, index])
    return declined


def _missing(x: Any) -> np.ndarray | None:
    if hasattr(x, "to_pandas"):  # Polars and Arrow
        x = x.to_pandas()
    if isinstance(x, list | tuple) and len(x) and isinstance(x[0], list | tuple):
        x = np.asarray(x, dtype=object)
    is_table = isinstance(x, pd.DataFrame | np.ndarray) and x.ndim == 2
    return np.asarray(pd.isna(x)) if is_table else None
