"""CSV and its relatives: the encoding, the delimiter and the quotes."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pyro_pacbnn.data.formats import limits
from pyro_pacbnn.data.formats.layout import HEAD, Row, build_table, holds_name, is_blank
from pyro_pacbnn.data.formats.options import ReadOptions
from pyro_pacbnn.data.formats.table import Table
from pyro_pacbnn.data.formats.wording import first_line, shown
from pyro_pacbnn.errors import DataError

# In a tie the comma loses to those before it, as it may be a decimal mark.
_DELIMITERS = "\t;|, "
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


def read_delimited(path: Path, wanted: Collection[str], options: ReadOptions) -> Table:
    text, notes = _decode(path.read_bytes(), options.encoding)
    text = text.removeprefix("\ufeff").rstrip("\x1a")
    delimiter = options.delimiter
    if declared := re.match(r'"?sep=([^"\r\n])"?[,;\t]*(?=[\r\n])', text):  # Excel's hint
        text, delimiter = text[declared.end() :], delimiter or declared[1]
    delimiter = delimiter or max(_DELIMITERS, key=lambda d: _fitness(text, d, wanted))
    if delimiter != " ":
        limits.check_table(text.count(delimiter), 1)  # about one for each cell
    table = build_table(_rows(text, delimiter), wanted, options, delimiter)
    return replace(table, notes=(*notes, *table.notes))


def _decode(raw: bytes, given: str | None) -> tuple[str, list[str]]:
    known = given or _unicode_encoding(raw)
    try:
        return raw.decode(known or "utf-8"), []
    except LookupError:
        raise DataError(f"--encoding {shown(given)} is not a known text encoding.") from None
    except UnicodeError as error:
        line = raw.count(b"\n", 0, getattr(error, "start", 0)) + 1
    # Western text has few accents in a row, and they hardly ever form valid UTF-8.
    if not known and not re.search(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]", raw):
        with suppress(UnicodeError):
            note = "The file is not UTF-8: read it as Windows-1252 (--encoding changes that)."
            return raw.decode("cp1252"), [note]
    raise DataError(
        f"Line {line} is not {known or 'UTF-8 or Windows-1252'} text. Save the file as UTF-8, "
        "or name its encoding, as in --encoding cp1251 or --encoding shift_jis."
    )


def _unicode_encoding(raw: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return encoding
    start = raw[:2000]
    for zeros, others, encoding in ((1, 0, "utf-16-le"), (0, 1, "utf-16-be")):
        if start[zeros::2].count(0) > len(start) / 4 and 0 not in start[others::2]:
            return encoding
    if len(re.findall(rb"[\x01-\x08\x0e-\x19]", start)) > len(start) / 50:
        raise DataError("The file is not text. Save it as CSV, .xlsx, Parquet or .npz.")
    return None


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    lines: Iterator[str] = (match[0] for match in _LINE.finditer(text))
    if delimiter == " ":
        lines = map(str.strip, lines)
    # Without `strict`, a quote that is never closed swallows the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for fields in reader:
            yield line, fields
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"Line {line} has a quote that is not closed, text after a closing quote, or a huge "
            f"field ({shown(first_line(error), 60)}). Correct the line, or pass --delimiter."
        ) from None


def _fitness(text: str, delimiter: str, wanted: Collection[str]) -> tuple[bool, bool, float]:
    """How well the delimiter explains the first rows; tuples compare in order of importance."""
    rows: list[list[str]] = []
    with suppress(DataError):
        filled = (fields for _, fields in _rows(text, delimiter) if not is_blank(fields))
        for fields in islice(filled, HEAD):
            rows.append(fields)
    if not rows:
        return False, False, 0.0
    widths = Counter(map(len, rows))
    named = [len(fields) for fields in rows[:20] if holds_name(fields, wanted)]
    width = max(named) if named else max(widths, key=lambda width: (widths[width], width))
    share = widths[width] / len(rows)
    return bool(named), width > 1, share / 2 if delimiter == " " else share
