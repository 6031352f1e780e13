"""`Predictor`: one fixed function, from the user's own inputs to scores."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pyro_pacbnn import __version__
from pyro_pacbnn.data.bundles import Bundle, as_rows
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.data.frames import in_order
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.data.user_rows import quick_keys
from pyro_pacbnn.model.likelihoods import Categorical, Gaussian
from pyro_pacbnn.model.likelihoods.transform import Transform
from pyro_pacbnn.sampling.rounding import ANY_PLATFORM, SUMMED_OTHERWISE, CoarseRounding


@dataclass(frozen=True)
class Scores:
    """All that a decision may read about each example, in float64.

    Attributes:
        outputs: Log-probabilities of the classes, or the predicted number.
        spread: The members' standard deviation on the top class's probability, or the
            standard deviation of the predicted number with its noise, on the scale of `transform`.
        novelty: The distance from the training inputs. Above 1 an input is unfamiliar. It is
            NaN where no rows were free to measure it by, and infinite where a value is missing
            that training always had.
        epistemic: The mutual information, or the standard deviation of the members' numbers. A
            model that is no network has none.
        choice: The model's own prediction, where that need not follow from `outputs`.
        transform: The scale on which a number's error is about Gaussian.
        knows_its_noise: False if the model gives only a number, so that `spread` is a mere unit.
    """

    outputs: Tensor
    spread: Tensor
    novelty: Tensor
    epistemic: Tensor | None = None
    choice: Tensor | None = None
    transform: Transform = field(default_factory=Transform)
    knows_its_noise: bool = True

    @property
    def std(self) -> Tensor:
        """The standard deviation of a predicted number with its noise, in its own unit."""
        return self.transform.std(self.outputs, self.spread)

    def reaching(self, steps: Tensor) -> tuple[Tensor, Tensor]:
        """The numbers that lie so far below and above the predictions, on the transformed scale."""
        centre = self.transform.applied(self.outputs)
        return self.transform.undone(centre - steps), self.transform.undone(centre + steps)

    def steps_to(self, y: Tensor) -> Tensor:
        """How far y lies above the predictions, on the transformed scale."""
        return self.transform.applied(y) - self.transform.applied(self.outputs)

    def of_rows(self, rows: Tensor) -> "Scores":
        """Those of some of the examples."""
        return replace(self, **{name: getattr(self, name)[rows] for name in self._tensors})

    def declining(self, rows: Tensor | None) -> "Scores":
        """The same predictions, with the marked examples as unfamiliar and so unanswered."""
        if rows is None:
            return self
        return replace(self, novelty=self.novelty.masked_fill(rows, torch.inf))

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        """The scores of several batches as one, on the CPU."""
        first = parts[0]
        tensors: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts]).cpu()
            for name in first._tensors
        }
        return replace(first, **tensors)

    @property
    def _tensors(self) -> list[str]:
        return [name for name, part in vars(self).items() if isinstance(part, Tensor)]


class Predictor(ABC):
    """One fixed function, from the user's own inputs to `Scores`.

    A subclass defines `__call__`, `digest` and `likelihood`. The hold-out proof needs no more.

    Attributes:
        likelihood: Reads the outputs and checks the targets: `Categorical` or `Gaussian`.
        name: What a certificate calls this kind of predictor.
        members: The number of networks that it averages.
        columns: The names of its inputs, if it matches a DataFrame's columns by them.
        columns_with_gaps: Where it is known, the positions of the inputs that had a missing value
            in training. A row that lacks any other is left unanswered.
        classes: The user's label for each of its classes, if it knows them.
        seen: The examples on which it is known to have been trained.
        assumptions: What a certificate of it takes on trust.
        cautions: What its user must be told with the certificate.
        batch_size: How many examples it scores at once.
        rows_tried_alone: How many examples are scored again without their batch-mates.
        rows_regrouped: The least number that is scored again with other batch-mates.
        leeway: A change in a log-probability that is always put down to rounding.
        has_exact_digest: Whether the same model is sure to have the same `digest` anywhere.
        dtype: The precision in which it computes.
    """

    likelihood: Categorical | Gaussian
    name = "fixed"
    members = 1
    columns: tuple[str, ...] = ()
    columns_with_gaps: tuple[int, ...] | None = None
    classes: tuple[Any, ...] = ()
    seen: tuple[Seen, ...] = ()
    assumptions: tuple[str, ...] = ()
    cautions: tuple[str, ...] = ()
    batch_size = 512
    rows_tried_alone = 16
    rows_regrouped = 64
    leeway = 0.0
    has_exact_digest = True
    dtype = torch.float32

    @abstractmethod
    def __call__(self, x: Any) -> Scores:
        """Score a batch of inputs. A row's scores must not depend on the other rows."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash that tells it from another model."""

    @property
    def network(self) -> nn.Module | None:
        """The plain module at its heart, if it has one."""
        return None

    @property
    def device(self) -> torch.device:
        """Where it computes."""
        return torch.device("cpu")

    def scores_and_keys(self, x: Any) -> tuple[Scores, np.ndarray]:
        """With a hash of what it reads of each row, by which a monitor knows a batch again."""
        read: Any = in_order(x, self.columns) if isinstance(x, pd.DataFrame) else x
        keys = quick_keys(as_rows(x) if isinstance(read, Bundle) else read)
        return self(x), keys  # The keys come first, as a model may work in place.

    def for_counting(self) -> Callable[[Any], Scores]:
        """The same function for one pass over the counted rows, by a shortcut if it has one."""
        return self

    def with_other_rounding(self, x: Any, attempt: int) -> Scores:
        """The scores of `x` under coarser rounding, which differs for each `attempt`."""
        bits = SUMMED_OTHERWISE if self.device.type == "cpu" else ANY_PLATFORM
        with CoarseRounding(self.dtype, bits, attempt):
            return self(x)

    def own_outputs(self, examples: Examples) -> tuple[Callable[[Tensor], Tensor], Tensor | None]:
        """What a user's own loss was written for.

        Returns:
            A function from `Scores.outputs` to the form in which the model itself gives them; and,
            if that cannot restore their values, what the model itself gives for these examples.
        """
        return lambda outputs: outputs, None


class OuterPredictor(Predictor):
    """A predictor around another, whose digest and network it has."""

    inner: Predictor

    @property
    def digest(self) -> str:
        return self.inner.digest

    @property
    def network(self) -> nn.Module | None:
        return self.inner.network


def platform_of(device: torch.device, dtype: torch.dtype) -> str:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    versions = f"pyro-pacbnn {__version__}, torch {torch.__version__}"
    return f"{versions}, {platform.machine()}, {name}, {dtype}"
