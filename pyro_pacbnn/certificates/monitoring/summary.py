"""What a monitor has found, in sentences."""

import pandas as pd

from pyro_pacbnn.certificates.monitoring.batches import Batch
from pyro_pacbnn.certificates.monitoring.watchlist import Watchlist
from pyro_pacbnn.wording import counted, quantity


def of_the_claims(watchlist: Watchlist, table: pd.DataFrame, false_alarm: float) -> list[str]:
    """`table` is the monitor's."""
    alarms = table.index[table["alarm"].notna()]
    if len(alarms):
        verb = "holds" if len(alarms) == 1 else "hold"
        lines = [
            f"ALARM: {', '.join(alarms)} no longer {verb}. While all claims hold, the chance of "
            f"ever raising an alarm is at most {quantity(100 * false_alarm)}%."
        ]
    elif table["n"].any():
        lines = ["No alarm. That is no proof that the claims hold."]
    elif not watchlist.watched:
        lines = ["None of this certificate's bounds can be watched, so there will be no alarm."]
    else:
        lines = ["No claim has been tested yet."]
    for claim, row in zip(watchlist.watched, table.itertuples(), strict=True):
        side = "at least" if claim.is_lower else "at most"
        line = f"  - {claim.name}: certified {side} {claim.in_words(claim.bound)}, "
        line += f"measured {claim.about(row.measured)} on " if row.n else "and there are "
        line += counted(row.n, "new row")
        lines.append(line + ("." if pd.isna(row.alarm) else f". Alarm in batch {row.alarm}."))
    lines += [f"  - {name} is not watched: {why}." for name, why in watchlist.unwatched.items()]
    return lines


def of_a_batch(batch: Batch, repeats: int | None) -> list[str]:
    """The latest one."""
    if repeats is not None:
        return [f"The latest rows were those of batch {repeats}, and count once."]
    lines = [
        f"Measured on the latest batch of {counted(batch.rows, 'row')}: "
        f"{batch.unfamiliar / batch.rows:.1%} are unfamiliar, and "
        f"{batch.declined / batch.rows:.1%} are declined."
    ]
    if not batch.labelled:
        lines.append("It has no labels, so it tests no claim.")
    elif batch.labelled < batch.rows:
        lines.append(
            f"Caution: only {batch.labelled:,} of them have a label. An alarm means what it says "
            "only if those were picked at random."
        )
    if batch.counted < batch.labelled:
        lines.append(
            f"Of its labelled rows {batch.counted:,} count, as the certificate's did: one of each "
            "new subject, and spaced ones of a series."
        )
    if batch.unknown:
        lines.append(
            f"Caution: {batch.unknown:,} of them are of a class that the model does not know. They "
            "count as errors."
        )
    if batch.ungrouped:
        lines.append(f"Caution: {batch.ungrouped:,} of them are in a group that has no claim.")
    return lines
