"""How one column of a table becomes inputs of a network."""

from dataclasses import dataclass

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.kinds import Kind, as_kind
from pyro_pacbnn.tables.encode.labels import UNSEEN, Labels
from pyro_pacbnn.tables.encode.matching import codes_by_value, refuse_lost_words
from pyro_pacbnn.tables.encode.spellings import with_known_words
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import NAN_IN_PANDAS, Cells
from pyro_pacbnn.tables.read.dates import days_of, read_days
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution, counted, listed, shown

_NARROWEST_BIN = 1e-4  # In standard deviations, and well above the rounding of single precision.
_USUAL_SHARE_UNSEEN = 0.05
_EXPECTED = {None: "number", "seconds": "duration", "days": "date"}


@dataclass(frozen=True)
class NumberColumn:
    """One input, (value - mean) / scale, which is 0 where the value is missing.

    Attributes:
        flagged: Whether a second input marks the missing values.
        lenient: Whether text is read as missing, and not refused.
        dates: Whether the value is a date, in days since 1970.
        mark: The training file's decimal mark, which a short file may not show.
        date_order: Its order of day and month, likewise.
        percent: Whether it had per cent signs, and None in encoders that did not record it.
        knots: Encoded values that divide its range, for the table network.
        kind: With "durations" the value is in seconds, and with "booleans" True is 1.
    """

    name: str
    mean: float
    scale: float
    flagged: bool = False
    lenient: bool = False
    dates: bool = False
    mark: str | None = None
    date_order: str | None = None
    percent: bool | None = None
    knots: tuple[float, ...] = ()
    kind: Kind | None = None

    @property
    def width(self) -> int:
        return 2 if self.flagged else 1

    @property
    def is_complete(self) -> bool:
        """Whether no value was missing in training."""
        return not self.flagged

    def read(self, cells: Cells, options: ReadOptions, training: bool) -> np.ndarray:
        """Each row's value, or NaN. In `training`, a refusal also offers other column types."""
        cells = as_kind(cells, self.kind)
        if self.dates:
            return self._read_dates(cells, options, training)
        if cells.guess and self.mark not in (None, cells.mark):
            raise DataError(cells.guess)
        other_ways = other_readings(self.name) if training else ""
        if self.kind == "durations" and not self.lenient:
            _refuse_text(cells, cells.numbers, "duration", other_ways)
        # A whole column of truth values is no stray text, and must not pass as missing.
        lenient = self.lenient and cells.stored_type != "booleans"
        return checked_numbers(cells, other_ways=other_ways, lenient=lenient)

    def _read_dates(self, cells: Cells, options: ReadOptions, training: bool) -> np.ndarray:
        other_ways = f" For the whole column: {_not_numbers(self.name)}" if training else ""
        days, order = read_days(cells, options.date_order, self.date_order)
        _refuse_text(cells, days, "date", other_ways)
        is_present = cells.filled
        if self.kind is not None or cells.from_frame:
            # A date that stands for "missing" does so with or without a time of midnight.
            absent = [days_of(text, order or self.date_order or "dmy") for text in options.missing]
            is_present = is_present & ~np.isin(days, absent)
        return np.where(is_present, days, np.nan)

    def notation(self, cells: Cells, date_order: str | None) -> str | None:
        """The order of day and month, or the decimal mark, if the cells' values depend on it."""
        if self.dates:
            return read_days(cells, date_order, self.date_order)[1]
        if self.kind == "durations":
            return None
        return cells.mark if cells.matching(r".*\d[.,]\d.*").any() else None

    def compare_units(self, cells: Cells, values: np.ndarray) -> list[str]:
        """Notice a change of per cent signs: 12% may come back as 0.12, but not as 12."""
        is_sized = np.abs(values) > 0
        if self.percent is None or not is_sized.any():
            return []
        has_sign = bool(cells.is_percent.any())
        if has_sign == self.percent:
            return []
        # How far their size is from that of the training values, as a power of ten.
        excess = np.log10(np.median(np.abs(values[is_sized])) / np.hypot(self.mean, self.scale))
        change = (
            f"{cells.cite(is_sized)}, and was written {'without' if has_sign else 'with'} per cent "
            "signs in training"
        )
        if (-excess if has_sign else excess) > 1:
            raise DataError(f"{change}: it would be read 100 times off. Write it as it was then.")
        return [Caution(f"{change}. Check it: 12% is read as 0.12, and 12 as 12.")]

    def fill(self, out: np.ndarray, values: np.ndarray) -> None:
        """Write the inputs for these values into `out`, of shape [rows, width]."""
        missing = np.isnan(values)
        with np.errstate(over="ignore"):  # The encoder checks the whole result.
            out[:, 0] = np.where(missing, 0.0, (values - self.mean) / self.scale)
        if self.flagged:
            out[:, 1] = missing


