"""What a step minimises, per example: a data term plus a weight times the KL."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from pyro_pacbnn.certificates.losses import Loss
from pyro_pacbnn.model.likelihoods import Likelihood
from pyro_pacbnn.model.pyro_models.likelihood_runner import Observation
from pyro_pacbnn.stats.inequalities import complexity, kl_inverse

OBJECTIVES = ("elbo", "certificate", "bayes-by-backprop")
_DELTA = 0.025


class Objective:
    """The negative ELBO over n: the mean NLL plus kl_weight KL / n."""

    risk: Tensor | None = None  # The last batch's, in [0, 1], if the objective follows one.

    def __init__(self, likelihood: Likelihood, n: int, kl_weight: float, sampled_kl: bool = False):
        self.likelihood = likelihood
        self.n = n
        self.kl_weight = kl_weight
        self.sampled_kl = sampled_kl
        self.ramp = 1.0
        self.done = 1.0  # The share of training that has passed.
        self.running: dict[str, float] = {}

    def data_term(self, seen: Observation) -> Tensor:
        if seen.score is None:
            return -self.likelihood.score(seen.outputs, seen.targets).mean()
        return -seen.score.mean()

    def kl_factor(self, kl: Tensor) -> float:
        """The KL's weight at this step."""
        return self.ramp * self.kl_weight / self.n

    def note(self, risks: list[float], kl: float, seen: Observation) -> None:
        """Takes the recent steps' figures, whenever they have been read from the device."""

    def summary(self, kl: float) -> dict[str, float]:
        """Further columns for the history."""
        return {}


class CertificateObjective(Objective):
    """Follows the gradient of the bound p = kl^-1(r, c) itself.

    That is the gradient of r + w KL / n with w = (dp/dc) / (dp/dr). A smooth surrogate stands in
    for the risk r in the gradient, and a running mean of the true loss sets w. The price of a
    learned prior has no gradient, but raises c and so changes w.
    """

    def __init__(
        self, likelihood: Likelihood, n: int, kl_weight: float, loss: Loss, prior_price: float = 0.0
    ):
        super().__init__(likelihood, n, kl_weight)
        self.loss = loss
        self.prior_price = prior_price
        self.limits = (0.0, 1.0)

    def data_term(self, seen: Observation) -> Tensor:
        outputs = self._outputs(seen)
        targets = seen.targets
        low, high = self.limits = self.loss.limits(self.likelihood, outputs)
        with torch.no_grad():
            values = self.loss.unchecked(self.likelihood, outputs, targets)
            self.risk = (values.mean() - low) / (high - low)
        smooth = self.loss.surrogate(self.likelihood, outputs, targets, self.done)
        term = (smooth.mean() - low) / (high - low)
        if next(self.likelihood.parameters(), None) is not None:
            # The loss never reads a learned noise, so fit that to the residuals on the side.
            nll = -self.likelihood.score(outputs.detach(), targets).mean()
            term = term + (nll - nll.detach())
        return term

    def _outputs(self, seen: Observation) -> Tensor:
        return seen.prediction if self.loss.reads_predictions else seen.outputs

    @torch.no_grad()
    def note(self, risks: list[float], kl: float, seen: Observation) -> None:
        if type(self.loss).unchecked is not Loss.unchecked:
            self.loss(self.likelihood, self._outputs(seen), seen.targets)  # Its checks.
        self.running["kl"] = kl
        for risk in filter(math.isfinite, risks):
            steps = self.running["steps"] = self.running.get("steps", 0) + 1
            mean = self.running.get("risk", risk)
            self.running["risk"] = mean + (risk - mean) / min(steps, 100)

    def kl_factor(self, kl: Tensor) -> float:
        if "kl" not in self.running:  # A run's first step has no earlier figures to go by.
            self.running["kl"] = float(kl.nan_to_num(0.0, 0.0, 0.0))
        # Outside 1/n <= r < p <= 0.99 the weight vanishes, and the KL would stop training.
        risk = min(max(self.running.get("risk", 0.5), 1 / self.n), 0.98)
        bound = min(_bound(risk, self.running["kl"] + self.prior_price, self.n), 0.99)
        slope = math.log(bound / risk) + math.log((1 - risk) / (1 - bound))
        return super().kl_factor(kl) / slope

    def summary(self, kl: float) -> dict[str, float]:
        low, high = self.limits
        risk = min(max(self.running.get("risk", 1.0), 0.0), 1.0)
        bound = _bound(risk, kl + self.prior_price, self.n)
        return {"bound_estimate": low + (high - low) * bound}


@lru_cache(maxsize=1)  # Every step asks, and the figures change only when they are read.
def _bound(risk: float, kl: float, n: int) -> float:
    return kl_inverse(risk, complexity(max(kl, 0.0), n, _DELTA))
