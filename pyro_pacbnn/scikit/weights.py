"""`sample_weight` and `class_weight`, which shape training and never what a certificate counts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_pacbnn.data.split import Split
from pyro_pacbnn.data.subjects import require_aligned
from pyro_pacbnn.errors import DataError

UNWEIGHTED = (
    "The weights shaped training alone, and no row's weight was fitted to other rows. In every "
    "bound each example counts the same."
)


@dataclass(frozen=True, eq=False)
class Weights:
    """The two arguments, as the user gave them."""

    of_rows: Any
    of_classes: Any

    @property
    def are_given(self) -> bool:
        return self.of_rows is not None or self.of_classes is not None

    def put_on(self, split: Split, X: Any, y: np.ndarray, positions: np.ndarray) -> Split:
        """`positions` say where each row of the split is in `X` and `y`."""
        if not self.are_given:
            return split
        first = split.first_rows.numpy() if len(split.first_rows) else slice(None)
        weights = self._of_each_row(X, len(y))[positions]
        weights = weights * self._by_class(y[positions], y[positions][first])
        if not weights[first].any():
            raise DataError("The weights of all the rows that train the model are zero.")
        examples = replace(split.examples, weights=torch.from_numpy(weights))
        return replace(split, examples=examples)

    def _of_each_row(self, X: Any, rows: int) -> np.ndarray:
        if self.of_rows is None:
            return np.ones(rows)
        require_aligned(self.of_rows, (X, None), "sample_weight")
        try:
            weights = np.asarray(self.of_rows, dtype=np.float64)
        except (TypeError, ValueError):
            raise DataError(
                "sample_weight takes a number for each row, and no column's name."
            ) from None
        if weights.shape not in ((), (rows,)):
            raise DataError(
                f"sample_weight needs one entry for each of the {rows:,} rows, and has shape "
                f"{list(weights.shape)}."
            )
        return _checked(np.broadcast_to(weights, rows), "sample_weight")

    def _by_class(self, y: np.ndarray, of_training: np.ndarray) -> np.ndarray:
        """Balance is measured on the training part, so that it cannot read the counted rows."""
        weights = self.of_classes
        if weights is None:
            return np.ones(len(y))
        if isinstance(weights, str) and weights == "balanced":
            counts = pd.Series(of_training).value_counts()
            weights = (len(of_training) / (len(counts) * counts)).to_dict()
        if not isinstance(weights, Mapping):
            raise DataError(f'class_weight must be "balanced" or a dict by label, not {weights!r}.')
        codes, labels = pd.factorize(y)
        if unknown := [label for label in weights if label not in labels.tolist()]:
            raise DataError(
                f"class_weight names {unknown[0]!r}, and the classes are {labels.tolist()[:20]}."
            )
        by_label = np.array([weights.get(label, 1.0) for label in labels.tolist()], dtype=float)
        return _checked(by_label, "class_weight")[codes]


def _checked(weights: np.ndarray, name: str) -> np.ndarray:
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise DataError(f"{name} must hold finite numbers, none of them negative.")
    return weights
