"""One page for a study that ran twice: under its usual prior, and under the user's."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from studies.runner.page import NOT_RUN, SOURCE, Plot, Table

# Columns that name the usual prior's scale, and so say nothing about the user's prior.
_SCALES = ("sigma", "rate")


def side_by_side(
    usual: Sequence[Table | Plot], own: Sequence[Table | Plot], name: str
) -> Iterator[Table | Plot]:
    """Each row that the prior changes follows its twin, and so does each figure."""
    twins = {(type(part), part.name): part for part in own}
    for part in usual:
        twin = twins.get((type(part), part.name))
        if isinstance(part, Table) and isinstance(twin, Table):
            yield replace(part, rows=[*_interleaved(part.rows, twin.rows, name)])
            continue
        yield part
        if isinstance(part, Plot) and isinstance(twin, Plot) and _pixels(part) != _pixels(twin):
            yield replace(twin, name=f"{twin.name}-own", title=f"{twin.title}, under {name}")


def _pixels(plot: Plot) -> bytes:
    plot.figure.savefig(buffer := io.BytesIO(), format="raw", dpi=40)
    return buffer.getvalue()


def _interleaved(
    usual: Sequence[Mapping[str, Any]], own: Sequence[Mapping[str, Any]], name: str
) -> Iterator[Mapping[str, Any]]:
    for theirs, ours in zip(usual, own, strict=True):
        yield {"prior": "the study's", **theirs}
        if any(value not in (theirs.get(key), NOT_RUN, None) for key, value in ours.items()):
            kept = (key for key in ours if key not in _SCALES and not key.endswith(SOURCE))
            yield {"prior": name} | {key: ours[key] for key in kept}
