"""`verify`: recompute a certificate from the model, and from the data where it is at hand."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import seeded
from pyro_pacbnn.certificates import certification
from pyro_pacbnn.certificates.assumptions import of_certificate
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.kinds import STORABLE
from pyro_pacbnn.certificates.claims.rates import Asked
from pyro_pacbnn.certificates.evidence import Effort, Evidence, Request
from pyro_pacbnn.certificates.held_out import as_fixed_model
from pyro_pacbnn.certificates.losses.base import SHIPPED, Loss
from pyro_pacbnn.certificates.losses.choosing import as_loss, is_a_count, named
from pyro_pacbnn.certificates.losses.classification import SmoothedNLL, class_count
from pyro_pacbnn.certificates.pac_bayes import audit
from pyro_pacbnn.certificates.pac_bayes.risks import Risks, measuring
from pyro_pacbnn.certificates.predictors import PREDICTORS
from pyro_pacbnn.certificates.predictors.base import require_close, same_kl
from pyro_pacbnn.certificates.request import as_claims, build_request
from pyro_pacbnn.certificates.rows import divide_rows
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.paper import logistic_certificate
from pyro_pacbnn.paper.linear_head import linear_head
from pyro_pacbnn.paper.logistic_certificate import LogisticCertificate
from pyro_pacbnn.sampling.rounding import ANY_PLATFORM, CoarseRounding
from pyro_pacbnn.stats.monte_carlo import kl_upper

# How often a true certificate may fail the check when its draws cannot be repeated exactly.
_FALSE_ALARM = 1e-6
_ROUNDING_ATTEMPTS = 8
# A risk that rounding moves by more than this share of its range is another risk.
_MOST_ROUNDING = 0.005
_MATCHES = "the empirical risk matches the data"


@in_full_precision()
def verify(
    certificate: Certificate | LogisticCertificate,
    bnn: nn.Module,
    data: Data | None = None,
    *,
    loss: Loss | None = None,
    claims: Sequence[Asked] | None = None,
    groups: Any = None,
) -> list[str]:
    """Check a certificate against its model.

    It recomputes the KL from the model and the bound from its parts. Only with `data` can it
    check the empirical risk, the best constant, the hold-out bound, the network's code, and n
    under a data-free prior. It accepts a difference that another platform's rounding explains, or
    its Monte Carlo error if the draws cannot be repeated here, and says so. Nothing can check that
    `choices` is honest, or that the assumptions hold.

    Args:
        certificate: The certificate. If it holds a `network`, that must be the certified draw.
        bnn: The model that it was made for.
        data: The data that it was made from.
        loss: The user's own loss again, if that was certified and `data` is given.
        claims: The claims again, with `data`, if one was a `GroupError` or your own.
        groups: The subjects again, with `data`.

    Returns:
        The checks that passed, in words.

    Raises:
        CertificateError: At the first mismatch, which it names.
    """
    c = certificate
    model: Any = bnn
    if isinstance(c, Certificate) and c.held_out:
        model = as_fixed_model(bnn, data, _loss_of(c, loss) if data or c.loss in SHIPPED else None)
    audit.check_model(model)
    names_model = c.format > 1 or isinstance(c, Certificate)
    if names_model and audit.model_digest(model) != c.model_digest:
        raise CertificateError("the model is not the one that this certificate was made for")
    if split := model.provenance.split:
        by_subject = getattr(c, "by_subject", False)
        require_close("flag for subjects", by_subject, bool(split.tagged))
        counted = c.n + getattr(c, "set_aside", 0)
        may_be_fewer = (
            by_subject or getattr(model.output_likelihood, "ignore_label", None) is not None
        )
        require_close("n", counted, min(counted, split.n) if may_be_fewer else split.n)
    if isinstance(c, LogisticCertificate):
        passed = _check_logistic(c, model, data)
    else:
        passed = _check_parts(c, model)
        passed += [] if data is None else _check_data(c, model, data, loss, claims, groups)
    if getattr(c, "held_out", False):
        return ["the network is the certified one", *passed[1:]]
    subject = "the model is the certified one, and only" if names_model else "of the model, only"
    return [f"{subject} its guide was trained", *passed]


def _check_parts(c: Certificate, bnn: BNN) -> list[str]:
    proof = PREDICTORS[c.predictor]
    if min(c.n, c.passes, c.batch_size, c.draws, c.choices) < 1:
        raise CertificateError("the certificate's counts must all be positive")
    if c.format == 1 and not c.platform.startswith("pyro-pacbnn 0.1."):
        raise CertificateError("the certificate claims format 1, which its release never wrote")
    if not c.loss_range[0] <= c.empirical_risk <= c.loss_range[1]:
        raise CertificateError("the certificate's empirical risk lies outside its loss range")
    require_close("delta_mc", c.delta_mc, c.delta * proof.monte_carlo_share, 1e-12)
    proof.require_loss(c.loss)
    is_ensemble = c.predictor == "ensemble"
    may_be_binomial = is_ensemble and is_a_count(c.loss, c.several_targets)
    if (c.inequality == "binomial" and not may_be_binomial) or (c.claims and not is_ensemble):
        raise CertificateError("the certificate's inequality or claims do not fit its predictor")
    if c.loss in SHIPPED:
        loss = as_loss(named(c.loss, c.loss_settings), bnn.output_likelihood)
        # Only the NLL's lower limit reads the outputs, for the number of classes.
        low, high = loss.limits(bnn.output_likelihood, torch.zeros(1, 2))
        require_close("greatest loss", c.loss_range[1], high, 1e-12)
        if not isinstance(loss, SmoothedNLL):
            require_close("least loss", c.loss_range[0], low, 1e-12)
    checked = proof.check(c, c, bnn, certification.draw_stream(c.seed, c.model_digest))
    for name, found in zip(("empirical_risk_bound", "bound"), proof.bounds(c, c), strict=True):
        require_close(name, getattr(c, name), found, 1e-9)
    return [checked, "the bound follows from its parts"]


def _loss_of(c: Certificate, loss: Loss | None) -> Loss:
    if c.loss in SHIPPED:
        return named(c.loss, c.loss_settings)
    if loss is None:
        raise CertificateError(f"pass the loss {c.loss!r} again, as loss=losses.Bounded(...)")
    return loss


def _claims_of(c: Certificate, claims: Sequence[Asked] | None) -> Sequence[Asked]:
    if claims is not None:
        return as_claims(claims)
    if None in c.asked:
        raise CertificateError("pass the claims again: a GroupError or one's own is not stored")
    return [STORABLE[(s := dict(stored)).pop("type")](**s) for stored in c.asked]


def _check_data(
    c: Certificate,
    bnn: BNN,
    data: Data,
    loss: Loss | None,
    claims: Sequence[Asked] | None,
    groups: Any,
) -> list[str]:
    loss, claims = _loss_of(c, loss), _claims_of(c, claims)
    if c.by_subject != (groups is not None):
        raise CertificateError("pass groups if, and only if, the certificate was made with them")
    rows = divide_rows(bnn, data, groups, c.seed, c.set_aside > 0)
    require_close("n", c.n, len(rows.counted_rows))
    if rows.digest != c.data_digest:
        raise CertificateError("the data is not what this certificate was made from")
    stream = certification.draw_stream(c.seed, c.model_digest)
    with measuring(bnn, rows.counted, as_loss(loss, bnn.output_likelihood), stream) as risks:
        for stored, true in zip(c.loss_range, risks.limits, strict=True):
            require_close("loss range", stored, true, 1e-12)
        request = build_request(risks, rows, c, claims, c.members) if c.members else None
        passed = [_check_risk(c, risks, request), *_check_holdout(c, risks)]
        _check_words(c, risks)
        audit.check_network_is_as_built(bnn, rows.counted)
    return [*passed, *["the claims and their thresholds match the data"] * bool(c.claims)]


def _figures(c: Certificate, evidence: Evidence) -> dict[str, float]:
    """All that was measured, in the loss's units, so that one tolerance fits them all."""
    shares: dict[str, float] = {}
    for claim in evidence.claims:
        shares[f"bound on {claim.name}"] = claim.bound
        shares[f"share of failures of {claim.name}"] = claim.count / c.n
        shares[f"share of examples of {claim.name}"] = claim.n / c.n
        shares[f"best bound on {claim.name}"] = claim.alone or 0.0
        shares[f"mean size of {claim.name}"] = 1 / (1 + (claim.mean_size or 0.0))
    if rule := evidence.rule:
        shares |= {f"offset of class {i}": math.atan(o) for i, o in enumerate(rule.offsets)}
        shares |= {"least confidence": rule.confidence, "limit": 1 / (1 + (rule.limit or 0.0))}
    risk_bound, bound = PREDICTORS[c.predictor].bounds(c, evidence)
    first = {"empirical risk": evidence.empirical_risk, "empirical_risk_bound": risk_bound}
    width = c.loss_range[1] - c.loss_range[0]
    return first | {name: width * share for name, share in shares.items()} | {"bound": bound}


