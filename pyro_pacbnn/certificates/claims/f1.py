"""The F1 score of a class, which is a function of one rate."""

from dataclasses import dataclass
from typing import Any

from pyro_pacbnn.certificates.claims.plain import PlainClaim
from pyro_pacbnn.certificates.claims.rates import DECLINED_TOO, Decided, Rate, Scope


@dataclass(frozen=True)
class F1(PlainClaim):
    """A lower bound on the harmonic mean of a class's precision and recall.

    Among the examples that are of the class or are predicted as it, let j be the share that is
    right. Then F1 = 2 j / (1 + j), and j gets the exact binomial bound.

    Attributes:
        label: The class. None gives a claim for each.
        at_least: Move the class's threshold until this is proven.
    """

    label: Any = None
    at_least: float | None = None

    def rates(self, scope: Scope) -> list[Rate]:
        def rate(label: int) -> Rate:
            def always_predicted(rows: Decided) -> float:
                share = rows.share_of(label)
                return 2 * share / (1 + share)

            name = scope.classes[label]
            return Rate(
                name=f"f1:{name}",
                words=(f"Its F1 score for class {name!r} is at least", DECLINED_TOO),
                among=lambda rows: (rows.y == label) | (rows.prediction == label),
                is_lower=True,
                measure="f1",
                target=self.at_least,
                label=label,
                baseline=always_predicted,
            )

        return [rate(label) for label in scope.labels(self.label, "F1")]