@dataclass(frozen=True)
class CategoryColumn:
    """One input for each category, "missing" among them. An unseen category is all zeros.

    Attributes:
        indexed: Whether there is one input, for an embedding: category i of k is (i + 1) / (k + 1).
        kind: With "durations" the categories are numbers of seconds.
        nan_share: What training shows about NaN in a DataFrame; see `matching.nan_share`.
    """

    name: str
    labels: Labels
    indexed: bool = False
    kind: Kind | None = None
    nan_share: float | None = None

    @property
    def width(self) -> int:
        return 1 if self.indexed else len(self.labels.keys)

    @property
    def is_complete(self) -> bool:
        """Whether no value was missing in training."""
        return "" not in self.labels.keys

    @property
    def indices(self) -> np.ndarray:
        """The input of each category, if `indexed`."""
        return np.arange(1, len(self.labels.keys) + 1) / (len(self.labels.keys) + 1)

    def read(self, cells: Cells) -> tuple[Cells, np.ndarray]:
        """The cells in the form that training had, and each row's category or `UNSEEN`."""
        cells = with_known_words(as_kind(cells, self.kind), self.labels)
        return cells, self._codes(cells)

    def fill(self, out: np.ndarray, cells: Cells, codes: np.ndarray) -> list[str]:
        """Write the inputs into `out`, of shape [rows, width], and give notes for the user."""
        seen = codes != UNSEEN
        if self.indexed:
            out[seen, 0] = self.indices[codes[seen]]
        else:
            out[np.flatnonzero(seen), codes[seen]] = 1.0
        notes = self.labels.merges(cells)
        if not seen.all():
            unseen = [text or "(empty)" for text in dict.fromkeys(cells.strings(~seen))]
            note = (
                f"Column {shown(self.name)} has a category that the prior's rows lack in "
                f"{counted(int((~seen).sum()), 'row')} ({listed(unseen, 3)}): "
                "read as none of the known ones."
            )
            notes.append(Caution(note) if (~seen).mean() > _USUAL_SHARE_UNSEEN else note)
        return notes

    def _codes(self, cells: Cells) -> np.ndarray:
        refuse_lost_words(self.labels, cells, self.nan_share)
        any_spelling = self.kind is not None and not self.labels.exact
        codes = codes_by_value(self.labels, cells, any_spelling=any_spelling)
        if self.nan_share == 1 and "" in self.labels.keys:
            # If the training file had such a word, pandas made it NaN before the model saw it.
            codes[(codes == UNSEEN) & cells.spelled(NAN_IN_PANDAS)] = self.labels.keys.index("")
        return codes


def checked_numbers(cells: Cells, *, other_ways: str = "", lenient: bool = False) -> np.ndarray:
    """Each row's number, with NaN where it is missing. Text is a fault unless `lenient`."""
    if cells.doubt:
        raise DataError(cells.doubt)
    numbers = cells.numbers
    if not lenient:
        _refuse_text(cells, numbers, _EXPECTED[cells.measured_in], other_ways)
    is_huge = np.abs(numbers) > limits.MAX_MAGNITUDE
    if is_huge.any():
        as_missing = setting("missing", cells.text(int(is_huge.argmax())))
        raise DataError(
            f"{cells.cite(is_huge)}, which is infinite or beyond {limits.MAX_MAGNITUDE:g}. Correct "
            f"it, or pass {as_missing} to read it as missing."
        )
    return numbers


def _refuse_text(cells: Cells, values: np.ndarray, expected: str, other_ways: str) -> None:
    is_text = cells.filled & np.isnan(values)
    if not is_text.any():
        return
    further = int(is_text.sum()) - 1
    others = f", like {counted(further, 'other cell')}" if further else ""
    as_missing = setting("missing", cells.text(int(is_text.argmax())))
    raise DataError(
        f"{cells.cite(is_text)}, which is not a {expected}{others}. Correct it (or delete the "
        f"{cells.unit}, if it is not data), or pass {as_missing} if it means no value.{other_ways}"
    )


def other_readings(name: str) -> str:
    """The end of a refusal, which lists the other ways to read a column."""
    lenient = f"{setting('numeric', name)} reads text as missing"
    return f" For the whole column: {lenient}, {_not_numbers(name)}"


def _not_numbers(name: str) -> str:
    categorical = setting("categorical", name)
    return f"{categorical} reads categories, {setting('drop', name)} leaves it out."


def moments(values: np.ndarray) -> tuple[float, float]:
    """The mean and standard deviation of the values present; 1 in place of a deviation of 0."""
    present = values[~np.isnan(values)]
    if len(present) == 0:
        return 0.0, 1.0
    # Equal values can have a deviation of rounding errors alone.
    deviation = float(present.std()) if np.ptp(present) > 0 else 0.0
    return float(present.mean()), deviation or 1.0


def moments_of_the_bulk(values: np.ndarray) -> tuple[float, float]:
    """`moments`, without any values so far out that they would squeeze the rest to a point."""
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) < 10:
        return moments(values)
    low, high = np.quantile(distinct, [0.25, 0.75])
    return moments(values[np.abs(values - low) <= 1000 * (high - low)])


def knots(values: np.ndarray, most: int) -> tuple[float, ...]:
    """Quantiles of the values, and of the distinct ones, which divide a long thin tail too."""
    values = values[~np.isnan(values)].astype(np.float32)
    levels = np.linspace(0, 1, most // 2 + 1)
    of_all = np.quantile(values, levels, method="nearest")
    of_distinct = np.quantile(np.unique(values), levels, method="nearest")
    found = np.unique([of_all, of_distinct])
    found = found[np.diff(found, prepend=-np.inf) > _NARROWEST_BIN]
    return tuple(found.tolist()) if len(found) > 2 else ()
