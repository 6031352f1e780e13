"""Likelihoods over class labels."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyro_pacbnn._checks import require_non_negative
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.model.distributions import elementwise
from pyro_pacbnn.model.likelihoods.base import (
    Likelihood,
    as_value_of,
    batch_shape_in_words,
    by_example,
    shaped,
    sum_per_example,
    without_single_column,
)

_USUAL_FOR_PADDING = (-100, -1, 255)


class Classification(Likelihood):
    """A likelihood over class labels. An example may have several labels."""

    task = "classification"
    unknown_label: int | None = None
    ignore_label: int | None = None
    class_weights: tuple[float, ...] | None = None

    def __init__(self, *, class_weights: Sequence[float] | None = None) -> None:
        super().__init__()
        if class_weights is not None:
            if isinstance(class_weights, str | dict):
                raise TypeError("class_weights must list a number for each class, in their order")
            self.class_weights = tuple(map(float, class_weights))
            for weight in self.class_weights:
                require_non_negative("a class weight", weight)

    def settings(self) -> dict[str, Any]:
        names = ("unknown_label", "ignore_label", "class_weights")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    @property
    def skipped_labels(self) -> list[int]:
        # Those that training learns nothing from.
        return [label for label in (self.unknown_label, self.ignore_label) if label is not None]

    def logits(self, outputs: Tensor) -> Tensor:
        """Unnormalised log-probabilities, with the classes on the last axis."""
        raise NotImplementedError

    def log_probs(self, outputs: Tensor) -> Tensor:
        """Log-probabilities, with the classes on the last axis."""
        return self.logits(outputs).log_softmax(-1)

    def targets(self, outputs: Tensor, y: Tensor) -> Tensor:
        logits = self.logits(outputs)
        classes = logits.shape[-1]
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise DataError(
                f"there are {len(self.class_weights)} class weights for {classes} classes"
            )
        y = shaped(y, logits.shape[1:-1], outputs).to(outputs.device)
        labels = y.long()
        valid = (labels == y) & (labels >= 0) & (labels < classes)
        for label in self.skipped_labels:
            valid |= y == label
        if not valid.all():
            wrong = y[~valid][0].item()
            way_out = "For real targets use likelihoods.Gaussian"
            if wrong in _USUAL_FOR_PADDING:
                way_out = (
                    f"If it marks padding, give BNN likelihoods.Categorical(ignore_label={wrong:g})"
                )
            raise DataError(
                f"the label {wrong} is out of range: the network's outputs stand for the classes "
                f"0 to {classes - 1}. {way_out}"
            )
        return labels

    def known(self, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """Labels that are safe to index with, and a mask of the true ones if some may not be."""
        skipped = self.skipped_labels
        if not skipped:
            return targets, None
        mask = (targets != skipped[0]) & (targets != skipped[-1])
        return targets * mask, mask

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        labels, mask = self.known(targets)
        if self.overrides("distribution"):
            whole = by_example(self.distribution(outputs), len(outputs))
            picked = elementwise(whole).log_prob(as_value_of(whole, labels)).view(labels.shape)
        else:
            picked = self.log_probs(outputs).gather(-1, labels.unsqueeze(-1)).squeeze(-1)
        if self.class_weights is not None:
            picked = picked * picked.new_tensor(self.class_weights)[labels]
        return sum_per_example(picked if mask is None else picked * mask)

    def _observed(
        self, distribution: dist.Distribution, targets: Tensor
    ) -> tuple[dist.Distribution, Tensor]:
        labels, mask = self.known(targets)
        value = as_value_of(distribution, labels)
        if mask is not None:
            distribution = elementwise(distribution).mask(mask).to_event(mask.ndim - 1)
        return distribution, value

    def _is_reweighted(self) -> bool:
        return self.class_weights is not None or super()._is_reweighted()


class Categorical(Classification):
    """Softmax over one axis of the outputs. Labels are 0 to k - 1.

    Args:
        class_axis: The axis of the classes: 1 for a segmentation's outputs [N, k, H, W].
            Predictions have the classes last, whatever it is.
        ignore_label: A label that marks padding or a void pixel, such as -100. It counts nowhere.
            An example's loss is the mean over its other labels, and one without any is left out.
        unknown_label: A negative label that stands for a class the network has no output for.
            Training skips it, and every loss counts it as the worst case.
        class_weights: A factor for each class, on the log-likelihood of its examples in training.
            It shifts the probabilities toward the heavy classes. No certified loss is weighted.
    """

    class_axis = -1

    def __init__(
        self,
        *,
        class_axis: int = -1,
        ignore_label: int | None = None,
        unknown_label: int | None = None,
        class_weights: Sequence[float] | None = None,
    ) -> None:
        super().__init__(class_weights=class_weights)
        if unknown_label is not None and not (isinstance(unknown_label, int) and unknown_label < 0):
            raise ValueError(f"unknown_label must be a negative integer, not {unknown_label!r}")
        if not isinstance(class_axis, Integral) or class_axis == 0:
            raise ValueError(f"class_axis must be an axis after the examples', not {class_axis!r}")
        if ignore_label is not None and (
            not isinstance(ignore_label, Integral) or ignore_label == unknown_label
        ):
            raise ValueError(f"ignore_label must be an integer of its own, not {ignore_label!r}")
        self.unknown_label = unknown_label
        self.ignore_label = ignore_label
        self.class_axis = int(class_axis)

    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        if self.class_axis != -1:
            settings["class_axis"] = self.class_axis
        return settings

    def targets(self, outputs: Tensor, y: Tensor) -> Tensor:
        # The axes that could hold the classes, since without one the outputs have the shape of y.
        axes = [
            axis
            for axis in range(1, outputs.ndim)
            if outputs.shape[1:axis] + outputs.shape[axis + 1 :] == y.shape[1:]
        ]
        if outputs.ndim > 2 and axes and self.class_axis % outputs.ndim not in axes:
            raise DataError(
                f"targets of shape {list(y.shape)} do not fit outputs of shape "
                f"{batch_shape_in_words(outputs.shape[1:])} with the classes on axis "
                f"{self.class_axis}. Give BNN likelihoods.Categorical(class_axis={axes[0]})"
            )
        return super().targets(outputs, y)

    def logits(self, outputs: Tensor) -> Tensor:
        if self.class_axis != -1:
            if abs(self.class_axis) >= outputs.ndim:
                raise DataError(f"outputs of shape {list(outputs.shape)} have no such class_axis")
            outputs = outputs.movedim(self.class_axis, -1)
        if outputs.ndim < 2 or outputs.shape[-1] < 2:
            raise DataError(
                f"a categorical likelihood needs an output per class, but the network's outputs "
                f"have shape {list(outputs.shape)}. With one output use likelihoods.Bernoulli() "
                "or likelihoods.Gaussian()"
            )
        return outputs

    def distribution(self, outputs: Tensor) -> dist.Distribution:
        return dist.Categorical(logits=self.log_probs(outputs)).to_event(outputs.ndim - 2)


class Bernoulli(Classification):
    """Each output is the logit of a label of its own, 0 or 1.

    Args:
        class_weights: Those of the labels 0 and 1, as for `Categorical`.
    """

    def logits(self, outputs: Tensor) -> Tensor:
        logit = without_single_column(outputs)
        return torch.stack([torch.zeros_like(logit), logit], -1)

    def distribution(self, outputs: Tensor) -> dist.Distribution:
        zero, one = self.logits(outputs).unbind(-1)
        return dist.Bernoulli(logits=one - zero).to_event(one.ndim - 1)


def for_log_probs(likelihood: Likelihood) -> Categorical:
    """A likelihood that reads the same labels, from log-probabilities with the classes last."""
    return Categorical(
        unknown_label=getattr(likelihood, "unknown_label", None),
        ignore_label=getattr(likelihood, "ignore_label", None),
    )


def is_labelled(likelihood: Likelihood | None, y: Tensor) -> Tensor:
    """Which examples have a target that is not ignored."""
    ignored = getattr(likelihood, "ignore_label", None)
    if ignored is None:
        return torch.ones(len(y), dtype=torch.bool, device=y.device)
    return (y != ignored).reshape(len(y), -1).any(1)
