"""A column of cells as the file has them, before anything is decided about their meaning."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyro_pacbnn.tables.read.numerals import Readings, matches, read_numbers, stored_numbers
from pyro_pacbnn.tables.read.options import ReadOptions, either
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import listed, shown

StoredType = Literal["numbers", "booleans", "times", "durations", "periods"]
Unit = Literal["seconds", "days"]

_SPREADSHEET_ERRORS = {"#n/a", "#na", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?"}
MISSING = frozenset(
    {"na", "n/a", "n.a.", "nan", "-nan", "nat", "null", "<na>", "\\n", "?", *_SPREADSHEET_ERRORS}
)
# Among numbers or dates these mean "no value", but among words they can be a category.
PLACEHOLDERS = frozenset(
    {"none", "nil", "missing", "unknown", "-", "--", "---", "\u2013", "\u2014", ".", ".."}
)
# What pandas.read_csv turns into NaN unless it is told not to. Letter case matters to it.
NAN_IN_PANDAS = frozenset(
    {"None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "-NaN", "nan", "-nan", "<NA>", "#NA"}
    | {"#N/A", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\u200e\u200f\ufeff]")
# Full-width letters and digits, and the typographic minus.
_TO_ASCII = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | {0x2212: ord("-")}
_TIDY_ASCII = "(?:[!-~]+(?: [!-~]+)*)?"


def tidy(text: str) -> str:
    """Remove differences that a reader cannot see: spaces, control codes, forms of a letter."""
    visible = _INVISIBLE.sub("", text).translate(_TO_ASCII)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def name_key(name: str) -> str:
    """What a column's name is matched by: no letter case, spaces or underscores."""
    return re.sub("[ _]", "", tidy(name).casefold())


@dataclass(frozen=True)
class Cells:
    """One column. Each distinct text is held and parsed once.

    Attributes:
        codes: For each row, its index into `texts`, `values`, `is_missing` and `is_placeholder`.
        values: Each text's number, or NaN.
        lines: Where each row is, counted in `unit`, such as "line" or "row".
        decimal_comma: Whether a comma was read as the decimal mark of some cell.
        doubt: Why `values` cannot be trusted. It is raised only if they are used.
        mark: The decimal mark that the cells were read with.
        guess: As `doubt`, where the mark matters and only custom or another column chose it.
        is_category: Whether the column's own type is categorical.
        stored_type: The type of a column that holds values, which have no spelling of their own.
            It is None for text. "times" are dates and times of day.
        ticks_per_second: Set where `values` are durations in the unit that a file stores.
        measured_in: Set where `values` are a target's durations, or its dates since 1970.
        from_frame: Whether it came in a DataFrame.
        nan_meaning: Set where a DataFrame's column has NaN. It is "blank" if the column also has
            a word that pandas would have turned into NaN, which shows that pandas did not.
    """

    name: str
    codes: np.ndarray
    texts: pa.Array
    values: np.ndarray
    is_missing: np.ndarray
    is_placeholder: np.ndarray
    lines: np.ndarray
    unit: str
    decimal_comma: bool = False
    doubt: str | None = None
    mark: str | None = None
    guess: str | None = None
    is_category: bool = False
    stored_type: StoredType | None = None
    ticks_per_second: int | None = None
    measured_in: Unit | None = None
    from_frame: bool = False
    nan_meaning: Literal["blank", "blank or word"] | None = None

    def __len__(self) -> int:
        return len(self.codes)

    def take(self, rows: np.ndarray) -> "Cells":
        """The cells of these rows. What is known of the whole column stays."""
        return replace(self, codes=self.codes[rows], lines=self.lines[rows])

    def each_text(self) -> "Cells":
        """A row for each text of the whole column, also those of rows that `take` left."""
        positions = np.arange(len(self.texts))
        return replace(self, codes=positions, lines=positions)

    def with_python_booleans(self) -> "Cells":
        """The cells, with stored truth values spelled True and False, and not as Arrow has them."""
        if self.stored_type != "booleans":
            return self
        return replace(self, texts=pc.utf8_capitalize(self.texts))

    @property
    def numbers(self) -> np.ndarray:
        """Each row's number, or NaN."""
        return self.values[self.codes]

    @property
    def missing(self) -> np.ndarray:
        """The rows that are empty, or hold a spelling of "missing"."""
        return self.is_missing[self.codes]

    @property
    def filled(self) -> np.ndarray:
        """The rows that hold neither a missing value nor a placeholder for one."""
        return ~(self.is_missing | self.is_placeholder)[self.codes]

    @property
    def is_percent(self) -> np.ndarray:
        """The rows that hold a number with a per cent sign."""
        return self.matching(".*%.*") & ~np.isnan(self.numbers)

    @property
    def is_all_numbers(self) -> bool:
        """Whether every filled cell that was read is a number, also in rows that `take` left."""
        is_filled = ~(self.is_missing | self.is_placeholder)
        if self.doubt or (self.is_placeholder.any() and not is_filled.any()):
            return False
        return not np.isnan(self.values[is_filled]).any()

    def matching(self, pattern: str) -> np.ndarray:
        """The rows whose whole text matches, in either letter case."""
        return matches(self.texts, pattern)[self.codes]

    def spelled(self, spellings: frozenset[str]) -> np.ndarray:
        """The rows whose text is exactly one of these."""
        return _among(self.texts, spellings)[self.codes]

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
    is one that people with decimal commas use, or another column has such commas.
    """
    pooled = [_pool(column) for column in columns]
    readings = [
        stored_numbers(texts) if _stored_type(column.type) == "numbers" else read_numbers(texts)
        for column, (_, texts) in zip(columns, pooled, strict=True)
    ]
    marks: set[str] = set()
    if delimiter:  # Stored numbers say nothing of how text was typed.
        marks = {reading.mark for reading in readings if reading.mark and _mostly_numbers(reading)}
    has_commas = any(reading.mark == "," and _mostly_numbers(reading) for reading in readings)
    usual_mark = "." if delimiter in (None, ",", " ") else None
    file_mark = next(iter(marks)) if len(marks) == 1 else None
    parsed = []
    for name, column, (codes, texts), reading in zip(names, columns, pooled, readings, strict=True):
        known_mark = options.decimal or reading.mark
        mark = known_mark or file_mark
        if mark is None and not marks and not matches(texts, r".*\d,\d.*").any():
            may_be_thousands = has_commas and reading.ambiguous.any()
            mark = None if may_be_thousands and not options.is_first_edition else usual_mark
        values = reading.comma if mark == "," else reading.point
        is_missing, is_placeholder = _absent(texts, values, options)
        values = np.where(is_missing, np.nan, values)
        needs_comma = ~np.isnan(values) & (values != reading.point)
        cells = Cells(
            name=name,
            codes=codes,
            texts=texts,
            values=values,
            is_missing=is_missing,
            is_placeholder=is_placeholder,
            lines=lines,
            unit=unit,
            decimal_comma=bool(needs_comma.any()),
            mark=mark,
            is_category=pa.types.is_dictionary(column.type),
            stored_type=_stored_type(column.type),
            ticks_per_second=_ticks_per_second(column.type),
        )
        doubt = _doubt(cells, reading, mark)
        guess = _doubt(cells, reading, known_mark)
        parsed.append(replace(cells, doubt=doubt, guess=guess))
    return parsed


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def label_cells(name: str, labels: Sequence[str], codes: np.ndarray) -> Cells:
    """Classes that a program gave, where no spelling means a number or a missing value."""
    return Cells(
        name=name,
        codes=codes,
        texts=pa.array(labels, pa.large_string()),
        values=np.full(len(labels), np.nan),
        is_missing=np.zeros(len(labels), bool),
        is_placeholder=np.zeros(len(labels), bool),
        lines=np.arange(len(codes)),
        unit="row",
        is_category=True,
    )


def _value_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _stored_type(kind: pa.DataType) -> StoredType | None:
    kind = _value_type(kind)
    if is_numeric(kind):
        return "numbers"
    if pa.types.is_boolean(kind):
        return "booleans"
    if pa.types.is_duration(kind):
        return "durations"
    return "times" if pa.types.is_temporal(kind) else None


def _ticks_per_second(kind: pa.DataType) -> int | None:
    kind = _value_type(kind)
    return _TICKS_PER_SECOND[kind.unit] if pa.types.is_duration(kind) else None


def _pool(column: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Each row's code, and the distinct texts, tidied."""
    filled = pc.fill_null(column.cast(pa.large_string()), "")
    if isinstance(filled, pa.ChunkedArray):
        filled = filled.combine_chunks()
    pooled = pc.dictionary_encode(filled)
    texts = pooled.dictionary
    untidy = ~matches(texts, _TIDY_ASCII)
    if untidy.any():
        mask = pa.array(untidy)
        tidied = pa.array([tidy(text) for text in texts.filter(mask).to_pylist()], texts.type)
        texts = pc.replace_with_mask(texts, mask, tidied)
    return pooled.indices.to_numpy(), texts