def _check_request(c: Certificate, found: Evidence) -> None:
    def form(e: Any) -> Any:
        claims = [(k.name, k.target, k.is_lower, k.grid) for k in e.claims]
        return (
            e.grid,
            claims,
            e.rule and (len(e.rule.offsets), e.rule.top_probability, e.rule.tolerance),
        )

    if form(c) != form(found):
        raise CertificateError(
            "the certificate's claims, or what they pay, are not those asked for"
        )
    if c.members and c.network and found.network:  # The members were checked without the data.
        ours, theirs = (getattr(e.network, "familiarity", None) for e in (c, found))
        if not (ours.agrees_with(theirs) if ours and theirs else ours is theirs):
            raise CertificateError("the stored network is not the one that this data gives")


def _check_risk(c: Certificate, risks: Risks, request: Request | None) -> str:
    proof = PREDICTORS[c.predictor]

    def measure() -> list[float]:
        with seeded(risks.stream, "network noise"):
            found = proof.evidence(risks, Effort(c.passes, c.mc_method, c.draws, request))
            # Rounding might pick another candidate, and any of them is paid for.
            alike = (e for e in found if same_kl(e.kl, c.kl))
            best = min(alike, key=lambda e: proof.bounds(c, e)[1])
        require_close("number of draws", c.draws, best.draws)
        _check_request(c, best)
        return [*_figures(c, best).values()]

    figures = _figures(c, c)
    stored, found = [*figures.values()][:-1], measure()
    if _are_within(stored, found, [0.0] * len(stored), c):
        return _MATCHES
    here = f"here the risk is {found[0]:.4g} and the bound {found[-1]:.4g}"
    is_repeatable = proof.is_one_network or _is_from_here(c, risks.bnn)
    if is_repeatable and _rounding_explains(stored, found, measure, risks, c):
        return f"{_MATCHES} but for rounding, which tips borderline predictions; {here}"
    low, high = c.loss_range
    lesser, greater = sorted((risk - low) / (high - low) for risk in (stored[0], found[0]))
    reach = (kl_upper(risk, c.draws, _FALSE_ALARM) for risk in (lesser, 1 - greater))
    if is_repeatable or sum(reach) < 1:
        pairs = [*zip(figures, stored, found, strict=False)]
        widest = max(abs(a - b) for _, a, b in pairs)
        # The first figure that is clearly off, since the later ones follow from it.
        require_close(*next(pair for pair in pairs if abs(pair[1] - pair[2]) >= widest / 4))
    return (
        "the draws or the rounding of the certificate's platform cannot be repeated on this one, "
        f"so the empirical risk is confirmed only within Monte Carlo error; {here}"
    )


