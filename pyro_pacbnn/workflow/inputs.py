"""From a name or a file to tensors, with everything fitted taken from the prior's rows alone."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn._random import derive_seed
from pyro_pacbnn.data import files
from pyro_pacbnn.data.examples import Data, as_examples, hash_rows, row_hashes, unpacked
from pyro_pacbnn.data.named import NAMES, DataSet, load_dataset
from pyro_pacbnn.data.split import split_indices
from pyro_pacbnn.data.subjects import Subjects
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.nets.backbones import backbone
from pyro_pacbnn.tables.encode.table_inputs import TableInputs
from pyro_pacbnn.tables.encode.targets import quantities, unit_note
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.wording import Caution, listed
from pyro_pacbnn.workflow import groupings, named_sets
from pyro_pacbnn.workflow.backbones import Embedder, recorded, text_columns
from pyro_pacbnn.workflow.claims import grouping_columns
from pyro_pacbnn.workflow.networks import apply_features, is_table_network
from pyro_pacbnn.workflow.settings import Settings, UsageError

Pair = named_sets.Pair
Opened = DataSet | files.Source

# Beyond this, float32 targets keep fewer than three digits of their variation.
_LARGEST_OFFSET = 1e4


@dataclass(frozen=True, eq=False)
class Inputs:
    """The data of a run, as the network sees it. Regression targets are in the user's units.

    Attributes:
        train: What training and `certify` get. Under a data-free prior it lacks the rows that
            set the preprocessing; a split prior leaves its own rows out of the bound itself.
        bound_rows: The positions in `train` that the certificate counts.
        prior_size: The number of rows that shaped the prior or the preprocessing.
        unit_note: How the target's unit was read, if it is not that of the file.
        subjects: The subject of each row of `train`, if rows share them.
        columns: For each row of `train`, its value in each column that a claim groups by.
        keys: With a backbone, a hash of each row of `train` as the data has it.
    """

    encoder: files.Encoder
    train: Pair
    test: Pair | None
    bound_rows: Tensor
    prior_size: int
    notes: tuple[str, ...]
    fingerprint: str
    unit_note: str
    subjects: np.ndarray | None
    columns: dict[str, np.ndarray]
    keys: Tensor | None

    @property
    def examples(self) -> Data:
        """`train`, in the form in which its rows are recognised on any machine."""
        return self.train if self.keys is None else replace(as_examples(self.train), keys=self.keys)

    def only(self, rows: Tensor) -> "Inputs":
        """With these rows of `train`, all of which count."""
        return replace(
            self,
            train=take(self.train, rows),
            bound_rows=torch.arange(len(rows)),
            subjects=_of_rows(self.subjects, rows),
            columns={name: values[rows.numpy()] for name, values in self.columns.items()},
            keys=None if self.keys is None else self.keys[rows],
        )


def open_data(data: str, options: files.ReadOptions) -> Opened:
    """A name wins over a file of that name, which `./NAME` selects."""
    is_word = data == Path(data).stem and not Path(data).exists()
    if data not in (*NAMES, "sst2") and not is_word:
        return files.read_labelled(data, options)
    named = named_sets.sst2() if data == "sst2" else load_dataset(data)
    unset = files.ReadOptions().to_dict()
    if given := [name for name, value in options.to_dict().items() if value != unset[name]]:
        raise UsageError(f"--{given[0].replace('_', '-')} applies to files, not to the set {data}.")
    if isinstance(named, DataSet) and named.train is None:
        raise DataError(f"{data} has test images only, so nothing can be trained on it.")
    return named


def prepare(
    opened: Opened,
    settings: Settings,
    encoder: files.Encoder | None = None,
    *,
    device: torch.device | str = "cpu",
    progress: bool = False,
) -> Inputs:
    """Split and encode. Given a run's stored `encoder`, this rebuilds what that run saw."""
    subjects = None if settings.group is None else groupings.subjects(opened, settings.group)
    grouped = {n: groupings.column(opened, n, "--claim") for n in grouping_columns(settings.claims)}
    unit, columns, keys, is_new = "", {}, None, encoder is None
    embedder = _embedder(opened, settings, encoder, device, progress)
    if isinstance(opened, DataSet):
        opened = named_sets.in_order_of_the_split(
            named_sets.first_examples(opened, settings.subset), settings
        )
        if embedder:
            opened, keys = named_sets.with_features(opened, embedder)
        encoder, train, test, is_fitted = named_sets.encoded(opened, settings, encoder)
        notes: tuple[str, ...] = ()
    else:
        opened = embedder.added_to(opened, text_columns(opened)) if embedder else opened
        rows, test_rows = _set_test_aside(opened, settings, subjects)
        subjects, exact = _of_rows(subjects, rows), opened.options.exact_labels
        columns = {n: groupings.group_names(c, exact)[rows.numpy()] for n, c in grouped.items()}
        prior_rows = rows[split(len(rows), settings, subjects)[0]]
        encoder = encoder or _fit_encoder(opened, prior_rows, settings)
        train, test, notes = _from_file(opened, encoder, rows, test_rows)
        notes += groupings.subject_hints(opened) if subjects is None else ()
        is_fitted, keys = True, None if opened.keys is None else opened.keys[rows.numpy()]
        if opened.target is not None and not encoder.classes and (unit := unit_note(opened.target)):
            notes += (unit,)
    if embedder and is_new:
        assumptions = (*encoder.assumptions, embedder.record.assumption)
        encoder = replace(encoder, backbone=embedder.record, assumptions=assumptions)
    hashes = None if keys is None else _raw_hashes(keys, train, encoder)
    fingerprint = hashlib.sha256()
    for part in train if hashes is None else [hashes]:
        fingerprint.update(part.contiguous().numpy().data)
    for names in (*([] if subjects is None else [subjects]), *columns.values()):
        fingerprint.update(json.dumps(names.tolist()).encode())
    size = len(train[1])
    bound_rows = torch.arange(size)
    if settings.prior == "split" or is_fitted:
        bound_rows = split(size, settings, subjects)[1]
    train = apply_features(settings.features, train[0]), train[1]
    if test is not None:
        test = apply_features(settings.features, test[0]), test[1]
    digest, prior_size = fingerprint.hexdigest(), size - len(bound_rows)
    inputs = Inputs(
        encoder, train, test, bound_rows, prior_size, notes, digest, unit, subjects, columns, hashes
    )
    return inputs.only(bound_rows) if settings.prior != "split" and is_fitted else inputs


