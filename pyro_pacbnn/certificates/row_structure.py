"""What the user says about how the rows are related, and what a certificate then states."""

from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch

from pyro_pacbnn.certificates.assumptions import DISTINCT, VOUCHED
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.data.examples import unpacked
from pyro_pacbnn.data.related.of_splits import require_unrelated_rows, without_copies
from pyro_pacbnn.data.split import Split, SplitRecord
from pyro_pacbnn.data.subjects import subjects_column
from pyro_pacbnn.data.timeline import ROW_ORDER, Times
from pyro_pacbnn.errors import CertificateError, DataError, UnusableDataError
from pyro_pacbnn.vocabulary import Vocabulary, speaking
from pyro_pacbnn.wording import Placeholder


@dataclass(frozen=True, kw_only=True)
class RowStructure:
    """The arguments of `certify` with these names."""

    groups: Any = None
    time: Any = None
    distinct: bool = False
    independent: bool = False

    def __post_init__(self) -> None:
        for name in ("distinct", "independent"):
            if getattr(self, name) not in (True, False):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")

    def taken_out_of(self, x: Any) -> tuple[Any, "RowStructure"]:
        """An estimator's inputs without the columns of subjects and times, and those as values.

        A subject's id says nothing about a new subject, nor a time about a later one.
        """
        names = {"groups": subjects_column(self.groups, x), "time": self.time}
        columns = x.columns if isinstance(x, pd.DataFrame) else ()
        values = {}
        for argument, name in names.items():
            if name is None or (name == ROW_ORDER and name not in columns):
                continue
            if name not in columns:
                role = "name each row's subject" if argument == "groups" else "give each row's time"
                raise DataError(f"X has no column {name!r}, which is to {role}.")
            values[argument] = x[name]
        inputs = x.drop(columns=[column.name for column in values.values()]) if values else x
        return inputs, replace(self, **values)

    def arranged(self, split: Split, first_share: float = 0.0) -> Split:
        """An undivided split without its copies, and divided at random or by time."""
        if self.time is None:
            split = without_copies(split) if self.distinct else split
            return split.drawn(first_share) if first_share else split
        try:
            times = Times.of(self.time, split.given, len(split.examples))
            split = without_copies(split, times) if self.distinct else split
            return split.in_time_order(times, first_share)
        except DataError as error:
            raise UnusableDataError(*error.args) from error

    def after_training(self, split: Split, record: SplitRecord | None) -> Split:
        """The split of a BNN, whose prior may have drawn its own part already."""
        if self.time is not None:
            raise CertificateError(
                "a BNN's split is drawn at random, so it cannot honour time. Train on the earlier "
                "rows alone, and certify bnn.network() on the later ones with held_out=True and "
                "time. The estimators do both, given time="
            )
        if not self.distinct:
            return split
        held = split.hashes[split.held_rows]
        if record is not None and torch.isin(held, unpacked(record.prior)).any():
            raise CertificateError(
                "the prior has seen copies of the rows that would be counted, and dropping those "
                "now is no repair. Keep one of each set of equal rows before fit_prior"
            )
        return without_copies(split)

    def check(self, split: Split, task: str) -> None:
        """Refuse rows that are visibly related, unless the caller vouches for them."""
        if self.independent:
            return
        declared = (getattr(given, "name", given) for given in (self.groups, self.time))
        with speaking(_ArgumentsOfCertify()):
            require_unrelated_rows(split, task, [n for n in declared if isinstance(n, str)])


def as_declared(certificate: Certificate, *, distinct: bool, independent: bool) -> Certificate:
    """With the record that copies were dropped, or that the caller vouched for the rows."""
    assumptions = list(certificate.assumptions)
    if distinct:
        assumptions.append(DISTINCT)
    if independent:
        assumptions.append(VOUCHED)
    return replace(
        certificate,
        distinct=bool(distinct),
        independent=bool(independent),
        assumptions=tuple(assumptions),
    )


class _ArgumentsOfCertify(Vocabulary):
    """`certify` takes a column's values where a run takes its name."""

    def given(self, setting: str, value: object) -> str:
        if setting not in ("group", "time"):
            return super().given(setting, value)
        if isinstance(value, Placeholder):
            values = "ids" if setting == "group" else "times"
        elif value == ROW_ORDER:
            values = repr(value)
        else:
            values = f"X[:, {value}]" if str(value).isdecimal() else f"X[{value!r}]"
        if setting == "group":
            return f"groups={values} (in any fit_prior too)"
        return f"time={values}" if value == ROW_ORDER else f"time={values} (with held_out=True)"
