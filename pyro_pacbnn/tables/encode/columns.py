"""How one column of a table becomes inputs of a network."""

from dataclasses import dataclass

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.labels import UNSEEN, Labels
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.dates import read_days
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution, counted, listed, shown

_NARROWEST_BIN = 1e-4  # In standard deviations, and well above the rounding of single precision.
_USUAL_SHARE_UNSEEN = 0.05


def checked_numbers(cells: Cells, *, other_ways: str = "", lenient: bool = False) -> np.ndarray:
    """Each row's number, with NaN where it is missing. Text is a fault unless `lenient`."""
    if cells.doubt:
        raise DataError(cells.doubt)
    numbers = cells.numbers
    if not lenient:
        _refuse_text(cells, numbers, "number", other_ways)
    if (huge := np.abs(numbers) > limits.MAX_MAGNITUDE).any():
        as_missing = setting("missing", cells.text(int(huge.argmax())))
        raise DataError(
            f"{cells.cite(huge)}, which is infinite or beyond {limits.MAX_MAGNITUDE:g}. Correct "
            f"it, or pass {as_missing} to read it as missing."
        )
    return numbers


def _refuse_text(cells: Cells, values: np.ndarray, kind: str, other_ways: str) -> None:
    if (text := cells.filled & np.isnan(values)).any():
        others = f", like {counted(int(text.sum()) - 1, 'other cell')}" if text.sum() > 1 else ""
        as_missing = setting("missing", cells.text(int(text.argmax())))
        raise DataError(
            f"{cells.cite(text)}, which is not a {kind}{others}. Correct it (or delete the "
            f"{cells.unit}, if it is not data), or pass {as_missing} if it means no value."
            f"{other_ways}"
        )


def other_readings(name: str) -> str:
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
    return float(present.mean()), (float(present.std()) if np.ptp(present) > 0 else 0.0) or 1.0


def moments_of_the_bulk(values: np.ndarray) -> tuple[float, float]:
    """`moments`, without any values so far out that they would squeeze the rest to a point."""
    if len(distinct := np.unique(values[~np.isnan(values)])) < 10:
        return moments(values)
    low, high = np.quantile(distinct, [0.25, 0.75])
    return moments(values[np.abs(values - low) <= 1000 * (high - low)])


def knots(values: np.ndarray, most: int) -> tuple[float, ...]:
    """Quantiles of the values, and of the distinct ones, which divide a long thin tail too."""
    values = values[~np.isnan(values)].astype(np.float32)
    levels = np.linspace(0, 1, most // 2 + 1)
    found = np.unique(
        [np.quantile(v, levels, method="nearest") for v in (values, np.unique(values))]
    )
    found = found[np.diff(found, prepend=-np.inf) > _NARROWEST_BIN]
    return (*found.tolist(),) if len(found) > 2 else ()


@dataclass(frozen=True)
class NumberColumn:
    """(value - mean) / scale, and 0 where missing; if `flagged`, a second input marks those.

    `mark` and `date_order` are the notation of the training file, which a short file may not show.
    `percent` is whether it had per cent signs, and None in encoders that did not record it.
    `knots` are encoded values that divide its range, for the table network.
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

    @property
    def width(self) -> int:
        return 1 + self.flagged

    def read(self, cells: Cells, date_order: str | None, training: bool) -> np.ndarray:
        if self.dates:
            ways = f" For the whole column: {_not_numbers(self.name)}" if training else ""
            days, _ = read_days(cells, date_order, self.date_order)
            _refuse_text(cells, days, "date", ways)
            return np.where(cells.filled, days, np.nan)
        if cells.guess and self.mark not in (None, cells.mark):
            raise DataError(cells.guess)
        ways = other_readings(self.name) if training else ""
        return checked_numbers(cells, other_ways=ways, lenient=self.lenient)

    def notation(self, cells: Cells, date_order: str | None) -> str | None:
        """The order of day and month, or the decimal mark, if the cells' values depend on it."""
        if self.dates:
            return read_days(cells, date_order, self.date_order)[1]
        return cells.mark if cells.matching(r".*\d[.,]\d.*").any() else None

    def compare_units(self, cells: Cells, values: np.ndarray) -> list[str]:
        """12% may come back as 0.12, which is the same, or as 12, which is not."""
        sized = np.abs(values) > 0
        if self.percent is None or not sized.any():
            return []
        if (has_sign := bool(cells.is_percent.any())) == self.percent:
            return []
        # How far their size is from that of the training values, as a power of ten.
        excess = np.log10(np.median(np.abs(values[sized])) / np.hypot(self.mean, self.scale))
        change = (
            f"{cells.cite(sized)}, and was written {'without' if has_sign else 'with'} per cent "
            "signs in training"
        )
        if (-excess if has_sign else excess) > 1:
            raise DataError(f"{change}: it would be read 100 times off. Write it as it was then.")
        return [Caution(f"{change}. Check it: 12% is read as 0.12, and 12 as 12.")]

    def fill(self, out: np.ndarray, values: np.ndarray) -> None:
        missing = np.isnan(values)
        with np.errstate(over="ignore"):  # the encoder checks the whole result
            out[:, 0] = np.where(missing, 0.0, (values - self.mean) / self.scale)
        if self.flagged:
            out[:, 1] = missing


@dataclass(frozen=True)
class CategoryColumn:
    """One input for each category, "missing" among them. An unseen category is all zeros.

    If `indexed` there is one input, for an embedding: category i of k is (i + 1) / (k + 1).
    """

    name: str
    labels: Labels
    indexed: bool = False

    @property
    def width(self) -> int:
        return 1 if self.indexed else len(self.labels.keys)

    @property
    def indices(self) -> np.ndarray:
        return np.arange(1, len(self.labels.keys) + 1) / (len(self.labels.keys) + 1)

    def fill(self, out: np.ndarray, cells: Cells) -> list[str]:
        codes = self.labels.codes(cells)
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