def _is_from_here(c: Certificate, bnn: BNN) -> bool:
    """Releases make the same draws, but shared ones in format 1 did not come from `Predictive`."""
    is_replaced = c.format == 1 and c.mc_method.startswith("shared")
    return (
        not is_replaced
        and c.platform.partition(",")[2] == certification.platform_of(bnn).partition(",")[2]
    )


def _check_holdout(c: Certificate, risks: Risks) -> list[str]:
    def measure() -> list[float]:
        bound = certification.holdout_bound(risks, c)
        return [math.nan if bound is None else bound]

    if c.holdout_bound is None or _are_within([c.holdout_bound], found := measure(), [0.0], c):
        return []
    if not _rounding_explains([c.holdout_bound], found, measure, risks, c):
        require_close("hold-out bound", c.holdout_bound, found[0])
    return [f"the hold-out bound matches the data but for rounding; here it is {found[0]:.4g}"]


def _rounding_explains(
    stored: list[float],
    found: list[float],
    measure: Callable[[], list[float]],
    risks: Risks,
    c: Certificate,
) -> bool:
    """Whether rounding that is coarser than any platform's moves the figures half as far."""
    most = (c.loss_range[1] - c.loss_range[0]) * max(_MOST_ROUNDING, 3 / c.n)
    moved = [0.0] * len(stored)
    for attempt in range(_ROUNDING_ATTEMPTS * _are_within(stored, found, [most] * len(stored), c)):
        risks.rounding = CoarseRounding(risks.bnn.dtype, ANY_PLATFORM, attempt)
        moved = [max(m, 2 * abs(a - b)) for m, a, b in zip(moved, measure(), found, strict=False)]
        risks.rounding = None
        if _are_within(stored, found, moved, c):
            return True
    return False


