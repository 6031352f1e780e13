"""Our monitor beside MAPIE's `RiskMonitoring`: false alarms, and the delay of true ones.

Both watch the same streams for an error above the same bound of about 10%, with a 5% chance of
ever raising a false alarm, and both are asked after each batch of 50 rows.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from studies.coverage_problems import DELTA
from studies.monitor_problems import BATCH, certificate, watched
from studies.runner import Cell, Preset, Result, Table, cell

GOOD_ROWS = (0, 10_000)
BAD_RATES = (0.15, 0.2, 0.3)
LATER_ROWS = 5000


def _first_alarms(is_wrong: np.ndarray) -> dict[str, float]:
    """For each library, the rows that it had seen at its first alarm."""
    from mapie.exchangeability_testing import RiskMonitoring

    bound = certificate().bound
    # It spends half of its level on a threshold, even where it is given one.
    theirs = RiskMonitoring("accuracy", test_level=2 * DELTA, threshold=bound, warn=False)
    theirs.update((~is_wrong).astype(int), np.ones(len(is_wrong), dtype=int))
    ours = watched(is_wrong)
    is_raised = {
        "ours": ours.history["error"].to_numpy() >= math.log(ours.threshold),
        "MAPIE": theirs.online_risk_lower_bound_sequence_history[BATCH - 1 :: BATCH] > bound,
    }
    return {
        library: float(BATCH * (raised.argmax() + 1)) if raised.any() else math.inf
        for library, raised in is_raised.items()
    }


def alarms(
    *, good_rows: int, later_rows: int, rate: float | None, trials: int, seed: int
) -> Result:
    """The good rows have an error at the bound, as do the later ones without a `rate`."""
    bound = certificate().bound
    rates = np.repeat([bound, rate or bound], [good_rows, later_rows])
    streams = (np.random.default_rng([seed, t]).random(len(rates)) < rates for t in range(trials))
    found = list(map(_first_alarms, streams))
    return {
        library: _summary(np.array([first[library] for first in found]) - good_rows, rate)
        for library in found[0]
    }


def _summary(delays: np.ndarray, rate: float | None) -> dict[str, Any]:
    if rate is None:
        return {"false alarms": float(np.isfinite(delays).mean())}
    true_ones = delays[delays > 0]
    median = float(np.quantile(true_ones, 0.5, method="higher")) if len(true_ones) else math.inf
    return {
        "found": float(np.isfinite(true_ones).sum() / max(1, len(true_ones))),
        "median delay": median if math.isfinite(median) else None,
    }


def _trials(preset: Preset, rate: float | None) -> int:
    return preset.pick(smoke=1, cpu=40 if rate else 200, paper=2000)


def cells(preset: Preset) -> dict[Any, Cell]:
    later = preset.pick(smoke=200, cpu=LATER_ROWS, paper=LATER_ROWS)
    cases = [(0, None), *((good, rate) for good in GOOD_ROWS for rate in BAD_RATES)]
    return {
        (good, rate): cell(
            alarms,
            good_rows=good,
            later_rows=later,
            rate=rate,
            trials=_trials(preset, rate),
            seed=preset.seed,
        )
        for good, rate in cases[: preset.pick(smoke=4, cpu=None, paper=None)]
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    quiet = [{"library": name} | row for name, row in results.get((0, None), {}).items()]
    note = (
        f"The share of {_trials(preset, None)} streams of {LATER_ROWS:,} rows with any alarm, "
        f"where the error equals its bound. Both allow {DELTA:.0%}."
    )
    yield Table("false-alarms", "False alarms", quiet, [note])
    delays = [
        {"good rows first": good, "error after them": rate, "library": name} | row
        for (good, rate), result in results.items()
        for name, row in (result.items() if rate else ())
    ]
    note = (
        f"Over {_trials(preset, 1)} streams. The good rows have an error at the bound, which "
        "favours MAPIE: better ones would delay it further. The delay is in rows from the change, "
        f"and is blank where half were not found within {LATER_ROWS:,}. A stream with an alarm "
        "before the change is left out."
    )
    yield Table("delays", "The delay of an alarm", delays, [note])
