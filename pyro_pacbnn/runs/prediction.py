"""Predictions of a stored run for a new file, a part at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from pyro_pacbnn.data.files import ReadOptions, Source
from pyro_pacbnn.runs.stored import StoredRun
from pyro_pacbnn.tables.sources import read_in_parts
from pyro_pacbnn.wording import counted

_PARTICULARS = re.compile(r"\(.*\)|\d[\d,]*|s\b")


class FilePredictions:
    """Iterating gives tables with the same columns. Afterwards, `remarks` tells what happened."""

    def __init__(self, run: StoredRun, path: str | Path, options: ReadOptions, **how: Any) -> None:
        self.run, self.how = run, how
        self.sources = read_in_parts(path, run.encoder, options)
        self.parts = self.rows = self.unsure = 0
        self.columns: list[str] = []
        # A kind of note is kept once, however long the file is.
        self.first: dict[str, tuple[str, str]] = {}
        self.counts: Counter[str] = Counter()

    def __iter__(self) -> Iterator[pd.DataFrame]:
        for source in self.sources:
            frame, notes = self.run.decide(source, **self.how)
            self.parts, self.rows = self.parts + 1, self.rows + len(frame)
            self.unsure += int(frame["dont_know"].sum())
            for note in notes:
                kind = _PARTICULARS.sub("", note)
                self.first.setdefault(kind, (note, f"{source.lines[0]} to {source.lines[-1]}"))
                self.counts[kind] += 1
            _for_a_file(frame, source)
            self.columns = self.columns or [*frame]
            yield frame.reindex(columns=self.columns)

    def remarks(self, out: str | None) -> Iterator[str]:
        yield from self.run.notes
        for kind, (note, rows) in self.first.items():
            if self.parts > 1 and re.search(r" \d", note):  # It counts something in one part.
                more = f", and likewise in {counted(self.counts[kind] - 1, 'later part')}"
                note = f"In rows {rows}{more * (self.counts[kind] > 1)}: {note}"
            yield note
        rule = self.run.certificates[None].rule
        if "low" in self.columns and getattr(rule, "limit", None) is None:
            yield "low and high are not certified. A run with --claim coverage=0.9 proves them."
        unsure = f'{self.unsure:,} flagged "I don\'t know"'
        yield f"Predicted {counted(self.rows, 'example')}{f' into {out}' if out else ''}; {unsure}."
        if rule is None:
            yield "The certificate is about the column certified_prediction, over all examples."
        else:
            yield "The certificate is about the column prediction, declined examples included."


def _for_a_file(frame: pd.DataFrame, source: Source) -> None:
    if "set" in frame:
        frame["set"] = [json.dumps(held, ensure_ascii=False) for held in frame["set"]]
    origin = {"file" if isinstance(source.inputs, tuple) else "row": list(source.lines)}
    for position, (name, values) in enumerate([*origin.items(), *source.identifiers.items()]):
        frame.insert(position, f"input_{name}" if name in frame else name, values)
