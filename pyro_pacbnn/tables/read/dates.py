"""Dates as people write them, read as days since 1970."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.options import either

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = f"(?:{'|'.join(_MONTHS)})[a-z]*"
_DAY = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d"
    rf"|\d\d?[- ]{_MONTH}[-, ]+(?:\d{{4}}|\d\d)|{_MONTH}\.? \d\d?,? \d{{4}}"
)
_TIME = r"(\d\d?):(\d\d)(?::(\d\d(?:\.\d+)?))? ?([ap]m)? ?(?:z|utc|([-+])(\d\d):?(\d\d)?)?"
DATE = rf"({_DAY})(?:[t ]{_TIME})?"
_DATE = re.compile(DATE, re.ASCII)
_SHORT_YEAR = rf"\d\d?[-/. ](?:\d\d?|{_MONTH})[-/., ]+\d\d(?:[t ]{_TIME})?"


def holds_dates(cells: Cells) -> bool:
    """Whether most of the filled cells are written as dates."""
    return bool(2 * (cells.matching(DATE) & cells.filled).sum() > cells.filled.sum())


def read_days(
    cells: Cells, order: str | None, usual_order: str | None = None
) -> tuple[np.ndarray, str | None]:
    """Each row's date in days since 1970, or NaN, and the order of day and month if it matters.

    `usual_order` applies where neither `order` nor the cells settle it. A time without a zone is
    taken as UTC.
    """
    used, rows = np.unique(cells.codes, return_index=True)
    found = [_DATE.fullmatch(text.lower()) for text in cells.strings(rows)]
    day_first = np.full(len(cells.texts), np.nan)
    month_first = day_first.copy()
    day_first[used] = [_days(match, "dmy") for match in found]
    month_first[used] = [_days(match, "mdy") for match in found]
    if np.array_equal(day_first, month_first, equal_nan=True):
        return day_first[cells.codes], order
    if order is None:
        # The order under which more of the cells are real dates wins.
        lead = int(np.isnan(month_first).sum()) - int(np.isnan(day_first).sum())
        unclear = np.abs(day_first - month_first) > 0
        dotted = all("." in match[1] for match in found if match)  # 1.31.2024 is rare.
        if lead == 0 and unclear.any() and not (dotted or usual_order):
            raise DataError(
                f"{cells.cite(unclear[cells.codes])}, where the day or the month could come "
                f"first. Pass {either('date_order')}."
            )
        order = usual_order or "dmy"
        if lead != 0:
            order = "dmy" if lead > 0 else "mdy"
    return (day_first if order == "dmy" else month_first)[cells.codes], order


def require_clear_centuries(cells: Cells, days: np.ndarray) -> None:
    """Refuse years of two digits that another turn of the century would order more closely."""
    is_short = cells.matching(_SHORT_YEAR) & ~np.isnan(days)
    if not is_short.any():
        return
    years = np.unique(days[~np.isnan(days)]) / 365.25
    gap_at_the_turn = years[0] + 100 - years[-1]
    # Where no year is absent, nothing shows where the dates begin.
    if max(np.diff(years).max(initial=0), 1) >= gap_at_the_turn:
        raise DataError(
            f"{cells.cite(is_short)}. Years from 69 on are read as 19xx and the others as 20xx, "
            "which may put these dates out of order. Write the years with four digits."
        )


def days_of(text: str, order: str) -> float:
    """One date in days since 1970, or NaN if the text is none."""
    return _days(_DATE.fullmatch(text.strip().lower()), order)


def _days(match: re.Match[str] | None, order: str) -> float:
    if match is None:
        return np.nan
    date, hour, minute, second, half, sign, zone_hours, zone_minutes = match.groups()
    try:
        hours = int(hour or 0) % 12 + 12 * (half == "pm") if half else int(hour or 0)
        moment = datetime(*_year_month_day(date, order), hours, int(minute or 0), tzinfo=UTC)
    except ValueError:
        return np.nan
    zone = timedelta(hours=int(zone_hours or 0), minutes=int(zone_minutes or 0)).total_seconds()
    return (moment.timestamp() + float(second or 0) + (zone if sign == "-" else -zone)) / 86400


def _year_month_day(date: str, order: str) -> tuple[int, int, int]:
    first, second, year = re.findall("[0-9]+|[a-z]+", date)
    if first.isdigit() and len(first) == 4:
        return int(first), int(second), int(year)
    month_first = first.isalpha() or (order == "mdy" and second.isdigit())
    month = first if month_first else second
    day = second if month_first else first
    century = 0
    if len(year) != 4:
        century = 1900 if int(year) >= 69 else 2000  # As in POSIX.
    number = _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month)
    return century + int(year), number, int(day)
