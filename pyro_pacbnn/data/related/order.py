"""Rows that are close in time, or in the order of the data."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pyro_pacbnn.data.related.columns import Column
from pyro_pacbnn.data.related.evidence import FEWEST_GROUPS, Evidence, Trial
from pyro_pacbnn.data.related.neighbours import Neighbours, within
from pyro_pacbnn.data.related.sample import Sample

WINDOW = 0.1  # Rows within this share of all the rows are relatives.
_COLUMNS_TRIED = 3
_SHARE_BACKWARDS = 0.9
_FAR = 0.02
_LEAST_SHARE_NEARER = 0.7
_LEAST_RISE_BY_THE_PREVIOUS = 0.25


def time_columns(sample: Sample) -> Iterator[tuple[Column, Evidence]]:
    """The dates, clocks and counters in whose order rows resemble their neighbours."""
    suspects = [
        column
        for column in sample.columns
        if len(column.levels) >= FEWEST_GROUPS and column.may_be_time(sample.total)
    ]
    for column in sorted(suspects, key=lambda c: c.kind != "dates")[:_COLUMNS_TRIED]:
        order = sample.shuffled[column.values[sample.shuffled].argsort(kind="stable")]
        if evidence := _in_this_order(sample, order):
            yield column, evidence


def dates_running_backwards(sample: Sample) -> Column | None:
    """A column that shows a declared order to start with the newest row, as many exports do."""
    for column in sample.columns:
        if column.kind == "dates" and len(column.levels) > 1:
            dates = column.values[~np.isnan(column.values)]
            half = len(dates) // 2
            falls = np.sign(dates[:half] - dates[-half:])
            if half >= FEWEST_GROUPS and falls.mean() > _SHARE_BACKWARDS:
                return column
    return None


def file_order(sample: Sample) -> Evidence | None:
    """Data that was sorted by a measurement has no order of its own left."""
    measured = (c for c in sample.inputs if not c.is_whole and not _is_a_clock(sample, c))
    is_by_target = not len(sample.classes) and _is_sorted(sample.y[:, 0])
    if (
        is_by_target
        or _is_a_drawn_figure(sample)
        or any(_is_sorted(column.values) for column in measured)
    ):
        return None
    return _in_this_order(sample, np.arange(len(sample)))


def _is_a_drawn_figure(sample: Sample) -> bool:
    """Rings and spirals in the plane come one class after the other, each along its curve."""
    return len(sample.inputs) <= 3 and bool(_blocks(sample, np.arange(len(sample))).any())


def _in_this_order(sample: Sample, order: np.ndarray) -> Evidence | None:
    inputs = [column for column in sample.inputs if not _is_sorted(column.values[order])]
    neighbours = Neighbours(sample.points(inputs))
    blocks = _blocks(sample, order)
    sizes = np.bincount(blocks)[blocks]
    starts = np.searchsorted(blocks, blocks)

    # Sorted categories and clusters stay the same for long, and a series moves on.
    places = np.arange(len(order))
    far = places + np.maximum(_FAR * sizes, 4).astype(int)
    tried = sample.shuffled[(far < starts + sizes)[sample.shuffled]][:1000]
    if not inputs or not len(tried):
        return None
    nearer = neighbours.share_nearer(order[tried], order[tried + 1], order[far[tried]])
    if nearer < _LEAST_SHARE_NEARER:
        return None

    times = np.empty(len(order), np.float32)
    times[order] = 2 * blocks + (places - starts) / sizes
    trial = Trial(sample)
    nearest = neighbours.nearest(trial.rows, within(WINDOW, times))
    # Under noisy inputs, the row that came just before may still give the target away.
    previous = np.empty(len(order), int)
    previous[order] = np.roll(order, 1)
    by_the_nearest = trial.evidence(nearest.of_all, nearest.stranger)
    return by_the_nearest or trial.evidence(
        previous[trial.rows], nearest.stranger, _LEAST_RISE_BY_THE_PREVIOUS
    )


def _blocks(sample: Sample, order: np.ndarray) -> np.ndarray:
    """Rows that are grouped by class are ordered within their class. Others form one block."""
    if sample.labels is not None:
        blocks = pd.factorize(sample.labels[order])[0]
        if _is_sorted(blocks):
            return blocks
    return np.zeros(len(order), int)


def _is_sorted(values: np.ndarray) -> bool:
    steps = np.diff(values[~np.isnan(values)])
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_a_clock(sample: Sample, column: Column) -> bool:
    """The steps between sorted measurements vary as much as they are long."""
    steps = np.diff(column.levels)
    is_regular = (
        2 * len(steps) > len(sample) and np.median(np.abs(steps / np.median(steps) - 1)) < 0.2
    )
    return is_regular or column.may_be_time(sample.total)
