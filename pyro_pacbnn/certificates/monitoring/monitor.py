"""`Monitor`: an alarm for when a claim no longer holds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from pyro_pacbnn._checks import require_probability
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.certificates.monitoring import summary
from pyro_pacbnn.certificates.monitoring.batches import Batch, Counter, Part
from pyro_pacbnn.certificates.monitoring.in_memory import parts_in_memory
from pyro_pacbnn.certificates.monitoring.matching import subject_hashes
from pyro_pacbnn.certificates.monitoring.repeats import Fingerprinter
from pyro_pacbnn.certificates.monitoring.state import (
    STATE,
    State,
    as_text,
    holding,
    read_state,
    write_state,
)
from pyro_pacbnn.certificates.monitoring.watchlist import Watchlist
from pyro_pacbnn.certificates.request import as_claims
from pyro_pacbnn.data.subjects import row_labels
from pyro_pacbnn.errors import StorageError
from pyro_pacbnn.stats.evidence import Evidence
from pyro_pacbnn.vocabulary import setting

_FALSE_ALARM = 0.05


class Monitor:
    """Takes newly labelled rows, and raises an alarm when a claim no longer holds.

    While the claims hold, the chance of ever raising one is at most `false_alarm`, however often
    it is asked. That needs rows that are labelled at random, and batches that are cut, without
    regard to their inputs, predictions or outcomes. No alarm is no proof that a claim holds.

    Args:
        certificate: That of one fixed function, or a fitted estimator that has one.
        false_alarm: By default 0.05, or what `path` has stored.
        path: A folder that keeps the monitor between programs. It holds counts and hashes.
        claims: Any claims of your own again, since a certificate stores no code.
        known_subjects: Under a certificate about subjects, the ids in the data that it was made
            from. Their rows do not count, since the claims are about new subjects.

    Attributes:
        latest: The batch of the last update, with its numbers of `rows`, `unfamiliar` rows and
            `declined` rows.
        repeats: If the last update was a batch that had been sent before, that one's number.
    """

    def __init__(
        self,
        certificate: Any,
        false_alarm: float | None = None,
        *,
        path: str | Path | None = None,
        claims: Sequence[ClaimSpec] = (),
        known_subjects: Any = None,
    ) -> None:
        self._subject_column = None
        claims = as_claims(claims)
        if hasattr(certificate, "certificate_"):
            self._subject_column = certificate.group
            asked = certificate.claims
            given = asked if isinstance(asked, list | tuple) else [asked]
            claims = (*claims, *(claim for claim in given if isinstance(claim, ClaimSpec)))
            certificate = certificate.certificate_
        if not isinstance(certificate, Certificate):
            raise TypeError(
                "a monitor takes a Certificate or a fitted estimator, not "
                f"{type(certificate).__name__}"
            )
        if false_alarm is not None:
            require_probability("false_alarm", false_alarm)
        self.certificate = certificate
        self.path = None if path is None else Path(path).expanduser()
        self.watchlist = Watchlist.of(certificate, claims)
        self.latest: Batch | None = None
        self.repeats: int | None = None
        self._asked_level = false_alarm
        checksum = certificate.to_dict()["checksum"]
        ids = np.asarray([] if known_subjects is None else list(known_subjects), dtype=object)
        self._known = subject_hashes(row_labels(ids, len(ids), "known_subjects"), checksum)
        self._state = State(checksum, float(false_alarm or _FALSE_ALARM), tuple(self.watched))
        self._log_evidence: list[np.ndarray] = []
        self._evidence = self._no_evidence()
        self._catch_up()

    @property
    def false_alarm(self) -> float:
        return self._state.false_alarm

    @property
    def watched(self) -> list[str]:
        """The names of the bounds that it watches: the error, and each claim that is a rate."""
        return [claim.name for claim in self.watchlist.watched]

    @property
    def unwatched(self) -> dict[str, str]:
        """For the name of each other bound, why it is not watched."""
        return dict(self.watchlist.unwatched)

    @property
    def batches(self) -> tuple[Batch, ...]:
        """Those that it has taken, in their order."""
        return self._state.batches

    @property
    def threshold(self) -> float:
        """The evidence that raises an alarm. The watched bounds share `false_alarm` equally."""
        return max(1, len(self.watched)) / self.false_alarm

    @property
    def alarms(self) -> list[str]:
        """The names of the claims that no longer hold. An alarm stays, whatever follows."""
        return [name for name, batch in self._first_alarms().items() if batch is not None]

    @property
    def history(self) -> pd.DataFrame:
        """The logarithm of the evidence against each claim, by the rows that had been counted."""
        rows = np.cumsum([batch.counted for batch in self.batches], dtype=np.int64)
        values = np.reshape(self._log_evidence, (len(rows), len(self.watched)))
        return pd.DataFrame(values, pd.Index(rows, name="rows"), self.watched)

    def table(self) -> pd.DataFrame:
        """For each watched claim: its `bound`, its value as `measured` on `n` new rows, the
        `log_evidence` against it, and the number of the batch that raised any `alarm`."""
        shape = len(self.batches), len(self.watched)
        failures = np.reshape([batch.failures for batch in self.batches], shape).sum(0)
        among = np.reshape([batch.among for batch in self.batches], shape).sum(0).astype(int)
        counts = zip(self.watchlist.watched, failures.tolist(), among.tolist(), strict=True)
        columns = {
            "bound": [claim.bound for claim in self.watchlist.watched],
            "measured": [replace(claim, count=a, n=k).measured for claim, a, k in counts],
            "n": among,
            "log_evidence": self._evidence.log_value,
            "alarm": pd.array(list(self._first_alarms().values()), dtype="Int64"),
        }
        return pd.DataFrame(columns, pd.Index(self.watched, name="claim"))

    def update(
        self,
        X: Any,
        y: Any = None,
        *,
        groups: Any = None,
        by: Mapping[str, Any] | None = None,
        time: Any = None,
        batch: str | None = None,
    ) -> Self:
        """Take one batch of new rows, whole or not at all. One that is sent again counts once.

        Args:
            X: The inputs, as `decide` takes them.
            y: Their targets. Without them only the unfamiliar and the declined rows are measured.
            groups: Under a certificate about subjects, each row's, or the column that has it. Send
                all the rows of a subject together.
            by: For the name of a grouping that was given row by row, each row's group.
            time: Under a certificate about a series, each row's time, if that is no column of `X`.
            batch: A name for it. Very small batches need one each, as two may be equal by chance.
        """
        groups = self._subject_column if groups is None else groups
        return self.take(parts_in_memory(self.watchlist, X, y, groups, by or {}, time), batch)

    def take(self, parts: Iterable[Part], name: str | None, stamp: str | None = None) -> Self:
        """`update`, for rows that are scored already. `stamp` tells one file from another."""
        with nullcontext() if self.path is None else holding(self.path):
            self._catch_up()
            state = self._state
            fingerprinter = Fingerprinter(None if name is None else str(name), stamp)
            counter = Counter(self.watchlist, state.certificate, len(state.batches), fingerprinter)
            counter.read(parts)
            seen = np.union1d(state.seen, self._known)
            skip = state.batches[-1].skip if state.batches else 0
            batch, subjects = counter.batch(seen, skip)
            self.repeats = fingerprinter.repeated([old.fingerprint for old in state.batches])
            if self.repeats is not None:
                self.latest = state.batches[self.repeats - 1]
                return self
            subjects = np.union1d(seen, subjects)
            state = replace(state, batches=(*state.batches, batch), subjects=as_text(subjects))
            if self.path is not None:
                write_state(self.path, state)
            self._go_on_to(state)
            self.latest = batch
        return self

    def __str__(self) -> str:
        lines = summary.of_the_claims(self.watchlist, self.table(), self.false_alarm)
        if self.latest is not None:
            of_the_batch = summary.of_a_batch(self.latest, self.repeats)
            # "No alarm" must not pass for a verdict on rows that tested nothing.
            is_first = not self.latest.counted and not self.alarms
            lines = [*of_the_batch, *lines] if is_first else [*lines, *of_the_batch]
        return "\n".join(lines)

    def _no_evidence(self) -> Evidence:
        return Evidence.against([claim.failure(claim.bound) for claim in self.watchlist.watched])

    def _first_alarms(self) -> dict[str, int | None]:
        is_raised = self.history.to_numpy() >= math.log(self.threshold)
        firsts = (int(column.argmax()) + 1 if column.any() else None for column in is_raised.T)
        return dict(zip(self.watched, firsts, strict=True))

    def _go_on_to(self, state: State) -> None:
        taken = len(self._log_evidence)
        if state.batches[:taken] != self._state.batches:
            raise StorageError(f"{self.path} has lost batches since this monitor opened it.")
        for batch in state.batches[taken:]:
            if batch.counted:
                self._evidence = self._evidence.after(batch.failures, batch.among)
            self._log_evidence.append(self._evidence.log_value)
        self._state = state

    def _catch_up(self) -> None:
        """Another program may have added batches."""
        stored = None if self.path is None else read_state(self.path)
        if self.path is None or stored is None:
            return
        start = f"{self.path / STATE} "
        way_out = f"To start a new monitor, choose another {setting('path')}."
        if stored.certificate != self._state.certificate:
            raise StorageError(f"{start}watches another certificate. {way_out}")
        if stored.watched != self._state.watched:
            raise StorageError(f"{start}watches other claims: pass the same ones. {way_out}")
        if self._asked_level not in (None, stored.false_alarm):
            raise StorageError(
                f"{start}began with {setting('false_alarm', stored.false_alarm)}, which cannot "
                f"change once it has seen rows. {way_out}"
            )
        self._go_on_to(stored)
