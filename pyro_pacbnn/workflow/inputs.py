"""From opened data to a `Split` of tensors. All that is fitted comes from the first part alone."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyro_pacbnn._random import derive_seed
from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.data.examples import as_examples, hash_rows, unpacked
from pyro_pacbnn.data.named import DataSet
from pyro_pacbnn.data.related.check import require_unrelated
from pyro_pacbnn.data.related.sample import Sample
from pyro_pacbnn.data.split import Split, split_indices
from pyro_pacbnn.data.subjects import Subjects
from pyro_pacbnn.data.timeline import Timeline
from pyro_pacbnn.tables.encode.encoder import Encoder, fit_encoder
from pyro_pacbnn.tables.encode.spellings import group_names
from pyro_pacbnn.tables.read.source import Source
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.workflow import groupings, named_sets, related_rows, sources
from pyro_pacbnn.workflow.backbones import Embedder, embedder_for, text_columns
from pyro_pacbnn.workflow.claims import grouping_columns, parse_claims
from pyro_pacbnn.workflow.named_sets import Opened, Pair
from pyro_pacbnn.workflow.networks import apply_features, is_table_network
from pyro_pacbnn.workflow.settings import Settings
from pyro_pacbnn.workflow.skewed_targets import notes_on_the_transform, with_transform

# Gives a source other inputs, by something that it fits on the rows at these positions.
Preprocess = Callable[[Source, np.ndarray], Source]


@dataclass(frozen=True, eq=False)
class Inputs:
    """The data of a run, as the network sees it. Regression targets are in the user's units.

    Attributes:
        train: The examples of `split` as two tensors. Under a data-free prior they lack the rows
            that set the preprocessing.
        test: The test examples, if the data has its own or some were set aside.
        first_part: The number of rows that shaped the model, its prior or the preprocessing.
        notes: How the data was read, in sentences.
        fingerprint: A hash of the encoded data, before any fixed features.
        unit_note: How the target's unit was read, if it is not that of the file.
        groupings: For each row of `train`, its value in each column that a claim groups by.
        positions: Where each row of `train` is in the data that was opened.
        classes: The user's label for each of the encoder's classes.
        test_is_declined: For test rows that were set aside, as `Split.is_declined`.
    """

    encoder: Encoder
    split: Split
    train: Pair
    test: Pair | None
    first_part: int
    notes: tuple[str, ...]
    fingerprint: str
    unit_note: str
    groupings: dict[str, np.ndarray]
    positions: Tensor
    classes: tuple[Any, ...]
    test_is_declined: Tensor | None = None

    def claims(self, asked: Sequence[str | ClaimSpec]) -> tuple[ClaimSpec, ...]:
        """The objects that `certify` takes, with each class by the user's label."""
        return parse_claims(asked, self.labels, self.groupings)

    @property
    def labels(self) -> dict[str, Any]:
        """The user's label for each class, by its text."""
        return dict(zip(self.encoder.classes, self.classes, strict=True))

    def only(self, rows: Tensor, *, by_subject: bool = True) -> "Inputs":
        """With these rows of `train`, all of which count."""
        whole = self.split
        at = rows.numpy()
        train = take(self.train, rows)
        keys = None if whole.examples.keys is None else whole.examples.keys[rows]
        split = Split.undivided(
            replace(as_examples(train), keys=keys),
            subjects=whole.subjects.of_rows(rows) if whole.subjects and by_subject else None,
            seed=whole.seed,
            columns=None if whole.columns is None else whole.columns.iloc[at],
            labels=None if whole.labels is None else whole.labels[at],
            is_declined=None if whole.is_declined is None else whole.is_declined[rows],
        )
        groupings = {name: values[at] for name, values in self.groupings.items()}
        positions = self.positions[rows]
        return replace(self, split=split, train=train, groupings=groupings, positions=positions)


@dataclass(frozen=True)
class _Rows:
    """Positions in the opened data of the training and test rows, and the split of the former."""

    train: Tensor
    test: Tensor | None
    subjects: Subjects | None
    first: Tensor
    held: Tensor
    copies: int = 0
    timeline: Timeline | None = None


