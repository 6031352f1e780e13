"""Tables with the kinds of column that CSV, Parquet and pandas each store in a way of their own."""

import numpy as np
import pandas as pd

TARGET = "outcome"


def awkward_table(seed: int, rows: int) -> pd.DataFrame:
    """A table whose `outcome`, "late" or "ok", follows from its awkward columns.

    The seed also picks the unit of the durations, the time zone and the dtypes. `complication`
    has the category "None" beside gaps, and `region` has "NA" and "null", which are missing
    unless `not_missing` names them. No row is blank throughout.
    """
    rng = np.random.default_rng(seed)

    def with_gaps(values, dtype=None) -> pd.Series:
        return pd.Series(values, dtype=dtype).mask(rng.random(rows) < 0.1)

    hours = rng.integers(-48, 600, rows)
    is_urgent = rng.random(rows) < 0.5
    days = rng.integers(0, 700, rows)
    complication = rng.choice(["None", "Minor", "Major"], rows, p=[0.5, 0.25, 0.25])
    unit = rng.choice(["ms", "us", "ns"])
    zone = rng.choice(["UTC", "Europe/Berlin", "Asia/Kolkata"])
    waits = pd.to_timedelta(hours * 3_600_000 + rng.integers(0, 1000, rows), "ms").as_unit(unit)
    dates = pd.Timestamp("2023-01-01") + pd.to_timedelta(days, "D")
    moments = dates + pd.to_timedelta(rng.integers(0, 86400, rows), "s")
    table = pd.DataFrame(
        {
            "dose": rng.normal(size=rows).round(3),
            "wait": with_gaps(waits),
            "notice": pd.to_timedelta(rng.integers(0, 4, rows), "D"),
            "urgent": is_urgent,
            "insured": with_gaps(rng.random(rows) < 0.5, ["boolean", object][seed % 2]),
            "smokes": rng.integers(0, 2, rows),
            "visits": with_gaps(rng.integers(0, 6, rows), ["Int64", float][seed // 2 % 2]),
            "admitted": with_gaps(dates),
            "called": with_gaps(moments.tz_localize("UTC").tz_convert(zone)),
            "born": with_gaps((dates - pd.to_timedelta(rng.integers(9000, 20000, rows), "D")).date),
            "billed": with_gaps(rng.permutation(dates.strftime("%Y-%m-%d")), object),
            "shift": pd.Timestamp("2024-03-30") + pd.to_timedelta(rng.integers(0, 3, rows), "D"),
            "ward": with_gaps(rng.choice(["east", "west", "north"], rows), "category"),
            "complication": with_gaps(complication, [object, "category", "string"][seed % 3]),
            "region": rng.choice(["EU", "NA", "null", "AS"], rows),
        }
    )
    has_none = table["complication"].isin(["None"]).to_numpy(bool)
    score = (hours - 276) / 190 + 2 * (is_urgent - 0.5) - 2 * (has_none - 0.45) + (days - 350) / 400
    table[TARGET] = np.where(score + 0.2 * rng.normal(size=rows) > 0, "late", "ok")
    return table
