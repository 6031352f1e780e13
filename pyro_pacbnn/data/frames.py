"""DataFrames as a network's inputs, whose columns are matched by name."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.wording import listed


def frame_of(data: Any) -> pd.DataFrame | None:
    """The inputs, alone or in a pair with their targets, if they are a DataFrame."""
    x = data[0] if isinstance(data, tuple | list) and len(data) == 2 else data
    return x if isinstance(x, pd.DataFrame) else None


def column_names(data: Any) -> tuple[str, ...]:
    """None where the labels are positions, or do not tell the columns apart."""
    frame = frame_of(data)
    if frame is None or not frame.columns.is_unique:
        return ()
    return (*frame,) if all(isinstance(name, str) for name in frame) else ()


def in_order(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """The named columns. Only a frame without any names is taken by position."""
    if not (absent := [name for name in names if name not in frame]):
        return frame[[*names]] if names else frame
    has_names = any(isinstance(label, str) for label in frame)
    if not has_names and frame.shape[1] == len(names):
        return frame
    message = f"the inputs lack the columns {listed(absent)}"
    if has_names and (others := [label for label in frame if label not in names]):
        message += f". If they are among {listed(others)}, rename them"
    raise DataError(message)


def require_numbers(frame: pd.DataFrame, what: str) -> None:
    for name, column in frame.items():
        if (missing := column.isna().to_numpy()).any():
            raise DataError(
                f"column {name!r} of the {what} has {missing.sum():,} missing value(s) (NaN), "
                f"first in row {missing.argmax()}: remove or impute them"
            )
        if column.dtype.kind not in "biuf":
            try:
                column.astype(float)
            except (TypeError, ValueError):
                raise DataError(
                    f"column {name!r} of the {what} holds {column.iloc[0]!r}, and not numbers: "
                    "encode text first, or use BNNClassifier or BNNRegressor, which do"
                ) from None
