"""The expected cost under a matrix of costs, which also chooses the rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.rates import DECLINED_TOO, ClaimSpec, Decided, Rate, Scope
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.wording import listed

Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class Cost(ClaimSpec):
    """An upper bound on the mean cost of a prediction.

    The certified function then predicts the class of least expected cost under the model's
    probabilities, in place of the likeliest. An example of a class that the model does not know
    counts at the greatest cost.

    Attributes:
        matrix: `matrix[true][predicted]`, as a dict of dicts by label, in which a right prediction
            costs 0 unless it is listed. Or a DataFrame with the true classes as its index, or a
            list of lists.
        labels: The classes of a list of lists. By default they are the model's, in its order.
    """

    matrix: Any
    _: KW_ONLY
    labels: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        matrix = self.matrix
        labels = self.labels
        if isinstance(matrix, pd.DataFrame):
            matrix = matrix.to_dict("index")
        if isinstance(matrix, Mapping):
            labels, matrix = _listed_costs(matrix)
        object.__setattr__(self, "matrix", _checked(matrix))
        if labels is None:
            return
        labels = tuple(label.item() if hasattr(label, "item") else label for label in labels)
        if not len(labels) == len(set(labels)) == len(self.matrix):
            raise CertificateError(
                f"Cost has a matrix of {len(self.matrix)} classes, and the classes are "
                f"{listed(labels, 20)}"
            )
        object.__setattr__(self, "labels", labels)

    def with_labels(self, labels: Sequence[Any]) -> Self:
        """With these as the classes of a matrix that names none."""
        return self if self.labels is not None else replace(self, labels=labels)

    def of_the_classes(self, scope: Scope) -> Matrix:
        """The matrix with a row and a column for each of the model's classes, in their order."""
        scope.labels(None, "Cost")
        labels = list(self.with_labels(scope.classes).labels or ())
        absent = [name for name in scope.classes if name not in labels]
        if absent:
            raise CertificateError(
                f"Cost has no costs for the class {absent[0]!r}: it names {list(labels[:20])}, and "
                f"the classes are {scope.listed_classes}"
            )
        order = [labels.index(name) for name in scope.classes]
        return tuple(tuple(self.matrix[true][predicted] for predicted in order) for true in order)

    def rates(self, scope: Scope) -> list[Rate]:
        low = min(map(min, self.matrix))
        high = max(map(max, self.matrix))
        costs = torch.tensor(self.of_the_classes(scope), dtype=torch.float64)
        # The index -1 stands for an unknown class, and so finds the last row.
        costs = torch.cat([costs, torch.full_like(costs[:1], high)])

        def scaled(rows: Decided) -> Tensor:
            return (costs[rows.y, rows.prediction] - low) / (high - low)

        def best_constant(rows: Decided) -> float:
            shares = (rows.y % len(costs)).bincount(minlength=len(costs)).double() / len(rows.y)
            return float((shares @ costs).min())

        rate = Rate(
            name="cost",
            words=("Its predictions cost at most", f"on average{DECLINED_TOO}"),
            failed=scaled,
            measure="cost",
            span=(low, high),
            baseline=best_constant,
        )
        return [rate]

    def stored(self) -> dict[str, Any] | None:
        if type(self) is not Cost:
            return None
        labels = None if self.labels is None else list(self.labels)
        return {"type": "Cost", "matrix": list(map(list, self.matrix)), "labels": labels}


def _listed_costs(costs: Mapping[Any, Any]) -> tuple[list[Any], list[list[float]]]:
    if not all(isinstance(row, Mapping) for row in costs.values()):
        raise CertificateError('Cost takes a dict of dicts, such as {"ill": {"well": 10}, ...}')
    labels = list(dict.fromkeys([*costs, *(label for row in costs.values() for label in row)]))

    def cost(true: Any, predicted: Any) -> float:
        found = costs.get(true, {}).get(predicted, 0.0 if true == predicted else None)
        if found is None:
            raise CertificateError(
                f"Cost does not say what it costs to predict {predicted!r} for a true {true!r}"
            )
        return found

    return labels, [[cost(true, predicted) for predicted in labels] for true in labels]


def _checked(matrix: Any) -> Matrix:
    try:
        values = np.asarray(matrix, dtype=np.float64)
    except (TypeError, ValueError):
        values = np.array(math.nan)
    if values.ndim != 2 or values.shape[0] != values.shape[1] or not np.isfinite(values).all():
        raise CertificateError(
            "Cost takes a square matrix of finite numbers, as matrix[true][predicted]"
        )
    if len(values) < 2 or (values == values[:, :1]).all():
        raise CertificateError("under this matrix of costs every prediction costs the same")
    if (values.diagonal() > values.min(1)).any():
        raise CertificateError(
            "under this matrix a right prediction costs more than a wrong one. It takes costs, as "
            "matrix[true][predicted]: write a gain as a negative cost"
        )
    return tuple(map(tuple, values.tolist()))
