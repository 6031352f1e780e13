"""From a path to a `Source`, whatever the format."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.column_types import IDENTIFIER_NAME
from pyro_pacbnn.tables.encode.columns import NumberColumn
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.tables.encode.target_cells import absent_targets, as_target
from pyro_pacbnn.tables.read import arrays, images, limits
from pyro_pacbnn.tables.read.compressed import OPENERS
from pyro_pacbnn.tables.read.delimited import read_delimited
from pyro_pacbnn.tables.read.options import ReadOptions, either
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.tables.read.totals import without_total
from pyro_pacbnn.tables.read.typed import read_parquet
from pyro_pacbnn.tables.read.workbooks import read_excel
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import counted, listed, shown

_UNREAD = {
    ".xls .xlsb .ods .numbers": "Save it as .xlsx or CSV.",
    ".zst .tar .tgz .7z .rar": "Unpack it first.",
    ".npy .mat .h5 .hdf5": "Save the arrays with numpy.savez(file, x=inputs, y=targets).",
    ".pkl .pickle .pt .pth .joblib": "Pickles can run code; save it as CSV, Parquet or .npz.",
    ".json .jsonl .xml .html .arff .feather .sav .dta .rds .pdf .docx": "Export it as CSV.",
}
_FORMAT_NAMES = {
    "text": "a text file",
    "excel": "a workbook",
    "parquet": "a Parquet file",
    "npz": "an .npz file",
    "image": "an image",
    "folder": "a folder",
}
_FORMATS_OF_OPTION = {
    "sheet": ("excel",),
    "delimiter": ("text",),
    "encoding": ("text",),
    "header": ("text", "excel"),
}


def read_labelled(path: str | Path, options: ReadOptions | None = None) -> Source:
    """Read examples with their targets from a table, an .npz file or a folder of images.

    Rows without a target are left out, and counted in the result's notes.

    Raises:
        DataError: The file cannot be read, or not in one way only.
    """
    path = Path(path).expanduser()
    options = options or ReadOptions()
    with _reading(path):
        kind = _format(path)
        _refuse_idle_options(path, kind, options)
        names_columns = options.drop or options.categorical or options.numeric or options.text
        if kind in ("folder", "npz") and names_columns:
            raise DataError(
                f"{setting('drop')}, {setting('categorical')}, {setting('numeric')} and "
                f"{setting('text')} apply to tables only."
            )
        if kind != "folder" and options.image_size is not None:
            raise DataError(f"{setting('image_size')} applies to a folder of images only.")
        if kind == "image":
            raise DataError(f"{path.name} is one image. Name a folder with a subfolder per class.")
        if kind == "folder":
            source = images.read_labelled_images(path, options)
        elif kind == "npz":
            source = arrays.read_labelled_arrays(path, options)
        else:
            source = _labelled_table(path, kind, options)
    source = _with_targets(source)
    if len(source) < limits.MIN_ROWS:
        raise DataError(
            f"{path.name} has {counted(len(source), 'example')} with a target. At least "
            f"{limits.MIN_ROWS} are needed to run, and hundreds for a useful certificate."
        )
    if source.test is None:
        return source
    test = _with_targets(source.test)
    notes = (*source.notes, *(f"In the test data: {note}" for note in test.notes))
    return replace(source, test=test, notes=notes)


def read_unlabelled(
    path: str | Path, encoder: Encoder, options: ReadOptions | None = None
) -> Source:
    """Read new examples for `encoder`. A table's columns are matched by name, in any order.

    Raises:
        DataError: The file cannot be read, or not in one way only.
    """
    (source,) = _unlabelled(
        Path(path).expanduser(), encoder, options or ReadOptions(), in_parts=False
    )
    return source


def read_in_parts(path: str | Path, encoder: Encoder, options: ReadOptions) -> Iterator[Source]:
    """`read_unlabelled`, with a text or Parquet file in parts of bounded size."""
    return _unlabelled(Path(path).expanduser(), encoder, options, in_parts=True)


def read_table(path: str | Path, wanted: Collection[str], options: ReadOptions) -> Table:
    """Read a whole table as it is. The `wanted` columns help to find its header."""
    (table,) = _as_it_is(Path(path).expanduser(), wanted, options, in_parts=False)
    return table


def read_table_in_parts(
    path: str | Path, wanted: Collection[str], options: ReadOptions
) -> Iterator[Table]:
    """`read_table`, with a text or Parquet file in parts of bounded size."""
    return _as_it_is(Path(path).expanduser(), wanted, options, in_parts=True)


def read_arrays_or_images(path: Path, encoder: Encoder, options: ReadOptions) -> Source:
    """New examples for a model that takes no table, with their targets if they come with any."""
    with _reading(path):
        kind = _format(path)
        if kind == "folder" and any(part.is_dir() for part in path.glob("[!._]*")):
            return images.read_labelled_images(path, replace(options, target=None))
        if kind == "npz":
            with np.load(path) as archive:
                has_targets = len(archive.files) > 1
            if has_targets:
                return arrays.read_labelled_arrays(path, options)
    return read_unlabelled(path, encoder, options)


def _as_it_is(
    path: Path, wanted: Collection[str], options: ReadOptions, in_parts: bool
) -> Iterator[Table]:
    with _reading(path):
        kind = _format(path, in_parts)
        _refuse_idle_options(path, kind, options)
        if kind in ("folder", "image", "npz"):
            raise DataError(f"{path} is no table. Give a CSV, TSV, Excel or Parquet file.")
        yield from _tables(path, kind, wanted, options, in_parts)


def _unlabelled(
    path: Path, encoder: Encoder, options: ReadOptions, in_parts: bool
) -> Iterator[Source]:
    with _reading(path):
        kind = _format(path, in_parts)
        _refuse_idle_options(path, kind, options)
        inputs = encoder.inputs
        if kind in ("folder", "image"):
            yield images.read_unlabelled_images(path, options)
        elif kind == "npz":
            yield arrays.read_unlabelled_arrays(path, options)
        elif encoder.backbone and not isinstance(inputs, TableInputs):
            raise DataError("The model takes images, not a table. Name an image or a folder.")
        elif not isinstance(inputs, TableInputs):
            raise DataError(
                f"The model takes arrays of shape {encoder.input_shape}, not a table. Give it "
                f"an .npz file with an array x{', or images' if inputs.eight_bit else ''}."
            )
        else:
            options = inputs.with_spellings(options)
            names = [column.name for column in inputs.columns]
            notations: dict[str, str] = {}
            for table in _tables(path, kind, names, options, in_parts):
                if in_parts:
                    _require_one_notation(inputs, table, options, notations)
                yield new_examples(table, inputs, options)


def _require_one_notation(
    inputs: TableInputs, table: Table, options: ReadOptions, earlier: dict[str, str]
) -> None:
    """A part shows only its own cells, and must not be read otherwise than those before it."""
    for column, cells in zip(inputs.columns, inputs.match(table), strict=True):
        if not isinstance(column, NumberColumn):
            continue
        notation = column.notation(cells, options.date_order)
        if notation and earlier.setdefault(column.name, notation) != notation:
            option = either("date_order") if column.dates else either("decimal")
            raise DataError(
                f"From {cells.unit} {cells.lines[0]} on, column {shown(column.name)} seems to be "
                f"written otherwise than before. Pass {option}."
            )


def new_examples(table: Table, inputs: TableInputs, options: ReadOptions) -> Source:
    """A table as examples to predict, with the columns that identify its rows set apart."""
    used = {id(cells) for cells in inputs.match(table)}
    unused = [cells for cells in table.columns if id(cells) not in used]
    known = {id(cells) for name in inputs.identifiers for cells in table.named(name)}
    identifiers = {
        cells.name: cells.strings()
        for cells in unused
        if id(cells) in known or IDENTIFIER_NAME.fullmatch(cells.name)
    }
    ignored = [cells.name for cells in unused if cells.name not in identifiers]
    notes = [f"The model does not use {listed(ignored)}."] if ignored else []
    return Source(
        inputs=table,
        target=None,
        options=options,
        lines=table.lines.tolist(),
        notes=(*table.notes, *notes),
        identifiers=identifiers,
    )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn the system's errors into `DataError`."""
    try:
        yield
    except FileNotFoundError as error:
        raise DataError(f"There is no file or folder {error.filename or path}.") from None
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or path}: {error.strerror}.") from error


