"""How the input of an exported model is made from a table or an array, for others' code."""

from collections.abc import Iterator
from typing import Any

from pyro_pacbnn.tables.encode.array_inputs import ArrayInputs
from pyro_pacbnn.tables.encode.columns import CategoryColumn, NumberColumn
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.tables.read.cells import MISSING, NAN_IN_PANDAS, PLACEHOLDERS

Entry = dict[str, Any]

_SCALED = "(value - mean) / scale, and 0 if it is missing."
_UNITS = {
    "dates": "In days since 1970-01-01, in UTC where it has a time zone",
    "durations": "In seconds",
    "booleans": "With true as 1 and false as 0",
    "percent": "With 12% as 0.12",
}
_INDEX = 'The entry of values for this cell, where "" is a missing one, and 0 if there is none.'
_CATEGORY = '1 if the cell is this category, where "" is a missing one, and otherwise 0.'
_UNANSWERED = (
    "Where a value is missing in one of the required columns or positions, take answered as false "
    "whatever the model gives: training never had a gap there."
)
_READING = (
    "Trim each cell. It is missing if it is one of the listed values, in any letter case or as the "
    "same number. Unless exact is true, a category matches in any letter case, with or without a "
    "final full stop, and as the same number, truth value or date. An entry's unit says what its "
    "values or categories stand for, and its also_missing lists further spellings of missing. "
    "Its not_missing lists those that are categories there. "
    "Parse numbers and dates in your own notation."
)


def describe_inputs(encoder: Encoder) -> Entry:
    """`preprocessing` has an entry for each position along the second axis of x."""
    inputs = encoder.inputs
    if not isinstance(inputs, TableInputs):
        rule = f"With pixels from 0 to 1: {_SCALED}" if inputs.eight_bit else _SCALED
        pairs = zip(inputs.mean, inputs.scale, strict=True)
        entries = [{"mean": m, "scale": s, "rule": rule} for m, s in pairs]
        return {"preprocessing": entries, **_unanswered(inputs)}
    positions: list[Entry] = []
    for column in inputs.columns:
        assert isinstance(column, CategoryColumn | NumberColumn)
        is_category = isinstance(column, CategoryColumn)
        positions += _of_categories(column) if is_category else _of_numbers(column)  # type: ignore[arg-type]
    real = {text.lower() for text in inputs.not_missing}
    return {
        "preprocessing": positions,
        "missing": sorted(MISSING - real | {"", *inputs.missing}),
        "also_missing_among_numbers": sorted(PLACEHOLDERS - real),
        "reading": _READING,
        **_unanswered(inputs),
    }


def _unanswered(inputs: TableInputs | ArrayInputs) -> Entry:
    """The exported model gets its inputs with their gaps filled in, and cannot tell."""
    if inputs.edition == 1:
        return {}
    return {"required": inputs.required, "unanswered": _UNANSWERED}


def _of_categories(column: CategoryColumn) -> Iterator[Entry]:
    labels = column.labels
    entry: Entry = {"column": column.name, "exact": labels.exact}
    if column.kind in _UNITS:
        entry["unit"] = column.kind
    if words := [key for key in labels.keys if labels.exact and key.lower() in MISSING]:
        entry["not_missing"] = words
    if column.nan_share == 1 and "" in labels.keys:
        entry["also_missing"] = sorted(set(NAN_IN_PANDAS) - set(labels.names))
    if column.indexed:
        values = dict(zip(labels.names, column.indices.tolist(), strict=True))
        yield entry | {"values": values, "rule": _INDEX}
    else:
        yield from (entry | {"category": name, "rule": _CATEGORY} for name in labels.names)


def _of_numbers(column: NumberColumn) -> Iterator[Entry]:
    entry: Entry = {"column": column.name}
    rule = _SCALED
    unit = "dates" if column.dates else "percent" if column.percent else column.kind
    if unit in _UNITS:
        entry["unit"] = unit
        rule = f"{_UNITS[unit]}: {rule}"
    if column.lenient:
        rule += " Any text is missing."
    yield entry | {"mean": column.mean, "scale": column.scale, "rule": rule}
    if column.flagged:
        yield entry | {"rule": "1 if it is missing, and otherwise 0."}
