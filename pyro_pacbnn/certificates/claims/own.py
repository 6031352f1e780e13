"""The user's own claims, of which nothing is taken on trust."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.labels import Numbers, TextLabels
from pyro_pacbnn.certificates.claims.rates import DECLINED_TOO, ClaimSpec, Decided, Rate, Scope
from pyro_pacbnn.errors import CertificateError

_ROWS_TRIED_ALONE = 100  # Of those that it holds of, and as many of the others.


class Outcomes:
    """How the certified function fares, with a row for each example, in your own labels.

    Numbers come as tensors. Labels that are texts come as NumPy arrays, which refuse to be compared
    with anything that is no label. Both combine with arrays, and with the Series of `columns`.
    """

    def __init__(self, claim: str, scope: Scope, decided: Decided, rows: Tensor) -> None:
        self._claim = claim
        self._scope = scope
        self._decided = decided
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def y(self) -> Any:
        """The targets."""
        labels = self._scope.split.labels
        if labels is None or not self._scope.classes:
            return self._as_labels(self._decided.y)
        return self._checked(labels[self._positions])

    @property
    def prediction(self) -> Any:
        """The predicted class or number."""
        return self._as_labels(self._decided.prediction)

    @property
    def wrong(self) -> Tensor:
        """Whether that differs from `y`. A number is wrong beyond the loss's tolerance."""
        self._scope.require_wrong(self._claim)
        return self._decided.wrong[self._rows].as_subclass(Numbers)

    @property
    def outputs(self) -> Tensor:
        """The log-probabilities, with a column for each of `classes`, or the predicted number."""
        return self._decided.outputs[self._rows].as_subclass(Numbers)

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels that the model knows."""
        return tuple(self._scope.classes)

    @property
    def columns(self) -> pd.DataFrame:
        """The rows' inputs, if the data is a table."""
        table = self._scope.split.columns
        if table is None:
            raise CertificateError(
                f"the claim {self._claim} reads columns, and the inputs are no DataFrame"
            )
        return table.iloc[self._positions].reset_index(drop=True)

    def probability(self, label: Any) -> Tensor:
        """The model's probability of one class."""
        (index,) = self._scope.labels(label, self._claim)
        return self.outputs[:, index].exp()

    @property
    def _positions(self) -> np.ndarray:
        return self._decided.positions[self._rows].numpy()

    def _as_labels(self, values: Tensor) -> Any:
        values = values[self._rows]
        if not self._scope.classes:
            return values.as_subclass(Numbers)
        # The index -1 stands for a class that the model does not know.
        labels = pd.Series(self._scope.classes).to_numpy()[values.numpy()]
        if (values < 0).any():
            labels = np.where(values.numpy() < 0, -1 if labels.dtype.kind in "if" else None, labels)
        return self._checked(labels)

    def _checked(self, labels: np.ndarray) -> Any:
        if labels.dtype.kind in "biuf":
            return torch.from_numpy(labels).as_subclass(Numbers)
        checked = labels.astype(object).view(TextLabels)
        checked.scope = self._scope
        return checked


class Claim(ClaimSpec):
    """Subclass it for an upper bound on how often `failed` holds, among the examples of `among`.

    Each returns a boolean for each row, from that row alone and from nothing that was fitted to
    the bound's examples. Neither sees which rows are declined, so declining never makes one right.

    Attributes:
        name: The claim's name. By default, its class's.
        sentence: What is promised, with `{}` for the amount.
    """

    name: str | None = None
    sentence: str | None = None

    def among(self, rows: Outcomes) -> Any:
        """The examples that the claim is about: by default all."""
        return torch.ones(len(rows), dtype=torch.bool).as_subclass(Numbers)

    def failed(self, rows: Outcomes) -> Any:
        """Those that count against the model: by default the wrong ones."""
        return rows.wrong

    def rates(self, scope: Scope) -> list[Rate]:
        name = self.name or type(self).__name__
        sentence = self.sentence or f"The failure {name!r} happens at most {{}} of the time"
        before, blank, after = sentence.rstrip(".").partition("{}")
        if not blank:
            raise CertificateError(f"the sentence of {name} needs {{}} where the amount goes")
        rate = Rate(
            name=name,
            words=(before.rstrip(), after.lstrip() + DECLINED_TOO),
            among=partial(_row_by_row, name, self.among, scope),
            failed=partial(_row_by_row, name, self.failed, scope),
        )
        return [rate]


def _row_by_row(
    name: str, event: Callable[[Outcomes], Any], scope: Scope, decided: Decided
) -> Tensor:
    def on(rows: Tensor) -> Tensor:
        found = np.asarray(event(Outcomes(name, scope, decided, rows))).copy()
        if found.dtype != bool or found.shape != rows.shape:
            raise CertificateError(f"the claim {name} must give one boolean for each row")
        return torch.from_numpy(found)

    positions = torch.arange(len(decided.y))
    whole = on(positions)
    # Pairs of one row: a mean or a rank among the others cannot survive that.
    sides = positions[whole], positions[~whole]
    for row in torch.cat([side[:: 1 + len(side) // _ROWS_TRIED_ALONE] for side in sides]):
        if (on(row.repeat(2)) != whole[row]).any():
            raise CertificateError(
                f"what the claim {name} says of a row depends on the other rows, or on chance. "
                "Fix any threshold beforehand"
            )
    return whole
