"""From new rows, a part at a time, to the counts of one batch."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn._random import derive_seed
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.certificates.monitoring.matching import places_among, subject_hashes
from pyro_pacbnn.certificates.monitoring.repeats import Fingerprint, Fingerprinter
from pyro_pacbnn.certificates.monitoring.watchlist import NOT_AMONG, Watchlist
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.predictors.base import Scores


@dataclass(frozen=True, eq=False)
class Part:
    """Some new rows with their scores. Each field has an entry for each row.

    Attributes:
        keys: A hash of the inputs as the model reads them.
        y: The index of a class, -1 for an unknown one, or a number. It is NaN without a label.
        groups: By the title of each grouping that is watched, the group as a text.
        subjects: The subject's id as a text, if the certificate is about subjects.
        times: Numbers in the order of the times, if the rows do not come in that order.
        columns: The inputs, if they are a DataFrame.
    """

    scores: Scores
    keys: np.ndarray
    y: np.ndarray
    groups: dict[str, np.ndarray] = field(default_factory=dict)
    subjects: np.ndarray | None = None
    times: np.ndarray | None = None
    columns: pd.DataFrame | None = None


@dataclass(frozen=True)
class Batch:
    """What one update brought. It is all that a monitor keeps of those rows.

    Attributes:
        rows: The number of rows.
        unfamiliar: How many of them are unlike the training inputs, or lack a value.
        declined: How many are not answered, for that or another reason.
        labelled: How many have a label.
        counted: How many of those count: one of each new subject, and spaced ones of a series.
        unknown: How many are of a class that the model does not know.
        ungrouped: How many are in a group that has no claim.
        failures: For each watched bound, the counted rows that fail.
        among: For each, the counted rows that it is about.
        skip: For a series, the rows to pass over before the next that counts.
    """

    fingerprint: Fingerprint
    rows: int
    unfamiliar: int
    declined: int
    labelled: int
    counted: int
    unknown: int
    ungrouped: int
    failures: tuple[int, ...]
    among: tuple[int, ...]
    skip: int


class Counter:
    """Counts one batch. Independent rows are summed as they come, and so take no memory.

    Args:
        watchlist: What to count.
        salt: That of the subjects' hashes.
        number: The batch's number, which seeds the choice among a subject's rows.
        fingerprinter: It is shown each part.
    """

    def __init__(
        self, watchlist: Watchlist, salt: str, number: int, fingerprinter: Fingerprinter
    ) -> None:
        certificate = watchlist.certificate
        self.watchlist = watchlist
        self.salt = salt
        self.spacing: int = certificate.spacing
        self.by_subject = certificate.by_subject
        self.random = np.random.default_rng(derive_seed(certificate.seed, f"batch {number}"))
        self.fingerprinter = fingerprinter
        self.totals = dict.fromkeys(
            ("rows", "unfamiliar", "declined", "labelled", "unknown", "ungrouped"), 0
        )
        self.counted = 0
        self.failures = np.zeros(len(watchlist.watched), dtype=np.int64)
        self.among = np.zeros_like(self.failures)
        # Rows that wait to be thinned: their outcomes, their subjects and their times.
        self.waiting: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def read(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._add(part)
        if not self.totals["rows"]:
            raise DataError("The batch holds no rows.")
        if self.totals["unknown"] == self.totals["labelled"] > 0:
            raise DataError(
                "None of the labels is among the model's classes, so nothing was counted. Give "
                "them as the model was trained on them."
            )

    def batch(self, seen: np.ndarray, skip: int) -> tuple[Batch, np.ndarray]:
        """The batch, and its new subjects. `seen` and `skip` are what earlier batches left."""
        subjects = seen[:0]
        if self.waiting:
            outcomes, owners, times = map(np.concatenate, zip(*self.waiting, strict=True))
            rows = self.random.permutation(len(times))
            if self.by_subject:
                subjects, firsts = np.unique(owners[rows], return_index=True)
                is_new = ~np.isin(subjects, seen)
                subjects = subjects[is_new]
                rows = rows[np.sort(firsts[is_new])]
            rows = rows[np.argsort(times[rows], kind="stable")]
            self._count(outcomes[rows[skip :: self.spacing]])
            skip = (skip - len(rows)) % self.spacing
        batch = Batch(
            fingerprint=self.fingerprinter.fingerprint(),
            counted=self.counted,
            failures=tuple(self.failures.tolist()),
            among=tuple(self.among.tolist()),
            skip=skip,
            **self.totals,
        )
        return batch, subjects

    def _add(self, part: Part) -> None:
        function = self.watchlist.certificate.function
        assert function is not None
        is_labelled = ~np.isnan(part.y)
        self.fingerprinter.add(part.keys, part.y)
        times = self.totals["rows"] + np.arange(len(part.y)) if part.times is None else part.times
        self.totals["rows"] += len(part.y)
        self.totals["unfamiliar"] += int((part.scores.novelty > 1).sum())
        self.totals["declined"] += int((~function.rule.answered(part.scores)).sum())
        self.totals["labelled"] += int(is_labelled.sum())
        if not is_labelled.any():
            return
        y: Tensor = torch.from_numpy(part.y[is_labelled])
        if function.rule.offsets:
            y = y.long()
            self.totals["unknown"] += int((y < 0).sum())
        groups = {title: values[is_labelled] for title, values in part.groups.items()}
        unlisted = [places_among(groups[t], g) < 0 for t, g in self.watchlist.groupings.items()]
        self.totals["ungrouped"] += int(np.any(unlisted, axis=0).sum())
        rows = ScoredRows(part.scores.of_rows(torch.from_numpy(is_labelled)), y)
        columns = None if part.columns is None else part.columns[is_labelled]
        outcomes = self.watchlist.outcomes(rows, groups, columns)
        if not self.by_subject and self.spacing == 1:
            self._count(outcomes)
            return
        owners = part.keys if part.subjects is None else subject_hashes(part.subjects, self.salt)
        self.waiting.append((outcomes, owners[is_labelled], times[is_labelled]))

    def _count(self, outcomes: np.ndarray) -> None:
        self.counted += len(outcomes)
        self.failures += (outcomes == 1).sum(0)
        self.among += (outcomes != NOT_AMONG).sum(0)
