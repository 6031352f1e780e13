"""From one batch as users write it to its inputs and its targets."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn.data.bundles import Bundle, bundled
from pyro_pacbnn.data.frames import require_numbers
from pyro_pacbnn.errors import DataError

Batch: TypeAlias = tuple[Tensor, Tensor]

TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def as_batch(batch: object, is_collated: bool = False) -> Batch:
    """The inputs and the targets. The target is the last entry, or one of `TARGET_KEYS`."""
    if isinstance(batch, Mapping):
        key = next((key for key in TARGET_KEYS if key in batch), None)
        if key is not None:
            inputs = {name: part for name, part in batch.items() if name != key}
            batch = (inputs, batch[key])
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        raise DataError(
            'data must be a pair (inputs, targets), a dict of inputs with the key "labels", or a '
            f"Dataset or DataLoader of either; got {type(batch).__name__}"
        )
    if len(batch) > 2 and not all(map(_is_part, batch[:-1])):
        raise DataError(
            "data must be a pair (inputs, targets), or several tensors of which the last is the "
            f"target; got a {type(batch).__name__} of {len(batch):,} other things"
        )
    y = as_tensor(batch[-1], "targets")
    given = batch[0] if len(batch) == 2 else tuple(batch[:-1])
    x = as_inputs(given, is_several(given, len(y), is_collated))
    if len(x) != len(y):
        raise DataError(f"there are {len(x)} inputs but {len(y)} targets")
    return x, y


def is_several(values: object, rows: int, is_collated: bool = False) -> bool:
    """Whether a sequence lists a network's inputs, and not the `rows` rows of one."""
    if not (isinstance(values, tuple | list) and values and all(map(_is_part, values))):
        return False
    is_ambiguous = all(len(part) == rows for part in values)
    return len(values) != rows or (is_ambiguous and (is_collated or isinstance(values, tuple)))


def _is_part(value: object) -> bool:
    return len(getattr(value, "shape", ())) > 0


def as_inputs(values: Any, are_several: bool) -> Tensor:
    """The inputs as a tensor, or as a `Bundle` in its place if there are several."""
    if isinstance(values, Bundle):
        values = values.as_given()
        are_several = True
    names = None
    if isinstance(values, Mapping) and values:
        if not all(isinstance(name, str) for name in values):
            raise DataError("the keys of a dict of inputs must be the names of forward's arguments")
        names = list(values)
        parts = [as_tensor(part, f"inputs {name!r}") for name, part in values.items()]
    elif are_several:
        parts = [as_tensor(part, "inputs") for part in values]
    else:
        return as_tensor(values, "inputs")
    lengths = [len(part) for part in parts]
    if len(set(lengths)) > 1:
        raise DataError(f"each input needs a row for each example, but they have {lengths} rows")
    return bundled(parts, names)


def as_tensor(values: Any, what: str) -> Tensor:
    """A dense tensor of finite numbers, with a row for each example. Refusals call it `what`."""
    if isinstance(values, pd.DataFrame):
        require_numbers(values, what)
    if hasattr(values, "toarray") or getattr(values, "layout", torch.strided) != torch.strided:
        method = "toarray" if hasattr(values, "toarray") else "to_dense"
        raise DataError(
            f"the {what} are sparse: make them dense with .{method}(), or if they are too large "
            "for that, pass a Dataset that makes one row dense at a time"
        )
    if not isinstance(values, Tensor):
        try:
            array = np.asarray(values)
            # A DataFrame that mixes numbers and booleans comes out as objects.
            dtype = float if array.dtype == object else None
            values = torch.from_numpy(np.require(array, dtype, requirements=["C", "W"]))
        except (TypeError, ValueError) as error:
            raise DataError(
                f"the {what} must be a rectangular array of numbers: encode text first"
            ) from error
    if values.ndim == 0:
        raise DataError(f"the {what} need a first axis that runs over the examples")
    # A sum is far cheaper than a mask, and is finite unless an entry is not or it overflows.
    if values.is_floating_point() and not values.sum().isfinite():
        bad_rows = (~values.isfinite()).reshape(len(values), -1).any(1).nonzero()
        if len(bad_rows):
            raise DataError(
                f"the {what} hold NaN or infinite values in {len(bad_rows)} row(s), first in "
                f"row {int(bad_rows[0])}: remove or impute them"
            )
    return values.detach()
