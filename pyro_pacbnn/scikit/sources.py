"""What an estimator is given, in the form in which the workflow gets a file."""

import os
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array

from pyro_pacbnn.certificates.claims import kinds
from pyro_pacbnn.certificates.request import as_claims
from pyro_pacbnn.data.files import Encoder, ReadOptions, Source
from pyro_pacbnn.data.subjects import require_aligned
from pyro_pacbnn.errors import CertificateError, DataError
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.tables.read.arrays import as_inputs
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.typed import frame_table
from pyro_pacbnn.tables.sources import new_examples
from pyro_pacbnn.wording import listed, shown


def as_frame(x: Any, estimator: Any, fewest: int = 1) -> pd.DataFrame:
    """An array's columns are named x0, x1, and so on."""
    if not isinstance(x, pd.DataFrame):
        if hasattr(x, "to_pandas"):  # Polars and Arrow
            return as_frame(x.to_pandas(), estimator, fewest)
        array = check_array(
            x, ensure_all_finite="allow-nan", ensure_min_samples=fewest, estimator=estimator
        )
        return pd.DataFrame(array).add_prefix("x")
    if len(x) < fewest or not x.shape[1]:
        raise DataError(f"X has shape {x.shape}, and needs a column and {fewest} or more rows.")
    return x


def as_images(x: Any) -> np.ndarray | tuple[Path, ...]:
    if isinstance(x, str | PathLike) or not len(x):
        raise DataError("X must be an array of images, or a list of their files.")
    if not all(isinstance(item, str | PathLike) for item in x):
        if len({np.shape(item) for item in x}) > 1:
            raise DataError("The images differ in size. Resize them, or pass their files.")
        return as_inputs(np.asarray(x), "X")
    if absent := [item for item in x if not os.path.isfile(item)]:  # noqa: PTH113 (any text)
        raise DataError(
            f"There is no image file {shown(absent[0])}. For texts, pass a DataFrame and name its "
            "column with text=."
        )
    return (*map(Path, x),)


def as_cells(name: str, values: Any, x: pd.DataFrame, options: ReadOptions) -> Cells:
    if np.ndim(values) != 1 or len(values) != len(x):
        raise DataError(f"{name} needs one entry for each of the {len(x):,} rows of X.")
    column = values if isinstance(values, pd.Series) else pd.Series([*values])
    return frame_table(column.to_frame(name), options).columns[0]


def with_claims(
    source: Source, x: pd.DataFrame, claims: Any, classes: Any
) -> tuple[Source, tuple[Any, ...]]:
    """Claims in the workflow's terms: classes by their text, and groups as columns."""
    asked, beside = [], dict(source.beside)
    for claim in claims if isinstance(claims, list | tuple) else [claims] * (claims is not None):
        claim = claim if isinstance(claim, str) else as_claims([claim])[0]
        if isinstance(claim, kinds.GroupError):
            is_column = isinstance(claim.by, str)
            own = claim.by if is_column else getattr(claim.by, "name", None)
            name = str(claim.name or own or "group")
            if name in beside:
                raise CertificateError(f"two groupings are called {name!r}: give one a name")
            if not is_column:
                require_aligned(claim.by, (x, None), "GroupError")
                beside[name] = as_cells(name, claim.by, x, source.options)
            elif name != claim.by:
                beside[name] = source.inputs.find(claim.by)  # type: ignore[union-attr]
            claim = f"group-error:{name}"
        elif isinstance(claim, kinds.Recall | kinds.Precision) and claim.label is not None:
            if classes and claim.label not in classes:
                raise CertificateError(
                    f"{type(claim).__name__} names the class {claim.label!r}, but the classes "
                    f"are {', '.join(map(repr, classes[:20]))}"
                )
            label = classes[classes.index(claim.label)] if classes else claim.label
            claim = replace(claim, label=str(label))
        asked.append(claim)
    return replace(source, beside=beside), (*asked,)


def new_source(x: Any, encoder: Encoder, options: ReadOptions) -> Source:
    if isinstance(inputs := encoder.inputs, TableInputs):
        if not isinstance(x, pd.DataFrame):
            names = [column.name for column in inputs.columns]
            raise DataError(f"The model takes a DataFrame with the columns {listed(names)}.")
        options = inputs.with_spellings(options)
        return new_examples(frame_table(x, options), inputs, options)
    array = as_images(x) if encoder.backbone else as_inputs(np.asarray(x), "X")
    return Source(inputs=array, target=None, options=options, lines=range(len(array)))
