"""How a prediction shows itself in a terminal and in a notebook."""

from collections.abc import Mapping

import pandas as pd
from torch import Tensor

from pyro_pacbnn.uncertainty.arrays import as_array


def example_frame(columns: Mapping[str, Tensor]) -> pd.DataFrame:
    """A row an example, or where there are several outputs, a row for each output of each."""
    shape = next(iter(columns.values())).shape
    index = pd.RangeIndex(shape[0], name="example")
    if len(shape) > 1:
        outputs = range(shape[1:].numel())
        index = pd.MultiIndex.from_product([index, outputs], names=["example", "output"])
    return pd.DataFrame({name: as_array(v).ravel() for name, v in columns.items()}, index=index)


def as_text(heading: str, frame: pd.DataFrame) -> str:
    return f"{heading}\n{frame.to_string(max_rows=10, float_format='{:.4g}'.format)}"


def as_html(heading: str, frame: pd.DataFrame) -> str:
    return f"<p>{heading}</p>{frame.to_html(max_rows=10, float_format='{:.4g}'.format)}"
