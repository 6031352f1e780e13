"""The grid on which the table network's ramps and gains were chosen.

It uses a split that the `tables` study does not, and none of the tables that are kept for testing.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

from pyro_pacbnn.nets import tables as table_network
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.inputs import prepare, take
from pyro_pacbnn.workflow.job import Job
from studies import tables
from studies.runner import Cell, Preset, Result, Table, cell, measured

# The height of the ramps at the start, and how fast the gains move.
GRID = ((0.3, 4.0), (0.1, 4.0), (0.3, 1.0), (0.0, 1.0))
NAMES = ("pendigits", "spambase", "adult", "concrete", "diabetes")


def candidate(*, name: str, height: float, pace: float, smoke: bool, seed: int) -> Result:
    source = tables.opened(name)
    options = {"seed": seed, "fraction": 0.7, "test_fraction": 0.0}
    settings = choose_settings(source, None, options | ({"prior_epochs": 2} if smoke else {}))
    with patch.multiple(table_network, RAMP_HEIGHT=height, GAIN_PACE=pace):
        job = Job.set_up(prepare(source, settings), settings)
        x, y = take(job.inputs.train, job.inputs.split.held_rows)
        return tables.scores(job, tables.predictions(tables.trained(job), x), y)


def cells(preset: Preset) -> dict[Any, Cell]:
    smoke = preset.name == "smoke"
    return {
        (name, height, pace): cell(
            candidate, name=name, height=height, pace=pace, smoke=smoke, seed=100 + preset.seed
        )
        for height, pace in GRID[: 1 if smoke else None]
        for name in (("wine",) if smoke else NAMES)
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    rows = [
        {"data": name, "ramp height": height, "gain pace": pace}
        | measured(results.get((name, height, pace)), ["error %", "NLL", "RMSE"])
        for name, height, pace in sorted(cells(preset))
    ]
    notes = [
        "One split, with 70% to train on and the rest to score. A height of 0 leaves the ramps "
        "out. The default is a height of 0.1 and a pace of 4.",
        "The widths, the number of ramps, the length of training and the first part's share come "
        "from single trials on this split of these tables and of letter.",
    ]
    yield Table("grid", "Ramps and gains", rows, notes)