def prepare(
    opened: Opened,
    settings: Settings,
    encoder: Encoder | None = None,
    *,
    device: torch.device | str = "cpu",
    progress: bool = False,
    preprocess: Preprocess | None = None,
    fingerprint_order: Tensor | None = None,
) -> Inputs:
    """Split and encode.

    Args:
        opened: The data.
        settings: Those of the run.
        encoder: A run's stored encoder, with which this rebuilds what that run saw.
        device: Where a backbone runs.
        progress: Whether a backbone shows a progress bar.
        preprocess: The user's own step before the encoder.
        fingerprint_order: The order in which an earlier release hashed the rows.
    """
    is_new = encoder is None
    grouped = {n: groupings.column(opened, n, "claims") for n in grouping_columns(settings.claims)}
    if isinstance(opened, DataSet):
        opened = named_sets.first_examples(opened, settings.subset)
    rows = _divide(opened, settings)
    if preprocess is not None and isinstance(opened, Source):
        opened = preprocess(opened, rows.train[rows.first].numpy())
    embedder = embedder_for(opened, settings, encoder, device, progress, rows.train[rows.first])
    if isinstance(opened, DataSet):
        encoded = named_sets.encoded(opened, settings, rows.first, encoder, embedder)
        groups = {}
    else:
        encoded = _encoded_source(opened, settings, rows, encoder, embedder)
        at = rows.train.numpy()
        groups = {name: group_names(cells, opened.options)[at] for name, cells in grouped.items()}
    encoder = encoded.encoder
    if embedder and is_new:
        assumptions = (*encoder.assumptions, embedder.record.assumption)
        encoder = replace(encoder, backbone=embedder.record, assumptions=assumptions)
    if is_new and settings.transform and not encoder.classes:
        encoder = with_transform(encoder, take(encoded.train, rows.first), settings)

    keys = None if encoded.keys is None else _raw_hashes(encoded.keys, encoded.train, encoder)
    hashed: tuple[Tensor, ...] = encoded.train if keys is None else (keys,)
    if rows.timeline is not None:
        hashed += (rows.first, rows.timeline.trial_rows, rows.held)
    train = _with_features(settings, encoded.train)
    examples = replace(as_examples(train), keys=keys)
    inputs = Inputs(
        encoder=encoder,
        split=Split(
            examples, rows.first, rows.held, rows.subjects, settings.seed, timeline=rows.timeline
        ),
        train=train,
        test=encoded.test and _with_features(settings, encoded.test),
        first_part=len(rows.first),
        notes=(*encoded.notes, *notes_on_the_transform(encoder)),
        fingerprint=_fingerprint(hashed, fingerprint_order, rows.subjects, groups),
        unit_note=encoded.unit_note,
        groupings=groups,
        positions=rows.train,
        classes=encoder.classes,
    )
    if encoded.is_declined is not None:
        is_declined = encoded.is_declined[rows.train]
        inputs = replace(inputs, split=replace(inputs.split, is_declined=is_declined))
        if rows.test is not None:
            inputs = replace(inputs, test_is_declined=encoded.is_declined[rows.test])
    # A data-free prior needs no first part, and its model must not learn from the encoder's.
    is_only_for_the_encoder = settings.prior != "split" and len(rows.first) > 0
    return inputs.only(rows.held) if is_only_for_the_encoder else inputs


def require_unrelated_inputs(opened: Opened, settings: Settings, inputs: Inputs) -> None:
    """Refuse rows that are visibly related. A table is judged as the user has it."""
    if settings.independent:
        return
    split = inputs.split
    positions = inputs.positions.numpy()
    is_regression = not inputs.encoder.classes
    if isinstance(opened, Source) and isinstance(opened.inputs, Table):
        related_rows.require_unrelated_table(opened, settings, split, positions, is_regression)
        return
    rows = related_rows.in_order(split, positions)
    sample = Sample.of_examples(split.examples, rows, is_regression=is_regression)
    if not is_regression:
        labels = dict(enumerate(inputs.classes))
        sample = replace(sample, classes=[labels.get(index) for index in sample.classes])  # type: ignore[call-overload]
    require_unrelated(sample, is_in_time_order=split.timeline is not None)


