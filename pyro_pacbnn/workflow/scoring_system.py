"""Another system's scores as a `Predictor`, by a map in which nothing is fitted."""

import hashlib
import json
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from scipy.special import log_expit, log_softmax, logit
from torch import Tensor

from pyro_pacbnn.errors import DataError
from pyro_pacbnn.predictors.base import Predictor, Scores
from pyro_pacbnn.predictors.ensemble import LEAST_LOG_PROBABILITY
from pyro_pacbnn.predictors.foreign import ForeignPredictor, certain_of
from pyro_pacbnn.tables.encode.columns import checked_numbers
from pyro_pacbnn.tables.encode.labels import UNSEEN, Labels
from pyro_pacbnn.tables.encode.spellings import like_the_labels
from pyro_pacbnn.tables.encode.target_cells import in_unit, require_same_unit
from pyro_pacbnn.tables.read.cells import Cells, Unit
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.tables.read.table import Table
from pyro_pacbnn.tables.read.typed import frame_table
from pyro_pacbnn.vocabulary import setting
from pyro_pacbnn.wording import counted, listed

Kind = Literal["one score", "score per class", "labels", "numbers"]

# Probabilities that were rounded to two digits do not quite sum to 1.
_OFF_THE_SUM = 0.02
_ROUNDING_PER_CLASS = 0.005


@dataclass(frozen=True, kw_only=True)
class ScoringSystem:
    """What the columns of another system mean.

    Attributes:
        kind: What the system gives for an example.
        columns: Their names. With a score per class, they are in the order of the classes.
        labels: The classes. A system that predicts numbers has none.
        is_raw: Whether the scores are any numbers, and no probabilities.
        is_percent: Whether they are written in per cent, which is read as a fraction.
        mark: The decimal mark that the certified file was read with.
        positive: With one score, the index of the class that a high score stands for.
        threshold: With one score, the least at which the system itself predicts that class.
        fallback: What stands for a missing value: a number, or the index of a label.
        missing: Further spellings of a missing value.
        not_missing: Spellings that are real values.
        measured_in: The unit of predicted durations or dates.
        date_order: The order of day and month in those dates, if the user gave it.
    """

    kind: Kind
    columns: tuple[str, ...]
    labels: Labels | None = None
    is_raw: bool = False
    is_percent: bool = False
    mark: Literal[".", ","] = "."
    positive: int = 1
    threshold: float = 0.5
    fallback: float | None = None
    missing: tuple[str, ...] = ()
    not_missing: tuple[str, ...] = ()
    measured_in: Unit | None = None
    date_order: str | None = None

    @property
    def classes(self) -> tuple[str, ...]:
        return () if self.labels is None else self.labels.names

    @property
    def gives_probabilities(self) -> bool:
        """Whether `log_probabilities` are the system's own, and do not only rank."""
        return not self.is_raw and self.threshold == ScoringSystem.threshold

    @property
    def digest(self) -> str:
        content = asdict(self)
        if self.measured_in is None:  # The hash of a system without a unit stays what it was.
            del content["measured_in"], content["date_order"]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    def values(self, table: Table) -> np.ndarray:
        """A row of numbers for each row of the table. A label is the index of its class."""
        columns = [table.find(name) for name in self.columns]
        values = np.stack([self._of_a_column(cells) for cells in columns], 1)
        if self.kind == "score per class" and not self.is_raw:
            _require_a_sum_of_one(values, columns[0])
        return values

    def absent(self, cells: Cells) -> np.ndarray:
        """The rows for which the system gave nothing. A word like None may be a class."""
        if self.kind != "labels":
            return ~cells.filled
        assert self.labels is not None
        cells = like_the_labels(cells, self.labels)
        return ~cells.filled & (self.labels.codes(cells) == UNSEEN)

    def log_probabilities(self, values: np.ndarray) -> np.ndarray:
        """One score is centred on the system's threshold, which so becomes the classes' border.

        The logit of a probability p is logit(p) - logit(threshold). That of a raw score s is
        asinh(s - threshold), whose steps grow with the distance, and so suit any unit.
        """
        if self.kind == "score per class":
            with np.errstate(divide="ignore"):
                return log_softmax(values if self.is_raw else np.log(values), axis=1)
        if self.is_raw:
            logits = np.arcsinh(values[:, 0] - self.threshold)
        else:
            logits = logit(values[:, 0]) - logit(self.threshold)
        sides = (-logits, logits) if self.positive else (logits, -logits)
        return log_expit(np.stack(sides, 1))

    def _of_a_column(self, cells: Cells) -> np.ndarray:
        if self.measured_in is not None:
            require_same_unit(cells, self.measured_in)
            cells = in_unit(cells, self.measured_in, self.date_order)
        is_absent = self.absent(cells)
        if is_absent.any() and self.fallback is None:
            raise DataError(_no_score(cells, is_absent, len(self.columns)))
        if self.kind == "labels":
            assert self.labels is not None
            values = self.labels.codes(like_the_labels(cells, self.labels)).astype(float)
            is_unknown = (values == UNSEEN) & ~is_absent
            if is_unknown.any():
                raise DataError(
                    f"{cells.cite(is_unknown)}, and the classes are {listed(self.classes, 20)}."
                )
        elif cells.guess and cells.mark != self.mark:
            raise DataError(cells.guess)
        else:
            values = checked_numbers(cells)
        values = np.where(is_absent, self.fallback or 0.0, values)
        is_outside = (values < 0) | (values > 1)
        if self.kind in ("one score", "score per class") and not self.is_raw and is_outside.any():
            raise DataError(
                f"{cells.cite(is_outside)}, which is no probability. Scores of another kind are "
                f"certified with {setting('raw', True)}."
            )
        return values


