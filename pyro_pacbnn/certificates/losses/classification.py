"""Losses on class labels. With several labels, an example's loss is their mean."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from pyro_pacbnn._checks import require_probability
from pyro_pacbnn.certificates.losses.base import Loss, mean_per_example
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.likelihoods import Classification, Likelihood
from pyro_pacbnn.model.likelihoods.base import sum_per_example

_FIRST_SHARPNESS = 3.0
_LAST_SHARPNESS = 12.0
# The share of training over which the 0-1 surrogate goes from unbounded to bounded.
_UNBOUNDED_SHARE = 0.1
_SMALLEST_POWER = 0.02
_FEWEST_ROWS = 8


@dataclass(frozen=True)
class ZeroOne(Loss):
    """1 if the most probable class is wrong. With several labels, the share that is wrong."""

    name = "zero-one"
    task = "classification"
    is_rate = True

    def __call__(self, likelihood: Classification, outputs: Tensor, targets: Tensor) -> Tensor:
        wrong = mistakes(likelihood, outputs, targets).to(outputs.dtype)
        return label_mean(likelihood, wrong, targets)

    def surrogate(
        self, likelihood: Classification, outputs: Tensor, targets: Tensor, done: float
    ) -> Tensor:
        return label_mean(likelihood, _soft_mistakes(likelihood, outputs, targets, done), targets)

    def promise(self, amount: str, several_targets: bool) -> str:
        if several_targets:
            return f"is wrong on {amount} of the single labels (not of whole examples)"
        return f"is wrong {amount} of the time"


@dataclass(frozen=True)
class SmoothedNLL(Loss):
    """-log((1 - k eps) p(y) + eps) for k classes, where eps is `smoothing`.

    It lies between -log(1 - (k - 1) eps) and -log(eps). It is the NLL of what
    `predict(..., smoothing=eps)` returns. With several labels, it is their mean.
    """

    smoothing: float = 1e-4
    name = "nll"
    task = "classification"

    def __post_init__(self) -> None:
        require_probability("smoothing", self.smoothing)

    def __call__(self, likelihood: Classification, outputs: Tensor, targets: Tensor) -> Tensor:
        kept = 1 - class_count(likelihood, outputs) * self.smoothing
        smoothed = kept * label_probability(likelihood, outputs, targets) + self.smoothing
        # Against rounding only, so these limits and not those of a subclass.
        limits = SmoothedNLL.limits(self, likelihood, outputs)
        return label_mean(likelihood, -smoothed.log(), targets).clamp(*limits)

    def limits(self, likelihood: Classification, outputs: Tensor) -> tuple[float, float]:
        classes = class_count(likelihood, outputs)
        if self.smoothing * classes >= 1:
            raise CertificateError(f"smoothing must be below 1/{classes}, one over the classes")
        return -math.log1p(-(classes - 1) * self.smoothing), -math.log(self.smoothing)

    def promise(self, amount: str, several_targets: bool) -> str:
        nll = "NLL for each of an example's labels" if several_targets else "NLL"
        return f"has a mean {nll}, with probabilities smoothed by {self.smoothing:g}, of {amount}"

    def assumptions(self, likelihood: Classification) -> list[str]:
        unknown = "A class that the network has no output for is scored at a probability of"
        return [] if likelihood.unknown_label is None else [f"{unknown} {self.smoothing:g}."]


def label_mean(likelihood: Likelihood, values: Tensor, targets: Tensor) -> Tensor:
    """Each example's mean over the labels that are not ignored, or 0 if it has none."""
    ignored = getattr(likelihood, "ignore_label", None)
    if ignored is None:
        return mean_per_example(values)
    counted = targets != ignored
    labels = sum_per_example(counted.long()).clamp_min(1)
    return sum_per_example(values.where(counted, 0.0)) / labels


def mistakes(likelihood: Classification, outputs: Tensor, targets: Tensor) -> Tensor:
    """Whether the likeliest class is wrong, for each label."""
    return likelihood.logits(outputs).argmax(-1) != targets


def label_probability(likelihood: Classification, outputs: Tensor, targets: Tensor) -> Tensor:
    """The probability of each true label, which is 0 for a class that has no output."""
    labels, known = likelihood.known(targets)
    probability = likelihood.log_probs(outputs).gather(-1, labels.unsqueeze(-1)).squeeze(-1).exp()
    return probability if known is None else probability * known


def class_count(likelihood: Classification, outputs: Tensor) -> int:
    """How many classes the outputs stand for. One logit stands for two."""
    return likelihood.logits(outputs[:1]).shape[-1]


def _soft_mistakes(likelihood: Classification, outputs: Tensor, y: Tensor, done: float) -> Tensor:
    """(1 - sigmoid(t m)^q) / q, where m is the true class's lead over its strongest rival.

    The 0-1 loss ignores the size of the logits, so m is divided by their spread in the batch:
    otherwise training spends KL on making them large. The sharpness t grows throughout. The power
    q rises to 1 early on. Near 0 it gives the logistic loss, without which a class that starts
    out wrong everywhere has no gradient and is never learned.
    """
    labels, known = likelihood.known(y)
    logits = likelihood.logits(outputs)
    index = labels.unsqueeze(-1)
    own = logits.gather(-1, index).squeeze(-1)
    lead = own - logits.scatter(-1, index, -math.inf).amax(-1)
    spread = ((logits - logits.mean(-1, keepdim=True)).square().mean() + 1e-12).sqrt()
    if len(logits) < _FEWEST_ROWS:
        spread = spread.detach()  # One row of two logits would cancel its own gradient.
    sharpness = _FIRST_SHARPNESS * (_LAST_SHARPNESS / _FIRST_SHARPNESS) ** done
    power = _SMALLEST_POWER + done / _UNBOUNDED_SHARE
    # In a CUDA graph `done` is a tensor, which must not be read.
    power = power.clamp_max(1.0) if isinstance(power, Tensor) else min(1.0, power)
    soft = -torch.expm1(power * functional.logsigmoid(sharpness * lead / spread)) / power
    return soft if known is None else torch.where(known, soft, 1.0)
