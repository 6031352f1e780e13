"""What was read from a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import Table


@dataclass(frozen=True, kw_only=True, eq=False)
class Source:
    """The examples of a file, not yet encoded. `len` gives their number.

    Attributes:
        inputs: A table, an array, or images. Those are files, or pixels from memory.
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

    inputs: Table | np.ndarray | tuple[Any, ...] = field(repr=False)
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

    def take(self, rows: ArrayLike) -> "Source":
        """The examples at these positions, in this order, or those that a boolean mask marks.

        `notes`, `dropped` and `test` describe the whole file, and stay as they are.
        """
        positions = np.arange(len(self))[np.asarray(rows) if np.size(rows) else slice(0)]
        inputs: Table | np.ndarray | tuple[Any, ...]
        if isinstance(self.inputs, Table):
            inputs = self.inputs.take(positions)
        elif isinstance(self.inputs, np.ndarray):
            inputs = self.inputs[positions]
        else:
            inputs = tuple(self.inputs[row] for row in positions)
        return replace(
            self,
            inputs=inputs,
            target=None if self.target is None else self.target.take(positions),
            lines=np.asarray(self.lines)[positions].tolist(),
            identifiers={
                name: [texts[row] for row in positions] for name, texts in self.identifiers.items()
            },
            beside={name: cells.take(positions) for name, cells in self.beside.items()},
            features={name: values[positions] for name, values in self.features.items()},
            keys=None if self.keys is None else self.keys[positions],
        )
