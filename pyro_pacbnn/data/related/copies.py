"""Which rows are equal, for a user who wants only one of each."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from pyro_pacbnn.data.related.columns import Column, columns_of_cells, columns_of_series
from pyro_pacbnn.data.user_rows import user_examples
from pyro_pacbnn.tables.read.cells import Cells


def keys_of_user_rows(x: Any, y: np.ndarray) -> np.ndarray:
    """A number for each row, the same for rows that are equal apart from any row number."""
    if isinstance(x, pd.DataFrame):
        is_compared = [
            column.dtype.kind == "M" or not _is_a_row_number(columns_of_series(column), len(x))
            for _, column in x.items()
        ]
        x = x.loc[:, is_compared] if any(is_compared) else x
    elif isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind in "iuf":
        # Few columns span as many numbers as there are rows, so a wide array is quick.
        suspects = np.flatnonzero(x.max(0) - x.min(0).astype(float) >= len(x) - 1)
        numbering = [
            at
            for at in suspects
            if _is_a_row_number(columns_of_series(pd.Series(x[:, at])), len(x))
        ]
        x = np.delete(x, numbering, 1) if 0 < len(numbering) < x.shape[1] else x
    keys = user_examples(x, y).keys
    assert keys is not None
    return keys.numpy()


def keys_of_cells(inputs: Iterable[Cells], target: Cells) -> np.ndarray:
    """The same for the columns of a file, in which 1 and 1.0 are equal."""
    columns = list(inputs)
    compared = [c for c in columns if not _is_a_row_number(columns_of_cells(c), len(target))]
    contents = {
        place: cells.numbers if _has_exact_numbers(cells) else cells.codes
        for place, cells in enumerate((*(compared or columns), target))
    }
    return pd.util.hash_pandas_object(pd.DataFrame(contents), index=False).to_numpy()


def first_of_each(keys: np.ndarray) -> np.ndarray:
    """The positions of the rows to keep, in order."""
    return np.sort(np.unique(keys, return_index=True)[1])


def _is_a_row_number(readings: Iterable[Column], rows: int) -> bool:
    """Copies get row numbers of their own."""
    column = next(iter(readings))
    return column.is_input and column.numbers_the_rows(rows)


def _has_exact_numbers(cells: Cells) -> bool:
    return cells.is_all_numbers and not (np.abs(cells.numbers) >= 2**53).any()