def take(pair: Pair, rows: Tensor) -> Pair:
    return pair[0][rows], pair[1][rows]


def _divide(opened: Opened, settings: Settings) -> _Rows:
    """The one place where a run's rows are split."""
    size = named_sets.size_of(opened)
    train = torch.arange(size)
    if settings.distinct:
        train = torch.from_numpy(related_rows.distinct_rows(opened, settings))
    copies = size - len(train)
    names = None if settings.group is None else groupings.subjects(opened, settings.group)

    def subjects_of(rows: Tensor) -> Subjects | None:
        return None if names is None else Subjects.as_spelled(names[rows.numpy()])

    subjects = subjects_of(train)
    test = None
    if opened.test is None and round(settings.test_fraction * len(subjects or train)) > 0:
        seed = derive_seed(settings.seed, "test rows")
        aside, kept = split_indices(len(train), settings.test_fraction, seed, subjects)
        if subjects is not None:  # A test subject gives one row, as in the certificate.
            aside = subjects.one_row_each(aside, seed)
        test = train[aside]
        train = train[kept]
        subjects = subjects_of(train)
    if settings.time is not None:
        times = groupings.times(opened, settings.time).of_rows(train)
        rows = torch.arange(len(train))
        timeline = Timeline.of(times, rows, settings.fraction, subjects, settings.seed)
        return _Rows(
            train, test, subjects, timeline.training_rows, timeline.later_rows, copies, timeline
        )
    if settings.prior != "split" and not named_sets.fits_an_encoder(opened):
        return _Rows(train, test, subjects, train[:0], train)
    seed = settings.seed if settings.split_seed is None else settings.split_seed
    first, held = split_indices(len(train), settings.fraction, seed, subjects)
    return _Rows(train, test, subjects, first, held, copies)


def _encoded_source(
    source: Source,
    settings: Settings,
    rows: _Rows,
    encoder: Encoder | None,
    embedder: Embedder | None,
) -> named_sets.Encoded:
    if embedder:
        source = embedder.added_to(source, text_columns(source))
    encoder = encoder or fit_encoder(
        related_rows.without_declared_columns(source, settings),
        rows.train[rows.first].numpy(),
        embedded=is_table_network(settings.net),
    )
    everything, notes = sources.encoded_with_notes(source, encoder)
    test = None if rows.test is None else take(everything, rows.test)
    if source.test is not None:
        test, test_notes = sources.encoded(source.test, encoder)
        notes += tuple(f"In the test data: {note}" for note in test_notes)
    if settings.distinct:
        notes += (related_rows.note_on_copies(rows.copies, len(source)),)
    unit_note = sources.note_on_the_unit(source, encoder)
    if unit_note:
        notes += (unit_note,)
    keys = None if source.keys is None else source.keys[rows.train.numpy()]
    return named_sets.Encoded(
        encoder,
        take(everything, rows.train),
        test,
        keys,
        notes,
        unit_note,
        sources.declined_rows(source, encoder),
    )


def _with_features(settings: Settings, pair: Pair) -> Pair:
    return apply_features(settings.features, pair[0]), pair[1]


def _raw_hashes(keys: np.ndarray, train: Pair, encoder: Encoder) -> Tensor:
    """Of each text or image itself, the other columns and the target.

    A backbone's features round otherwise on another machine, and would not find their rows there.
    """
    x, y = train
    others = x.shape[1] - sum(text.width for text in encoder.texts) if encoder.texts else 0
    return unpacked(hash_rows(torch.cat([torch.tensor(keys), x[:, :others]], 1), y))


def _fingerprint(
    tensors: Sequence[Tensor],
    order: Tensor | None,
    subjects: Subjects | None,
    groups: dict[str, np.ndarray],
) -> str:
    fingerprint = hashlib.sha256()
    for tensor in tensors:
        ordered = tensor if order is None else tensor[order]
        fingerprint.update(ordered.contiguous().numpy().data)
    names = [] if subjects is None else [subjects.names]
    for column in (*names, *groups.values()):
        fingerprint.update(json.dumps(column.tolist()).encode())
    return fingerprint.hexdigest()
