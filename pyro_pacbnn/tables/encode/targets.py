"""The target: whether it holds classes or quantities, and how it is coded."""

from dataclasses import dataclass

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.column_types import hardly_repeats, holds_numbers, refuse_quantities
from pyro_pacbnn.tables.encode.columns import checked_numbers, moments
from pyro_pacbnn.tables.encode.labels import UNSEEN, Labels
from pyro_pacbnn.tables.encode.spellings import refuse_doubtful_spellings
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.options import Task
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import counted, listed, shown

_FEW_VALUES = 20
_MOST_DROPPED_UNSAID = 0.01
# What a unit measures, and where it counts from.
_UNITS = {"seconds": ("durations", ""), "days": ("dates", " since 1970-01-01, in UTC")}


@dataclass(frozen=True)
class Transformed:
    """The scale on which a run's network learns a quantity: asinh(value / knee), standardised.

    Attributes:
        knee: None stands for the value itself.
        is_nonnegative: Whether no value was below 0, so that no prediction or interval is.
        mean: That of the transformed values, like `scale`.
        spread: The standard deviation of the values themselves, without their outliers.
    """

    knee: float | None
    is_nonnegative: bool
    mean: float
    scale: float
    spread: float


@dataclass(frozen=True)
class Target:
    """Classes if it has `labels`; otherwise a quantity, coded as (value - mean) / scale."""

    name: str
    reason: str
    labels: Labels | None = None
    mean: float = 0.0
    scale: float = 1.0
    transformed: Transformed | None = None

    def encode(self, cells: Cells) -> tuple[np.ndarray, list[str]]:
        """Each row's class index or scaled quantity, and notes for the user."""
        if self.labels is None:
            with np.errstate(over="ignore"):  # The encoder checks the result.
                return ((quantities(cells) - self.mean) / self.scale).astype(np.float32), []
        codes = self.labels.codes(cells)
        notes = self.labels.merges(cells)
        unseen = codes == UNSEEN
        if unseen.any():
            notes.append(
                f"The target has a label that the prior's rows lack in "
                f"{counted(int(unseen.sum()), 'row')} "
                f"({listed(list(dict.fromkeys(cells.strings(unseen))), 3)}): "
                "the model cannot predict it, so each counts as an error."
            )
        return codes, notes


def fit_target(source: Source, rows: np.ndarray) -> Target:
    """The task, and the classes or the scaling, from `rows` alone."""
    assert source.target is not None
    cells = source.target.take(rows)
    name = cells.name
    task = source.options.task
    reason = f"set by {setting('task')}"
    if task is None:
        task, reason = infer_task(cells, source)
    if task == "regression":
        values = quantities(cells)
        if np.ptp(values) == 0:
            raise _one_value(cells, source.target)
        return Target(name, reason, None, *moments(values))
    refuse_doubtful_spellings(source.target, source.options)
    labels = Labels.fit(cells, exact=source.options.exact_labels or cells.is_category)
    if len(labels.keys) == 1:
        raise _one_value(cells, source.target)
    if len(labels.keys) > limits.MAX_CLASSES or hardly_repeats(cells):
        raise DataError(
            f"The target {shown(name)} has {len(labels.keys):,} different values in the prior's "
            f"{len(cells):,} rows ({listed(labels.names, 3)}). Classes must repeat, and number at "
            f"most {limits.MAX_CLASSES:,}. Check {setting('target')}, or use "
            f"{setting('task', 'regression')} for numbers."
        )
    return Target(name, reason, labels)


def infer_task(cells: Cells, source: Source) -> tuple[Task, str]:
    """The task that the target suggests, and the reason in words."""
    if isinstance(source.inputs, tuple):
        return "classification", "each subfolder is a class"
    if cells.measured_in is not None:
        return "regression", f"the target holds {_UNITS[cells.measured_in][0]}"
    if cells.is_category:
        return "classification", "the target's type is categorical"
    if not holds_numbers(cells):
        refuse_quantities(cells, _as_classes())
        return "classification", "the target holds text"
    values = np.unique(quantities(cells))
    if len(values) <= 2:
        return "classification", "the target has two values"
    if (values % 1 != 0).any():
        return "regression", "the target has fractions"
    # Beside arrays, 0, 1, 2, ... is the usual way to write any number of classes.
    coded = isinstance(source.inputs, np.ndarray) and np.array_equal(values, np.arange(len(values)))
    if (coded or len(values) <= _FEW_VALUES) and len(cells) >= 3 * len(values):
        return "classification", f"the target has {len(values)} whole numbers that repeat"
    return "regression", f"the target has {len(values):,} different numbers"


def quantities(cells: Cells) -> np.ndarray:
    """Each row's number, in the user's unit. A target that is none is refused."""
    values = checked_numbers(cells, other_ways=_as_classes())
    absent = np.isnan(values)
    if absent.any():
        raise DataError(f"{cells.cite(absent)}, which is not a number.{_as_classes()}")
    return values


def _as_classes() -> str:
    return f" If the values are classes, use {setting('task', 'classification')}."


def certificate_note(source: Source, *, is_quantity: bool) -> str:
    """What a certificate's statement must add about the target: its unit, and the rows without."""
    assert source.target is not None
    sentences = [unit_note(source.target)] if is_quantity else []
    rows = source.dropped + len(source)
    if source.dropped > _MOST_DROPPED_UNSAID * rows and not source.options.is_first_edition:
        sentences.append(
            f"This is only about rows that have a target: {source.dropped / rows:.1%} of the data "
            f"({source.dropped:,} of {rows:,} rows) had none, and may fare worse."
        )
    return " ".join(filter(None, sentences))


def unit_note(cells: Cells) -> str:
    """How a quantity was read, if its numbers are not the ones in the file."""
    if cells.measured_in is not None:
        held, origin = _UNITS[cells.measured_in]
        return (
            f"The target {shown(cells.name)} holds {held}, and is read in {cells.measured_in}"
            f"{origin}. Tolerances, ranges, predictions and errors are in {cells.measured_in} too."
        )
    if cells.ticks_per_second is not None:  # Only the first edition leaves them so.
        return (
            f"The target {shown(cells.name)} holds durations, and is read in the file's own unit, "
            f"of which a second has {cells.ticks_per_second:,}. Tolerances, ranges, predictions "
            "and errors are in that unit too."
        )
    percent = cells.is_percent
    if not percent.any():
        return ""
    row = int(np.argmax(np.where(percent, np.abs(cells.numbers), -1)))
    return (
        f"The target {shown(cells.name)} is written in per cent, and is read as a fraction: "
        f"{shown(cells.text(row))} is {cells.numbers[row]:g}. Tolerances, ranges, predictions and "
        "errors are fractions too, so 2 percentage points are 0.02."
    )


def _one_value(cells: Cells, whole: Cells) -> DataError:
    value = shown(cells.text(0))
    if len(Labels.fit(whole, exact=False).keys) == 1:
        return DataError(
            f"The target {shown(cells.name)} has only one value, {value}, so there is nothing to "
            "learn. It needs at least two classes, or numbers that vary."
        )
    return DataError(
        f"The target {shown(cells.name)} is {value} in all of the prior's {len(cells):,} rows: "
        "its other values are too rare to learn. Add examples of them."
    )
