"""Predictions of a stored run for a new file, a part at a time."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.predictors.base import Scores
from pyro_pacbnn.runs.stored import StoredRun
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.writing import notes_on_escapes
from pyro_pacbnn.tables.sources import read_in_parts
from pyro_pacbnn.uncertainty.predicting import DRAWS
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import counted
from pyro_pacbnn.workflow.encoded import EncodedPredictor

_PARTICULARS = re.compile(r"\(.*\)|\d[\d,]*|s\b")


class FilePredictions:
    """Iterating gives tables with the same columns. Afterwards, `remarks` tells what happened.

    Args:
        run: The model.
        path: The new examples.
        options: How to read them.
        draws: Without an ensemble, how many networks describe a prediction.
        threshold: Adds the column `dont_know`, which also flags a lower top probability or a
            higher standard deviation.
        level: That of a regression's interval, where none is certified.
        seed: Seeds the draws.
    """

    def __init__(
        self,
        run: StoredRun,
        path: str | Path,
        options: ReadOptions,
        *,
        draws: int = DRAWS,
        threshold: float | None = None,
        level: float | None = None,
        seed: int = 0,
    ) -> None:
        _check_options(run, draws, threshold, level)
        self.run = run
        self.certificate = run.certificate(draws=draws, seed=seed)
        self.threshold = threshold
        self.level = level or 0.9
        self.sources = read_in_parts(path, run.encoder, options)
        self.parts = 0
        self.rows = 0
        self.unsure = 0
        self.columns: list[str] = []
        # A kind of note is kept once, however long the file is.
        self.first: dict[str, tuple[str, str]] = {}
        self.counts: Counter[str] = Counter()

    def __iter__(self) -> Iterator[pd.DataFrame]:
        function = self.certificate.function
        assert function is not None and isinstance(function.predictor, EncodedPredictor)
        for source in self.sources:
            scores, notes = function.predictor.scores_and_notes(source)
            frame = function.decisions(scores).join(function.details(scores, self.level))
            is_unsure = ~frame["answered"]
            if self.threshold is not None:
                if self.certificate.rule is None:  # No claim rests on its own threshold.
                    is_unsure = frame["novelty"] > 1
                is_unsure |= self._is_beyond(scores, self.threshold)
                frame.insert(1, "dont_know", is_unsure)
            self.parts += 1
            self.rows += len(frame)
            self.unsure += int(is_unsure.sum())
            self._keep(notes, source)
            _for_a_file(frame, source)
            self.columns = self.columns or list(frame)
            yield frame.reindex(columns=self.columns)

    def remarks(self, out: str | None) -> Iterator[str]:
        yield from self.run.notes
        for kind, (note, rows) in self.first.items():
            if self.parts > 1 and re.search(r" \d", note):  # It counts something in one part.
                later = self.counts[kind] - 1
                more = f", and likewise in {counted(later, 'later part')}" if later else ""
                note = f"In rows {rows}{more}: {note}"
            yield note
        yield from notes_on_escapes(self.run.encoder.classes, out)
        rule = self.certificate.rule
        if "low" in self.columns and (rule is None or rule.limit is None):
            claim = setting("claims", "coverage=0.9")
            yield f"low and high are not certified. A run with {claim} proves them."
        unsure = f'{self.unsure:,} flagged "I don\'t know"'
        yield f"Predicted {counted(self.rows, 'example')}{f' into {out}' if out else ''}; {unsure}."
        yield "The certificate is about the column prediction, declined examples included."

    def _is_beyond(self, scores: Scores, threshold: float) -> pd.Series:
        if self.run.encoder.classes:
            return pd.Series((scores.outputs.exp().amax(1) < threshold).numpy())
        return pd.Series((scores.std > threshold).numpy())

    def _keep(self, notes: tuple[str, ...], source: Source) -> None:
        for note in notes:
            kind = _PARTICULARS.sub("", note)
            self.first.setdefault(kind, (note, f"{source.lines[0]} to {source.lines[-1]}"))
            self.counts[kind] += 1


def _check_options(
    run: StoredRun, draws: int, threshold: float | None, level: float | None
) -> None:
    has_classes = bool(run.encoder.classes)
    rule = run.proven[None].rule
    if draws < 1:
        raise UsageError(f"{setting('draws')} must be at least 1.")
    if level is not None and not 0 < level < 1:
        raise UsageError(f"{setting('level')} must lie between 0 and 1.")
    if level is not None and rule is not None and rule.limit is not None:
        raise UsageError(f"{setting('level')} does not apply: this run has a certified coverage.")
    if threshold is not None and not 0 <= threshold <= (1 if has_classes else math.inf):
        allowed = "a probability, from 0 to 1" if has_classes else "at least 0"
        raise UsageError(f"{setting('threshold')} must be {allowed}.")


def _for_a_file(frame: pd.DataFrame, source: Source) -> None:
    if "set" in frame:
        frame["set"] = [json.dumps(held, ensure_ascii=False) for held in frame["set"]]
    origin = {"file" if isinstance(source.inputs, tuple) else "row": list(source.lines)}
    for position, (name, values) in enumerate([*origin.items(), *source.identifiers.items()]):
        frame.insert(position, f"input_{name}" if name in frame else name, values)