def _format(path: Path, in_parts: bool = False) -> str:
    """The kind of file. It goes by the first bytes where they tell, as a suffix is often wrong."""
    if path.is_dir():
        return "folder"
    size = path.stat().st_size
    suffix = path.suffix.lower()
    if not path.is_file():
        raise DataError(f"{path} is a pipe or a device. Save the data to a file first.")
    if not in_parts or suffix == ".npz":
        limits.check_bytes(path, size)
    if size == 0:
        raise DataError(f"{path.name} is empty. Export the data again.")
    inner = Path(path.stem).suffix.lower() if suffix in OPENERS else suffix
    for suffixes, way_out in _UNREAD.items():
        if inner in suffixes.split():
            raise DataError(f"Files of type {inner} are not read. {way_out}")
    if suffix in OPENERS:
        return "text"
    with path.open("rb") as file:
        start = file.read(4)
    if suffix in images.SUFFIXES:
        return "image"
    if suffix == ".npz":
        return "npz"
    if start == b"\xd0\xcf\x11\xe0":
        raise DataError(
            f"{path.name} is an old or password-protected workbook. Save it as plain .xlsx or CSV."
        )
    if start == b"PK\x03\x04" or suffix in (".xlsx", ".xlsm"):
        return "excel"
    return "parquet" if suffix in (".parquet", ".pq") or start == b"PAR1" else "text"


