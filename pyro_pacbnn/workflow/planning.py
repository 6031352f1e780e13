"""`rows_needed`: how many labelled rows a target takes, before any training."""

import math
from bisect import bisect_left
from dataclasses import dataclass

import torch

from pyro_pacbnn._checks import require_count, require_probability
from pyro_pacbnn.certificates.claims import F1, AnsweredError, Coverage, Precision, Recall
from pyro_pacbnn.certificates.claims.grids import CONFIDENCES, offset_grid, price
from pyro_pacbnn.certificates.claims.rates import ClaimSpec, Rate, Scope
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.stats.binomial import examples_for_power
from pyro_pacbnn.wording import quantity
from pyro_pacbnn.workflow.claims import RARE_SHARE
from pyro_pacbnn.workflow.defaults import first_share

_CLOSEST = 2e-3  # Nearer to the target than this share of its failures, it takes millions of them.
_ABOUT: dict[type, str] = {
    Recall: "examples of the class",
    Precision: "predictions of the class",
    F1: "examples that are of the class or are predicted as it",
    AnsweredError: "answered examples",
    Coverage: "examples",
}


@dataclass(frozen=True)
class RowsNeeded:
    """What a target takes. Under a certificate about subjects, read "subjects" for "rows".

    Attributes:
        examples: The counted rows that the claim is about, such as those of its class.
        counted: All the counted rows, which is what a model that is already fitted needs.
        total: Those together with the rows that an estimator or the command trains on by default.
        statement: The same in words.
    """

    examples: int
    counted: int | None
    total: int | None
    statement: str

    def __str__(self) -> str:
        return self.statement


def rows_needed(
    claim: ClaimSpec,
    expected: float,
    *,
    share: float | None = None,
    power: float = 0.8,
    delta: float = 0.05,
    other_claims: int | None = None,
    choices: int = 1,
) -> RowsNeeded:
    """How many labelled rows it takes to prove a target, if the model is as good as you expect.

    Args:
        claim: A `Recall`, `Precision`, `F1`, `AnsweredError` or `Coverage`, with its target.
        expected: The true value at the threshold that you would deploy, which must be better than
            the target. The closer the two are, the more rows it takes.
        share: The share of all rows that the claim is about: for a recall that of the class, for a
            precision that of its predictions, and with `by` that of the smallest group among those.
            Without it, `counted` and `total` are known only for a coverage of all rows.
        power: The chance that the target is then met.
        delta: As in `certify`.
        other_claims: How many other bounds the certificate will have, beside that on its loss. By
            default there are none, but for the precision that a class under 10% gets by itself.
        choices: As in `certify`.
    """
    for name, value in {"power": power, "delta": delta}.items():
        require_probability(name, value)
    require_count("choices", choices)
    if other_claims is None:
        other_claims = int(type(claim) is Recall and share is not None and share < RARE_SHARE)
    require_count("other_claims + 1", other_claims + 1)
    if share is not None and not 0 < share <= 1:
        raise UsageError(f"share must be above 0 and at most 1, not {share}")
    rate, *further = _rates(claim)
    failures = rate.failure(expected) if 0 <= expected <= 1 else math.nan
    if not failures < rate.allowed_rate * (1 - _CLOSEST):
        raise UsageError(
            f"expected must lie from 0 to 1 and be clearly better than the target of "
            f"{rate.target}, and is {expected}. No number of rows proves what is not true"
        )
    bounds = 2 + len(further) + other_claims
    level = delta / (choices * bounds * _price(rate))
    examples = examples_for_power(rate.allowed_rate, failures, level, power)

    statement = (
        f"If the true value is {quantity(expected)}, then {examples:,} {_ABOUT[type(claim)]} prove "
        f"the target of {quantity(rate.target or 0)} in {quantity(100 * power)}% of samples."
    )
    if share is None and (type(claim) is not Coverage or claim.grouping is not None):
        unknown = "Give their share of all rows to learn how many rows that is."
        return RowsNeeded(examples, None, None, f"{statement} {unknown}")
    counted = math.ceil(examples / (share or 1))
    total = bisect_left(range(100 * counted), counted, key=lambda n: n - round(n * first_share(n)))
    statement += (
        f" That is about {counted:,} rows for a model that is already fitted, or {total:,} with "
        "the rows that train one."
    )
    return RowsNeeded(examples, counted, total, statement)


def _rates(claim: ClaimSpec) -> list[Rate]:
    """Those of one class and one group, the first of which has the target."""
    rates: list[Rate] = []
    if type(claim) in _ABOUT:
        label = getattr(claim, "label", None)
        none = torch.zeros(1)
        scope = Scope([label], True, Split.undivided(as_examples((none, none))))
        rates = getattr(claim, "overall_rates", claim.rates)(scope)
    if not rates or rates[0].target is None:
        raise UsageError(
            "rows_needed takes a claim with a target, such as claims.Recall(1, at_least=0.9): a "
            "Recall, Precision, F1, AnsweredError or Coverage"
        )
    return rates


def _price(rate: Rate) -> int:
    """That of its threshold, if that has to move."""
    if rate.is_monotone:
        return 1
    rules = CONFIDENCES if rate.reads == "answer" else offset_grid([rate], [0], 2, is_free=False)
    return price(len(rules), is_unmoved=False)
