"""A table's columns, and finding them by name."""

import difflib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read.cells import Cells, name_key, tidy
from pyro_pacbnn.tables.read.numerals import read_numbers
from pyro_pacbnn.vocabulary import is_offered, setting
from pyro_pacbnn.wording import Caution, Placeholder, listed, shown

UNNAMED_INDEX = "(index)"


@dataclass(frozen=True)
class Table:
    """Columns of equal length.

    Attributes:
        lines: Where each row is in its file.
        rows_in_file: The number of rows that were read, which `take` does not change.
        notes: What was skipped or guessed, in sentences for the user.
    """

    columns: tuple[Cells, ...]
    lines: np.ndarray
    rows_in_file: int
    notes: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def take(self, rows: np.ndarray) -> "Table":
        """The table with only the rows at these positions."""
        columns = tuple(column.take(rows) for column in self.columns)
        return replace(self, columns=columns, lines=self.lines[rows])

    @cached_property
    def _by_key(self) -> dict[str, list[Cells]]:
        groups = defaultdict(list)
        for column in self.columns:
            groups[name_key(column.name)].append(column)
        return dict(groups)

    def named(self, name: str) -> list[Cells]:
        """The columns of that name, or else those that differ in case, spaces or underscores."""
        alike = self._by_key.get(name_key(name), [])
        return [column for column in alike if column.name == tidy(name)] or alike

    def find(self, name: str) -> Cells:
        """The one column that is `named` so. None or several raise `DataError`."""
        found = self.named(name)
        if not found:
            raise DataError(f"There is no column {shown(name)}. {self.suggestion(name)}")
        if len(found) > 1:
            raise DataError(f"{len(found)} columns are named {shown(name)}. Rename all but one.")
        return found[0]

    def headless_hint(self, beyond_doubt: bool = False) -> str:
        """What to do if the names look like the cells below them, and otherwise nothing."""
        if not is_offered("header"):
            return ""
        alike = [_is_like_its_cells(column) for column in self.columns]
        numbers = [float(name) for name in self.names if name.replace(".", "", 1).isdecimal()]
        # Years, wavelengths and positions are real names, and they rise.
        are_names = len(numbers) > 1 and numbers == sorted(set(numbers))
        if 2 * sum(alike) <= len(alike):
            return ""
        if beyond_doubt and (are_names or not all(alike)):
            return ""
        return (
            f"The first row ({listed(self.names, 4)}) looks like data: if the file has no header, "
            f"pass {setting('header', 0)}, and the columns are column1 to column{len(self.names)}."
        )

    def suggestion(self, name: str) -> str:
        """What to try, when no column has this name."""
        if hint := self.headless_hint():
            return hint
        if doubts := [note for note in self.notes if isinstance(note, Caution)]:
            return f"The columns are {listed(self.names, 20)}. {doubts[0]}"
        if close := nearest(name, self.names):
            return close
        if not is_offered("header"):
            return f"The columns are {listed(self.names, 20)}."
        return (
            f"The columns are {listed(self.names, 20)}; if these are not the names, pass "
            f"{setting('header', Placeholder('LINE'))} or {setting('delimiter')}."
        )


def nearest(name: str, names: Sequence[str]) -> str | None:
    """A question that offers the closest of the names, if one is close."""
    keys = {name_key(known): known for known in names}
    close = difflib.get_close_matches(name_key(name), keys, n=1)
    close = close or [key for key in keys if name_key(name) and key.startswith(name_key(name))]
    return f"Did you mean {shown(keys[close[0]])}?" if close else None


def _is_like_its_cells(column: Cells) -> bool:
    if 2 * np.isnan(column.values).sum() < len(column.values):
        return not np.isnan(read_numbers(pa.array([column.name.replace(",", ".")])).point[0])
    return column.texts.index(column.name).as_py() >= 0
