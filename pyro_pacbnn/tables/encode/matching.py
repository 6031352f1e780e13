"""Finding a known category in a cell that another format, or pandas, has written otherwise."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.labels import UNSEEN, Labels
from pyro_pacbnn.tables.read.cells import NAN_IN_PANDAS, Cells
from pyro_pacbnn.tables.read.dates import DATE
from pyro_pacbnn.tables.read.durations import in_seconds, read_seconds
from pyro_pacbnn.tables.read.numerals import matches, read_numbers
from pyro_pacbnn.wording import listed, shown

_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
_ISO_DATE = r"\d{4}-\d\d-\d\d.*"
_LARGEST_EXACT = 2**53  # Floats beyond it lack some whole numbers.
_IMPLAUSIBLE = 1e-4


def codes_by_value(labels: Labels, cells: Cells, *, any_spelling: bool) -> np.ndarray:
    """`labels.codes`, where a cell also matches a category of the same value, as 1 matches True.

    A typed column's values have no spelling, so they always match in that way. Text does with
    `any_spelling`. Without it, a column that is spelled otherwise throughout is refused.
    """
    codes = labels.codes(cells)
    is_typed = cells.stored_type is not None
    # With exact labels, a stored 7 could have been "7" or "007".
    is_open = cells.filled if is_typed and labels.exact else cells.filled & (codes == UNSEEN)
    if not is_open.any():
        return codes
    _refuse_other_dates(labels, cells, is_open & (codes == UNSEEN))
    equals = _equal_categories(labels, cells, is_open)
    if not equals:
        return codes
    if not (is_typed or any_spelling):
        _refuse_other_spelling(labels, cells, equals)
        return codes
    found = np.full(len(cells.texts), UNSEEN)
    for code, categories in equals.items():
        if len(categories) > 1 or _has_lost_digits(cells, code, labels.names[categories[0]]):
            names = listed([labels.names[index] for index in categories])
            raise DataError(
                f"{cells.cite(cells.codes == code)}, which may or may not be the category "
                f"{names}. Give the column as text, spelled as in training (dtype=str in pandas)."
            )
        found[code] = categories[0]
    return np.where(found[cells.codes] == UNSEEN, codes, found[cells.codes])


def nan_share(cells: Cells) -> float | None:
    """Of the training cells that `pandas.read_csv` would make NaN, the share that were NaN.

    It is 0 for a file with a category such as None, and 1 for a DataFrame in which any such
    category may have been lost already. It is None where the question does not arise.
    """
    if cells.nan_meaning == "blank or word" and not cells.spelled(NAN_IN_PANDAS).any():
        return 1.0
    words = int((cells.spelled(NAN_IN_PANDAS) & ~cells.missing).sum())
    if words == 0:
        return None
    if cells.nan_meaning is None:
        return 0.0
    blanks = int(cells.missing.sum()) + 1  # The other rows may have the only NaN.
    return blanks / (blanks + words)


def refuse_lost_words(labels: Labels, cells: Cells, share: float | None) -> None:
    """Refuse NaN in a DataFrame where it may have been a category such as None.

    `share` is the `nan_share` of training. If that had NaN beside such a category, then NaN is
    known as a blank, and only too many of them without the category give it away.
    """
    if cells.nan_meaning != "blank or word":
        return
    words = [name for name in labels.names if name in NAN_IN_PANDAS]
    if share is None:
        share = 0.0 if words else 1.0
    is_nan = cells.spelled(frozenset({""}))
    if share > 0 and cells.spelled(NAN_IN_PANDAS).any():
        return
    if share ** int(is_nan.sum()) < _IMPLAUSIBLE:
        category = f"the category {shown(words[0])}" if words else "a category like 'None'"
        raise DataError(
            f"Column {shown(cells.name)} has NaN at {cells.unit} {cells.lines[is_nan][0]}, which "
            f"could be a blank or {category}, as pandas reads both as NaN. Read the file with "
            "pandas.read_csv(..., keep_default_na=False), or fill real blanks with ''."
        )


def _equal_categories(labels: Labels, cells: Cells, rows: np.ndarray) -> dict[int, list[int]]:
    """For the code of each text in the marked rows, the categories that have its value."""
    names = pa.array(labels.names, pa.large_string())
    by_value = defaultdict(list)
    for index, value in enumerate(_values(names, _key_numbers(labels))):
        if value is not None:
            by_value[value].append(index)
    if not by_value:
        return {}
    codes = np.unique(cells.codes[rows])
    values: Sequence[Hashable]
    if cells.ticks_per_second is None:
        values = _values(cells.texts.take(pa.array(codes)), cells.values[codes])
    else:
        values = [("seconds", seconds) for seconds in in_seconds(cells).values[codes].tolist()]
    equals = {
        code: [index for index in by_value[value] if not _differ(cells, code, labels.names[index])]
        for code, value in zip(codes.tolist(), values, strict=True)
    }
    return {code: categories for code, categories in equals.items() if categories}


def _key_numbers(labels: Labels) -> np.ndarray:
    """Unlike a name, a key has a decimal point whatever the training file had."""
    return read_numbers(pa.array(labels.keys, pa.large_string())).point


def _values(texts: pa.Array, numbers: np.ndarray) -> list[Hashable]:
    """What each text stands for, whatever its spelling, and None for a word."""
    return list(map(_value, texts.to_pylist(), numbers.tolist(), read_seconds(texts).tolist()))


def _value(text: str, number: float, seconds: float) -> Hashable:
    if not np.isnan(number):
        return number
    if not np.isnan(seconds):
        return "seconds", seconds
    if re.fullmatch(_ISO_DATE, text):
        with suppress(ValueError):
            moment = datetime.fromisoformat(text)
            return moment if moment.tzinfo else moment.replace(tzinfo=UTC)
    return _TRUTH_VALUES.get(text.lower())


def _differ(cells: Cells, code: int, name: str) -> bool:
    """Whether equal floats are different labels: long codes in full, or -0 and 0."""
    text = cells.texts[code].as_py()
    if cells.values[code] == 0 and text.startswith("-") != name.startswith("-"):
        return True
    return _is_in_digits(text) and _is_in_digits(name) and int(text) != int(name)


def _has_lost_digits(cells: Cells, code: int, name: str) -> bool:
    text = cells.texts[code].as_py()
    is_long = _LARGEST_EXACT <= abs(cells.values[code]) < np.inf
    return is_long and _is_in_digits(text) != _is_in_digits(name)


def _is_in_digits(text: str) -> bool:
    return re.fullmatch("-?[0-9]{1,400}", text) is not None


def _has_known_spelling(labels: Labels, cells: Cells) -> bool:
    """If it has, a rare other spelling is an unseen category, as it was in training."""
    every_text = cells.each_text()
    return bool((labels.codes(every_text)[every_text.filled] != UNSEEN).any())


def _refuse_other_spelling(labels: Labels, cells: Cells, equals: dict[int, list[int]]) -> None:
    if not _has_known_spelling(labels, cells):
        code, categories = next(iter(equals.items()))
        raise DataError(
            f"{cells.cite(cells.codes == code)}, which training spelled "
            f"{shown(labels.names[categories[0]])}. This model tells spellings apart, so write "
            "the column as it was then."
        )


def _refuse_other_dates(labels: Labels, cells: Cells, is_unseen: np.ndarray) -> None:
    """A category like 01/02/2024 did not need an order of day and month, so it has no value."""
    names = pa.array(labels.names, pa.large_string())
    is_date = matches(names, DATE)
    is_parsed = is_unseen & cells.matching(_ISO_DATE)
    lacks_values = is_date.any() and not matches(names, _ISO_DATE).any()
    if is_parsed.any() and lacks_values and not _has_known_spelling(labels, cells):
        raise DataError(
            f"{cells.cite(is_parsed)}, and its categories in training were dates written like "
            f"{shown(labels.names[int(is_date.argmax())])}. Give the column as text of that form."
        )
