"""A column of cells as the file has them, before anything is decided about their meaning."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyro_pacbnn.tables.read.numerals import Readings, matches, read_numbers, stored_numbers
from pyro_pacbnn.tables.read.options import ReadOptions, either
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import listed, shown

_SPREADSHEET_ERRORS = {"#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
MISSING = frozenset(
    {"na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "<na>", "\\n", "?", *_SPREADSHEET_ERRORS}
)
# Among numbers or dates these mean "no value", but among words they can be a category.
PLACEHOLDERS = frozenset(
    {"none", "nil", "missing", "unknown", "-", "--", "---", "\u2013", "\u2014", ".", ".."}
)

_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\u200e\u200f\ufeff]")
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-")}


def tidy(text: str) -> str:
    """Remove differences that a reader cannot see: spaces, control codes, forms of a letter."""
    visible = _INVISIBLE.sub("", text).translate(_TO_ASCII)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def name_key(name: str) -> str:
    return re.sub("[ _]", "", tidy(name).casefold())


@dataclass(frozen=True)
class Cells:
    """One column. Each distinct text is held and parsed once; `codes` gives each row's."""

    name: str
    codes: np.ndarray
    texts: pa.Array
    values: np.ndarray
    is_missing: np.ndarray
    is_placeholder: np.ndarray
    lines: np.ndarray
    unit: str
    decimal_comma: bool = False
    doubt: str | None = None  # why `values` cannot be trusted, raised only if they are used
    mark: str | None = None
    guess: str | None = None  # as `doubt`, where the mark matters and only custom chose it
    is_category: bool = False  # by its own type

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: np.ndarray) -> "Cells":
        return replace(self, codes=self.codes[rows], lines=self.lines[rows])

    @property
    def numbers(self) -> np.ndarray:
        """Each row's number, or NaN."""
        return self.values[self.codes]

    @property
    def missing(self) -> np.ndarray:
        return self.is_missing[self.codes]

    @property
    def filled(self) -> np.ndarray:
        """The rows that hold neither a missing value nor a placeholder for one."""
        return ~(self.is_missing | self.is_placeholder)[self.codes]

    @property
    def is_percent(self) -> np.ndarray:
        return self.matching(".*%.*") & ~np.isnan(self.numbers)

    @property
    def is_all_numbers(self) -> bool:
        """Whether every filled cell that was read is a number, also in rows that `take` left."""
        is_filled = ~(self.is_missing | self.is_placeholder)
        if self.doubt or (self.is_placeholder.any() and not is_filled.any()):
            return False
        return not np.isnan(self.values[is_filled]).any()

    def to_array(self) -> np.ndarray:
        """Each row's number if `is_all_numbers`, and otherwise its text, or None if missing."""
        if self.is_all_numbers:
            return self.numbers
        texts = np.array(self.texts.to_pylist(), dtype=object)
        texts[self.is_missing] = None
        return texts[self.codes]

    def matching(self, pattern: str) -> np.ndarray:
        return matches(self.texts, pattern)[self.codes]

    def text(self, row: int) -> str:
        return self.texts[int(self.codes[row])].as_py()

    def strings(self, rows: np.ndarray | slice = slice(None)) -> list[str]:
        return self.texts.take(pa.array(self.codes[rows])).to_pylist()

    def cite(self, rows: np.ndarray) -> str:
        """The first of the marked cells, as the start of a message."""
        row = int(np.argmax(rows))
        place = f"{self.unit} {self.lines[row]}"
        return f"Column {shown(self.name)} has {shown(self.text(row))} at {place}"


