"""When relatives predict a row so much better than other rows do that a bound would be false."""

import math
from dataclasses import dataclass

import numpy as np

from pyro_pacbnn.data.related.sample import Sample

FEWEST_GROUPS = 20  # Fewer are taken for categories or clusters, which new rows will share.
STANDARD_ERRORS = 4
_LEAST_RATIO = 2.5
_LEAST_RISE = 0.1


@dataclass(frozen=True)
class Evidence:
    """The error of predicting rows that have relatives by their nearest neighbour.

    Attributes:
        scope: The rows that it is about, in words.
        share: The share of those that have relatives.
        with_relatives: The error if the neighbour may be a relative.
        without_relatives: The error if it may not.
    """

    scope: str
    share: float
    with_relatives: float
    without_relatives: float


class Trial:
    """Some rows of each scope, which are then predicted with and without their relatives.

    Args:
        sample: All the rows.
        among: Marks those that may have relatives.
        weights: For each row, how many of the data's rows with relatives it stands for, as a
            multiple of what a sampled row stands for.

    Attributes:
        rows: The rows to predict, each once.
    """

    def __init__(
        self, sample: Sample, among: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> None:
        self.sample = sample
        self.by_scope = sample.to_predict(among)
        self.rows = np.unique(np.concatenate(list(self.by_scope.values())))
        self.weights = np.ones(len(sample)) if weights is None else weights
        if among is not None:
            self.weights = self.weights * among

    def evidence(
        self,
        near: np.ndarray,
        stranger: np.ndarray,
        least_rise_of_all: float = _LEAST_RISE,
        ratio: float = _LEAST_RATIO,
    ) -> Evidence | None:
        """The first scope in which leaving relatives out multiplies the error, and matters.

        Args:
            near: For each of `rows`, the row that predicts it, or -1 if it has no relative.
            stranger: For each, the nearest row that is no relative.
            least_rise_of_all: What that must add to the error of the whole scope.
            ratio: By how much it must multiply the error.
        """
        for scope, is_in_scope in self.sample.scopes().items():
            rows = self.by_scope[scope]
            at = np.searchsorted(self.rows, rows)
            has_both = (near[at] >= 0) & (stranger[at] >= 0)
            if not has_both.any():
                continue
            before = self.sample.wrong(rows, near[at])[has_both]
            after = self.sample.wrong(rows, stranger[at])[has_both]
            share = min(self.weights[is_in_scope].mean() * has_both.mean(), 1.0)
            rises = after - before
            is_clear = rises.sum() > STANDARD_ERRORS * math.sqrt(np.square(rises).sum())
            is_large = after.mean() >= max(ratio * before.mean(), before.mean() + _LEAST_RISE)
            if is_clear and is_large and share * rises.mean() >= least_rise_of_all:
                return Evidence(scope, float(share), float(before.mean()), float(after.mean()))
        return None