def _refuse_idle_options(path: Path, kind: str, options: ReadOptions) -> None:
    """An option for another format suggests that this is not the file which the user means."""
    if options.is_first_edition:
        return
    for name, kinds in _FORMATS_OF_OPTION.items():
        if getattr(options, name) is not None and kind not in kinds:
            formats = " or ".join(_FORMAT_NAMES[other] for other in kinds)
            raise DataError(
                f"{setting(name)} applies to {formats}, and {path.name} is "
                f"{_FORMAT_NAMES[kind]}. Leave it out, or name another file."
            )


def _tables(
    path: Path, kind: str, wanted: Collection[str], options: ReadOptions, in_parts: bool = False
) -> Iterator[Table]:
    if kind == "excel":
        tables = iter([read_excel(path, wanted, options)])
    elif kind == "parquet":
        tables = read_parquet(path, options, in_parts)
    else:
        tables = read_delimited(path, wanted, options, in_parts)
    for table in tables:
        if not options.is_first_edition:
            table = without_total(table)
        commas = [c.name for c in table.columns if c.decimal_comma and options.decimal is None]
        notes = [f"Read decimal commas in {listed(commas, 3)}."] if commas else []
        yield replace(table, notes=(*table.notes, *notes))


def _labelled_table(path: Path, kind: str, options: ReadOptions) -> Source:
    (table,) = _tables(path, kind, [options.target] if options.target else [], options)
    if not options.target:
        columns = table.headless_hint() or f"The columns are {listed(table.names, 30)}."
        raise DataError(f"Name the column to predict with {setting('target')}. {columns}")
    hint = table.headless_hint(beyond_doubt=True) if options.header is None else ""
    if hint and kind != "parquet":
        raise DataError(f"{hint} If these are the names, pass {setting('header')} with their line.")
    return Source(
        inputs=table,
        target=table.find(options.target),
        options=options,
        lines=table.lines.tolist(),
        notes=table.notes,
    )


def _with_targets(source: Source) -> Source:
    """The source without the rows that lack a target, and with a note on them."""
    assert source.target is not None
    is_of_folders = isinstance(source.inputs, tuple)  # Their names are labels as they stand.
    target = source.target if is_of_folders else as_target(source.target, source.options)
    source = replace(source, target=target)
    absent = absent_targets(target)
    if not absent.any():
        return source
    if absent.all():
        raise DataError(
            f"The target {shown(target.name)} has no values. Check {setting('target')}."
        )
    spellings = sorted(set(target.strings(absent)) - {"", *source.options.missing})
    note = (
        f"Dropped {counted(int(absent.sum()), 'row')} of {len(absent):,} without a target "
        f"(first: {target.unit} {target.lines[absent][0]})."
    )
    if spellings:
        way_out = setting("not_missing", spellings[0])
        note += f" Read {listed(spellings)} as missing; {way_out} keeps it."
    labelled = source.take(np.flatnonzero(~absent))
    return replace(labelled, notes=(*source.notes, note), dropped=int(absent.sum()))
