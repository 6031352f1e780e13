"""One result from several runs of a cell, such as its seeds or its folds."""

from collections.abc import Sequence
from statistics import fmean, stdev

from studies.runner.cells import Cell, Result, cell


def repeated(runs: Sequence[Cell]) -> Cell:
    """A cell whose numbers are the runs' means, with their standard deviations under "spread"."""
    if len(runs) == 1:
        return runs[0]
    return cell(mean_of, stage=runs[0].stage, **{f"run {i}": run for i, run in enumerate(runs)})


def mean_of(**runs: Result) -> Result:
    """Whatever is not a number, such as a curve, is the first run's."""
    first = next(iter(runs.values()))
    numbers = {
        key: [run[key] for run in runs.values()]
        for key in first
        if all(isinstance(run[key], float) for run in runs.values())
    }
    means = {key: fmean(values) for key, values in numbers.items()}
    spread = {key: stdev(v) for key, v in numbers.items() if abs(means[key]) < float("inf")}
    return first | means | {"runs": len(runs), "spread": spread}
