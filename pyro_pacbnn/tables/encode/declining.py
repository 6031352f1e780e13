"""Rows with a value for which training gave no example, and which are left unanswered."""

from dataclasses import dataclass, field

import numpy as np

from pyro_pacbnn.wording import Caution, counted, listed

_CHECK = "Their predictions are guesses."


@dataclass
class Declined:
    """Collects such rows, one column at a time.

    Attributes:
        rows: True for each row that is left unanswered.
    """

    rows: np.ndarray
    _with_gaps: dict[str, np.ndarray] = field(default_factory=dict)
    _respelled: dict[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def none_of(cls, count: int) -> "Declined":
        return cls(np.zeros(count, bool))

    def for_a_gap(self, column: str, rows: np.ndarray) -> None:
        """Add the rows that lack a value in a column that training always had."""
        self._add(self._with_gaps, column, rows)

    def for_a_spelling(self, column: str, rows: np.ndarray) -> None:
        """Add the rows whose category may or may not be a known one."""
        self._add(self._respelled, column, rows)

    def notes(self, *, as_cautions: bool) -> list[str]:
        """A sentence for each reason."""
        reasons = {
            "a value is missing where training never had a gap": self._with_gaps,
            "a category differs from training's in its capitals or zeros, and may be another "
            "value": self._respelled,
        }
        notes = []
        for reason, columns in reasons.items():
            if columns:
                rows = counted(int(np.any([*columns.values()], axis=0).sum()), "row")
                notes.append(f"Left {rows} unanswered, as {reason} ({listed([*columns])}).")
        return [Caution(f"{note} {_CHECK}") for note in notes] if as_cautions else notes

    def _add(self, columns: dict[str, np.ndarray], column: str, rows: np.ndarray) -> None:
        if rows.any():
            columns[column] = rows
            self.rows |= rows
