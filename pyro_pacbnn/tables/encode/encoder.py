"""The encoder: everything that preprocessing learns, fitted on the prior's rows alone."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from pyro_pacbnn._records import from_stored
from pyro_pacbnn.errors import DataError, StorageError
from pyro_pacbnn.tables.encode.array_inputs import ArrayInputs, fit_arrays
from pyro_pacbnn.tables.encode.columns import NumberColumn
from pyro_pacbnn.tables.encode.declining import Declined
from pyro_pacbnn.tables.encode.features import BackboneRecord, TextColumn
from pyro_pacbnn.tables.encode.labels import Labels, label_key
from pyro_pacbnn.tables.encode.table_inputs import TableInputs, fit_table
from pyro_pacbnn.tables.encode.targets import Target, fit_target
from pyro_pacbnn.tables.read.cells import tidy
from pyro_pacbnn.tables.read.dates import DATE
from pyro_pacbnn.tables.read.numerals import read_numbers
from pyro_pacbnn.tables.read.options import EDITION, Task
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table

# An encoder is stored in the oldest format whose readers would give the same results.
FORMAT = 5
# Left out while unset, so that an earlier encoder is written as it was stored.
_LATER_KEYS: dict[str, object] = {
    "percent": None,
    "knots": [],
    "indexed": False,
    "kind": None,
    "nan_share": None,
    "is_complete": False,
}
_KEYS_OF_FORMAT_3 = ("edition", "merge_labels", "with_gaps")

_NOTATION = (
    "How the file is written (delimiter, header, decimal mark, date order, spellings of missing) "
    "was detected from all of it, and is taken as fixed before the rows were drawn."
)
_OPTIONS = (
    "The options that pick and type the columns were chosen without fitting to the bound's rows."
)
_MERGED = (
    "Labels that differ only in letter case, a final full stop or the way a number is written "
    "count as one class."
)
_LABELLED = "Rows without a target were dropped: the bound is about examples that have one."


@dataclass(frozen=True, eq=False)
class Encoded:
    """Arrays for a network.

    Attributes:
        x: float32, of shape [N, *input_shape].
        y: Class indices (int64, -1 for a label that the prior's rows lack), or the standardised
            quantity (float32). None for unlabelled examples.
        notes: What was filled in, merged or unseen, in sentences for the user.
        is_declined: True for a row that is to be left unanswered, since it lacks a value that
            training always had, or has a category that may or may not be a known one.
    """

    x: np.ndarray
    y: np.ndarray | None
    notes: tuple[str, ...]
    is_declined: np.ndarray


@dataclass(frozen=True)
class Encoder:
    """A fixed map from a file's examples to arrays. Made by `fit_encoder` or `Encoder.plain`.

    Attributes:
        notes: Which columns were left out or read as categories, in sentences for the user.
        assumptions: What a certificate on the encoded data takes on trust.
        backbone: The pretrained network whose features it takes in place of texts or images.
    """

    inputs: TableInputs | ArrayInputs = field(repr=False)
    output: Target = field(repr=False)
    notes: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    backbone: BackboneRecord | None = field(default=None, repr=False)

    @property
    def task(self) -> Task:
        return "regression" if self.output.labels is None else "classification"

    @property
    def task_reason(self) -> str:
        return self.output.reason

    @property
    def target(self) -> str:
        return self.output.name

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels in the user's spelling, in the order of the network's outputs."""
        return () if self.output.labels is None else self.output.labels.names

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.inputs.shape

    @property
    def texts(self) -> list[TextColumn]:
        """The columns that the backbone reads."""
        columns = self.inputs.columns if isinstance(self.inputs, TableInputs) else ()
        return [column for column in columns if isinstance(column, TextColumn)]

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    @property
    def target_mean(self) -> float:
        return self.output.mean

    @property
    def target_scale(self) -> float:
        """In the user's units, a prediction y is `y * target_scale + target_mean`."""
        return self.output.scale

    def encode(self, source: Source) -> Encoded:
        """Encode every example of `source`, in order."""
        x, notes, declined = self.inputs.encode(source)
        if self.inputs.edition == 1:
            declined = Declined.none_of(len(x))
        notes += declined.notes(as_cautions=source.target is None)
        finite = np.isfinite(x).all(axis=tuple(range(1, x.ndim)))
        y = None
        if source.target is not None:
            y, target_notes = self.output.encode(source.target)
            notes += target_notes
            finite &= np.isfinite(y)
        if not finite.all():
            raise DataError(
                f"The example at {source.lines[int(finite.argmin())]} has a value so far from "
                "those of the prior's rows that it overflows when scaled. Correct or remove it."
            )
        return Encoded(x, y, tuple(notes), declined.rows)

    @classmethod
    def plain(
        cls,
        input_shape: Sequence[int],
        *,
        classes: Sequence[object] = (),
        target: str = "target",
        target_mean: float = 0.0,
        target_scale: float = 1.0,
        columns: Sequence[str] | None = None,
        mean: ArrayLike = 0.0,
        scale: ArrayLike = 1.0,
    ) -> "Encoder":
        """An encoder with given constants: x = (value - mean) / scale, by feature or channel.

        It takes a table if `columns` names the features, and otherwise arrays. For a shape
        (channels, height, width) it also takes images, with pixels in [0, 1] before scaling.
        """
        shape = tuple(map(int, input_shape))
        means = _repeated(mean, shape[0])
        scales = _repeated(scale, shape[0])
        inputs: TableInputs | ArrayInputs
        inputs = ArrayInputs(shape, means, scales, eight_bit=len(shape) == 3, edition=EDITION)
        if columns is not None:
            numbers = zip(map(tidy, columns), means, scales, strict=True)
            inputs = TableInputs(
                tuple(NumberColumn(*column) for column in numbers), edition=EDITION
            )
        names = tuple(map(str, classes))
        keys = map(label_key, names, read_numbers(pa.array(names, pa.string())).point.tolist())
        labels = Labels(names, tuple(keys), exact=False) if names else None
        reason = "fixed by the data set"
        return cls(inputs, Target(target, reason, labels, float(target_mean), float(target_scale)))

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values. They hold statistics, categories and classes of the prior's rows."""
        content = json.loads(json.dumps({"format": self._oldest_format(), **asdict(self)}))
        if self.output.transformed is None:
            del content["output"]["transformed"]
        if self.backbone is None:
            del content["backbone"]
        elif not self.backbone.by_its_library:
            for key in ("by_its_library", "revision", "bits"):
                del content["backbone"][key]
        if isinstance(self.inputs, ArrayInputs) and self.inputs.bits is None:
            del content["inputs"]["bits"]
        if self.inputs.edition == 1:
            for key in _KEYS_OF_FORMAT_3:
                content["inputs"].pop(key, None)
        for column in content["inputs"].get("columns", ()):
            for key, unset in _LATER_KEYS.items():
                if key in column and column[key] == unset:
                    del column[key]
        return content

    def _oldest_format(self) -> int:
        """Readers of format 1 pass over a column's `kind`, which must not change its numbers."""
        if self.output.transformed is not None:
            return FORMAT
        if self.inputs.edition > 1:
            return 3 if self.inputs.edition == 2 else 4
        if not isinstance(self.inputs, TableInputs):
            return 1
        has_absent_date = any(
            re.fullmatch(DATE, text.strip().lower()) for text in self.inputs.missing
        )
        for column in self.inputs.columns:
            if isinstance(column, TextColumn) or column.kind is None:
                continue
            if column.kind == "durations":
                return 2
            if isinstance(column, NumberColumn) and (
                (column.kind == "booleans" and column.lenient) or (column.dates and has_absent_date)
            ):
                return 2
        return 1

    @classmethod
    def from_dict(cls, content: dict[str, Any]) -> "Encoder":
        """The inverse of `to_dict`. Raises `StorageError` on anything else."""
        if isinstance(content, dict) and content.get("format", 1) not in range(1, FORMAT + 1):
            raise StorageError(
                f"The stored encoder has format {content['format']!r}, and this release reads "
                f"up to {FORMAT}. Upgrade pyro-pacbnn."
            )
        return from_stored(cls, content, "The stored encoder")


def _repeated(given: ArrayLike, count: int) -> tuple[float, ...]:
    return tuple(np.broadcast_to(np.asarray(given, float).ravel(), count).tolist())


def fit_encoder(source: Source, rows: ArrayLike, *, embedded: bool = False) -> Encoder:
    """Fit the preprocessing on `rows`, the indices of the prior's examples in `source`.

    The task, the classes, each column's type, the columns left out, the categories, and the
    means and scales depend on those rows alone. The other rows can only cause a refusal.
    `embedded` adds what the table network needs: knots, and indices for many categories.

    Raises:
        DataError: A column or the target cannot be used as it is.
    """
    if source.target is None:
        raise DataError("An encoder is fitted on labelled examples. Use read_labelled.")
    chosen = np.unique(np.asarray(rows))
    if len(chosen) < 2:
        raise DataError("The prior needs at least two rows, to set the scaling and the classes.")
    if chosen.dtype.kind not in "iu" or chosen[0] < 0 or chosen[-1] >= len(source):
        raise DataError(f"The prior's rows must be indices from 0 to {len(source) - 1}.")
    output = fit_target(source, chosen)
    assumptions = [_LABELLED] if source.dropped else []
    if output.labels is not None and output.labels.merges(source.target):
        assumptions.append(_MERGED)
    if not isinstance(source.inputs, Table):
        return Encoder(fit_arrays(source, chosen), output, (), tuple(assumptions))
    options = source.options
    assumptions.append(_NOTATION)
    if options.drop or options.categorical or options.numeric or options.text or options.missing:
        assumptions.append(_OPTIONS)
    inputs, notes = fit_table(source, chosen, embedded)
    return Encoder(inputs, output, tuple(notes), tuple(assumptions))
