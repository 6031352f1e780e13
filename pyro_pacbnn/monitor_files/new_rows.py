"""A file of new rows as the parts that a monitor counts."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.monitoring.batches import Part
from pyro_pacbnn.certificates.monitoring.watchlist import Watchlist
from pyro_pacbnn.data.timeline import ROW_ORDER
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.tables.encode.labels import Labels
from pyro_pacbnn.tables.encode.spellings import like_the_labels, taken_literally
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.tables.encode.target_cells import absent_targets, as_target
from pyro_pacbnn.tables.encode.targets import quantities
from pyro_pacbnn.tables.read.cells import Cells
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.tables.sources import read_arrays_or_images, read_in_parts, read_table_in_parts
from pyro_pacbnn.wording import shown
from pyro_pacbnn.workflow import groupings
from pyro_pacbnn.workflow.encoded import EncodedPredictor
from pyro_pacbnn.workflow.scoring_system import ScoresInATable


@dataclass(eq=False)
class NewRows:
    """Reads files as a folder's own data was read.

    Attributes:
        certificate: With its function from the file's inputs on.
        certified: How that data was read.
        group: The column of the subjects, if there are any.
        notes: After `parts`, what the user should know of how the file was read.
    """

    certificate: Certificate
    certified: ReadOptions
    group: str | None
    notes: list[str] = field(default_factory=list)

    def parts(self, path: Path, options: ReadOptions, watchlist: Watchlist) -> Iterator[Part]:
        options = replace(
            options,
            missing=(*self.certified.missing, *options.missing),
            not_missing=(*self.certified.not_missing, *options.not_missing),
            edition=self.certified.edition,
        )
        for source in self._sources(path, options):
            target = self._target(source)
            part = self._unlabelled(replace(source, target=None))
            if target is None:
                self.notes[:] = [f"{path.name} has no labels under {shown(self._target_name)}."]
                yield part
            else:
                part = replace(part, y=self._encoded(target, options))
                yield self._with_its_columns(part, source, watchlist)

    @property
    def _predictor(self) -> EncodedPredictor | ScoresInATable:
        assert self.certificate.function is not None
        predictor = self.certificate.function.predictor
        assert isinstance(predictor, EncodedPredictor | ScoresInATable)
        return predictor

    @property
    def _encoder(self) -> Encoder | None:
        return self._predictor.encoder if isinstance(self._predictor, EncodedPredictor) else None

    @property
    def _target_name(self) -> str:
        return str(self.certified.target) if self._encoder is None else self._encoder.target

    @property
    def _labels(self) -> Labels | None:
        predictor = self._predictor
        is_a_model = isinstance(predictor, EncodedPredictor)
        return predictor.encoder.output.labels if is_a_model else predictor.system.labels  # type: ignore[union-attr]

    def _sources(self, path: Path, options: ReadOptions) -> Iterator[Source]:
        predictor = self._predictor
        if isinstance(predictor, ScoresInATable):
            for table in read_table_in_parts(path, predictor.system.columns, options):
                yield Source(inputs=table, target=None, options=options, lines=table.lines.tolist())
        elif isinstance(predictor.encoder.inputs, TableInputs):
            yield from read_in_parts(path, predictor.encoder, options)
        else:
            options = replace(options, target=self.certified.target)
            yield read_arrays_or_images(path, predictor.encoder, options)

    def _unlabelled(self, source: Source) -> Part:
        predictor = self._predictor
        x = source.inputs if isinstance(predictor, ScoresInATable) else source
        return Part(*predictor.scores_and_keys(x), y=np.full(len(source), np.nan))

    def _target(self, source: Source) -> Cells | None:
        table = source.inputs
        if not isinstance(table, Table):
            return source.target
        return table.find(self._target_name) if table.named(self._target_name) else None

    def _encoded(self, target: Cells, options: ReadOptions) -> np.ndarray:
        """As `Part.y` has them."""
        labels = self._labels
        options = replace(
            options,
            task="regression" if labels is None else "classification",
            exact_labels=self.certified.exact_labels,
            date_order=options.date_order or self.certified.date_order,
        )
        if labels is not None:
            target = like_the_labels(target, labels)
        target = as_target(target, options)
        rows = np.flatnonzero(~absent_targets(target))
        y = np.full(len(target), np.nan)
        if len(rows):
            present = target.take(rows)
            y[rows] = quantities(present) if labels is None else labels.codes(present)
        return y

    def _with_its_columns(self, part: Part, source: Source, watchlist: Watchlist) -> Part:
        """Those of the groups, the subjects and the times, as far as the certificate has any."""
        groups = {}
        for title in watchlist.groupings:
            cells = taken_literally(groupings.column(source, title, "claims"), source.options)
            groups[title] = np.where(cells.missing, "", np.array(cells.strings(), dtype=object))
        subjects = None if self.group is None else groupings.subjects(source, self.group)
        time = self.certificate.time
        is_timed = self.certificate.spacing > 1 and time != ROW_ORDER
        times = groupings.times(source, time).values if is_timed else None
        return replace(part, groups=groups, subjects=subjects, times=times)
