"""Running means of the NLL and the error, for the rows of the history."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyro_pacbnn._random import seeded
from pyro_pacbnn.certificates.losses.classification import label_mean, mistakes
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.likelihoods import Classification, Likelihood
from pyro_pacbnn.model.likelihoods.classification import is_labelled
from pyro_pacbnn.model.pyro_models.likelihood_runner import Observation
from pyro_pacbnn.sampling.draws import weight_draws
from pyro_pacbnn.sampling.frozen import FrozenFeatures

_PENDING_VALUES = 2**18
_VALIDATION_BATCH = 256


class Meter:
    """Scores batches many at a time, which keeps that work out of the step."""

    def __init__(self, likelihood: Likelihood) -> None:
        self.likelihood = likelihood
        self.pending: list[tuple[Tensor, ...]] = []
        self.sums: list[Tensor] = []

    def add(self, seen: Observation) -> None:
        outputs = seen.prediction.detach()
        is_full = len(self.pending) * outputs.numel() > _PENDING_VALUES
        if is_full or (self.pending and self.pending[0][0].shape[1:] != outputs.shape[1:]):
            self._score_pending()
        scores = () if seen.score is None else (seen.score.detach(),)
        self.pending.append((outputs, seen.targets, *scores))

    @torch.no_grad()
    def _score_pending(self) -> None:
        outputs, targets, *scores = (torch.cat(parts) for parts in zip(*self.pending, strict=True))
        if isinstance(self.likelihood, Classification):
            errors = mistakes(self.likelihood, outputs, targets).float()
        else:
            errors = self.likelihood.residuals(outputs, targets).square()  # type: ignore[operator]
        score = scores[0] if scores else self.likelihood.score(outputs, targets)
        parts = (
            is_labelled(self.likelihood, targets),
            -score,
            label_mean(self.likelihood, errors, targets),
        )
        self.sums.append(torch.stack([part.sum(dtype=torch.float64) for part in parts]))
        self.pending.clear()

    def totals(self) -> Tensor:
        """The number of examples, and their summed NLL and error, still on the device."""
        if not self.pending:
            return torch.zeros(3, dtype=torch.float64)
        self._score_pending()
        return torch.stack(self.sums).sum(0)

    def means(self, totals: list[float], prefix: str = "") -> dict[str, float]:
        nll, error = (total / max(1, totals[0]) for total in totals[1:])
        if isinstance(self.likelihood, Classification):
            return {prefix + "nll": nll, prefix + "error": error}
        return {prefix + "nll": nll, prefix + "rmse": math.sqrt(error)}


@torch.no_grad()
def validation_scores(
    bnn: BNN, examples: Examples, seed: int, frozen: FrozenFeatures | None = None
) -> dict[str, float]:
    """The Gibbs predictor's scores. The noise is the same each epoch, so that they compare."""
    meter = Meter(bnn.output_likelihood)
    size = min(_VALIDATION_BATCH, math.ceil(len(examples) / 8))
    with evaluating(bnn), seeded(seed, "validation"):
        draws = weight_draws(bnn, math.ceil(len(examples) / size), seed, "validation")
        for (x, y), weights in zip(examples.batches(size), draws, strict=True):
            x = bnn.place(x)
            seen = bnn.observe(weights, frozen(x) if frozen else x, bnn.place(y))
            meter.add(
                replace(seen, targets=bnn.output_likelihood.targets(seen.prediction, seen.targets))
            )
    return meter.means(meter.totals().tolist(), "validation_")
