"""The labels of a function's classes as JSON values, from which they return in their own types."""

import base64
import io
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pyro_pacbnn.errors import StorageError

_OF_JSON = (str, bool, int, float, np.str_)


def describe_labels(labels: tuple[Any, ...]) -> list[Any]:
    """A label that JSON lacks, such as a date or an interval, is stored in Arrow's format."""
    return [label if type(label) in _OF_JSON else {"arrow": _to_arrow(label)} for label in labels]


def build_labels(described: list[Any]) -> tuple[Any, ...]:
    """The inverse of `describe_labels`."""
    return tuple(_from_arrow(x["arrow"]) if isinstance(x, dict) else x for x in described)


def _to_arrow(label: object) -> str:
    refusal = StorageError(
        f"the label {label!r}, of type {type(label).__name__}, cannot be stored without a pickle. "
        "Certify with texts or numbers as labels"
    )
    file = io.BytesIO()
    try:
        pd.DataFrame({"label": [label]}).to_feather(file, compression="uncompressed")
    except pa.ArrowException as error:
        raise refusal from error
    text = base64.b64encode(file.getvalue()).decode()
    restored = _from_arrow(text)
    if isinstance(restored, np.ndarray) or restored != label:
        raise refusal
    return text


def _from_arrow(text: str) -> object:
    return pd.read_feather(io.BytesIO(base64.b64decode(text)))["label"].iloc[0]
