"""What an ensemble's certificate is to say, fixed before any of the bound's examples is read."""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch

from pyro_pacbnn.certificates.claims.kinds import AnsweredError
from pyro_pacbnn.certificates.claims.rates import Asked, Scope
from pyro_pacbnn.certificates.evidence import Request, Terms
from pyro_pacbnn.certificates.losses import Tolerance
from pyro_pacbnn.certificates.losses.classification import class_count
from pyro_pacbnn.certificates.pac_bayes.risks import Risks
from pyro_pacbnn.certificates.rows import Rows
from pyro_pacbnn.data.bundles import as_rows, parts_of
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.forward.calling import form_of
from pyro_pacbnn.predictors.familiarity import FEWEST_ROWS, MOST_ROWS, Familiarity
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.uncertainty.classification import default_threshold


def as_claims(claims: Any) -> tuple[Asked, ...]:
    listed = (*claims,) if isinstance(claims, list | tuple) else (claims,) * (claims is not None)
    for claim in listed:
        if not isinstance(claim, Asked):
            raise CertificateError(
                f"claims must be objects from `claims`, such as claims.Recall(1), not {claim!r}"
            )
    return listed


def as_classes(classes: Any) -> tuple[Any, ...]:
    order = "classes must list the names of the outputs 0, 1, 2, ... in that order"
    if isinstance(classes, Mapping | Set | str):
        raise CertificateError(f"{order}, and not be a {type(classes).__name__}")
    listed = () if classes is None else classes
    names = tuple(name.item() if hasattr(name, "item") else name for name in listed)
    if not all(isinstance(name, str | int | float) for name in names):
        raise CertificateError(f"{order}, as texts or numbers")
    if {*names} == {*range(len(names))} and names != (*range(len(names)),):
        raise CertificateError(f"{order}: {[*names]} would swap the labels. Sort it")
    return names


def default_tolerance(rows: Rows) -> Tolerance:
    """Half the spread of the targets, to two digits."""
    spread = rows.reference.take(slice(MOST_ROWS))[1].double().std(0, correction=0).max()
    return Tolerance(float(f"{spread / 2:.2g}") or 1.0)


def build_request(
    risks: Risks, rows: Rows, terms: Terms, claims: Sequence[Asked], members: int
) -> Request:
    count = 0
    if risks.likelihood.task == "classification":
        count = class_count(risks.likelihood, risks.predictions)
    if terms.classes and not len(terms.classes) == len({*terms.classes}) == count:
        raise CertificateError(f"classes must give a name of its own to each of {count} classes")
    if claims and risks.several_targets:
        raise CertificateError("claims need one label or one target for each example")
    observer = risks.bnn.observer
    if observer is not None and not observer.argument and not risks.loss.reads_predictions:
        raise CertificateError(
            "an ensemble averages this likelihood's predictions, and your loss reads the network's "
            'outputs: use a loss from `losses`, or predictor="draw"'
        )
    tolerance = risks.loss.tolerance if type(risks.loss) is Tolerance else None
    scope = Scope(
        classes=terms.classes or (*range(count),),
        has_wrong=bool(count or tolerance),
        rows=len(rows.examples),
        counted=rows.counted_rows,
        reference=rows.reference_rows,
        data=rows.data,
        columns=rows.frame,
    )
    rates = [rate for claim in claims for rate in claim.rates(scope)]
    if twice := [name for name, times in Counter(r.name for r in rates).items() if times > 1]:
        raise CertificateError(f"the claim {twice[0]!r} is asked for twice: keep one of them")
    answers = next((c for c in claims if isinstance(c, AnsweredError)), AnsweredError())
    # Just off the round number, which a tie between two classes would hit.
    is_own = answers.threshold or answers.at_most or not count
    top = 0.0 if is_own else default_threshold(count) + 1e-4
    rule = Rule((0.0,) * count, answers.threshold or 0.0, top, tolerance=tolerance)
    familiarity = fit_familiarity(rows, bool(count) and not risks.several_targets)
    return Request(members, terms.delta, terms.choices, rates, rule, familiarity)


def fit_familiarity(rows: Rows, has_one_label: bool) -> Familiarity | None:
    """Tokens, other codes and inputs of several lengths have no distance."""
    if len(rows.reference_rows) < FEWEST_ROWS:
        return None
    first = rows.reference.take(slice(1))[0]
    count = max(FEWEST_ROWS, min(MOST_ROWS, 2**25 // max(1, as_rows(first).numel())))
    if not all(part.is_floating_point() for part in parts_of(first)):
        return None
    if rows.examples.has_own_collate and any(
        form_of(x) != form_of(first) for x, _ in rows.reference.batches(1)
    ):
        return None
    x, y = rows.reference.take(slice(count))
    return Familiarity.fitted(as_rows(x), y.flatten() if has_one_label else torch.zeros(len(x)))
