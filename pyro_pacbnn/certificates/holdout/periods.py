"""A model's failures on rows in time order, and the refusals that they can lead to."""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_pacbnn.certificates.holdout.measuring import Measurement
from pyro_pacbnn.certificates.losses.choosing import named
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.data.timeline import Times
from pyro_pacbnn.errors import TimeOrderError
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.stats import series
from pyro_pacbnn.wording import quantity

BLOCKS = 5
LOSS = "the loss"


@dataclass(frozen=True)
class Period:
    """The mean loss of all the rows from `start` to `end`."""

    start: str
    end: str
    rows: int
    risk: float


@dataclass(frozen=True, eq=False)
class Failures:
    """The outcome of each row, in time order.

    Attributes:
        rows: The rows' positions in the data.
        values: By the name of each claim, whether the row fails, or NaN if the claim is not
            about it. Under `LOSS` is its loss.
    """

    rows: Tensor
    values: dict[str, np.ndarray]

    @classmethod
    def of(
        cls, measurement: Measurement, split: Split, rule: Rule, *, follows_rule: bool
    ) -> "Failures":
        """The split's held rows must be in time order, which its counted rows are not."""
        places = torch.empty(len(split.examples), dtype=torch.long)
        places[split.held_rows] = torch.arange(len(split.held_rows))
        order = places[split.counted_rows].argsort()
        loss = measurement.loss
        values = {LOSS: loss.of_each_row(rule if follows_rule else None)}
        decided = measurement.rows.under(rule)
        for rate in measurement.rates:
            values[rate.name] = rate.failed(decided).double().where(rate.among(decided), torch.nan)
        return cls(split.counted_rows[order], {n: v[order].numpy() for n, v in values.items()})

    def spacings(self) -> dict[str, int]:
        """A row that a claim is not about keeps its place in time, and adds nothing."""
        return {
            name: series.spacing(np.nan_to_num(values - _mean(self.known(name))))
            for name, values in self.values.items()
        }

    def known(self, name: str) -> np.ndarray:
        return self.values[name][~np.isnan(self.values[name])]

    def block_means(self, name: str) -> tuple[float, ...]:
        """There are none for a claim that has too few rows."""
        known = self.known(name)
        return tuple(map(_mean, np.array_split(known, BLOCKS))) if len(known) >= BLOCKS else ()

    def periods(self, times: Times) -> tuple[Period, ...]:
        blocks = np.array_split(self.rows.numpy(), BLOCKS)
        return tuple(
            Period(times.text(rows[0]), times.text(rows[-1]), len(rows), risk)
            for rows, risk in zip(blocks, self.block_means(LOSS), strict=False)
        )


def refusal(cause: str, periods: tuple[Period, ...], measurement: Measurement) -> TimeOrderError:
    """It keeps the measurements, which are what shows a drift."""
    is_rate = named(measurement.terms.loss, measurement.terms.loss_settings).is_rate
    measured = "; ".join(
        f"{format(p.risk, '.1%') if is_rate else quantity(p.risk, 4)} from {p.start} to {p.end}"
        for p in periods
    )
    error = TimeOrderError(
        f"No certificate for these rows in time order: {cause} The "
        f"{'error' if is_rate else 'mean loss'} that was measured on each later period, which "
        f"promises nothing, is {measured}."
    )
    error.periods = pd.DataFrame(map(asdict, periods))
    return error


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0
