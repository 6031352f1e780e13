"""The split between the rows that train a model and the rows that a certificate counts."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn._processes import Team
from pyro_pacbnn._random import generator
from pyro_pacbnn.data.examples import Examples, packed, unpacked
from pyro_pacbnn.data.row_keys import stable_hashes
from pyro_pacbnn.data.seen import Seen, require_unseen
from pyro_pacbnn.data.subjects import Subjects
from pyro_pacbnn.data.timeline import Timeline, Times
from pyro_pacbnn.errors import CertificateError, DataError, UnusableDataError

T = TypeVar("T")

_SHARE_SET_ASIDE = 0.2
_MOST_SET_ASIDE = 2000


@dataclass(frozen=True)
class SplitRecord:
    """Hashes of the examples that a prior has seen, and of those that a bound may count.

    They are bytes, so that nothing can edit them. If the split went by subject, `tagged` has a
    hash of each of those rows with its subject, the prior's first. If it went by time, `trial` has
    those of the rows between the two parts.
    """

    prior: bytes
    bound: bytes
    tagged: bytes = b""
    trial: bytes = field(default=b"", compare=False)

    @property
    def n(self) -> int:
        return len(self.bound) // 8

    def of_subjects(self) -> "SplitRecord":
        """The same two parts, by the hashes that include each row's subject."""
        return SplitRecord(self.tagged[: len(self.prior)], self.tagged[len(self.prior) :])

    def held_back(self, hashes: Tensor) -> tuple[Tensor, str | None]:
        """Where the bound's examples are among `hashes`, and a sentence if some are missing."""
        rows, missing = locate(unpacked(self.bound), hashes)
        lack = f"{missing} of the {self.n} examples that fit_prior held back are not in this data"
        return rows, lack if missing else None


@dataclass(frozen=True, eq=False)
class TrainingPart:
    """All that a learner is given.

    Attributes:
        examples: The rows that it may learn from, in random order.
        subjects: Whose each is, if rows share subjects.
        reference: The same rows, in an order that `verify` can find again.
        record: Hashes of both parts, by which a model later knows the rows that it has not seen.
    """

    examples: Examples
    subjects: Subjects | None
    reference: Examples
    record: SplitRecord


