"""A fixed network, or a fixed average of several, as a `Predictor`."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import generator_state, seeded
from pyro_pacbnn.data.bundles import described, each
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.data.frames import in_order
from pyro_pacbnn.data.seen import Seen
from pyro_pacbnn.errors import DataError, NoisyNetworkError, UnusableDataError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.forward.sequences import is_stock
from pyro_pacbnn.model.likelihoods import Gaussian, Likelihood, TransformedGaussian
from pyro_pacbnn.model.likelihoods.classification import for_log_probs
from pyro_pacbnn.model.tensors import digest
from pyro_pacbnn.predictors.base import Predictor, Scores
from pyro_pacbnn.predictors.ensemble import Ensemble, first_tensor
from pyro_pacbnn.predictors.frozen_shortcut import FrozenShortcut

_STOCK_ROWS = 8
_OWN_CODE_ROWS = 256
_COMMITTEE_BATCH = 128

DRAWS_NOISE = (
    "the network draws noise of its own, so fixed weights do not make it one predictor: use "
    'predictor="gibbs"'
)


@dataclass(eq=False)
class NetworkPredictor(Predictor):
    """It takes a tensor, an array, a DataFrame of numbers, a `Dataset` or a `DataLoader`.

    Attributes:
        ensemble: The networks, and what turns their outputs into scores.
        model_digest: That of the model which they came from.
        shortcut: Spares the count the part of the networks that training has already run.
        drawn: For a certificate of one drawn network, that network as the user wrote it.
    """

    ensemble: Ensemble
    model_digest: str
    columns: tuple[str, ...] = ()
    seen: tuple[Seen, ...] = ()
    assumptions: tuple[str, ...] = ()
    rows_tried_alone: int = _STOCK_ROWS
    drawn: nn.Module | None = None
    shortcut: FrozenShortcut | None = None
    name = "ensemble"

    def __post_init__(self) -> None:
        reader = self.ensemble.reader
        self.likelihood = for_log_probs(reader) if reader.task == "classification" else Gaussian()
        if self.ensemble.of_committees:  # It holds the outputs of many more networks at once.
            self.batch_size = _COMMITTEE_BATCH
        self.members = len(self.ensemble.members)
        self.dtype = self._anchor.dtype

    @classmethod
    def of_a_draw(
        cls, bnn: BNN, weights: Mapping[str, Tensor], model_digest: str, columns: tuple[str, ...]
    ) -> "NetworkPredictor":
        """A BNN's network at one draw of its weights."""
        network = bnn.network(weights)
        if bnn.observer is None:  # The two then share their tensors.
            options: dict[str, Any] = {"input_form": bnn.input_form, "noise": bnn.provenance.noise}
            ensemble = Ensemble([network], bnn.output_likelihood, **options)
        else:
            ensemble = Ensemble.drawn_from(bnn, [weights], None)
        return cls(ensemble, model_digest, columns, drawn=network)

    def __call__(self, x: Any) -> Scores:
        return self._scores(self.ensemble.predictions, x)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle does without the BNN that the members came from."""
        return vars(self) | {"shortcut": None}

    def for_counting(self) -> Callable[[Any], Scores]:
        if self.shortcut is None or self.ensemble.of_committees:
            return self
        return partial(self._scores, self.shortcut.opened(self.ensemble.predictions))

    @in_full_precision()
    @torch.no_grad()
    def _scores(self, predictions: Callable[[Tensor], Tensor], x: Any) -> Scores:
        if isinstance(x, pd.DataFrame):
            x = in_order(x, self.columns)
        ensemble = self.ensemble
        parts = []
        with evaluating(ensemble), seeded(0, "decide"):
            for given in ensemble.takes.batches(x, self.batch_size):
                batch = self._placed(given)
                before = generator_state(self._anchor.device)  # A DataLoader draws a seed too.
                try:
                    parts.append(ensemble.scores(batch, predictions(batch)))
                except (RuntimeError, IndexError, TypeError) as error:
                    raise DataError(
                        f"the network cannot take inputs of {described(batch)}: {error}"
                    ) from error
                if generator_state(self._anchor.device) != before:
                    raise NoisyNetworkError(DRAWS_NOISE)
        scores = Scores.joined(parts)
        if not scores.outputs.isfinite().all():
            raise UnusableDataError(
                "the network gave an output that is not finite: look for huge values in the inputs"
            )
        return scores

    @property
    def digest(self) -> str:
        return self.model_digest

    @property
    def network(self) -> nn.Module:
        return self.ensemble if self.drawn is None else self.drawn

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @in_full_precision()
    @torch.no_grad()
    def own_outputs(self, examples: Examples) -> tuple[Callable[[Tensor], Tensor], Tensor | None]:
        """A network gives logits, of which log-probabilities are only one form."""
        with evaluating(self.ensemble):
            batches = (self._placed(x) for x, _ in examples.batches(self.batch_size))
            own = torch.cat([self.ensemble.predictions(x)[0].cpu() for x in batches]).double()
        return partial(_in_own_shape, self.ensemble.reader, own.shape[1:]), own

    @property
    def _anchor(self) -> Tensor:
        return first_tensor(self.ensemble.members, self.ensemble.body)

    def _placed(self, x: Tensor) -> Tensor:
        anchor = self._anchor

        def placed(part: Tensor) -> Tensor:
            is_real = part.is_floating_point() or self.ensemble.takes_reals
            return part.to(anchor.device, anchor.dtype if is_real else None)

        return each(x, placed)


def rows_to_try_alone(net: nn.Module, examples: Examples) -> int:
    """torch's own layers go wrong on all examples or on none. Other code may on a few."""
    return _STOCK_ROWS if examples.in_memory and is_stock(net) else _OWN_CODE_ROWS


def tensor_digest(tensors: Mapping[str, Tensor], likelihood: Likelihood) -> str:
    """Names a model by its tensors, and by the options that say how its outputs are read."""
    listing = ";".join(f"{name}={digest(tensors[name])}" for name in sorted(tensors))
    for option, value in label_options(likelihood).items():
        listing += f";{option}={value}"
    if isinstance(likelihood, TransformedGaussian):
        listing += f";transform={astuple(likelihood.transform)}"
    return hashlib.sha256(listing.encode()).hexdigest()[:16]


def label_options(likelihood: Likelihood) -> dict[str, int]:
    """Where its classes are and which label it skips, as far as those are not the defaults."""
    defaults = {"class_axis": -1, "ignore_label": None}
    values = {option: getattr(likelihood, option, default) for option, default in defaults.items()}
    return {n: value for n, value in values.items() if value is not None and value != defaults[n]}


def _in_own_shape(likelihood: Likelihood, shape: torch.Size, outputs: Tensor) -> Tensor:
    if outputs[0].numel() == 2 * shape.numel():  # One logit stands for two classes.
        outputs = outputs[..., 1] - outputs[..., 0]
    outputs = outputs.movedim(-1, getattr(likelihood, "class_axis", -1))
    return outputs.reshape(-1, *shape) if outputs[0].numel() == shape.numel() else outputs
