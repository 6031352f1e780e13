"""What an auditor asks of the certified rule: its mistakes, its curves, and the columns it uses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import confusion_matrix
from torch import Tensor

from pyro_pacbnn._random import generator
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.predictors.base import Predictor, Scores
from pyro_pacbnn.report._figures import Picture, picture
from pyro_pacbnn.report.plots import _audit as plots

_MOST_CLASSES_IN_A_MATRIX = 10
_MOST_CURVES = 3
_MOST_LISTED = 12
_UNKNOWN = "(unknown to it)"


@dataclass(frozen=True, eq=False)
class Audit:
    """The certified predictions of classes on some labelled rows.

    Attributes:
        names: That of each class.
        y: The index of each row's class, or -1 for one that the model does not know.
    """

    certificate: Certificate
    names: list[str]
    y: np.ndarray
    predicted: np.ndarray
    log_probabilities: np.ndarray

    @classmethod
    def of(
        cls, certificate: Certificate, rows: ScoredRows, names: Sequence[object] | None
    ) -> "Audit | None":
        """There is none without a rule that gives each example one class."""
        rule = certificate.rule
        if rule is None or not rule.offsets or certificate.several_targets:
            return None
        texts = list(map(str, names or certificate.classes or range(len(rule.offsets))))
        predicted = rule.predictions(rows.scores).numpy()
        return cls(certificate, texts, rows.y.numpy(), predicted, rows.scores.outputs.numpy())

    def matrix(self) -> list[tuple[str, list[int]]]:
        """For each true class, how often each is predicted. It is empty for too many classes."""
        if len(self.names) > _MOST_CLASSES_IN_A_MATRIX:
            return []
        labels = [*range(len(self.names)), -1]
        *known, unknown = confusion_matrix(self.y, self.predicted, labels=labels)[:, :-1].tolist()
        rows = list(zip(self.names, known, strict=True))
        return [*rows, (_UNKNOWN, unknown)] if any(unknown) else rows

    def commonest_mistakes(self) -> list[tuple[str, str, int]]:
        """The true class, the predicted one, and how often."""
        pairs = pd.DataFrame({"y": self.y, "predicted": self.predicted}).query("y != predicted")
        names = [*self.names, _UNKNOWN]
        counts = pairs.value_counts().head(_MOST_LISTED).items()
        return [(names[y], names[predicted], count) for (y, predicted), count in counts]

    def curves(self) -> Iterator[Picture]:
        bounds = {c.name: c.bound for c in self.certificate.claims if c.is_lower}
        for label in self._classes_of_interest():
            name = self.names[label]
            claimed = self._claimed_name(label)
            curve = plots.Curve(
                is_own=self.y == label,
                is_predicted=self.predicted == label,
                scores=self.log_probabilities[:, label],
                least_recall=bounds.get(f"recall:{claimed}"),
                least_precision=bounds.get(f"precision:{claimed}"),
            )
            reading = "The curve tries every threshold, and the dot is the certified one."
            if curve.least_recall is not None or curve.least_precision is not None:
                reading += " On new data it is proven to lie in the shaded region."
            yield picture(
                f"ROC curve for “{name}”",
                f"{reading} The dashed line is what guessing gives.",
                partial(plots.roc, curve),
            )
            yield picture(
                f"Precision against recall for “{name}”",
                f"{reading} The dashed line is the class's share, which guessing gives.",
                partial(plots.precision_recall, curve),
            )

    def _claimed_name(self, label: int) -> object:
        return self.certificate.classes[label] if self.certificate.classes else label

    def _classes_of_interest(self) -> list[int]:
        """Those that a claim is about, or else the rarer of two, or the one most often missed."""
        counts = np.bincount(self.y[self.y >= 0], minlength=len(self.names))
        rarest = [int(i) for i in np.argsort(counts, kind="stable") if 0 < counts[i] < len(self.y)]
        about = {c.name if c.group is None else c.group.rate for c in self.certificate.claims}
        kinds = ("recall", "precision", "f1", "auc")
        claimed = [i for i in rarest if any(f"{k}:{self._claimed_name(i)}" in about for k in kinds)]
        if len(self.names) > 2:
            rarest.sort(key=lambda label: (self.predicted[self.y == label] == label).mean())
        return claimed[:_MOST_CURVES] or rarest[:1]


def column_importances(
    predictor: Predictor, x: Tensor, y: Tensor, columns: Mapping[str, slice], seed: int
) -> pd.Series:
    """By what share the squared error grows when one column is shuffled among the rows.

    For classes it is that of the probabilities, the Brier score. All the inputs that a column is
    encoded as move together, which scikit-learn's `permutation_importance` cannot do.
    """
    order = torch.randperm(len(x), generator=generator(seed, "shuffled column"))

    def squared_error(scores: Scores) -> float:
        if predictor.likelihood.task == "regression":
            return float((scores.outputs.flatten() - y.flatten()).square().mean())
        is_true = torch.arange(scores.outputs.shape[1]) == y[:, None]
        return float((scores.outputs.exp() - is_true.double()).square().sum(1).mean())

    def with_shuffled(inputs: slice) -> float:
        shuffled = x.clone()
        shuffled[:, inputs] = x[order, inputs]
        return squared_error(predictor(shuffled))

    plain = max(squared_error(predictor(x)), 1e-12)
    return pd.Series({name: with_shuffled(at) / plain - 1 for name, at in columns.items()})


def of_the_columns(importances: pd.Series | None) -> Iterator[Picture]:
    if importances is None:
        return
    largest = importances.nlargest(_MOST_LISTED)
    yield picture(
        "The columns that matter most",
        "How much the model's squared error grows when one column is shuffled among the rows. "
        "It shows what the model relies on, and no cause. Columns that repeat each other share "
        "their part.",
        partial(plots.importances, largest),
        max(2.0, 0.9 + 0.22 * len(largest)),
    )
