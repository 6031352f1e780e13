"""CSV and its relatives: the encoding, the delimiter and the quotes."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import IO

import chardet

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.compressed import OPENERS, unpacking
from pyro_pacbnn.tables.read.layout import HEAD, Row, build_tables, holds_name, is_blank
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution, first_line, shown

# In a tie the comma loses to those before it, as it may be a decimal mark.
_DELIMITERS = "\t;|, "
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_WESTERN = ("cp1252",)
# Each further candidate takes some short Western tables for another language.
_OTHERS = ("cp1250", "cp1251", "koi8-r", "cp932", "euc-jp", "gb18030", "big5", "cp949")
_BLOCK = 2**22
_EXCELS_HINT = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*[\r\n]+')


def read_delimited(
    path: Path, wanted: Collection[str], options: ReadOptions, in_parts: bool
) -> Iterator[Table]:
    """The file as one table, or as several of bounded size. Its header should hold `wanted`."""
    with unpacking(path) as file:
        if path.suffix.lower() in OPENERS and not in_parts:
            limits.check_bytes(path, file.seek(limits.MAX_BYTES + 1), " or more unpacked")
        encoding = options.encoding or _encoding(file, options)
        notes: tuple[str, ...] = ()
        if encoding not in _UNICODE and not options.encoding:
            name = re.sub("^cp(?=125)", "Windows-", encoding)
            way_out = f"{setting('encoding')} changes that"
            notes = (Caution(f"The file is not UTF-8: read it as {name} ({way_out})."),)
        lines = _lines(file, encoding)
        head = [next(lines, "").removeprefix("\ufeff")]
        delimiter = options.delimiter
        if declared := _EXCELS_HINT.fullmatch(head[0]):
            head = ["\n"]  # A blank line keeps the numbers of the others.
            delimiter = delimiter or declared[1]
        head += islice(lines, 10 * HEAD)
        delimiter = delimiter or max(_DELIMITERS, key=lambda d: _fitness(head, d, wanted))
        rows = _rows(chain(head, lines), delimiter)
        for table in build_tables(rows, wanted, options, delimiter, in_parts):
            yield replace(table, notes=(*notes, *table.notes))
            notes = ()


def _encoding(file: IO[bytes], options: ReadOptions) -> str:
    candidates = (*_UNICODE, *_WESTERN, *(() if options.is_first_edition else _OTHERS))
    file.seek(0)
    # A file of any size is judged by one block: the first that has more than ASCII.
    sample = file.read(_BLOCK)
    blocks = chain([sample], iter(lambda: file.read(_BLOCK), b""))
    sample = next((block for block in blocks if not block.isascii()), sample)
    found = chardet.detect(
        sample, max_bytes=_BLOCK, include_encodings=candidates, compat_names=False
    )
    return found["encoding"] or "utf-8"


def _lines(file: IO[bytes], encoding: str) -> Iterator[str]:
    file.seek(0)
    try:
        with io.TextIOWrapper(file, encoding, newline="") as text:
            yield from (line.rstrip("\x1a") for line in text)  # Old programs end a file with it.
    except LookupError:
        raise DataError(
            f"{setting('encoding')} {shown(encoding)} is not a known text encoding."
        ) from None
    except UnicodeError:
        raise DataError(
            f"The file is not text in {encoding} throughout, nor .xlsx, Parquet or .npz. "
            f"Save text as UTF-8, or name its encoding, as in {setting('encoding', 'cp1251')}."
        ) from None


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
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
            f"field ({shown(first_line(error), 60)}). Correct the line, or pass "
            f"{setting('delimiter')}."
        ) from None


def _fitness(head: list[str], delimiter: str, wanted: Collection[str]) -> tuple[bool, bool, float]:
    """How well the delimiter explains the first rows; tuples compare in order of importance."""
    rows: list[list[str]] = []
    with suppress(DataError):
        # The rows before a fault still count, so they are kept one at a time.
        filled = (fields for _, fields in _rows(head, delimiter) if not is_blank(fields))
        for fields in islice(filled, HEAD):
            rows.append(fields)
    if not rows:
        return False, False, 0.0
    widths = Counter(map(len, rows))
    named = [len(fields) for fields in rows[:20] if holds_name(fields, wanted)]
    width = max(named) if named else max(widths, key=lambda width: (widths[width], width))
    share = widths[width] / len(rows)
    return bool(named), width > 1, share / 2 if delimiter == " " else share
