"""What learning nothing achieves: the risk of the best answer that ignores the inputs."""

import math
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn.certificates.losses.base import SHIPPED, Loss
from pyro_pacbnn.model.likelihoods import Classification
from pyro_pacbnn.model.likelihoods.base import sum_per_example

_SEARCHED_ROWS, _QUANTILES, _EXAMPLES_TRIED = 4096, 64, 16
_COLUMNS_SEARCHED = 16  # Up to this many targets get an answer each.
_VALUES_AT_ONCE = 2**20


def best_constant_risk(
    loss: Loss, likelihood: Any, outputs: Tensor, predictions: Tensor, targets: Tensor
) -> float:
    """It enters no proof. `outputs` are a few of the network's own, in float64."""
    is_shipped = type(loss) in SHIPPED.values()
    searched = targets[:: math.ceil(len(targets) / _SEARCHED_ROWS)]  # Repeats lie side by side.
    if isinstance(likelihood, Classification):
        constants = _class_answers(likelihood, predictions, targets, is_shipped)
    else:
        constants = _number_answers(predictions, searched)
    if not is_shipped:  # Such a loss may read the outputs in a way of its own.
        constants = [constant for constant in constants if constant.shape == outputs.shape[1:]]
        constants += [*outputs[:_EXAMPLES_TRIED], outputs.mean(0)]

    def risk(constant: Tensor, among: Tensor = searched) -> float:
        parts = among.split(max(1, _VALUES_AT_ONCE // constant.numel()))
        try:
            values = [
                loss(likelihood, constant[None].repeat_interleave(len(y), 0), y) for y in parts
            ]
        except Exception:  # The user's loss need not accept outputs that the network never gives.
            return math.inf
        return float(torch.cat(values).double().mean().nan_to_num(math.inf))

    best = min(constants, key=risk) if len(constants) > 1 else constants[0]
    if not isinstance(likelihood, Classification) and 1 < best.numel() <= _COLUMNS_SEARCHED:
        for column in torch.eye(best.numel(), device=best.device).bool():
            trials = (other.where(column.view_as(best), best) for other in constants)
            best = min([best, *trials], key=risk)
    return min(risk(best, targets), loss.limits(likelihood, outputs)[1])


def _class_answers(
    likelihood: Classification, outputs: Tensor, targets: Tensor, is_shipped: bool
) -> list[Tensor]:
    """Each label's frequencies, which are best for the shipped losses, and then each class."""
    labels, known = likelihood.known(targets)
    counts = torch.zeros_like(likelihood.logits(outputs)[0])
    weights = torch.ones_like(labels) if known is None else known
    if likelihood.ignore_label is not None:  # An example's labels share its weight.
        own = sum_per_example((targets != likelihood.ignore_label).double()).clamp_min(1)
        weights = weights / own.view(-1, *(1,) * (labels.ndim - 1))
    counts.scatter_add_(-1, labels.movedim(0, -1), weights.movedim(0, -1).to(counts))
    classes = range(0 if is_shipped else min(counts.shape[-1], _QUANTILES))
    sure = [counts * 0 + (torch.arange(counts.shape[-1]) == c).to(counts) for c in classes]
    logits = [(shares + 1e-30).log() for shares in (counts, *sure)]
    if counts.numel() != outputs[0].numel():  # One logit stands for two classes.
        logits = [pair[..., 1] - pair[..., 0] for pair in logits]
    elif (axis := getattr(likelihood, "class_axis", -1)) != -1:
        logits = [constant[None].movedim(-1, axis) for constant in logits]
    return [constant.reshape(outputs.shape[1:]) for constant in logits]


def _number_answers(outputs: Tensor, targets: Tensor) -> list[Tensor]:
    ordered = targets.sort(0).values
    quantiles = ordered[:: max(1, len(ordered) // _QUANTILES)]
    means = [targets.mean(0), *quantiles, *(quantiles[1:] + quantiles[:-1]) / 2]
    means += [*targets[:_EXAMPLES_TRIED]]
    if targets[0].numel() == outputs[0].numel():
        return [mean.reshape(outputs.shape[1:]) for mean in means]
    noise = outputs[0].chunk(2, -1)[1]
    return [torch.cat([mean.reshape(noise.shape), noise], -1) for mean in means]
