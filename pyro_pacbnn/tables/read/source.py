"""What was read from a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import Table


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """The examples of a file, not yet encoded. `len` gives their number.

    Attributes:
        lines: Where each example is: its line or row in a table, its index in an array, or its
            path in a folder of images.
        notes: What was skipped or guessed, in sentences for the user.
        dropped: The number of rows left out for lack of a target.
        test: The test examples, where the file has its own.
        identifiers: In a table read for prediction, the columns that identify its rows.
        beside: Columns that came apart from the inputs, such as each row's subject.
        features: A backbone's vectors for the images, or for each column of text.
        keys: With `features`, a row of bytes for each example that names what they came from.
        name: That of a named data set.
    """

    inputs: Table | np.ndarray | tuple[Path, ...] = field(repr=False)
    target: Cells | None = field(repr=False)
    options: ReadOptions = field(repr=False)
    lines: Sequence[int] | Sequence[str] = field(repr=False)
    notes: tuple[str, ...] = ()
    dropped: int = 0
    test: "Source | None" = None
    identifiers: dict[str, list[str]] = field(default_factory=dict, repr=False)
    beside: dict[str, Cells] = field(default_factory=dict, repr=False)
    features: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    keys: np.ndarray | None = field(default=None, repr=False)
    name: str = ""

    def __len__(self) -> int:
        return len(self.lines)
