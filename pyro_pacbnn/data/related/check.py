"""Refuse rows that are visibly related, and say what would make their certificate true.

A refusal adds no false statement, so the check may read every row, and the bound pays nothing for
it. It never changes the split: that would have to be paid for.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from pyro_pacbnn.data.related import order, shared_values
from pyro_pacbnn.data.related.clumps import Clumps
from pyro_pacbnn.data.related.evidence import Evidence
from pyro_pacbnn.data.related.sample import Sample
from pyro_pacbnn.data.timeline import ROW_ORDER
from pyro_pacbnn.errors import CertificateError, RelatedRowsError
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import Placeholder, shown

_FEWEST_ROWS = 40
_COLUMN = Placeholder("COLUMN")


@dataclass(frozen=True)
class Finding:
    """One way in which rows are related.

    Attributes:
        relation: `"column"`, `"copies"`, `"time"`, `"twins"`, `"order"` or `"interpolated"`.
        cause: What was seen, in sentences.
        way_out: What to do about it, in sentences.
    """

    relation: str
    cause: str
    way_out: str


def require_unrelated(sample: Sample, *, is_in_time_order: bool = False) -> None:
    """Raise `RelatedRowsError` at the first relation that is found."""
    if is_in_time_order and (column := order.dates_running_backwards(sample)):
        raise CertificateError(
            f"The dates in column {shown(column.name)} run backwards in the order that "
            f"{setting('time')} gives, so the earliest rows would be counted as the latest. Give "
            f"{setting('time', column.name)} instead."
        )
    for finding in findings(sample, is_in_time_order=is_in_time_order):
        raise RelatedRowsError(
            f"The rows are related, so a certificate that counts them would be false. "
            f"{finding.cause} {finding.way_out} If you know that new rows will be drawn just as "
            f"these were, each on its own, vouch for that with {setting('independent', True)}."
        )


def findings(sample: Sample, *, is_in_time_order: bool = False) -> Iterator[Finding]:
    """The most specific come first. In a declared order, close rows are expected to be alike."""
    if len(sample) < _FEWEST_ROWS or not sample.inputs:
        return
    window = int(order.WINDOW * len(sample)) if is_in_time_order else 0
    for column, evidence in shared_values.subject_columns(sample, window):
        cause = _cause(evidence, f"share their value of column {shown(column.name)} with others")
        way_out = f"If that column names subjects, add {setting('group', column.name)}."
        yield Finding("column", cause, way_out)
    if found := shared_values.copies(sample, window):
        way_out = (
            f"Add {setting('distinct', True)} to keep one of each, or name the subjects with "
            f"{setting('group', _COLUMN)}."
        )
        yield Finding("copies", _cause(found, "have exact copies"), way_out)
    for column, evidence in () if is_in_time_order else order.time_columns(sample):
        cause = _cause(evidence, f"resemble those that are close in column {shown(column.name)}")
        way_out = f"If that column is the time, add {setting('time', column.name)}."
        yield Finding("time", cause, way_out)
    in_order = None if is_in_time_order else order.file_order(sample)
    if in_order is not None:
        way_out = (
            f"If they are a time series, add {setting('time', _COLUMN)}, or without such a "
            f"column {setting('time', ROW_ORDER)}. If a subject's rows follow one another, add "
            f"{setting('group', _COLUMN)}."
        )
        yield Finding("order", _cause(in_order, "resemble those next to them"), way_out)
    clumps = Clumps(sample, window)
    if lines := clumps.interpolated():
        cause = (
            f"At least {lines.share:.0%} of {lines.scope} lie exactly between two others, as SMOTE "
            "and interpolation make them."
        )
        way_out = "Pass the original rows, and resample only inside the model's training."
        yield Finding("interpolated", cause, way_out)
    if found := clumps.twins():
        way_out = (
            f"Name each row's subject, or the original that it was made from, with "
            f"{setting('group', _COLUMN)}. Augment or resample only inside the model's training."
        )
        yield Finding("twins", _cause(found, "have near copies"), way_out)


def _cause(evidence: Evidence, relation: str) -> str:
    scope = evidence.scope
    share = f"Nearly all {scope}" if evidence.share > 0.95 else f"{evidence.share:.0%} of {scope}"
    return (
        f"{share} {relation}. A neighbour predicts them with an error of "
        f"{evidence.with_relatives:.1%}, and of {evidence.without_relatives:.1%} once those "
        "relatives are left out."
    )
