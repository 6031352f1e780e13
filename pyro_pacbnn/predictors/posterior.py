"""The predictions of a Gibbs or a one-draw certificate, described by the posterior's average."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.data.bundles import as_rows
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.likelihoods import Gaussian
from pyro_pacbnn.model.likelihoods.classification import for_log_probs
from pyro_pacbnn.predictors.base import Predictor, Scores
from pyro_pacbnn.sampling.gibbs import gibbs_outputs
from pyro_pacbnn.uncertainty.predicting import DRAWS, predict

_FAR_INPUT = 10.0  # In standard deviations of the first part.


@dataclass(eq=False)
class PosteriorPredictor(Predictor):
    """Its `choice` is the certified prediction. All its other scores are those of the average.

    It takes standardised inputs. No hold-out bound is about it, since it draws anew.

    Attributes:
        bnn: The posterior.
        model_digest: The hash of that model.
        drawn: The one certified network, or None to draw a network for each example.
        draws: How many networks the average takes.
        seed: Seeds all draws.
    """

    bnn: BNN
    model_digest: str
    drawn: Predictor | None = None
    draws: int = DRAWS
    seed: int = 0

    def __post_init__(self) -> None:
        reader = self.bnn.output_likelihood
        self.likelihood = for_log_probs(reader) if reader.task == "classification" else Gaussian()

    @in_full_precision()
    def __call__(self, x: Any) -> Scores:
        average = predict(self.bnn, x, draws=self.draws, seed=self.seed)
        # Draws can agree even where no data has been.
        novelty = as_rows(x).abs().amax(1).double() / _FAR_INPUT
        certified = self._certified_outputs(x)
        if self.likelihood.task == "regression":
            epistemic = average.epistemic_variance.sqrt().double()
            choice = certified.reshape(-1).double()
            transform = self.bnn.output_likelihood.transform
            gaussian = getattr(average, "transformed", average)
            outputs = transform.undone(gaussian.mean.double())
            return Scores(outputs, gaussian.std.double(), novelty, epistemic, choice, transform)
        top = average.labels.expand(self.draws, -1)[..., None]
        spread = average.draw_log_probs.gather(-1, top)[..., 0].exp().std(0, correction=0)
        outputs = average.probs.double().log()
        information = average.mutual_information.double()
        return Scores(outputs, spread.double(), novelty, information, certified.argmax(-1))

    @property
    def digest(self) -> str:
        return self.model_digest

    @property
    def network(self) -> nn.Module | None:
        return None if self.drawn is None else self.drawn.network

    @property
    def device(self) -> torch.device:
        return self.bnn.device

    @torch.no_grad()
    def _certified_outputs(self, x: Tensor) -> Tensor:
        if self.drawn is None:
            return gibbs_outputs(self.bnn, x, self.seed)
        return self.drawn(x).outputs
