"""A study's output: a CSV for each table, a PNG for each plot, ArviZ files, and a page of them."""

import csv
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from studies.runner.cells import Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NOT_RUN = "not run"
SOURCE = " (source)"


@dataclass(frozen=True)
class Table:
    """Rows of {column: value}.

    On the page, the column "X (source)" is shown in brackets inside the column "X". None is a
    value that does not apply. The notes list every departure from the source.
    """

    name: str
    title: str
    rows: Sequence[Mapping[str, Any]]
    notes: Sequence[str] = ()

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    figure: "Figure"


@dataclass(frozen=True)
class Posteriors:
    """The content of an ArviZ file for each model, by the model's name."""

    files: Mapping[str, bytes]
    name: str = "posteriors"
    title: str = "The posteriors in ArviZ"


Part: TypeAlias = Table | Plot | Posteriors


def measured(
    result: Result | None, columns: Iterable[str], source: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Part of a row: these columns of a result, or "not run", each beside the source's value."""
    row = {}
    for column in columns:
        row[column] = NOT_RUN if result is None else result.get(column)
        if source and column in source:
            row[column + SOURCE] = source[column]
    return row


def new_figure(
    rows: int = 1, columns: int = 1, *, panel: tuple[float, float] = (3.8, 2.9)
) -> tuple["Figure", list[Any]]:
    """A figure that needs no display, and its axes in reading order."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(panel[0] * columns, panel[1] * rows), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False).flat)


def write_page(
    folder: Path, *, opening: str, stamp: str, parts: Sequence[Part], closing: str
) -> None:
    """Write README.md and its files. `stamp` says, under each table, how the numbers were made."""
    folder.mkdir(parents=True, exist_ok=True)
    blocks = [opening]
    for part in parts:
        blocks.append(f"## {part.title}")
        if isinstance(part, Plot):
            part.figure.savefig(folder / f"{part.name}.png", dpi=80)
            blocks.append(f"![{part.title}]({part.name}.png)")
            continue
        if isinstance(part, Posteriors):
            blocks += _write_posteriors(folder, part)
            continue
        with (folder / f"{part.name}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, part.columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows({k: _rounded(v) for k, v in row.items()} for row in part.rows)
        compared = any(column.endswith(SOURCE) for column in part.columns)
        legend = " The source's values are in brackets." if compared else ""
        notes = [f"{stamp}{legend} [CSV]({part.name}.csv).", *part.notes]
        blocks += [_markdown(part), "\n".join(f"- {note}" for note in notes)]
    (folder / "README.md").write_text("\n\n".join([*blocks, closing]) + "\n", encoding="utf-8")


def _write_posteriors(folder: Path, part: Posteriors) -> list[str]:
    names = [re.sub(r"[^\w.]+", "-", model).strip("-") for model in part.files]
    if len({name.lower() for name in names}) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    for name, content in zip(names, part.files.values(), strict=True):
        (folder / f"{name}.nc").write_bytes(content)
    listed = ", ".join(f"`{name}.nc`" for name in names)
    return [
        f"Running the study writes these files beside this page: {listed}. To open one:",
        f'```python\nimport arviz as az\n\nidata = az.from_netcdf("{names[0]}.nc")\n```',
    ]


def _markdown(table: Table) -> str:
    def entry(row: Mapping[str, Any], column: str) -> str:
        ours, theirs = _text(row.get(column)), row.get(column + SOURCE)
        return ours if theirs is None else f"{ours} [{theirs}]"

    columns = [column for column in table.columns if not column.endswith(SOURCE)]
    lines = [columns, ["---"] * len(columns)]
    lines += [[entry(row, column) for column in columns] for row in table.rows]
    return "\n".join(
        "| " + " | ".join(text.replace("|", r"\|") for text in line) + " |" for line in lines
    )


def _rounded(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _text(value: Any) -> str:
    if value is None:
        return "-"
    if not isinstance(value, float) or not math.isfinite(value):
        return str(value)
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4g}" if 10 <= abs(value) < 1000 else f"{value:.3g}"
