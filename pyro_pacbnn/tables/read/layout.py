"""Finding the table among the rows of a text file or a sheet: titles, header, totals."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read import limits
from pyro_pacbnn.tables.read.cells import name_key, parse_columns, tidy
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import UNNAMED_INDEX, Table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import counted, shown

Row = tuple[int, list[str]]  # The line that it starts on, and its fields.

HEAD = 100  # The rows among which the header is looked for.
_TOTAL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt|average|mean", re.IGNORECASE)
_NUMERAL = re.compile(r"[-+]?[\d.,]+")


def is_blank(fields: list[str]) -> bool:
    return not any(map(str.strip, fields))


def holds_name(fields: list[str], wanted: Collection[str]) -> bool:
    """Whether one of the fields is one of the `wanted` names."""
    return not set(map(name_key, wanted)).isdisjoint(map(name_key, filter(None, fields)))


def build_tables(
    rows: Iterable[Row],
    wanted: Collection[str],
    options: ReadOptions,
    delimiter: str | None,
    in_parts: bool,
) -> Iterator[Table]:
    """Make one table of the rows, or several. `wanted` are names that the header should hold.

    A sheet has no `delimiter`, and its rows no fixed length. In a text file, a row of another
    length is a fault.
    """
    sheet = delimiter is None
    skipped: dict[str, list[int]] = defaultdict(list)
    rest = _without_blanks(rows, skipped)
    head = list(islice(rest, HEAD + (options.header or 0)))
    if not head:
        raise DataError("The file is empty. It needs a header and one row for each example.")
    if options.header == 0:
        header = [f"column{i + 1}" for i in range(len(head[0][1]))]
        body = head
    else:
        at = _header_index(head, wanted, options.header)
        header = head[at][1]
        body = head[at + 1 :]
        skipped["above the header"] = [line for line, _ in head[:at]]
    if sheet:
        header = header + [""] * (max(len(fields) for _, fields in head) - len(header))
    limits.check_table(1, len(header))
    data = _without_total(_data_rows(chain(body, rest), header, skipped, sheet), skipped)
    unit = "row" if sheet else "line"
    names = [tidy(name) for name in header]
    names = [name or (f"column{i + 1}" if i else UNNAMED_INDEX) for i, name in enumerate(names)]
    is_named = [bool(tidy(own)) or name in wanted for own, name in zip(header, names, strict=True)]
    further = limits.rows_in_a_part(len(header)) - 1 if in_parts else None
    first = next(data, None)
    if first is None:
        raise DataError("The file has a header but no rows below it.")
    while first is not None:
        lines, columns = _transpose(chain([first], islice(data, further)), len(header))
        first = next(data, None)
        parsed = parse_columns(names, columns, lines, unit, options, delimiter)
        kept = (c for c, named in zip(parsed, is_named, strict=True) if named or c.filled.any())
        notes = [_skip_note(why, at, unit) for why, at in skipped.items() if at]
        skipped.clear()
        yield Table(tuple(kept), lines, len(lines), tuple(notes))


def _skip_note(why: str, lines: list[int], unit: str) -> str:
    place = f"first: {unit} {lines[0]}" if len(lines) > 1 else f"{unit} {lines[0]}"
    return f"Skipped {counted(len(lines), unit)} {why} ({place})."


def _without_blanks(rows: Iterable[Row], skipped: dict[str, list[int]]) -> Iterator[Row]:
    pending: list[int] = []  # Blank rows at the end are not worth a note.
    for line, fields in rows:
        if is_blank(fields):
            pending.append(line)
            continue
        if pending:
            skipped["left blank"] += pending
            pending = []
        yield line, fields


def _header_index(head: list[Row], wanted: Collection[str], given: int | None) -> int:
    """Which row is the header: the given line, the first with a wanted name, or the first wide."""
    if given is not None:
        lines = [line for line, _ in head]
        if given not in lines:
            raise DataError(
                f"{setting('header', given)} names a line that is blank or past the end."
            )
        return lines.index(given)
    # The first field always counts: above an index column it is blank.
    filled = [1 + sum(bool(field.strip()) for field in fields[1:]) for _, fields in head]
    usual = sorted(filled)[len(filled) // 2]
    wide = [index for index, count in enumerate(filled) if 2 * count > usual]
    for index in wide:
        fields = head[index][1]
        if holds_name(fields, wanted):
            return index
        if filled[index] >= usual and any(_NUMERAL.fullmatch(field.strip()) for field in fields):
            break  # The data has begun, so a later match would be a value.
    return wide[0]


def _data_rows(
    rows: Iterable[Row], header: list[str], skipped: dict[str, list[int]], sheet: bool
) -> Iterator[Row]:
    """The rows at the header's width, without repeated headers, comments and a footer."""
    width = len(header)
    named = max((i + 1 for i, name in enumerate(header) if name.strip()), default=width)
    remarks: list[Row] = []
    for line, fields in rows:
        if fields == header:
            skipped["repeating the header"].append(line)
        elif not sheet and len(fields) == 1 < named and not _NUMERAL.fullmatch(fields[0]):
            if fields[0].startswith("#"):
                skipped["of comment"].append(line)
            else:
                remarks.append((line, fields))
        elif remarks:
            raise _ragged(*remarks[0], width)
        elif len(fields) == width:
            yield line, fields
        elif is_blank(fields[width:]) and (sheet or len(fields) >= named):
            yield line, (fields + [""] * width)[:width]
        else:
            raise _ragged(line, fields, width)
    if len(remarks) > 10:
        raise _ragged(*remarks[0], width)
    skipped["of text below the table"] = [line for line, _ in remarks]


def _ragged(line: int, fields: list[str], width: int) -> DataError:
    cure = (
        "Name every column, and put quotes around values that hold the delimiter"
        if len(fields) > width
        else "Complete or delete the line"
    )
    return DataError(
        f"Line {line} (starting {shown(fields[0], 20)}) has {counted(len(fields), 'field')}, but "
        f"the header has {width}. {cure}; or pass {setting('delimiter')} or {setting('header')}."
    )


def _without_total(rows: Iterable[Row], skipped: dict[str, list[int]]) -> Iterator[Row]:
    """Leave out a last row that starts with a word like Total, unless other rows do too.

    A few rows cannot show that "average" is not one of the first column's categories.
    """
    last = None
    totals = 0
    count = 0
    for row in rows:
        if last is not None:
            yield last
        last = row
        count += 1
        totals += _is_total(row[1])
    if last is not None and count > limits.MIN_ROWS and totals == 1 and _is_total(last[1]):
        skipped["of totals"].append(last[0])
    elif last is not None:
        yield last


def _is_total(fields: list[str]) -> bool:
    return bool(_TOTAL.fullmatch(next(filter(None, fields), "").strip()))


def _transpose(rows: Iterator[Row], width: int) -> tuple[np.ndarray, list[pa.Array]]:
    """Move the cells to Arrow in chunks, as Python strings take several times the memory."""
    lines: list[int] = []
    chunks = []
    while chunk := list(islice(rows, limits.rows_in_a_part(width))):
        lines += [line for line, _ in chunk]
        limits.check_table(len(lines), width)
        cells = list(chain.from_iterable(fields for _, fields in chunk))
        chunks.append(pa.array(cells, pa.large_string()))
    flat = pa.concat_arrays(chunks)
    chunks.clear()
    return np.array(lines), [flat.take(np.arange(i, len(flat), width)) for i in range(width)]
