"""A file of targets and scores as the rows of a hold-out test, and its certificate."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.certify import checked_request
from pyro_pacbnn.certificates.claims import Cost
from pyro_pacbnn.certificates.fixed_models import certify_predictor, on_the_callers_word
from pyro_pacbnn.certificates.holdout.foreign_models import ready_to_count, split_of_user_rows
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.certificates.row_structure import as_declared
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import DataError, UsageError
from pyro_pacbnn.scikit.of_runs import as_pandas_reads
from pyro_pacbnn.score_files.meaning import system_of
from pyro_pacbnn.score_files.settings import ScoreSettings
from pyro_pacbnn.tables.encode.labels import UNSEEN
from pyro_pacbnn.tables.encode.spellings import group_names
from pyro_pacbnn.tables.encode.targets import certificate_note, quantities
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.tables.sources import read_labelled
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Caution, counted, shown
from pyro_pacbnn.workflow import groupings, related_rows
from pyro_pacbnn.workflow.claims import grouping_columns, parse_claims
from pyro_pacbnn.workflow.scoring_system import ScorePredictor, ScoresInATable, ScoringSystem

_AS_WRITTEN = (
    "How the file is written, and which classes there are, was read from all of it, and is taken "
    "as fixed before the rows were drawn. So is any threshold of the system's own."
)
_MOVED = (
    "The claims have moved the threshold. The bounds hold only once the system decides by the "
    "certified thresholds, and not for the decisions that it makes now."
)
_RANKS_ONLY = (
    "The scores are taken relative to the system's threshold, or are no probabilities, so the "
    "`confidence` of `decide` only ranks the predictions. The bounds do not rest on it."
)


@dataclass(frozen=True, eq=False)
class ScoredFile:
    """All that a certificate is made from, and is checked against.

    Attributes:
        values: The system's scores for each row that has a target.
        targets: Each such row's class, by name, or its quantity.
        fingerprint: A hash of those, and of the columns of subjects and groups.
        notes: How the file was read, in sentences. The cautions are among them.
    """

    source: Source
    settings: ScoreSettings
    predictor: ScorePredictor
    values: np.ndarray
    targets: np.ndarray
    split: Split
    request: Request
    fingerprint: str
    notes: tuple[str, ...]

    @classmethod
    def read(cls, path: str | Path, options: ReadOptions, settings: ScoreSettings) -> "ScoredFile":
        source = read_labelled(path, options)
        table = source.inputs
        if not isinstance(table, Table):
            raise DataError(f"{path} is no table. Give a CSV, TSV, Excel or Parquet file.")
        assert source.target is not None
        system = system_of(source, settings)
        values = system.values(table)
        targets = _targets(source.target, system, settings)
        subjects = None if settings.group is None else groupings.subjects(source, settings.group)
        groups = {
            name: group_names(groupings.column(source, name, "claims"), options)
            for name in grouping_columns(settings.claims)
        }

        labels = {name: name for name in system.classes}
        claims = parse_claims(settings.claims, labels, groups)
        if any(isinstance(claim, Cost) for claim in claims) and not system.gives_probabilities:
            raise UsageError(
                "Costs choose the threshold by the probabilities of the classes, so they go with "
                f"neither {setting('raw', True)} nor {setting('threshold')}."
            )
        request = checked_request(
            settings.regression_loss, claims, (), settings.delta, settings.choices, settings.seed
        )
        predictor = ScorePredictor(system)
        split = split_of_user_rows((values, targets), subjects, settings.seed)
        notes: tuple[str, ...] = ()
        if settings.distinct:
            kept = torch.from_numpy(related_rows.distinct_rows(source, settings))
            split = split.changed(held_rows=kept)
            notes = (related_rows.note_on_copies(len(source) - len(kept), len(source)),)
        if settings.time is not None:
            split = split.in_time_order(groupings.times(source, settings.time), 0.0)
        request, split = ready_to_count(predictor, split, request)
        columns = [values, targets, *groups.values(), *([] if subjects is None else [subjects])]
        if split.timeline is not None:
            columns.append(split.timeline.times.values)
        content = json.dumps([column.tolist() for column in columns])
        fingerprint = hashlib.sha256(content.encode()).hexdigest()
        notes = _notes(source, table, system) + notes
        return cls(source, settings, predictor, values, targets, split, request, fingerprint, notes)

    @property
    def target(self) -> Cells:
        assert self.source.target is not None
        return self.source.target

    def certified(self) -> Certificate:
        """On the caller's word that the system has not seen the rows. Its function takes tables."""
        settings = self.settings
        if not settings.independent:
            positions = np.arange(len(self.source))
            is_regression = not self.predictor.classes
            related_rows.require_unrelated_table(
                self.source, settings, self.split, positions, is_regression
            )
        certificate = as_declared(
            certify_predictor(self.predictor, self.split, self.request),
            distinct=settings.distinct,
            independent=settings.independent,
        )
        assert certificate.function is not None
        classes = self.predictor.classes
        function = replace(
            certificate.function,
            predictor=ScoresInATable(self.predictor),
            classes=tuple(as_pandas_reads(classes).tolist()),
        )
        cautions = [_MOVED] if function.rule.is_moved else []
        cautions += [str(note) for note in self.notes if isinstance(note, Caution)]
        certificate = replace(
            certificate,
            function=function,
            assumptions=(*certificate.assumptions, _AS_WRITTEN),
            cautions=(*certificate.cautions, *cautions),
            columns=self.predictor.model.columns,
            note=certificate_note(self.source, is_quantity=not classes),
        )
        return on_the_callers_word(certificate)


def _targets(cells: Cells, system: ScoringSystem, settings: ScoreSettings) -> np.ndarray:
    if system.labels is not None:
        codes = system.labels.codes(cells)
        names = np.array(system.classes, dtype=object)[codes]
        return np.where(codes == UNSEEN, np.array(cells.strings(), dtype=object), names)
    numbers = quantities(cells)
    low, high = settings.target_range or (-np.inf, np.inf)
    is_outside = (numbers < low) | (numbers > high)
    if is_outside.any():
        raise DataError(
            f"{cells.cite(is_outside)}, outside {setting('target_range', (low, high))}. The range "
            f"must be known without looking at the data; otherwise use {setting('tolerance')} or "
            f"{setting('cap')}."
        )
    return numbers


def _notes(source: Source, table: Table, system: ScoringSystem) -> tuple[str, ...]:
    assert source.target is not None
    notes = list(source.notes)
    if system.labels is not None:
        notes += system.labels.merges(source.target)
    first = table.find(system.columns[0])
    absent = int(system.absent(first).sum())
    if absent:
        notes.append(f"The fallback stands for {shown(first.name)} in {counted(absent, 'row')}.")
    if source.dropped:
        rows = source.dropped + len(source)
        notes.append(
            Caution(
                f"Rows without a target were left out: {source.dropped:,} of {rows:,}. The bounds "
                "are only about examples that get one. If the score had a say in which do, as "
                "with declined loans, the others may fare much worse."
            )
        )
    if not system.gives_probabilities:
        notes.append(Caution(_RANKS_ONLY))
    return tuple(notes)
