"""Rows that share the value of one column, as a subject's do, or of all, as copies do."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from pyro_pacbnn.data.related.columns import Column
from pyro_pacbnn.data.related.evidence import FEWEST_GROUPS, STANDARD_ERRORS, Evidence, Trial
from pyro_pacbnn.data.related.neighbours import Nearest, Neighbours, sharing
from pyro_pacbnn.data.related.sample import RUN_LENGTH, Sample

_COLUMNS_TRIED = 3
_SHARE_OF_CHANCE = 0.85
_SHARE_RECOGNISED = 0.8
_FEWEST_PAIRS = 16
_MORE_THAN_CATEGORIES = 60  # More than the states of the US, or the weeks of a year.
_SHARE_IF_SETTLED = 0.1
_GROUPS_IN_A_CLASS = 4
_LEAST_RISE_OF_ALL = 0.03  # Equal values leave less doubt than near ones do.


def subject_columns(sample: Sample, window: int) -> Iterator[tuple[Column, Evidence]]:
    """The columns of codes or whole numbers whose values tie rows together."""
    for column in _suspects(sample):
        codes = _codes(column.values)
        neighbours = Neighbours(
            sample.points([c for c in sample.inputs if c is not column]), window
        )
        if not neighbours.points.size:
            continue
        trial = _trial(sample, codes)
        nearest = neighbours.nearest(trial.rows, sharing(codes))
        near = np.where(nearest.relative < 0, -1, nearest.of_all)
        evidence = trial.evidence(near, nearest.stranger, _LEAST_RISE_OF_ALL)
        # A subject's rows need not be nearest to one another, if the model can read the id.
        if evidence is None and _is_like_an_id(sample, column, codes, neighbours):
            evidence = trial.evidence(nearest.relative, nearest.stranger)
        # Labels that vary within a subject keep the error high, even with its relatives.
        if evidence is None and _are_all_there_is_to_learn(sample, trial.rows, nearest):
            evidence = trial.evidence(near, nearest.stranger, ratio=1)
        if evidence is not None:
            yield column, evidence


def copies(sample: Sample, window: int) -> Evidence | None:
    """Rows with equal inputs, where chance does not explain that."""
    points = sample.points(sample.inputs)
    # A random sum of the coordinates tells rows apart.
    codes = _codes((points * np.random.default_rng(0).normal(size=points.shape[1])).sum(1))
    if codes.max() < FEWEST_GROUPS or np.bincount(codes).max() == 1:
        return None
    trial = _trial(sample, codes)
    if len(trial.rows) < _FEWEST_PAIRS:
        return None
    nearest = Neighbours(points, window).nearest(trial.rows, sharing(codes))
    is_chance = _are_next_on_a_grid(sample, trial.rows, nearest.stranger)
    if is_chance.mean() > 0.5:
        return None
    near = np.where(is_chance, -1, nearest.relative)
    return trial.evidence(near, nearest.stranger, _LEAST_RISE_OF_ALL)


def _codes(values: np.ndarray) -> np.ndarray:
    """From 0 up. Each missing value gets a code of its own."""
    codes = pd.factorize(values)[0]
    is_missing = codes < 0
    codes[is_missing] = codes.max() + 1 + np.arange(is_missing.sum())
    return codes


def _has_relatives(sample: Sample, codes: np.ndarray) -> np.ndarray:
    """A group that makes up much of its class is that class under another name."""
    sizes = np.bincount(codes)[codes]
    return (sizes > 1) & (_GROUPS_IN_A_CLASS * sizes <= sample.class_sizes)


def _trial(sample: Sample, codes: np.ndarray) -> Trial:
    """Of a large table, the sample holds both rows of only a few of its scattered pairs."""
    runs = np.arange(len(sample)) // RUN_LENGTH
    is_scattered = (np.bincount(codes)[codes] == 2) & (runs != runs[_mates(sample, codes)])
    weights = np.where(is_scattered, sample.total / len(sample), 1.0)
    return Trial(sample, _has_relatives(sample, codes), weights)


def _mates(sample: Sample, codes: np.ndarray) -> np.ndarray:
    """For each row a random other one with its code, or itself if there is none."""
    order = sample.shuffled[codes[sample.shuffled].argsort(kind="stable")]
    ordered = codes[order]
    is_last = np.append(ordered[1:] != ordered[:-1], True)
    following = np.where(is_last, np.searchsorted(ordered, ordered), np.arange(1, len(order) + 1))
    mates = np.empty_like(order)
    mates[order] = order[following]
    return mates


def _suspects(sample: Sample) -> list[Column]:
    """The few columns whose values say most about the target. This needs no distances."""
    strangers = _mates(sample, np.zeros(len(sample), int))
    scopes = sample.scopes().values()
    ratios: dict[Column, float] = {}
    for column in sample.columns:
        if column.kind not in ("numbers", "codes") or not column.is_whole:
            continue
        if not FEWEST_GROUPS <= len(column.levels) < len(sample):
            continue
        codes = _codes(column.values)
        mates = _mates(sample, codes)
        has_relatives = _has_relatives(sample, codes)
        for rows in (np.flatnonzero(has_relatives & is_in) for is_in in scopes):
            chance = sample.wrong(rows, strangers[rows]).sum()
            if chance >= _FEWEST_PAIRS:
                ratio = sample.wrong(rows, mates[rows]).sum() / chance
                ratios[column] = min(ratio, ratios.get(column, 1.0))
    telling = (column for column, ratio in ratios.items() if ratio < _SHARE_OF_CHANCE)
    return sorted(telling, key=ratios.__getitem__)[:_COLUMNS_TRIED]


def _is_like_an_id(
    sample: Sample, column: Column, codes: np.ndarray, neighbours: Neighbours
) -> bool:
    """Whether its rows are alike in other inputs, and the next value up says little about them.

    A category that just predicts well fails the first test, and a quantity the second. Very many
    values that each settle the class are spared the first: a model would learn them by heart.
    """
    has_relatives = _has_relatives(sample, codes)
    if np.mean(has_relatives | (np.bincount(codes)[codes] == 1)) < 0.5:
        return False  # Most rows have one of a few values, such as 0.
    rows = sample.shuffled[has_relatives[sample.shuffled]]
    mates = _mates(sample, codes)[rows]
    by_chance = sample.wrong(rows, np.roll(rows, 1)).mean()
    by_mates = sample.wrong(rows, mates).mean()
    settles_the_class = sample.labels is not None and by_mates < _SHARE_IF_SETTLED * by_chance
    is_a_list_of_answers = settles_the_class and len(column.levels) >= _MORE_THAN_CATEGORIES
    with_the_same_target = _mates(sample, _target_bins(sample))[rows]
    nearer = neighbours.share_nearer(rows, mates, with_the_same_target)
    if not is_a_list_of_answers and nearer < 0.5 + STANDARD_ERRORS * 0.5 / np.sqrt(len(rows)):
        return False
    if column.kind == "codes":
        return True
    order = sample.shuffled[column.values[sample.shuffled].argsort(kind="stable")]
    above = np.searchsorted(column.values[order], column.values[rows], side="right")
    by_the_next = sample.wrong(rows, order[above % len(order)]).mean()
    return bool(2 * by_the_next > by_mates + by_chance)


def _are_all_there_is_to_learn(sample: Sample, rows: np.ndarray, nearest: Nearest) -> bool:
    """Whether the inputs give a row's relatives away, and a stranger predicts as chance does."""
    by_chance = sample.wrong(rows, sample.shuffled[rows]).mean()
    by_strangers = sample.wrong(rows, nearest.stranger).mean()
    is_recognised = np.mean(nearest.of_all == nearest.relative) > _SHARE_RECOGNISED
    return bool(is_recognised and by_strangers > _SHARE_OF_CHANCE * by_chance)


def _target_bins(sample: Sample) -> np.ndarray:
    if sample.labels is not None:
        return sample.labels
    first = sample.y[:, 0]
    return np.searchsorted(np.quantile(first, np.linspace(0, 1, 9)), first)


def _are_next_on_a_grid(sample: Sample, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Whether each pair differs in one column only, or in two that have few values.

    The rows then fill the combinations of their values, and chance makes some of them equal.
    """
    steps = np.zeros(len(rows))
    for column in sample.inputs:
        values = np.nan_to_num(column.values, nan=np.inf)
        is_coarse = column.kind == "codes" or len(column.levels) < FEWEST_GROUPS
        steps += (values[rows] != values[others]) * (0.5 if is_coarse else 1.0)
    return steps <= 1
