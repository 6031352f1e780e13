"""Tell a batch that is sent again from a new one.

Honest rows are often equal, and so are small honest batches of them. Dropping those would bias the
evidence. So a batch passes for a repeat only where chance is no explanation: of independent rows,
each order is as likely, and a batch with m possible orders equals a given one with
chance 1/m at most.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd
from scipy.special import gammaln

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Placeholder, shown

_ROWS_READ = 1000
_ROWS_OF_A_START = 16
_FEWEST_ORDERS = math.log(1e6)


@dataclass(frozen=True)
class Fingerprint:
    """Hashes of a batch.

    Attributes:
        content: Of its inputs and targets, in their order.
        is_telling: Whether no new batch would have that by chance.
        in_any_order: Of the same in any order, if no new batch would have it by chance.
        start: Of its first inputs, under the same condition.
    """

    content: str
    is_telling: bool
    in_any_order: str | None
    start: str | None


class Fingerprinter:
    """It reads a batch a part at a time."""

    def __init__(self) -> None:
        self._content = hashlib.sha256()
        self._sum = 0
        self._first_rows = np.empty(0, np.uint64)
        self._first_inputs = np.empty(0, np.uint64)

    def add(self, inputs: np.ndarray, rows: np.ndarray) -> None:
        """Each row's hash without its target, and with it."""
        self._content.update(rows.astype("<u8").tobytes())
        self._sum = (self._sum + int(rows.sum())) % 2**64
        self._first_rows = np.append(self._first_rows, rows[:_ROWS_READ])[:_ROWS_READ]
        self._first_inputs = np.append(self._first_inputs, inputs[:_ROWS_READ])[:_ROWS_OF_A_START]

    def fingerprint(self) -> Fingerprint:
        is_telling = _has_many_orders(self._first_rows)
        are_distinct = len(pd.unique(self._first_rows)) == len(self._first_rows)
        start = hashlib.sha256(self._first_inputs.astype("<u8").tobytes()).hexdigest()[:16]
        return Fingerprint(
            content=self._content.hexdigest()[:16],
            is_telling=is_telling,
            in_any_order=f"{self._sum:016x}" if is_telling and are_distinct else None,
            start=start if _has_many_orders(self._first_inputs) else None,
        )


class Sent(Protocol):
    """What is needed of a batch."""

    @property
    def name(self) -> str | None: ...
    @property
    def labelled(self) -> int: ...
    @property
    def fingerprint(self) -> Fingerprint: ...


def repeated(new: Sent, earlier: Sequence[Sent]) -> int | None:
    """The number, from 1, of the batch that `new` repeats.

    Raises:
        DataError: If it may be a repeat or not, or repeats a part.
    """
    ours = new.fingerprint
    for number, old in enumerate(earlier, 1):
        theirs = old.fingerprint
        is_reordered = ours.in_any_order is not None and ours.in_any_order == theirs.in_any_order
        is_equal = ours.content == theirs.content
        is_named_alike = new.name is not None and new.name == old.name
        if is_reordered or (is_equal and (ours.is_telling or is_named_alike)):
            return number
        if is_equal and new.name is None and new.labelled:
            raise DataError(
                f"These rows equal those of batch {number}, and are too few or too alike to tell a "
                "repeat from chance. Nothing was counted. Give each batch a name of its own, with "
                f"{setting('batch', Placeholder('NAME'))}."
            )
        if new.labelled and old.labelled and ours.start is not None and ours.start == theirs.start:
            name = "" if old.name is None else f" ({shown(old.name)})"
            raise DataError(
                f"These rows begin as batch {number}{name} did, but go on otherwise or have other "
                "labels. A row that counts twice could raise a false alarm, so nothing was "
                "counted. Send only the rows that are new."
            )
    return None


def _has_many_orders(hashes: np.ndarray) -> bool:
    counts = np.unique(hashes, return_counts=True)[1]
    return bool(gammaln(len(hashes) + 1) - gammaln(counts + 1).sum() >= _FEWEST_ORDERS)