def parse_columns(
    names: Sequence[str],
    columns: Sequence[pa.Array],
    lines: np.ndarray,
    unit: str,
    options: ReadOptions,
    delimiter: str | None = None,
) -> list[Cells]:
    """Parse columns of any type. `delimiter` is that of a text file, and None for other formats.

    A column's decimal mark is the option's, or the one its own cells show, or the one that the
    rest of a text file agrees on. Failing those, 1.234 has a decimal point unless the delimiter
    is one that people with decimal commas use.
    """
    pooled = [_pool(column) for column in columns]
    readings = [
        (stored_numbers if is_numeric(column.type) else read_numbers)(texts)
        for column, (_, texts) in zip(columns, pooled, strict=True)
    ]
    marks = {reading.mark for reading in readings if _mostly_numbers(reading)} - {None}
    marks = marks if delimiter else set()  # stored numbers say nothing of how text was typed
    usual_mark = "." if delimiter in (None, ",", " ") else None
    file_mark = next(iter(marks)) if len(marks) == 1 else None
    parsed = []
    for name, column, (codes, texts), reading in zip(names, columns, pooled, readings, strict=True):
        mark = known_mark = options.decimal or reading.mark or file_mark
        if mark is None and not marks and not matches(texts, r".*\d,\d.*").any():
            mark = usual_mark
        values = reading.comma if mark == "," else reading.point
        missing, placeholder = _absent(texts, values, options)
        values = np.where(missing, np.nan, values)
        comma = mark == "," and bool((~np.isnan(values) & (values != reading.point)).any())
        cells = Cells(name, codes, texts, values, missing, placeholder, lines, unit, comma)
        doubt, guess = (_doubt(cells, reading, m) for m in (mark, known_mark))
        is_category = pa.types.is_dictionary(column.type)
        parsed.append(replace(cells, doubt=doubt, mark=mark, guess=guess, is_category=is_category))
    return parsed


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def label_cells(name: str, labels: Sequence[str], codes: np.ndarray) -> Cells:
    """Classes that a program gave, where no spelling means a number or a missing value."""
    texts, absent = pa.array(labels, pa.large_string()), np.zeros(len(labels), bool)
    values, lines = np.full(len(labels), np.nan), np.arange(len(codes))
    return Cells(name, codes, texts, values, absent, absent, lines, "row", is_category=True)


def _pool(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    filled = pc.fill_null(column.cast(pa.large_string()), "")
    pooled = pc.dictionary_encode(
        filled if isinstance(filled, pa.Array) else filled.combine_chunks()
    )
    texts = pooled.dictionary
    untidy = ~matches(texts, "(?:[!-~]+(?: [!-~]+)*)?")
    if untidy.any():
        mask = pa.array(untidy)
        tidied = pa.array([tidy(text) for text in texts.filter(mask).to_pylist()], texts.type)
        texts = pc.replace_with_mask(texts, mask, tidied)
    return pooled.indices.to_numpy(), texts


def _mostly_numbers(reading: Readings) -> bool:
    return 2 * np.sum(~np.isnan(reading.point) | ~np.isnan(reading.comma)) >= len(reading.point)


def _absent(
    texts: pa.Array, values: np.ndarray, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray]:
    extra = {tidy(text).lower() for text in options.missing}
    real = {tidy(text).lower() for text in options.not_missing}
    lower = pc.utf8_lower(texts)

    def among(spellings: frozenset[str]) -> np.ndarray:
        found = pc.is_in(lower, value_set=pa.array(sorted(spellings), texts.type))
        return found.to_numpy(zero_copy_only=False)

    missing = among(MISSING - real | extra | {""})
    if extra:  # -999 also stands for -999.0
        missing = missing | np.isin(values, read_numbers(pa.array(sorted(extra))).point)
    return missing, among(PLACEHOLDERS - real)


def _doubt(cells: Cells, reading: Readings, mark: str | None) -> str | None:
    if len(reading.symbols) > 1:
        units = listed([symbol or "no symbol" for symbol in reading.symbols])
        return f"Column {shown(cells.name)} mixes units ({units}). Write its numbers in one unit."
    if reading.mark not in (None, mark):
        other = np.isnan(cells.values) & ~np.isnan(np.fmax(reading.point, reading.comma))
        if (other := (other & ~cells.is_missing)[cells.codes]).any():
            given = setting("decimal", mark)
            return f"{cells.cite(other)}, which contradicts {given} (try without it)."
    if mark is None and reading.ambiguous.any():
        return (
            f"{cells.cite(reading.ambiguous[cells.codes])}, where the mark could be decimal or "
            f"separate thousands. Pass {either('decimal')} to name the decimal mark."
        )
    return None
