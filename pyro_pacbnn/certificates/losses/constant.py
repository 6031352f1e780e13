"""What learning nothing achieves: the risk of the best answer that ignores the inputs."""

import math

import torch
from torch import Tensor

from pyro_pacbnn.certificates.losses.base import Loss, is_shipped
from pyro_pacbnn.model.likelihoods import Classification, Likelihood
from pyro_pacbnn.model.likelihoods.base import sum_per_example

_SEARCHED_ROWS = 4096
_QUANTILES = 64
_CLASSES_TRIED = 64
_EXAMPLES_TRIED = 16
_COLUMNS_SEARCHED = 16  # Up to this many targets get an answer each.
_VALUES_AT_ONCE = 2**20


def best_constant_risk(
    loss: Loss, likelihood: Likelihood, outputs: Tensor, predictions: Tensor, targets: Tensor
) -> float:
    """The least mean loss that a search among constant answers finds. It enters no proof.

    Args:
        loss: The certified loss.
        likelihood: Reads the outputs.
        outputs: A few of the network's own, in float64.
        predictions: What the likelihood makes of those.
        targets: Those of all the counted examples.
    """
    is_own = not is_shipped(loss)
    searched = targets[:: math.ceil(len(targets) / _SEARCHED_ROWS)]  # Repeats lie side by side.
    if isinstance(likelihood, Classification):
        constants = _class_answers(likelihood, predictions, targets, is_own)
    else:
        constants = _number_answers(predictions, searched)
    if is_own:  # Such a loss may read the outputs in a way of its own.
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
        # Each target in turn gets its best answer, while the others keep theirs.
        for column in torch.eye(best.numel(), device=best.device).bool():
            trials = (other.where(column.view_as(best), best) for other in constants)
            best = min([best, *trials], key=risk)
    return min(risk(best, targets), loss.limits(likelihood, outputs)[1])


def _class_answers(
    likelihood: Classification, outputs: Tensor, targets: Tensor, tries_each_class: bool
) -> list[Tensor]:
    """Each label's frequencies, which are best for the shipped losses, and then each class."""
    counts = _class_counts(likelihood, outputs, targets)
    answers = [counts]
    if tries_each_class:
        identity = torch.eye(min(counts.shape[-1], _CLASSES_TRIED), counts.shape[-1]).to(counts)
        answers += [certain.expand_as(counts) for certain in identity]
    logits = [(shares + 1e-30).log() for shares in answers]
    axis = getattr(likelihood, "class_axis", -1)
    if counts.numel() != outputs[0].numel():  # One logit stands for two classes.
        logits = [pair[..., 1] - pair[..., 0] for pair in logits]
    elif axis != -1:
        logits = [constant[None].movedim(-1, axis) for constant in logits]
    return [constant.reshape(outputs.shape[1:]) for constant in logits]


def _class_counts(likelihood: Classification, outputs: Tensor, targets: Tensor) -> Tensor:
    """How often each class occurs at each of an example's labels."""
    labels, known = likelihood.known(targets)
    counts = torch.zeros_like(likelihood.logits(outputs)[0])
    weights = torch.ones_like(labels) if known is None else known
    if likelihood.ignore_label is not None:  # An example's labels share its weight.
        own = sum_per_example((targets != likelihood.ignore_label).double()).clamp_min(1)
        weights = weights / own.view(-1, *(1,) * (labels.ndim - 1))
    return counts.scatter_add_(-1, labels.movedim(0, -1), weights.movedim(0, -1).to(counts))


def _number_answers(outputs: Tensor, targets: Tensor) -> list[Tensor]:
    """The targets' mean, their quantiles, the points between those, and a few of the targets."""
    ordered = targets.sort(0).values
    quantiles = ordered[:: max(1, len(ordered) // _QUANTILES)]
    midpoints = (quantiles[1:] + quantiles[:-1]) / 2
    means = [targets.mean(0), *quantiles, *midpoints, *targets[:_EXAMPLES_TRIED]]
    if targets[0].numel() == outputs[0].numel():
        return [mean.reshape(outputs.shape[1:]) for mean in means]
    noise = outputs[0].chunk(2, -1)[1]  # The network gives a noise beside each mean.
    return [torch.cat([mean.reshape(noise.shape), noise], -1) for mean in means]
