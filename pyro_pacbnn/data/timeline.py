"""Rows in time order: the past trains a model, and a later period is counted."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn._random import generator
from pyro_pacbnn.data.frames import frame_of
from pyro_pacbnn.data.subjects import Subjects, require_aligned
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.dates import read_days, require_clear_centuries
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.typed import frame_table
from pyro_pacbnn.vocabulary import Vocabulary, setting, speaking
from pyro_pacbnn.wording import shown

ROW_ORDER = "row-order"  # In place of a column, for rows that come in the order of their time.

_TRIAL_SHARE = 0.2
_FEWEST_ROWS = 10
_YEARS = range(1900, 2100)
_MONTH_QUARTER_OR_WEEK = r"\d{4}(?:-\d\d|-?q\d|-?w\d\d)"


@dataclass(frozen=True, eq=False)
class Times:
    """When each row was observed.

    Attributes:
        name: That of their column, or `ROW_ORDER`.
        values: Numbers in the order of the times.
        text: Gives a row's time as the user wrote it.
    """

    name: str
    values: np.ndarray
    text: Callable[[int], str]

    @classmethod
    def of_row_order(cls, rows: int) -> "Times":
        return cls(ROW_ORDER, np.arange(rows), lambda row: f"row {row + 1:,}")

    @classmethod
    def of_cells(cls, cells: Cells, date_order: str | None = None) -> "Times":
        if not cells.filled.all():
            raise DataError(
                f"{cells.cite(~cells.filled)}. With {setting('time')} every row needs a time."
            )
        if cells.matching(_MONTH_QUARTER_OR_WEEK).all():
            values = pd.factorize(np.array(cells.strings()), sort=True)[0].astype(float)
        elif 2 * np.isnan(cells.numbers).sum() < len(cells):
            if cells.doubt:
                raise DataError(cells.doubt)
            values = cells.numbers
            _refuse_dates_as_numbers(cells)
        else:
            values = read_days(cells, date_order)[0]
            require_clear_centuries(cells, values)
        if np.isnan(values).any():
            raise DataError(
                f"{cells.cite(np.isnan(values))}. {setting('time')} takes a column of dates, such "
                "as 2024-01-31 14:00, or of numbers."
            )
        return cls(cells.name, values, lambda row: _without_zeros(cells.text(row)))

    @classmethod
    def of(cls, time: Any, data: Any, rows: int) -> "Times":
        """From an entry for each row of `data`, the name of one of its columns, or `ROW_ORDER`."""
        if isinstance(time, str):
            frame = frame_of(data)
            if frame is not None and time in frame:
                time = frame[time]
            elif time == ROW_ORDER:
                return cls.of_row_order(rows)
            else:
                raise DataError(
                    f"X has no column {shown(time)}, which is to give each row's time. For rows "
                    f"that are in order, pass {setting('time', ROW_ORDER)}."
                )
        require_aligned(time, data, "time")
        if np.shape(time) != (rows,):
            raise DataError(f"time needs one entry for each of the {rows:,} rows")
        column = pd.Series(time.cpu().numpy() if isinstance(time, Tensor) else time)
        frame = column.to_frame(str(column.name or "time"))
        with speaking(_WithoutReadingOptions()):
            return cls.of_cells(frame_table(frame, ReadOptions()).columns[0])

    def of_rows(self, rows: Tensor) -> "Times":
        at = rows.numpy()
        return Times(self.name, self.values[at], lambda row: self.text(int(at[row])))


class _WithoutReadingOptions(Vocabulary):
    """`certify` and the estimators of any model have none, so pandas must settle a doubt."""

    def given(self, setting: str, value: object) -> str:
        if setting == "date_order":
            return f"pd.to_datetime(times, dayfirst={value == 'dmy'})"
        if setting == "decimal":
            return f"numbers from pd.read_csv(..., decimal={value!r})"
        return super().given(setting, value)


@dataclass(frozen=True, eq=False)
class Timeline:
    """Three stretches of rows, by their positions.

    Attributes:
        times: Those of all the rows.
        first_share: The share of the rows that was asked for the first two stretches.
        training_rows: The earliest, in random order. There are none if the model came trained.
        trial_rows: The next, in time order. The model's failures on them set the spacing.
        later_rows: The latest, in time order. The bound counts spaced ones among them.
    """

    times: Times
    first_share: float
    training_rows: Tensor
    trial_rows: Tensor
    later_rows: Tensor

    @classmethod
    def of(
        cls, times: Times, rows: Tensor, first_share: float, subjects: Subjects | None, seed: int
    ) -> "Timeline":
        """Divide `rows`. With a `first_share` of 0, a fifth of them is the trial.

        Subjects go by when they first appear, and after training each gives one random row.
        """
        if not 0 <= first_share < 1:
            raise ValueError(f"fraction must lie strictly between 0 and 1, not {first_share}")
        values = torch.from_numpy(np.array(times.values, dtype=np.float64))
        shuffled = rows[torch.randperm(len(rows), generator=generator(seed, "tied times"))]
        ordered = shuffled[values[shuffled].argsort(stable=True)]
        owners = ordered if subjects is None else subjects.codes[ordered]
        arrivals, distinct = pd.factorize(owners.numpy())
        later_start = round((first_share or _TRIAL_SHARE) * len(distinct))
        trial_start = round((1 - _TRIAL_SHARE) * later_start) if first_share else 0

        def stretch(start: int, end: int) -> Tensor:
            own = ordered[(start <= arrivals) & (arrivals < end)]
            return own if subjects is None else subjects.one_row_each(own, seed)

        trial = stretch(trial_start, later_start)
        later = stretch(later_start, len(distinct))
        if min(len(trial), len(later)) < _FEWEST_ROWS:
            units = "rows" if subjects is None else "subjects"
            raise DataError(
                f"{len(distinct):,} {units} are too few for {setting('time')}, which needs "
                f"{_FEWEST_ROWS} to choose a spacing on, and as many to count."
            )
        is_training = torch.isin(shuffled, ordered[arrivals < trial_start])
        training = shuffled[is_training & (values[shuffled] < values[later[0]])]
        if values[later[0]] == values[ordered[0]] or (first_share and not len(training)):
            raise DataError(_no_past(times.name, subjects is not None))
        return cls(times, first_share, training, trial, later)


def _refuse_dates_as_numbers(cells: Cells) -> None:
    """12.2023, 31122023 and 2023.9 are larger numbers than the dates that follow them."""
    numbers = np.unique(cells.numbers[np.isfinite(cells.numbers)])

    def split(digits: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        return np.divmod(digits.round(6), size)

    def ends_in_a_year(digits: np.ndarray, starts: range) -> bool:
        start, year = split(digits, 10_000)
        return bool(np.isin(year, _YEARS).all() and np.isin(start, starts).all() and np.ptp(start))

    if not len(numbers):
        return
    year, month = split(100 * numbers, 100)
    has_unpadded_months = (
        np.isin(year, _YEARS).all()
        and np.isin(month, [11, 12, *range(10, 100, 10)]).all()
        and np.isin(month, [11, 12]).any()
        and month.max() > 12
    )
    if (
        has_unpadded_months
        or ends_in_a_year(10_000 * numbers, range(1, 13))
        or ends_in_a_year(numbers, range(101, 3132))
    ):
        raise DataError(
            f"{cells.cite(cells.filled)}. These look like dates, and as numbers they are out of "
            "order. Write them as 2024-01-31, or months as 2024-01."
        )


def _no_past(name: str, has_subjects: bool) -> str:
    if not has_subjects:
        return (
            f"So many rows have the earliest time in {shown(name)} that the counted period would "
            "begin among them. Give a finer time, such as the day in place of the year."
        )
    return (
        f"{setting('time')} with {setting('group')} counts the subjects who first appear in a "
        "later period, and these are all there from the start. For new subjects in the same "
        f"period, give {setting('group')} alone. For these same subjects later on, give "
        f"{setting('time')} and {setting('independent', True)}."
    )


def _without_zeros(text: str) -> str:
    """A stored time is written out to the nanosecond."""
    short = re.sub(r"(?<=:\d\d)\.0+(?!\d)", "", text)
    return short.removesuffix(" 00:00:00")
