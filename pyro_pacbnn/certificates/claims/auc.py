"""The area under the ROC curve: how well a class's probability ranks its examples first."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn.certificates.claims.plain import PlainClaim
from pyro_pacbnn.certificates.claims.rates import DECLINED_TOO, Decided, Rate, Scope


@dataclass(frozen=True)
class AUC(PlainClaim):
    """A lower bound on the chance that an example of the class outranks one of another class.

    The rank is by the class's probability, and a tie counts as half. With k the number of examples
    on the smaller side, the bound is 1 - kl^-1(1 - measured, log(1/alpha) / k).

    Attributes:
        label: The class. None gives a claim for each.
    """

    label: Any = None

    def rates(self, scope: Scope) -> list[Rate]:
        def rate(label: int) -> Rate:
            name = scope.classes[label]
            return Rate(
                name=f"auc:{name}",
                words=(
                    f"Its area under the ROC curve for class {name!r} is at least",
                    DECLINED_TOO,
                ),
                failed=partial(_misranked, label),
                is_lower=True,
                measure="auc",
                reads="scores",
                label=label,
                baseline=lambda _: 0.5,
            )

        return [rate(label) for label in scope.labels(self.label, "AUC")]


def _misranked(label: int, rows: Decided) -> Tensor:
    """For each row, the share of the other side that is on the wrong side of it.

    The mean over either side, and so over all the rows, is one minus the AUC.
    """
    scores = rows.outputs[:, label].exp()
    is_own = rows.y == label
    shares = torch.empty_like(scores)
    shares[is_own] = 1 - _share_below(scores[is_own], scores[~is_own])
    shares[~is_own] = _share_below(scores[~is_own], scores[is_own])
    return shares


def _share_below(scores: Tensor, others: Tensor) -> Tensor:
    others = others.sort().values
    twice = torch.searchsorted(others, scores) + torch.searchsorted(others, scores, right=True)
    return twice.to(scores) / max(1, 2 * len(others))
