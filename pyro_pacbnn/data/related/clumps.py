"""Rows that lie closer together than a sample would: twins, and rows made from two others."""

import math
from dataclasses import dataclass

import numpy as np

from pyro_pacbnn.data.related.evidence import FEWEST_GROUPS, Evidence, Trial
from pyro_pacbnn.data.related.neighbours import Neighbours
from pyro_pacbnn.data.related.sample import Sample, clipped, standardised

_FEWEST_LEVELS = 10
_NEIGHBOURS = 100
_ROWS_WHEN_THINNED = 1000
_CHANCE_OF_A_GAP = 0.01
_LEAST_GAP = 1.15
_GROUPS_IN_A_CLASS = 4
_WIDEST_CONCENTRATED = 2.5
_FEWEST_DIMENSIONS = 5
_SHARE_OF_CHANCE = 0.85
_LEAST_RISE_OF_ALL = 0.15

_ROWS_TRIED_FOR_LINES = 100
_NEIGHBOURS_FOR_LINES = 40
_COLUMNS_FOR_LINES = 16
_STEPS_OFF_A_GRID = 4.5
_STRAIGHT = math.cos(0.01)
_NEARLY_STRAIGHT = math.cos(0.1)
_FEWEST_ON_LINES = 10


@dataclass(frozen=True)
class Interpolated:
    """A share of the rows, which `scope` names, lies on the line between two others."""

    scope: str
    share: float


class Clumps:
    """Each row's nearest neighbours by its measurements.

    Categories and counts are left out, since rows that share those form clumps of themselves.
    """

    def __init__(self, sample: Sample, window: int) -> None:
        self.sample = sample
        self.trial = Trial(sample)
        rng = np.random.default_rng(0)
        exact = []
        blurred = []
        steps = []
        for column in sample.inputs:
            if column.kind != "codes" and len(column.levels) >= _FEWEST_LEVELS:
                # Rounding would put the rows on a grid, whose steps look like gaps.
                step = np.median(np.diff(column.levels))
                exact.append(standardised(column.values))
                steps.append(step / np.ptp(column.levels) * np.ptp(exact[-1]))
                blurred.append(standardised(column.values + step * rng.random(len(sample))))
        self.exact = np.array(exact).reshape(-1, len(sample)).T
        self.steps = np.array(steps)
        self.neighbours = Neighbours(clipped(np.array(blurred).reshape(-1, len(sample)).T), window)
        if exact:
            count = min(_NEIGHBOURS, len(sample) // 2)
            self.ranked, self.distances = self.neighbours.ranked(self.trial.rows, count)

    def twins(self) -> Evidence | None:
        """Rows with a few neighbours that are far nearer, or far more telling, than the rest."""
        if not self.exact.size:
            return None
        found = self._before_a_gap(self.trial, self.ranked, self.distances, len(self.sample))
        return found or self._in_large_clumps() or self._blurred_twins()

    def interpolated(self) -> Interpolated | None:
        """In three dimensions or more, chance puts no row exactly between two others."""
        if self.exact.shape[1] < 3:
            return None
        some = slice(None, None, 1 + (self.exact.shape[1] - 1) // _COLUMNS_FOR_LINES)
        points = self.exact[:, some]
        for scope, rows in self.trial.by_scope.items():
            rows = rows[:_ROWS_TRIED_FOR_LINES]
            around = self.ranked[np.searchsorted(self.trial.rows, rows), :_NEIGHBOURS_FOR_LINES]
            offsets = (points[around] - points[rows, None]).astype(np.float32)
            # Over a few of its steps, a grid is full of straight lines.
            is_far = np.abs(offsets) > _STEPS_OFF_A_GRID * self.steps[some]
            offsets *= (is_far.sum(2) >= 3)[..., None]
            offsets /= np.linalg.norm(offsets, axis=2, keepdims=True).clip(1e-30)
            cosines = -offsets @ offsets.transpose(0, 2, 1)
            straight = (cosines > _STRAIGHT).sum((1, 2))
            nearly = (cosines > _NEARLY_STRAIGHT).sum((1, 2)) - straight
            # On a curve all neighbours line up, and on a surface more pairs just miss than hit.
            is_off_a_curve = (np.abs(cosines) > _NEARLY_STRAIGHT).mean((1, 2)) < 0.25
            is_between = (straight > nearly) & is_off_a_curve
            if is_between.sum() >= _FEWEST_ON_LINES:
                return Interpolated(scope, float(is_between.mean()))
        return None

    def _before_a_gap(
        self, trial: Trial, ranked: np.ndarray, distances: np.ndarray, pool: int
    ) -> Evidence | None:
        """In a smooth density of any dimension, the k log(d[k + 1] / d[k]) are i.i.d. exponential.

        A row's twins are the neighbours before one that is too large for that.
        """
        steps = np.diff(np.log(distances), axis=1)
        spacings = steps * np.arange(1, distances.shape[1])
        usual = np.median(spacings, axis=1, keepdims=True) / math.log(2)
        is_gap = spacings > usual * math.log(spacings.shape[1] / _CHANCE_OF_A_GAP)
        is_gap &= steps > math.log(_LEAST_GAP)
        twins = 1 + (spacings * is_gap).argmax(1)
        class_sizes = self.sample.class_sizes[trial.rows] * pool / len(self.sample)
        has_twins = is_gap.any(1) & (_GROUPS_IN_A_CLASS * (twins + 1) <= class_sizes)
        if pool * np.mean(has_twins / (twins + 1)) < FEWEST_GROUPS:
            return None
        stranger = ranked[np.arange(len(twins)), twins]
        return trial.evidence(np.where(has_twins, ranked[:, 0], -1), stranger, _LEAST_RISE_OF_ALL)

    def _in_large_clumps(self) -> Evidence | None:
        """Among fewer rows, a clump that outnumbers the neighbours shows its edge."""
        if len(self.sample) < 2 * _ROWS_WHEN_THINNED:
            return None
        kept = np.sort(self.sample.shuffled[:_ROWS_WHEN_THINNED])
        trial = Trial(self.sample, np.isin(np.arange(len(self.sample)), kept))
        trial.weights = np.ones(len(self.sample))
        window = self.neighbours.window * len(kept) // len(self.sample)
        thinned = Neighbours(self.neighbours.points[kept], window)
        ranked, distances = thinned.ranked(np.arange(len(kept)), _NEIGHBOURS)
        return self._before_a_gap(trial, kept[ranked], distances, len(kept))

    def _blurred_twins(self) -> Evidence | None:
        """The nearest row predicts well, and one that is hardly farther is no better than chance.

        No pattern that could be learned is that fine, where the distances are that even.
        """
        rows = self.trial.rows
        rank = min(self.ranked.shape[1], len(self.sample) // FEWEST_GROUPS) - 1
        if rank < 1 or np.median(self.sample.class_sizes) < _GROUPS_IN_A_CLASS * (rank + 1):
            return None
        spread = np.median(self.distances[:, rank] / self.distances[:, 0])
        if self.exact.shape[1] < _FEWEST_DIMENSIONS or spread > _WIDEST_CONCENTRATED:
            return None
        by_chance = self.sample.wrong(rows, self.sample.shuffled[rows]).mean()
        if self.sample.wrong(rows, self.ranked[:, rank]).mean() < _SHARE_OF_CHANCE * by_chance:
            return None
        return self.trial.evidence(self.ranked[:, 0], self.ranked[:, rank], _LEAST_RISE_OF_ALL)
