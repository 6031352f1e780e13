"""Nearest neighbours, with and without a row's relatives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

# For some rows, marks each one's relatives among all the rows.
AreRelated = Callable[[np.ndarray], np.ndarray]

_DISTANCES_AT_ONCE = 2**19
_TIE_BREAK = 1e-10


@dataclass(frozen=True)
class Nearest:
    """For each of some rows, the position of another. It is -1 if there is none."""

    of_all: np.ndarray
    relative: np.ndarray
    stranger: np.ndarray


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Brute force, since a search tree can leave out no relatives, and is slow in many dimensions.

    Attributes:
        points: A row of coordinates for each row.
        window: Rows within this many places of each other are never neighbours.
    """

    points: np.ndarray
    window: int = 0

    def nearest(self, rows: np.ndarray, are_related: AreRelated) -> Nearest:
        found = []
        for some, squares in self._squared_distances(rows):
            is_relative = are_related(some)
            of_all = _least(squares)
            relative = _least(np.where(is_relative, squares, np.inf))
            np.putmask(squares, is_relative, np.inf)
            found.append(np.stack([of_all, relative, _least(squares)]))
        return Nearest(*np.hstack(found))

    def ranked(self, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The positions of each row's `count` nearest, in order, and their distances."""
        positions = []
        distances = []
        for _, squares in self._squared_distances(rows):
            nearest = np.argpartition(squares, count - 1, axis=1)[:, :count]
            least = np.take_along_axis(squares, nearest, 1)
            order = least.argsort(1)
            positions.append(np.take_along_axis(nearest, order, 1))
            distances.append(np.sqrt(np.take_along_axis(least, order, 1).clip(_TIE_BREAK)))
        return np.vstack(positions), np.vstack(distances)

    def share_nearer(self, rows: np.ndarray, these: np.ndarray, those: np.ndarray) -> float:
        """How often a row is nearer to its entry of `these` than to that of `those`."""
        to_these = np.square(self.points[rows] - self.points[these]).sum(1)
        to_those = np.square(self.points[rows] - self.points[those]).sum(1)
        return float((1 + np.sign(to_those - to_these)).mean() / 2)

    def _squared_distances(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        size = len(self.points)
        lengths = np.square(self.points).sum(1)
        # Without it, the order of the rows would decide between equal neighbours.
        untied = lengths + _TIE_BREAK * np.random.default_rng(0).random(size)
        for some in np.array_split(rows, 1 + len(rows) * size // _DISTANCES_AT_ONCE):
            squares = (-2 * self.points[some]) @ self.points.T
            squares += untied
            squares += lengths[some, None]
            squares[np.arange(len(some)), some] = np.inf
            if self.window:
                np.putmask(squares, within(self.window, np.arange(size))(some), np.inf)
            yield some, squares


def sharing(codes: np.ndarray) -> AreRelated:
    return lambda rows: codes[rows, None] == codes


def within(window: float, places: np.ndarray) -> AreRelated:
    return lambda rows: (
        (places >= places[rows, None] - window) & (places <= places[rows, None] + window)
    )


def _least(squares: np.ndarray) -> np.ndarray:
    at = squares.argmin(1)
    return np.where(np.isfinite(squares[np.arange(len(at)), at]), at, -1)
