"""Sets of labels: the classes of a target, and the categories of a column."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import listed, shown

UNSEEN = -1


@dataclass(frozen=True)
class Labels:
    """`names` are the user's own spellings, and `keys` what a cell is matched by."""

    names: tuple[str, ...]
    keys: tuple[str, ...]
    exact: bool

    @classmethod
    def fit(cls, cells: Cells, *, exact: bool) -> "Labels":
        """The labels in the cells. Unless `exact`, spellings with one `label_key` are one."""
        spellings = spellings_by_key(cells, exact)
        keys = tuple(sorted(spellings, key=_numbers_in_order))
        names = (_commonest(spellings[key]) for key in keys)
        return cls(tuple(names), keys, exact)

    def codes(self, cells: Cells) -> np.ndarray:
        """Each row's index into `names`, or `UNSEEN`."""
        index = {key: code for code, key in enumerate(self.keys)}
        _, rows, inverse = np.unique(cells.codes, return_index=True, return_inverse=True)
        codes = [index.get(key, UNSEEN) for key in _keys(cells, rows, self.exact)]
        return np.array(codes, np.int64)[inverse]

    def merges(self, cells: Cells) -> list[str]:
        """A note, if different spellings in the cells are read as one label."""
        merged = [s for key, s in spellings_by_key(cells, self.exact).items() if key and len(s) > 1]
        if not merged:
            return []
        return [
            f"In column {shown(cells.name)}, read {listed(sorted(merged[0]))} as one label"
            f"{' (and more like them)' if len(merged) > 1 else ''}; "
            f"{setting('exact_labels', True)} keeps them apart."
        ]


def _commonest(spellings: Counter[str]) -> str:
    """In a tie it is the first in sorted order, so that the order of the rows does not matter."""
    return min(spellings, key=lambda text: (-spellings[text], text))


def _keys(cells: Cells, rows: np.ndarray, exact: bool) -> list[str]:
    """Each row's key. That of a missing value is empty."""
    keys = cells.strings(rows)
    if not exact:
        keys = list(map(label_key, keys, cells.numbers[rows].tolist()))
    return ["" if missing else key for key, missing in zip(keys, cells.missing[rows], strict=True)]


def label_key(text: str, number: float) -> str:
    """What a label is matched by: its number, or its text without case or a final full stop."""
    if abs(number) < 1e15:  # Longer codes lose digits as floats. NaN fails the test too.
        return f"{number + 0.0:.15g}"
    return text.casefold().removesuffix(".") or text


def spellings_by_key(cells: Cells, exact: bool) -> dict[str, Counter[str]]:
    """For each key, how often each of its spellings occurs."""
    _, rows, counts = np.unique(cells.codes, return_index=True, return_counts=True)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for key, text, count in zip(
        _keys(cells, rows, exact), cells.strings(rows), counts, strict=True
    ):
        spellings[key][text if key else ""] += count
    return spellings


def _numbers_in_order(key: str) -> tuple[float, str]:
    """A sort key that puts numbers first, by size, and then words."""
    try:
        return float(np.nan_to_num(float(key), nan=np.inf)), key
    except ValueError:
        return np.inf, key
