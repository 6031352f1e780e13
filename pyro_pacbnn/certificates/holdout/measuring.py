"""From a predictor and the counted rows to the thresholds, the claims and the mean loss."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch

from pyro_pacbnn._processes import Team
from pyro_pacbnn._random import generator
from pyro_pacbnn.certificates import assumptions
from pyro_pacbnn.certificates.claims.cost import Cost
from pyro_pacbnn.certificates.claims.groups import require_distinct_titles
from pyro_pacbnn.certificates.claims.kinds import AnsweredError
from pyro_pacbnn.certificates.claims.own import Claim
from pyro_pacbnn.certificates.claims.rates import ClaimSpec, Rate, Scope
from pyro_pacbnn.certificates.claims.thresholds import ScoredRows
from pyro_pacbnn.certificates.holdout.hopeless_rows import cautions_on_rows
from pyro_pacbnn.certificates.holdout.mean_loss import MeanLoss
from pyro_pacbnn.certificates.holdout.outcomes import scored_rows
from pyro_pacbnn.certificates.losses import ClippedSquaredError, Loss, RelativeTolerance, Tolerance
from pyro_pacbnn.certificates.losses.choosing import as_loss, certified_name
from pyro_pacbnn.certificates.proof import Terms
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.base import Predictor, platform_of
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.stats.scalars import positive

_PROJECTIONS = 4


@dataclass(frozen=True)
class Measurement:
    """A predictor on the counted rows, before any threshold is chosen.

    Attributes:
        terms: Those of its certificate.
        rows: The scores and the targets.
        rates: The bounds that the claims ask for.
        start: The rule from which the search of thresholds starts.
        loss: Its loss on those rows.
    """

    terms: Terms
    rows: ScoredRows
    rates: list[Rate]
    start: Rule
    loss: MeanLoss

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        split: Split,
        request: Request,
        team: Team,
        rounding: AbstractContextManager[object] | None = None,
    ) -> "Measurement":
        """`request` must be settled, so that it names its loss."""
        assert request.loss is not None
        loss = as_loss(request.loss, predictor.likelihood)
        split.require_unseen(predictor.seen)
        rows = scored_rows(predictor, split, team, rounding)

        has_classes = predictor.likelihood.task == "classification"
        class_count = rows.scores.outputs.shape[-1] if has_classes else 0
        classes = request.classes or predictor.classes
        if classes and not len(classes) == len(set(classes)) == class_count:
            raise CertificateError(
                f"classes must give a name of its own to each of {class_count} classes"
            )
        several_targets = rows.y[0].numel() > 1
        if request.claims and several_targets:
            raise CertificateError("claims need one label or one target for each example")

        start = starting_rule(loss, class_count, request.claims)
        has_wrong = has_classes or start.tolerance is not None
        scope = Scope(classes or tuple(range(class_count)), has_wrong, split)
        start = _for_the_claims(start, request, scope)
        mean_loss = MeanLoss(loss, predictor, rows, split.counted, classes)
        positive("the width of the loss's range", mean_loss.limits[1] - mean_loss.limits[0])
        terms = Terms(
            loss=certified_name(loss),
            loss_settings=loss.settings(),
            loss_range=mean_loss.limits,
            several_targets=several_targets,
            trivial_risk=mean_loss.of_the_best_constant(),
            n=len(rows.y),
            by_subject=split.subjects is not None,
            delta=request.delta,
            choices=request.choices,
            seed=request.seed,
            model_digest=predictor.digest,
            data_digest=split.digest,
            platform=platform_of(predictor.device, predictor.dtype) + team.description,
            assumptions=_assumptions(predictor, split, request, loss, mean_loss.limits),
            cautions=(*predictor.cautions, *cautions_on_rows(predictor, rows, start, request)),
            note=assumptions.note_on_labels(predictor.likelihood, several_targets),
            classes=tuple(c if isinstance(c, int | float) else str(c) for c in classes),
            columns=predictor.columns,
            format=request.format,
        )
        return cls(terms, rows, _rates(request, scope), start, mean_loss)

    def projections(self) -> tuple[float, ...]:
        """A few random sums of the outputs, which tell two models with equal counts apart."""
        outputs = self.rows.scores.outputs
        values = (outputs.exp() if self.start.offsets else outputs).flatten()
        if self.rows.scores.choice is not None:
            values = torch.cat([values, self.rows.scores.choice])
        uniform = torch.rand(_PROJECTIONS, len(values), generator=generator(0, "projections"))
        scale = values.square().sum().sqrt().clamp_min(1e-300)
        return (float(scale), *((2 * uniform.double() - 1) @ values).tolist())


def starting_rule(loss: Loss, class_count: int, claims: Sequence[ClaimSpec] = ()) -> Rule:
    """The rule before any target moves a threshold. A regression has no classes."""
    answers = next((c for c in claims if isinstance(c, AnsweredError)), AnsweredError())
    if not class_count:
        rule = rule_of_a_quantity(loss)
    elif answers.threshold or answers.at_most:
        rule = Rule((0.0,) * class_count)
    else:
        rule = Rule.for_classes(class_count)
    return replace(rule, confidence=answers.threshold or 0.0)


def rule_of_a_quantity(loss: object) -> Rule:
    """What the loss says of a right number, and of the range of predictions."""
    if type(loss) is Tolerance:
        return Rule(tolerance=loss.tolerance)
    if type(loss) is RelativeTolerance:
        return Rule(tolerance=loss.share, is_relative=True)
    if type(loss) is ClippedSquaredError:
        return Rule(clip=(float(loss.low), float(loss.high)))
    return Rule()


def _for_the_claims(rule: Rule, request: Request, scope: Scope) -> Rule:
    """A model declines the unsure only where a claim says how many it declines.

    Up to format 5 it always did, and a recall then counted as finds what it never answered.
    """
    asks_for_answers = any(isinstance(claim, AnsweredError) for claim in request.claims)
    if rule.offsets and not asks_for_answers and request.format > 5:
        rule = replace(rule, top_probability=0.0, most_spread=1.0)
    costs = [claim.of_the_classes(scope) for claim in request.claims if isinstance(claim, Cost)]
    return replace(rule, costs=costs[0]) if costs else rule


def _rates(request: Request, scope: Scope) -> list[Rate]:
    if request.format > 5:
        require_distinct_titles(request.claims, scope)
    rates = [rate for claim in request.claims for rate in claim.rates(scope)]
    asked = {(rate.name, rate.target) for rate in rates if not rate.is_implied}
    rates = [rate for rate in rates if not (rate.is_implied and (rate.name, rate.target) in asked)]
    for name, times in Counter(rate.name for rate in rates).items():
        if times > 1:
            raise CertificateError(f"the claim {name!r} is asked for twice: keep one of them")
    return rates


def _assumptions(
    predictor: Predictor, split: Split, request: Request, loss: Loss, limits: tuple[float, float]
) -> tuple[str, ...]:
    listed = assumptions.of_the_sample(
        request.choices,
        by_subject=split.subjects is not None,
        has_first_part=len(split.first_rows) > 0,
        is_in_time_order=split.timeline is not None,
    )
    listed += predictor.assumptions
    listed += assumptions.of_the_loss(loss, predictor.likelihood, limits)
    listed.append(assumptions.FIXED_CLAIMS)
    if any(isinstance(claim, Claim) for claim in request.claims):
        listed.append(assumptions.OWN_CLAIMS)
    return tuple(listed)