def _embedder(
    opened: Opened,
    settings: Settings,
    encoder: files.Encoder | None,
    device: torch.device | str,
    progress: bool,
) -> Embedder | None:
    if encoder is not None and encoder.backbone is not None:
        return Embedder(recorded(encoder.backbone, device), progress=progress)
    if settings.backbone is None:
        return None
    side = None
    if isinstance(opened, files.Source):
        text_columns(opened)  # A misspelt column should not wait for a download.
        side = opened.options.image_size
    return Embedder(backbone(settings.backbone, image_size=side).to(device), progress=progress)


def _raw_hashes(keys: np.ndarray, train: Pair, encoder: files.Encoder) -> Tensor:
    """Of each text or image itself, the other columns and the target."""
    x, y = train
    others = x.shape[1] - sum(text.width for text in encoder.texts) if encoder.texts else 0
    return unpacked(hash_rows(torch.cat([torch.tensor(keys), x[:, :others]], 1), y))


def take(pair: Pair, rows: Tensor) -> Pair:
    return pair[0][rows], pair[1][rows]


def split(
    size: int, settings: Settings, subjects: np.ndarray | None = None
) -> tuple[Tensor, Tensor]:
    """The very split that `fit_prior` makes."""
    return split_indices(size, settings.fraction, settings.seed, subjects)