def _are_within(stored: list[float], found: list[float], gaps: list[float], c: Certificate) -> bool:
    last_digits = 1e-7 * (c.loss_range[1] - c.loss_range[0])
    return all(abs(a - b) <= g + last_digits for a, b, g in zip(stored, found, gaps, strict=False))


def _check_words(c: Certificate, risks: Risks) -> None:
    """What enters no proof, but decides what the certificate says."""
    (low, high), proof = c.loss_range, PREDICTORS[c.predictor]
    if c.format > 1:
        trivial = risks.best_constant()
        require_close("flag for several targets", c.several_targets, risks.several_targets)
    elif c.loss in ("zero-one", "nll"):
        classes = class_count(risks.likelihood, risks.outputs)
        trivial = math.log(classes) if c.loss == "nll" else 1 - 1 / classes
    else:
        trivial = high / 4 if c.loss == "clipped-squared-error" else low + 0.99 * (high - low)
    # A loss of the user's is also tried at the network's outputs, which differ by platform.
    slack = 1e-9 if c.loss in SHIPPED or c.format == 1 else 0.05
    slack = min(slack, _MOST_ROUNDING) if _is_from_here(c, risks.bnn) else slack
    require_close("trivial risk", c.trivial_risk, trivial, 0.0, slack * (high - low))
    # Counted, not compared: their wording may improve.
    listed = (*of_certificate(risks, c, False), *proof.assumptions)
    if _is_from_here(c, risks.bnn) and len({*c.assumptions}) < len(listed):
        raise CertificateError("the certificate leaves out some of its assumptions")


def _check_logistic(c: LogisticCertificate, bnn: BNN, data: Data | None) -> list[str]:
    for name, found in logistic_certificate.gap_parts(bnn, c.n, c.delta, c.choices).items():
        require_close(name, getattr(c, name), found, 1e-6, 1e-9)
    require_close("bound", c.bound, c.empirical_risk_bound + c.gap, 1e-9)
    passed = ["the KL and the gap match the model", "the bound follows from its parts"]
    if data is None:
        return passed
    again = logistic_certificate.certify_logistic(bnn, data, delta=c.delta, choices=c.choices)
    require_close("n", c.n, again.n)
    if c.format > 1 and c.data_digest != again.data_digest:
        raise CertificateError("the data is not what this certificate was made from")
    trivial = again.trivial_risk if c.format > 1 else math.log(len(linear_head(bnn).mean))
    require_close("trivial risk", c.trivial_risk, trivial, 1e-9)
    risks = c.empirical_risk_bound, again.empirical_risk_bound
    # The risk is smooth. Only fixed layers with weights can round it by more than the last digits.
    has_products = next(linear_head(bnn).body.parameters(), None) is not None
    require_close("empirical risk", *risks, 1e-3 if has_products else 1e-6)
    rounded = f" but for rounding; here the bound is {again.bound:.4g}"
    return [*passed, _MATCHES + rounded * (not math.isclose(*risks, rel_tol=1e-6))]