@dataclass(frozen=True, eq=False)
class Split:
    """Examples in two parts. It is made once, and passed to the learner and then to the proof.

    Attributes:
        examples: All of them.
        first_rows: The positions of those that train the model. There may be none.
        held_rows: The positions of those that the model has not seen.
        subjects: Whose each row is, if rows share subjects. One row of each then counts.
        seed: Seeds the choice of that row, and of any rows that are set aside.
        columns: The inputs as the user has them, if they are a table. Claims may read it.
        labels: Each row's class as the user has it, where the examples hold an index in its place.
        is_declined: True for each row that the function leaves unanswered for a reason which its
            encoded inputs no longer show, such as a gap that was filled in.
        given: The data as it was passed, to notice a column that is in another order.
        ignore_label: A row with no other label than this one counts nowhere.
        needs_reference: Whether to set held rows aside as `reference`, if there is no first part.
        timeline: How the rows follow one another, if they were divided by their time.
    """

    examples: Examples
    first_rows: Tensor
    held_rows: Tensor
    subjects: Subjects | None = None
    seed: int = 0
    columns: pd.DataFrame | None = None
    labels: np.ndarray | None = None
    is_declined: Tensor | None = None
    given: object = None
    ignore_label: int | None = None
    needs_reference: bool = False
    timeline: Timeline | None = None

    @classmethod
    def undivided(cls, examples: Examples, **details: Any) -> "Split":
        """For a model that has seen none of the examples."""
        rows = torch.arange(len(examples))
        return cls(examples, rows[:0], rows, **details)

    def drawn(self, fraction: float) -> "Split":
        """With a random share of the held rows, or of their subjects, as the first part."""
        rows = self.held_rows
        subjects = None
        if self.subjects is not None:
            subjects = Subjects.as_spelled(self.subjects.of_rows(rows).names)
        first, held = split_indices(len(rows), fraction, self.seed, subjects)
        return self.changed(first_rows=rows[first], held_rows=rows[held])

    def in_time_order(self, times: Times, first_share: float) -> "Split":
        """With the earliest of the held rows as the first part, and only the latest still held."""
        timeline = Timeline.of(times, self.held_rows, first_share, self.subjects, self.seed)
        return self.changed(
            first_rows=timeline.training_rows, held_rows=timeline.later_rows, timeline=timeline
        )

    def recognised(self, record: SplitRecord) -> "Split":
        """The same examples in the two parts that a model has recorded, whatever their order."""
        by_subject = self.subjects is not None
        if by_subject and not record.tagged:
            raise CertificateError(
                "the prior was split by rows, so subjects straddle its split and it has seen those "
                "of the bound. Pass the same groups to fit_prior"
            )
        if record.tagged and not by_subject:
            raise CertificateError(
                "the prior was split by subject, whose rows are not independent: pass groups"
            )
        record = record.of_subjects() if by_subject else record
        keys = self._keys[self._tie_breaker]
        held, lack = record.held_back(keys)
        if lack:
            advice = f"{lack}. Pass all the data that fit_prior was given, unchanged, in any order"
            if by_subject:
                advice += ", with the same groups: other subjects may straddle its split"
            raise CertificateError(advice)
        others = torch.ones(len(keys), dtype=torch.bool).index_fill(0, held, False).nonzero()[:, 0]
        found, missing = locate(unpacked(record.prior), keys[others])
        first = others[:0] if missing else others[found]
        return self.changed(first_rows=self._tie_breaker[first], held_rows=self._tie_breaker[held])

    def changed(self, **fields: Any) -> "Split":
        """`dataclasses.replace`, without reading the same examples again for their hashes."""
        split = replace(self, **fields)
        if split.examples is self.examples:
            object.__setattr__(split, "hashes", self.hashes)
        return split

    @property
    def train(self) -> TrainingPart:
        """All that an encoder or a learner is given."""
        subjects = None if self.subjects is None else self.subjects.of_rows(self.first_rows)
        examples = self.examples.subset(self.first_rows)
        return TrainingPart(examples, subjects, self.reference, self.record)

    def score(
        self, predictor: Callable[[Any], T], batch_size: int, team: Team
    ) -> list[tuple[T, Tensor]]:
        """Run a fixed function on the counted rows. Each batch's result comes with its targets."""
        batches = self.counted_rows.split(batch_size)

        def own_share() -> list[tuple[T, Tensor]]:
            pairs = map(self.examples.take, team.share(batches))
            return [(predictor(x), y.cpu()) for x, y in pairs]

        return team.in_turns(own_share)

    @property
    def counted_rows(self) -> Tensor:
        """The positions of the rows that a bound counts."""
        return self._sample[0]

    @property
    def counted(self) -> Examples:
        return self.examples.subset(self.counted_rows)

    @property
    def reference_rows(self) -> Tensor:
        """Rows that may shape a rule, in random order: the first part, or else any set aside."""
        return self._sample[1]

    @property
    def reference(self) -> Examples:
        return self.examples.subset(self.reference_rows)

    @property
    def set_aside(self) -> int:
        """How many held rows were given up as `reference`."""
        return self._sample[2]

    @property
    def rows_of_unequal_subjects(self) -> Tensor | None:
        """All the rows of the counted subjects, if some of those have more than others."""
        if self.subjects is None:
            return None
        codes = self.subjects.codes
        rows = torch.isin(codes, codes[self.counted_rows]).nonzero()[:, 0]
        if self.timeline is None:
            rows = rows[torch.isin(rows, self.held_rows)]
        sizes = codes[rows].unique(return_counts=True)[1]
        return rows if sizes.min() < sizes.max() else None

    @property
    def first_part_size(self) -> int:
        """In rows, or in subjects where rows share them."""
        if self.subjects is None:
            return len(self.first_rows)
        return len(self.subjects.of_rows(self.first_rows))

    @property
    def digest(self) -> str:
        """A hash of the counted rows that ignores their order."""
        return hashlib.sha256(packed(self._keys[self.counted_rows])).hexdigest()[:16]

    @property
    def record(self) -> SplitRecord:
        both = torch.cat([self.first_rows, self.held_rows])
        tagged = b"" if self.subjects is None else packed(self._keys[both])
        hashes = self.hashes
        return SplitRecord(
            prior=packed(hashes[self.first_rows]),
            bound=packed(hashes[self.held_rows]),
            tagged=tagged,
            trial=b"" if self.timeline is None else packed(hashes[self.timeline.trial_rows]),
        )

    def require_unseen(self, samples: Sequence[Seen]) -> None:
        """Refuse held rows that are among `samples`, on which a model is known to be trained."""
        require_unseen(samples, self.examples, self.held_rows)

    @cached_property
    def hashes(self) -> Tensor:
        """One for each example."""
        try:
            return stable_hashes(self.examples)
        except DataError as error:
            raise UnusableDataError(*error.args) from error

    @cached_property
    def _keys(self) -> Tensor:
        return self.hashes if self.subjects is None else self.subjects.tagged(self.hashes)

    def labelled(self, rows: Tensor) -> Tensor:
        """Those of these rows that have a label which is not ignored."""
        return rows if self.ignore_label is None else rows[self._is_labelled[rows]]

    @cached_property
    def _is_labelled(self) -> Tensor:
        assert self.ignore_label is not None
        targets = (y.cpu().reshape(len(y), -1) for _, y in self.examples.batches(512))
        return torch.cat([(y != self.ignore_label).any(1) for y in targets])

    @cached_property
    def _tie_breaker(self) -> Tensor:
        """Equal rows may belong to different groups, so their places must not order them."""
        return self._shuffled(torch.arange(len(self.examples)), "equal rows")

    @cached_property
    def _sample(self) -> tuple[Tensor, Tensor, int]:
        """The counted rows, the reference rows, and how many of those were set aside."""
        counted = self._in_key_order(self.held_rows)
        reference = self._in_key_order(self.first_rows)
        if self.timeline is not None and not len(reference):
            reference = self._in_key_order(self.timeline.trial_rows)
        if self.ignore_label is not None:
            counted = self.labelled(counted)
            reference = self.labelled(reference)
            if not len(counted):
                raise UnusableDataError("every label of the bound's examples is the ignored one")
        if self.subjects is not None:
            counted = self.subjects.one_row_each(counted, self.seed)
        set_aside = 0
        if self.needs_reference and not len(reference):
            if len(counted) < 2:
                raise CertificateError("these claims need rows of their own, and there is only one")
            set_aside = min(math.ceil(_SHARE_SET_ASIDE * len(counted)), _MOST_SET_ASIDE)
            is_aside = self._shuffled(torch.arange(len(counted)), "set aside") < set_aside
            reference = counted[is_aside]
            counted = counted[~is_aside]
        return counted, self._shuffled(reference, "reference"), set_aside

    def _in_key_order(self, rows: Tensor) -> Tensor:
        """An order that shuffling the data does not change."""
        rows = self._tie_breaker[torch.isin(self._tie_breaker, rows)]
        return rows[self._keys[rows].argsort(stable=True)]

    def _shuffled(self, rows: Tensor, purpose: str) -> Tensor:
        return rows[torch.randperm(len(rows), generator=generator(self.seed, purpose))]


