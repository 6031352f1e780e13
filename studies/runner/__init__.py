"""Runs studies: caches their cells, isolates failures, and writes tables and figures.

A study is a module with a docstring, which opens its page, and two functions:

    cells(preset) -> {label: Cell}
    report(preset, results) -> the study's `Table`s, `Plot`s and `Posteriors`

`results` maps the label of each finished cell to what its function returned.
"""

from studies.runner.cells import Cell, Result, cell
from studies.runner.own import OwnPrior
from studies.runner.page import NOT_RUN, Part, Plot, Posteriors, Table, measured, new_figure
from studies.runner.presets import Preset
from studies.runner.repeats import repeated

__all__ = [
    "NOT_RUN",
    "Cell",
    "OwnPrior",
    "Part",
    "Plot",
    "Posteriors",
    "Preset",
    "Result",
    "Table",
    "cell",
    "measured",
    "new_figure",
    "repeated",
]
