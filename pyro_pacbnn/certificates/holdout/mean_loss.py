"""The loss of the deployed function on the counted rows, and that of the best constant answer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.labels import Numbers
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.certificates.losses import Loss, ZeroOne
from pyro_pacbnn.certificates.losses.base import is_shipped, require_one_by_one, within_limits
from pyro_pacbnn.certificates.losses.classification import label_mean
from pyro_pacbnn.certificates.losses.constant import best_constant_risk
from pyro_pacbnn.data.examples import Examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.base import Predictor
from pyro_pacbnn.predictors.foreign import NEAR_TIE, certain_of
from pyro_pacbnn.predictors.rule import Rule

_ROWS_TRIED = 256


class MeanLoss:
    """One loss on one predictor's scores.

    Attributes:
        limits: The least and the greatest loss.
    """

    def __init__(
        self,
        loss: Loss,
        predictor: Predictor,
        rows: ScoredRows,
        examples: Examples,
        classes: tuple[Any, ...],
    ) -> None:
        self.rows = rows
        self.likelihood = predictor.likelihood
        self.limits = loss.limits(self.likelihood, rows.scores.outputs)
        self.loss = loss
        if not loss.reads_predictions:
            self.loss = _OnOwnOutputs(loss, predictor, rows, examples, classes)
        if not is_shipped(loss):
            tried = slice(None, None, 1 + len(rows.y) // _ROWS_TRIED)
            outputs = rows.scores.outputs[tried]
            require_one_by_one(self.loss, self.likelihood, outputs, rows.y[tried], self.limits)

    @property
    def can_follow_the_rule(self) -> bool:
        """A shipped loss other than the 0-1 loss reads values that no threshold moves."""
        is_own = not is_shipped(self.loss) and self.likelihood.task == "classification"
        return is_own or type(self.loss) is ZeroOne

    def of_each_row(self, rule: Rule | None) -> Tensor:
        """That of the rule's predictions, or without one of the probabilities or the numbers."""
        scores = self.rows.scores
        if rule is None:
            return self._values(scores.outputs)
        predictions = rule.predictions(scores)
        if type(self.loss) is ZeroOne:
            wrong = (predictions != self.rows.y).double()
            return label_mean(self.likelihood, wrong, self.rows.y)
        likeliest = scores.outputs.argmax(-1)
        classes = len(rule.offsets)
        # A model may break a tie in its own way, which the loss must then see.
        is_other = (predictions != likeliest)[..., None]
        is_predicted = torch.arange(classes) == predictions[..., None]
        untied = scores.outputs + NEAR_TIE * (is_other & is_predicted)
        if not rule.is_moved and torch.equal(predictions, untied.argmax(-1)):
            return self._values(untied)
        of_likeliest = self._values(certain_of(likeliest, classes))
        if not torch.allclose(self._values(scores.outputs), of_likeliest):
            raise CertificateError(
                f"the loss {self.loss.name!r} reads probabilities, and this model does not simply "
                "predict the likeliest class: a target or the model itself has moved a threshold. "
                "Write the loss in terms of outputs.argmax(-1), which then gives the prediction, "
                "or ask for it without that target"
            )
        return self._values(certain_of(predictions, classes))

    def of_the_best_constant(self) -> float:
        outputs = self.rows.scores.outputs[:: 1 + len(self.rows.y) // _ROWS_TRIED]
        return best_constant_risk(self.loss, self.likelihood, outputs, outputs, self.rows.y)

    def _values(self, outputs: Tensor) -> Tensor:
        values = self.loss(self.likelihood, outputs, self.rows.y).double()
        return within_limits(self.loss.name, values, len(outputs), *self.limits)


class _OnOwnOutputs(Loss):
    """A loss of the user's, which was written for what their model gives, as a loss on scores."""

    def __init__(
        self,
        loss: Loss,
        predictor: Predictor,
        rows: ScoredRows,
        examples: Examples,
        classes: tuple[Any, ...],
    ) -> None:
        self.name = loss.name
        self.loss = loss
        self.has_names = any(isinstance(label, str) for label in classes)
        if predictor.classes:
            _require_plain_indices(predictor.classes, rows.y)
        self.convert: Callable[[Tensor], Tensor]
        self.convert, own = predictor.own_outputs(examples)
        if own is not None:
            self._require_same_meaning(predictor, own, rows.y)

    def __call__(self, likelihood: Any, outputs: Tensor, targets: Tensor) -> Tensor:
        if likelihood.task == "classification":
            outputs = outputs.log_softmax(-1)
        return self._apply(likelihood, self.convert(outputs), targets)

    def limits(self, likelihood: Any, outputs: Tensor) -> tuple[float, float]:
        return self.loss.limits(likelihood, outputs)

    def _apply(self, likelihood: Any, own: Tensor, targets: Tensor) -> Tensor:
        if self.has_names:
            targets = targets.as_subclass(_ClassIndices)
            own = own.as_subclass(_ClassIndices)
        return self.loss(likelihood, own, targets).as_subclass(Tensor).double()

    def _require_same_meaning(self, predictor: Predictor, own: Tensor, y: Tensor) -> None:
        """It was written for one network's outputs, and will get an average."""
        network: Any = predictor.network
        reader = network.reader
        scored = reader.log_probs(own) if reader.task == "classification" else reader.mean(own)
        try:
            before = self._apply(reader, own, y)
            is_same = torch.allclose(before, self(reader, scored, y), atol=1e-5)
        except (IndexError, RuntimeError):
            is_same = False
        if not is_same:
            raise CertificateError(
                "an ensemble gives log-probabilities or a mean, on which your loss differs from "
                "its value on the network's own outputs. Write it in terms of "
                "outputs.softmax(-1), or of the mean"
            )


class _ClassIndices(Numbers):
    refusal = (
        "your loss compares classes with {!r}, but it gets each as its index: 0 for the first "
        "column of the outputs, 1 for the second, and so on"
    )


def _require_plain_indices(classes: tuple[Any, ...], y: Tensor) -> None:
    if (y < 0).any():
        raise CertificateError(
            "some targets are of a class that the model does not know, and your loss has no value "
            "for those. Use a loss from `losses`, which counts them as the worst case"
        )
    are_numbers = not any(isinstance(label, str) for label in classes)
    if are_numbers and classes != tuple(range(len(classes))):
        raise CertificateError(
            "your loss gets each target as the index of its class, which could be taken for the "
            f"model's labels {list(classes[:5])}. Give the classes the labels 0, 1, 2, ... or texts"
        )