def first_part(inputs: Inputs, settings: Settings) -> Inputs:
    """The rows that a split prior is trained on."""
    return inputs.only(split(len(inputs.train[1]), settings, inputs.subjects)[0])


def _of_rows(subjects: np.ndarray | None, rows: Tensor) -> np.ndarray | None:
    return None if subjects is None else subjects[rows.numpy()]


def _set_test_aside(
    source: files.Source, settings: Settings, subjects: np.ndarray | None
) -> tuple[Tensor, Tensor | None]:
    """The training rows and the test rows. A test subject gives one, as in the certificate."""
    units = len(source) if subjects is None else len({*subjects})
    if source.test is not None or round(settings.test_fraction * units) == 0:
        return torch.arange(len(source)), None
    seed = derive_seed(settings.seed, "test rows")
    test_rows, train_rows = split_indices(len(source), settings.test_fraction, seed, subjects)
    if subjects is not None:
        test_rows = Subjects.of(subjects, len(source)).one_row_each(test_rows, seed)
    return train_rows, test_rows


def _fit_encoder(source: files.Source, rows: Tensor, settings: Settings) -> files.Encoder:
    """A subject's id says nothing about a new subject, so it is no input."""
    table, group = source.inputs, settings.group
    if group is not None and group not in source.beside and isinstance(table, Table):
        ids, dropped = table.find(group), [c for n in source.options.drop for c in table.named(n)]
        kept = tuple(c for c in table.columns if c is not ids or any(c is d for d in dropped))
        source = replace(source, inputs=replace(table, columns=kept))
    return files.fit_encoder(source, rows.numpy(), embedded=is_table_network(settings.net))


def _from_file(
    source: files.Source, encoder: files.Encoder, train_rows: Tensor, test_rows: Tensor | None
) -> tuple[Pair, Pair | None, tuple[str, ...]]:
    if abs(encoder.target_mean) > _LARGEST_OFFSET * encoder.target_scale:
        raise DataError(
            f"The target varies by about {encoder.target_scale:.3g} around "
            f"{encoder.target_mean:.9g}, too little for single precision. Subtract a round number."
        )
    everything, notes = _encode(encoder, source)
    notes += _repeats(source, encoder, everything)
    test = None if test_rows is None else take(everything, test_rows)
    if source.test is not None:
        test, test_notes = _encode(encoder, source.test)
        notes += tuple(f"In the test data: {note}" for note in test_notes)
    return take(everything, train_rows), test, (*source.notes, *encoder.notes, *notes)


def _repeats(source: files.Source, encoder: files.Encoder, examples: Pair) -> tuple[str, ...]:
    """A table's rows as it has them, since encoding makes more of them equal."""
    apart = ""
    if isinstance(table := source.inputs, Table) and isinstance(encoder.inputs, TableInputs):
        # Copies get row numbers of their own.
        left_out = (c for c in table.columns if c.name in encoder.inputs.identifiers)
        numbering = [c.name for c in left_out if not np.isnan(c.numbers[c.filled]).any()]
        columns = (c for c in (*table.columns, source.target) if c and c.name not in numbering)
        repeats = int(pd.DataFrame(dict(enumerate(c.codes for c in columns))).duplicated().sum())
        apart = f", apart from {listed(numbering)}" if numbering else ""
    else:
        repeats = len(source) - len(row_hashes(as_examples(examples)).unique())
    note = (
        f"Examples that repeat an earlier one exactly: {repeats:,} of {len(source):,}{apart}. If "
        "they are copies, and not separate observations, the certificate does not hold."
    )
    return (Caution(note),) if repeats else ()


def _encode(encoder: files.Encoder, source: files.Source) -> tuple[Pair, tuple[str, ...]]:
    encoded = encoder.encode(source)
    assert encoded.y is not None and source.target is not None
    # Undoing the scaling would push a target that lies on a limit of --range beyond it.
    y = encoded.y if encoder.classes else quantities(source.target).astype(np.float32)
    return (torch.from_numpy(encoded.x), torch.from_numpy(y)), encoded.notes