def _no_score(cells: Cells, is_absent: np.ndarray, columns: int) -> str:
    way_out = "Fill in what the system acts on in such a case"
    if columns == 1:
        way_out += f", or state that when you certify, with {setting('fallback')}"
    return (
        f"Column {cells.name!r} has no value in {counted(int(is_absent.sum()), 'row')} (first: "
        f"{cells.unit} {cells.lines[is_absent][0]}). Those may be the hardest cases, so they are "
        f"not left out. {way_out}."
    )


def _require_a_sum_of_one(values: np.ndarray, cells: Cells) -> None:
    sums = values.sum(1)
    allowed = min(0.5, max(_OFF_THE_SUM, _ROUNDING_PER_CLASS * values.shape[1]))
    is_off = np.abs(sums - 1) > allowed
    if is_off.any():
        raise DataError(
            f"The probabilities at {cells.unit} {cells.lines[is_off][0]} sum to "
            f"{sums[is_off][0]:.3g}, and not to 1. Name a column for every class. Scores of "
            f"another kind are certified with {setting('raw', True)}."
        )


class ScorePredictor(ForeignPredictor):
    """It takes what `ScoringSystem.values` gives."""

    model: ScoringSystem
    has_exact_digest = True
    assumptions = (
        "The system is one fixed function: it scores new examples as it scored these, and each "
        "without regard to the others.",
    )

    def __init__(self, system: ScoringSystem, unit: float = 1.0) -> None:
        super().__init__(system, system.classes, unit=unit)

    @property
    def digest(self) -> str:  # type: ignore[override]
        return self.model.digest

    def _run(self, x: Any, rows: int) -> tuple[Tensor, Tensor | None]:
        system = self.model
        values = np.array(x, dtype=np.float64)
        first = torch.from_numpy(values[:, 0])
        if system.kind == "numbers":
            return first, None
        if system.kind == "labels":
            return certain_of(first.long(), len(self.classes)), None
        outputs = torch.from_numpy(system.log_probabilities(values))
        if system.kind == "one score":
            choice = torch.where(first >= system.threshold, system.positive, 1 - system.positive)
        else:
            choice = torch.from_numpy(values.argmax(1))
        return outputs.clamp_min(LEAST_LOG_PROBABILITY), choice


@dataclass(eq=False)
class ScoresInATable(Predictor):
    """It takes a table with the system's columns, or an array of them in their order."""

    inner: ScorePredictor

    def __post_init__(self) -> None:
        self.likelihood = self.inner.likelihood

    def __call__(self, x: Any) -> Scores:
        return self.inner(self._values(x))

    def scores_and_keys(self, x: Any) -> tuple[Scores, np.ndarray]:
        return self.inner.scores_and_keys(self._values(x))

    @property
    def system(self) -> ScoringSystem:
        return self.inner.model

    @property
    def digest(self) -> str:
        return self.inner.digest

    def _values(self, x: Any) -> np.ndarray:
        return self.system.values(x if isinstance(x, Table) else self._table(x))

    def _table(self, x: Any) -> Table:
        system = self.system
        frame = x.to_pandas() if hasattr(x, "to_pandas") else x
        if not isinstance(frame, pd.DataFrame):
            frame = pd.DataFrame(frame)
            if frame.shape[1] != len(system.columns):
                raise DataError(
                    f"The scores have {counted(frame.shape[1], 'column')}, and the certificate "
                    f"takes {listed(system.columns, 20)}."
                )
            frame = frame.set_axis(list(system.columns), axis=1)
        options = ReadOptions(
            missing=system.missing,
            not_missing=system.not_missing,
            decimal="," if system.mark == "," else None,
        )
        return frame_table(frame, options)
