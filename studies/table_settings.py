"""The grid on which the defaults for tables were chosen.

It uses a split that the `tables` study does not, and none of the tables that are kept for testing.
"""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from pyro_pacbnn.data.encoding import table_inputs
from pyro_pacbnn.nets import tables as table_network
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.inputs import take
from pyro_pacbnn.workflow.job import Job
from pyro_pacbnn.workflow.settings import Training
from studies import tables
from studies.runner import Cell, Preset, Result, Table, cell, measured

SHARE = 0.7


def candidate(
    *, name: str, random: str, hidden: str, bins: int, height: float, steps: int, seed: int, **more: Any
) -> Result:
    source, began = tables.opened(name), time.process_time()
    options = {"seed": seed, "net": f"table:{hidden}", "fraction": SHARE, "test_fraction": 0.0}
    epochs = max(1, round(steps / math.ceil(SHARE * len(source) / more.get("batch_size", 128))))
    settings = replace(
        choose_settings(source, None, options),
        bayesian=random,
        prior_training=Training(epochs=epochs, options=more),
    )
    with (
        patch.object(table_inputs, "MOST_BINS", bins),
        patch.object(table_network, "RAMP_HEIGHT", height),
    ):
        job = Job.set_up(source, settings)
        x, y = take(job.inputs.train, job.inputs.bound_rows)
        found = tables.scores(job, tables.predictions(tables.trained(job), x), y)
    return found | {"seconds": time.process_time() - began}