def split_indices(n: int, fraction: float, seed: int, groups: Any = None) -> tuple[Tensor, Tensor]:
    """The prior's rows and the bound's, by a uniform permutation that ignores their content.

    It is the split that `fit_prior` makes of `n` examples with that `fraction` and `seed`. Fit
    any preprocessing on the first part alone, and keep the rows in their order. With `groups`, the
    subject of each row, it is the subjects that are permuted and cut.
    """
    if not 0 < fraction < 1:
        raise ValueError(f"fraction must lie strictly between 0 and 1, not {fraction}")
    if groups is not None:
        subjects = Subjects.of(groups, n)
        if not 0 < round(len(subjects) * fraction) < len(subjects):
            raise DataError(
                f"too few subjects: a share of {fraction} of {len(subjects)} leaves one part empty"
            )
        is_first = torch.isin(subjects.codes, split_indices(len(subjects), fraction, seed)[0])
        order = torch.randperm(n, generator=generator(seed, "rows of a split"))
        return order[is_first[order]], order[~is_first[order]]
    prior_size = round(n * fraction)
    if not 0 < prior_size < n:
        raise DataError(f"too few rows: a share of {fraction} of {n} leaves one part empty")
    order = torch.randperm(n, generator=generator(seed, "split"))
    return order[:prior_size], order[prior_size:]


def locate(wanted: Tensor, hashes: Tensor) -> tuple[Tensor, int]:
    """Find the multiset `wanted` in `hashes`: the positions found, and how many are missing.

    A hash wanted twice is found at two positions, since true repeats are part of a sample.
    """
    wanted = wanted.sort().values
    available, positions = hashes.sort(stable=True)
    repeat_number = torch.arange(len(wanted)) - torch.searchsorted(wanted, wanted)
    slots = torch.searchsorted(available, wanted) + repeat_number
    found = slots < torch.searchsorted(available, wanted, right=True)
    return positions[slots[found]], int((~found).sum())
