"""One page for a study that ran several times: under its usual prior, and under the user's."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from studies.runner.page import NOT_RUN, SOURCE, Part, Plot, Posteriors, Table

# Columns that name the usual prior's scale, and so say nothing about the user's prior.
_SCALES = ("sigma", "rate")


def side_by_side(usual: Sequence[Part], own: Mapping[str, Sequence[Part]]) -> Iterator[Part]:
    """Each row that a prior changes follows its twin, and so does each figure and file."""
    for part in usual:
        twins: dict[str, Any] = {
            prior: twin
            for prior, parts in own.items()
            for twin in parts
            if (type(twin), twin.name) == (type(part), part.name)
        }
        if isinstance(part, Table):
            yield replace(part, rows=[*_interleaved(part, twins)])
        elif isinstance(part, Posteriors):
            yield replace(part, files={**part.files, **_changed_files(part, twins)})
        else:
            yield part
            for number, (prior, twin) in enumerate(twins.items(), 1):
                if _pixels(part) != _pixels(twin):
                    title = f"{twin.title}, under {prior}"
                    yield replace(twin, name=f"{twin.name}-own{number}", title=title)


def _pixels(plot: Plot) -> bytes:
    plot.figure.savefig(buffer := io.BytesIO(), format="raw", dpi=40)
    return buffer.getvalue()


def _changed_files(usual: Posteriors, twins: Mapping[str, Posteriors]) -> dict[str, bytes]:
    return {
        f"{model}, under {prior}": content
        for prior, twin in twins.items()
        for model, content in twin.files.items()
        if content != usual.files.get(model)
    }


def _interleaved(usual: Table, twins: Mapping[str, Table]) -> Iterator[Mapping[str, Any]]:
    for theirs, *rows in zip(usual.rows, *(twin.rows for twin in twins.values()), strict=True):
        yield {"prior": "the study's", **theirs}
        for prior, ours in zip(twins, rows, strict=True):
            if any(value not in (theirs.get(key), NOT_RUN, None) for key, value in ours.items()):
                kept = (key for key in ours if key not in _SCALES and not key.endswith(SOURCE))
                yield {"prior": prior} | {key: ours[key] for key in kept}