def _mostly_numbers(reading: Readings) -> bool:
    return 2 * np.sum(~np.isnan(reading.point) | ~np.isnan(reading.comma)) >= len(reading.point)


def _among(texts: pa.Array, spellings: frozenset[str]) -> np.ndarray:
    found = pc.is_in(texts, value_set=pa.array(sorted(spellings), texts.type))
    return found.to_numpy(zero_copy_only=False)


def _absent(
    texts: pa.Array, values: np.ndarray, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the texts are missing values, and which are placeholders."""
    extra = {tidy(text).lower() for text in options.missing}
    real = {tidy(text).lower() for text in options.not_missing}
    lower = pc.utf8_lower(texts)
    missing = _among(lower, (MISSING - real) | extra | {""})
    if extra:  # -999 also stands for -999.0.
        missing = missing | np.isin(values, read_numbers(pa.array(sorted(extra))).point)
    return missing, _among(lower, PLACEHOLDERS - real)


def _doubt(cells: Cells, reading: Readings, mark: str | None) -> str | None:
    """Why the numbers cannot be trusted if this is all that is known of the decimal mark."""
    if len(reading.symbols) > 1:
        units = listed([symbol or "no symbol" for symbol in reading.symbols])
        return f"Column {shown(cells.name)} mixes units ({units}). Write its numbers in one unit."
    if reading.mark not in (None, mark):
        is_number = ~np.isnan(np.fmax(reading.point, reading.comma))
        needs_other_mark = (is_number & np.isnan(cells.values) & ~cells.is_missing)[cells.codes]
        if needs_other_mark.any():
            given = setting("decimal", mark)
            return f"{cells.cite(needs_other_mark)}, which contradicts {given} (try without it)."
    if mark is None and reading.ambiguous.any():
        return (
            f"{cells.cite(reading.ambiguous[cells.codes])}, where the mark could be decimal or "
            f"separate thousands. Pass {either('decimal')} to name the decimal mark."
        )
    return None
