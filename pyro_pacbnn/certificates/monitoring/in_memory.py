"""New rows that are in memory, as the parts that a monitor counts."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader, Dataset

from pyro_pacbnn.certificates.monitoring.batches import Part
from pyro_pacbnn.certificates.monitoring.matching import places_among
from pyro_pacbnn.certificates.monitoring.watchlist import Watchlist
from pyro_pacbnn.data.batches import as_batch
from pyro_pacbnn.data.subjects import require_aligned, row_labels
from pyro_pacbnn.data.timeline import ROW_ORDER, Times
from pyro_pacbnn.data.user_rows import as_indexable, count_rows, take_rows
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.foreign import as_array
from pyro_pacbnn.predictors.network import NetworkPredictor
from pyro_pacbnn.tables.read.cells import name_key

Entries: TypeAlias = pd.Series | np.ndarray

_MOST_ROWS = 2**15
_MOST_VALUES = 2**22


def parts_in_memory(
    watchlist: Watchlist, x: Any, y: Any, groups: Any, by: Mapping[str, Any], time: Any
) -> Iterator[Part]:
    """The arguments are those of `Monitor.update`."""
    certificate = watchlist.certificate
    function = certificate.function
    assert function is not None
    x, is_bundle = _inputs(x, function)
    size = count_rows(x)
    if not size:
        return
    if groups is not None and not certificate.by_subject:
        raise DataError("groups names subjects, and this certificate is about rows: leave it out")
    columns = {}
    if y is not None:
        y = _entries(y, x, "y")
        columns = {title: _groups(watchlist, title, by, x) for title in watchlist.groupings}
    if y is not None and certificate.by_subject:
        if groups is None:
            raise DataError("the certificate is about subjects: pass each row's as groups")
        groups = _entries(groups, x, "groups")
    times = None
    if (
        y is not None
        and certificate.spacing > 1
        and (time is not None or certificate.time != ROW_ORDER)
    ):
        times = Times.of(certificate.time if time is None else time, (x, y), size).values

    step = min(_MOST_ROWS, max(2, _MOST_VALUES // int(np.prod(getattr(x, "shape", (1, 1))[1:]))))
    for start in range(0, size, step):
        rows = np.arange(start, min(start + step, size))
        inputs = x[start : start + step] if is_bundle else take_rows(x, rows)
        # A copy, as the model may work in place.
        frame = inputs.copy() if watchlist.own and isinstance(inputs, pd.DataFrame) else None
        has_subjects = y is not None and groups is not None
        yield Part(
            *function.predictor.scores_and_keys(inputs),
            y=np.full(len(rows), np.nan) if y is None else _targets(_at(y, rows), function),
            groups={title: _texts(_at(values, rows)) for title, values in columns.items()},
            subjects=_ids(_at(groups, rows)) if has_subjects else None,
            times=None if times is None else times[rows],
            columns=frame,
        )


def _inputs(x: Any, function: DeployedFunction) -> tuple[Any, bool]:
    """Inputs that can be cut into parts, and whether they are several tensors for a network."""
    if isinstance(x, Dataset | DataLoader):
        raise DataError("a monitor takes inputs and targets: update it with each batch of a loader")
    if isinstance(function.predictor, NetworkPredictor) and isinstance(x, Mapping | tuple):
        first = next(iter(x.values() if isinstance(x, Mapping) else x))
        return as_batch((x, torch.zeros(len(first))))[0], True
    return as_indexable(x), False


def _groups(watchlist: Watchlist, title: str, by: Mapping[str, Any], x: Any) -> Entries:
    """A grouping such as `X["age"] > 65` has the name of a column, and is not that column."""
    given = by.get(title, watchlist.column_of(title))
    if given is None:
        raise DataError(
            f"the groups of {title!r} were given row by row: pass those of these rows as "
            f"by={{{title!r}: groups}}"
        )
    return _entries(given, x, f"by[{title!r}]")


def _entries(values: Any, x: Any, what: str) -> Entries:
    """One for each row, from those or from the name of a column."""
    if isinstance(values, str):
        names = x.columns if isinstance(x, pd.DataFrame) else ()
        alike = [name for name in names if name_key(str(name)) == name_key(values)]
        if values not in names and len(alike) != 1:
            raise DataError(f"X has no column {values!r}: pass an entry for each row as {what}")
        return x[values if values in names else alike[0]]
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    require_aligned(values, (x, None), what)
    if not isinstance(values, pd.Series):
        array = np.array(values, dtype=object) if isinstance(values, list) else as_array(values)
        values = array[:, 0] if array.shape[1:] == (1,) else array
    if values.shape != (count_rows(x),):
        raise DataError(
            f"there are {count_rows(x):,} inputs, and {what} has shape {list(values.shape)}"
        )
    # Only the type of objects must be read from all the rows. A whole Series of texts is large.
    return pd.Series(values).infer_objects() if values.dtype == object else values


def _at(entries: Entries, rows: np.ndarray) -> pd.Series:
    return pd.Series(take_rows(entries, rows))


def _texts(values: pd.Series) -> np.ndarray:
    return row_labels(values, len(values), "a column")


def _ids(values: pd.Series) -> np.ndarray:
    texts = _texts(values)
    if (texts == "").any():
        raise DataError("a row has no subject: give every row one, or remove it")
    return texts


def _targets(y: pd.Series, function: DeployedFunction) -> np.ndarray:
    """As `Part.y` has them."""
    if not function.rule.offsets:
        return _quantities(y)
    if isinstance(function.predictor, NetworkPredictor) and y.dtype.kind in "biuf":
        # As in `certify`, a network's targets are the indices of its outputs.
        indices = y.to_numpy(float, na_value=np.nan)
        ignored = getattr(function.predictor.likelihood, "ignore_label", None)
        indices = np.where(indices == ignored, np.nan, indices)
        is_index = np.isin(indices, range(len(function.labels))) | np.isnan(indices)
        if not is_index.all():
            raise DataError(
                f"y holds {indices[~is_index][0]:g}, and a network's labels are the indices of its "
                f"outputs, from 0 to {len(function.labels) - 1}"
            )
        return indices
    texts = _texts(y)
    places = places_among(texts, _texts(pd.Series(function.labels)).tolist())
    is_blank = (texts == "") & (places < 0)
    return np.where(y.isna().to_numpy() | is_blank, np.nan, places)


def _quantities(y: pd.Series) -> np.ndarray:
    if y.dtype.kind not in "biuf" and y.notna().any():
        raise DataError(
            f"the targets are of type {y.dtype}: give them as numbers, in the unit that the model "
            "predicts"
        )
    numbers = y.to_numpy(float, na_value=np.nan)
    if np.isinf(numbers).any():
        raise DataError("the targets hold infinite values: remove those rows")
    return numbers
