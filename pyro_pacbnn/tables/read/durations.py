"""Durations, as a typed column stores them and as pandas and Python write them, read as seconds."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyro_pacbnn.tables.read.cells import Cells

# "1 days", "-2 days +23:00:00.500000", "1 day, 0:00:01" and "1:00:00".
_DAYS = r"(?P<days>-?\d{1,9}) days?"
_CLOCK = r"(?P<hours>\d{1,9}):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d)(?P<fraction>\.\d+)?"
_DURATION = rf"(?i)^(?:{_DAYS}(?:,? \+?|$))?(?:{_CLOCK})?$"
_SECONDS_IN = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1, "fraction": 1}
_MANY = 12


def holds_durations(cells: Cells) -> bool:
    """Whether the column is one of durations.

    Text must count days somewhere, as 08:30:00 alone is more often a time of day. A few other
    texts among many different durations are slips, and among few they are categories.
    """
    if cells.stored_type is not None:
        return cells.stored_type == "durations"
    if not cells.matching(r"-?\d+ days?\b.*").any():
        return False
    is_duration = cells.filled & ~np.isnan(read_seconds(cells.texts))[cells.codes]
    if is_duration.sum() == cells.filled.sum():
        return bool(is_duration.any())
    are_many = len(np.unique(cells.codes[is_duration])) > _MANY
    return are_many and 2 * is_duration.sum() > cells.filled.sum()


def in_seconds(cells: Cells) -> Cells:
    """The cells with each duration as its number of seconds. Nothing else has a number."""
    is_missing = cells.is_missing
    if cells.ticks_per_second is not None:
        # A number that stands for "missing" is in no unit, so it cannot stand for a duration.
        is_missing = pc.equal(cells.texts, "").to_numpy(zero_copy_only=False)
        ticks = pc.if_else(is_missing, "0", cells.texts).cast(pa.int64()).to_numpy()
        # The fraction is added last, as in text, so that every unit rounds in the same way.
        whole, rest = np.divmod(ticks, cells.ticks_per_second)
        seconds = whole + rest / cells.ticks_per_second
    elif cells.stored_type == "durations":
        return cells
    else:
        seconds = read_seconds(cells.texts)
    seconds = np.where(is_missing, np.nan, seconds)
    texts = pc.if_else(np.isnan(seconds), cells.texts, pa.array(seconds).cast(cells.texts.type))
    return replace(
        cells,
        texts=texts,
        values=seconds,
        is_missing=is_missing,
        stored_type="durations",
        ticks_per_second=None,
        doubt=None,
        guess=None,
    )


def read_seconds(texts: pa.Array) -> np.ndarray:
    """The seconds in each text, or NaN where it is no duration."""
    parts = pc.extract_regex(texts, _DURATION)
    seconds = np.zeros(len(texts))
    for name, factor in _SECONDS_IN.items():
        part = pc.struct_field(parts, name)
        numbers = pc.if_else(pc.equal(part, ""), "0", part).cast(pa.float64())
        seconds += factor * numbers.to_numpy(zero_copy_only=False)
    is_empty = pc.equal(texts, "").to_numpy(zero_copy_only=False)
    return np.where(is_empty, np.nan, seconds)
