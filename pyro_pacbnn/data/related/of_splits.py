"""The check, and the removal of copies, for the rows of a `Split`."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_pacbnn.data.related.check import require_unrelated
from pyro_pacbnn.data.related.copies import first_of_each, keys_of_user_rows
from pyro_pacbnn.data.related.sample import Sample
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.data.timeline import Times


def without_copies(split: Split, times: Times | None = None) -> Split:
    """With only the first of each set of equal held rows. Rows of different times differ."""
    pair = _user_pair(split)
    keys = split.hashes.numpy() if pair is None else keys_of_user_rows(*pair)
    if times is not None:
        keys = keys ^ pd.util.hash_array(times.values).view(np.int64)
    held = split.held_rows.sort().values
    return split.changed(held_rows=held[first_of_each(keys[held.numpy()])])


def rows_to_check(split: Split) -> np.ndarray:
    """Those of both parts, in the order of the data or of their time. A subject gives one."""
    rows = split.labelled(torch.cat([split.first_rows, split.held_rows]).sort().values)
    if split.subjects is not None:
        rows = split.subjects.one_row_each(rows, seed=0)
    if split.timeline is None:
        return rows.numpy()
    # Tied rows are counted in random order, so standing together in the data must not excuse them.
    shuffled = np.random.default_rng(0).permutation(rows.numpy())
    return shuffled[split.timeline.times.values[shuffled].argsort(kind="stable")]


def require_unrelated_rows(split: Split, task: str, unused: Collection[str] = ()) -> None:
    """`unused` names the columns of its table that are no inputs."""
    rows = rows_to_check(split)
    if not len(rows):
        return  # None has a label, which the count will refuse.
    is_regression = task == "regression"
    pair = _user_pair(split)

    def targets(at: np.ndarray) -> Any:
        return split.examples.take(torch.from_numpy(at))[1] if pair is None else pair[1][at]

    x = split.columns if pair is None else pair[0]
    if x is None:
        sample = Sample.of_examples(split.examples, rows, is_regression=is_regression)
    else:
        sample = Sample.of(x, targets, rows, is_regression=is_regression, unused=unused)
    require_unrelated(sample, is_in_time_order=split.timeline is not None)


def _user_pair(split: Split) -> tuple[Any, np.ndarray] | None:
    """The inputs and targets of a model that is no network, as the user passed them."""
    if split.labels is None or not isinstance(split.given, tuple):
        return None
    return split.given[0], split.labels
