"""Tell a batch that is sent again from a new one.

Honest rows are often equal, and so are small honest batches of them. Dropping those would bias the
evidence. So a batch passes for a repeat only where chance is no explanation: of independent rows,
each order is as likely, and a batch with m possible orders equals a given one with chance 1/m at
most.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import gammaln

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Placeholder

_ROWS_OF_AN_OPENING = 1000
_ROWS_OF_A_START = 16
_FEWEST_ORDERS = math.log(1e6)
# A kind of row recurs exactly as often with a chance of about 1/e at most, so this is 1e-6 again.
_FEWEST_KINDS = 16


@dataclass(frozen=True)
class Fingerprint:
    """What a batch is known by. Its hashes cover the inputs as the model reads them.

    Attributes:
        name: The user's name for it.
        stamp: The name of its file, with the time at which that was written.
        content: A hash of its inputs and targets, in their order.
        is_telling: Whether no new batch would have that by chance.
        in_any_order: A hash of the same in any order, if no new batch would have it by chance.
        opening: How many of its first rows are hashed on their own, and that hash.
        start: A hash of its first inputs, under the same condition, if it has labels.
    """

    name: str | None
    stamp: str | None
    content: str
    is_telling: bool
    in_any_order: str | None
    opening: tuple[int, str]
    start: str | None


class Fingerprinter:
    """It reads a batch a part at a time."""

    def __init__(self, name: str | None, stamp: str | None) -> None:
        self._name = name
        self._stamp = stamp
        self._has_labels = False
        self._content = hashlib.sha256()
        self._sum = 0
        self._rows = np.empty(0, np.uint64)
        self._inputs = np.empty(0, np.uint64)

    def add(self, inputs: np.ndarray, y: np.ndarray) -> None:
        """The hash of each row's inputs, and its target or NaN."""
        rows = pd.util.hash_array(inputs ^ pd.util.hash_array(np.nan_to_num(y + 0.0, nan=np.inf)))
        self._has_labels |= not np.isnan(y).all()
        self._content.update(rows.astype("<u8").tobytes())
        self._sum = (self._sum + int(rows.sum())) % 2**64
        self._rows = np.append(self._rows, rows[:_ROWS_OF_AN_OPENING])[:_ROWS_OF_AN_OPENING]
        self._inputs = np.append(self._inputs, inputs[:_ROWS_OF_A_START])[:_ROWS_OF_A_START]

    def fingerprint(self) -> Fingerprint:
        is_telling = _has_many_orders(self._rows)
        is_varied = len(pd.unique(self._rows)) >= _FEWEST_KINDS
        has_start = self._has_labels and _has_many_orders(self._inputs)
        return Fingerprint(
            name=self._name,
            stamp=self._stamp,
            content=self._content.hexdigest()[:16],
            is_telling=is_telling,
            in_any_order=f"{self._sum:016x}" if is_varied else None,
            opening=(len(self._rows), _digest(self._rows)),
            start=_digest(self._inputs) if has_start else None,
        )

    def repeated(self, earlier: Sequence[Fingerprint]) -> int | None:
        """The number, from 1, of the batch that this one repeats.

        Raises:
            DataError: If it may be a repeat or not, or repeats a part.
        """
        ours = self.fingerprint()
        for number, theirs in enumerate(earlier, 1):
            if _is_the_same(ours, theirs):
                return number
        for number, theirs in enumerate(earlier if self._has_labels else (), 1):
            if doubt := self._doubt(ours, theirs, f"batch {number}"):
                raise DataError(f"Nothing was counted, since {doubt}")
        return None

    def _doubt(self, ours: Fingerprint, theirs: Fingerprint, other: str) -> str | None:
        naming = setting("batch", Placeholder("NAME"))
        has_a_new_name = ours.name not in (None, theirs.name)
        if ours.content == theirs.content:
            alike = f"these rows equal those of {other}, and are too few or too alike to tell a"
            way_out = f"If they are new, give each batch a name of its own, with {naming}."
            return None if has_a_new_name else f"{alike} repeat from chance. {way_out}"
        twice = "A row that counts twice could raise a false alarm: send only the rows that are new"
        rows, opening = theirs.opening
        if theirs.is_telling and _digest(self._rows[:rows]) == opening:
            return f"these rows begin with those of {other}. {twice}."
        if ours.start is not None and ours.start == theirs.start and not has_a_new_name:
            return (
                f"these inputs begin as those of {other} did. {twice}. If they all are, as with "
                f"inputs from a calendar, name each batch with {naming}."
            )
        return None


def _is_the_same(ours: Fingerprint, theirs: Fingerprint) -> bool:
    def share(field: str) -> bool:
        return getattr(ours, field) is not None and getattr(ours, field) == getattr(theirs, field)

    is_known = ours.is_telling or share("name") or share("stamp")
    return share("in_any_order") or (share("content") and is_known)


def _digest(hashes: np.ndarray) -> str:
    return hashlib.sha256(hashes.astype("<u8").tobytes()).hexdigest()[:16]


def _has_many_orders(hashes: np.ndarray) -> bool:
    counts = np.unique(hashes, return_counts=True)[1]
    return bool(gammaln(len(hashes) + 1) - gammaln(counts + 1).sum() >= _FEWEST_ORDERS)
