"""`verify`: recompute a certificate from the model, and from the data where it is at hand."""

import math

import torch

from pyro_pacbnn.bounds import losses
from pyro_pacbnn.bounds.certificates import audit as guards
from pyro_pacbnn.bounds.certificates import certification
from pyro_pacbnn.bounds.certificates.assembly import padding_factor, with_bound
from pyro_pacbnn.bounds.certificates.certificate import Certificate
from pyro_pacbnn.bounds.inequalities.monte_carlo import kl_upper
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.fitted_prior import FittedPrior, all_tensors

# How often a true certificate may fail the check when its draws cannot be repeated exactly.
_FALSE_ALARM = 1e-6


def verify(
    certificate: Certificate,
    bnn: BNN,
    data: Data | None = None,
    *,
    loss: losses.Bounded | None = None,
) -> list[str]:
    """Check a certificate against its model.

    It recomputes the KL from the model and the bound from its parts. Only with `data` can it
    check the empirical risk, the hold-out bound, and n under a data-free prior: exactly on the
    platform that made the certificate, and within Monte Carlo error on any other. Nothing can
    check that `choices` is honest, or that the assumptions hold.

    Args:
        certificate: The certificate. If it holds a `network`, that must be the certified draw.
        bnn: The model that it was made for.
        data: The data that it was made from.
        loss: The user's own loss again, if that was certified and `data` is given.

    Returns:
        The checks that passed, in words.

    Raises:
        CertificateError: At the first mismatch, which it names.
    """
    guards.check_model(bnn)
    if guards.model_digest(bnn) != certificate.model_digest:
        raise CertificateError("the model is not the one that this certificate was made for")
    _check_counts(certificate, bnn)
    _check_loss(certificate, bnn)
    passed = ["the model is the certified one, and only its guide was trained"]
    if certificate.predictor == "draw":
        _check_draw(certificate, bnn)
        passed.append("log q - log p at the drawn network matches the model")
    else:
        _require_close("KL", certificate.kl, certification.certifiable_kl(bnn), 1e-6, 1e-3)
        passed.append("the KL matches the model")
    again = with_bound(certificate)
    for name in ("empirical_risk_bound", "bound"):
        _require_close(name, getattr(certificate, name), getattr(again, name), 1e-9, 0.0)
    passed.append("the bound follows from its parts")
    if data is not None:
        passed.append(_check_against_data(certificate, bnn, data, loss))
    return passed


def _check_counts(c: Certificate, bnn: BNN) -> None:
    if min(c.n, c.passes, c.batch_size, c.draws, c.choices) < 1:
        raise CertificateError("the certificate's counts must all be positive")
    if isinstance(bnn.prior, FittedPrior):
        _require_close("n", c.n, len(bnn.prior.bound_rows))
    if not c.loss_range[0] <= c.empirical_risk <= c.loss_range[1]:
        raise CertificateError("the certificate's empirical risk lies outside its loss range")
    methods = ("none",) if c.predictor == "draw" else certification.MC_METHODS[1:]
    if c.mc_method not in methods:
        raise CertificateError(f"the method {c.mc_method!r} does not fit {c.predictor!r}")
    share = 0.0 if c.predictor == "draw" else certification.MONTE_CARLO_SHARE
    _require_close("delta_mc", c.delta_mc, c.delta * share, 1e-12)
    if c.predictor != "draw":
        _require_close("number of draws", c.draws, c.passes * math.ceil(c.n / c.batch_size))
    if c.mc_method.startswith("shared"):
        low, high = c.loss_range
        mean = math.fsum(risk * count for risk, count in c.batch_risks) / c.draws
        _require_close("number of draws", c.draws, sum(count for _, count in c.batch_risks))
        risk = low + (high - low) * mean * padding_factor(c)
        _require_close("empirical risk", c.empirical_risk, risk, 1e-9, 1e-12)


def _check_loss(c: Certificate, bnn: BNN) -> None:
    certification.require_bound_exists(c.loss, c.predictor)
    if c.loss not in losses.SHIPPED:
        return
    loss = losses.as_loss(_shipped_loss(c), bnn.likelihood)
    # Only the NLL's lower limit reads the outputs, for the number of classes.
    low, high = loss.limits(bnn.likelihood, torch.zeros(1, 2))
    _require_close("greatest loss", c.loss_range[1], high, 1e-12)
    if not isinstance(loss, losses.SmoothedNLL):
        _require_close("least loss", c.loss_range[0], low, 1e-12)


def _shipped_loss(certificate: Certificate) -> losses.Loss:
    try:
        return losses.SHIPPED[certificate.loss](**certificate.loss_settings)
    except (TypeError, ValueError) as error:
        raise CertificateError(f"the settings do not fit the loss {certificate.loss!r}") from error


def _check_draw(certificate: Certificate, bnn: BNN) -> None:
    stream = certification.draw_stream(certificate.seed, certificate.model_digest)
    ratio_matches = False
    for draw in certification.candidate_draws(bnn, certificate.draws, stream):
        if math.isclose(draw.log_ratio, certificate.kl, rel_tol=1e-6, abs_tol=1e-3):
            ratio_matches, stored = True, certificate.network
            if stored is None or _same_values(stored, bnn.network(draw.weights)):
                return
    if ratio_matches:
        raise CertificateError("the stored network is not the certified draw")
    raise CertificateError(
        f"the certificate's log q - log p is {certificate.kl:.10g}, which none of its draws gives"
    )


def _same_values(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    ours, theirs = all_tensors(first), all_tensors(second)
    return ours.keys() == theirs.keys() and all(
        ours[name].shape == value.shape and torch.allclose(ours[name].to(value), value)
        for name, value in theirs.items()
    )


def _check_against_data(c: Certificate, bnn: BNN, data: Data, loss: losses.Loss | None) -> str:
    if c.loss in losses.SHIPPED:
        loss = _shipped_loss(c)
    elif loss is None:
        raise CertificateError(f"pass the loss {c.loss!r} again, as loss=losses.Bounded(...)")
    is_draw = c.predictor == "draw"
    again = certification.certify(
        bnn,
        data,
        loss=loss,
        predictor=c.predictor,
        inequality=c.inequality,
        delta=c.delta,
        passes=c.passes,
        mc_method="auto" if is_draw else c.mc_method,
        choices=c.choices,
        candidates=c.draws if is_draw else 1,
        seed=c.seed,
    )
    _require_close("n", c.n, again.n)
    _require_close("number of draws", c.draws, again.draws)
    if again.data_digest != c.data_digest:
        raise CertificateError("the data is not what this certificate was made from")
    _require_close("trivial risk", c.trivial_risk, again.trivial_risk, 1e-12)
    for stored, true in zip(c.loss_range, again.loss_range, strict=True):
        _require_close("loss range", stored, true, 1e-12)
    low, high = c.loss_range
    # Another processor or thread count may round a few borderline predictions the other way.
    rounding = (high - low) * 2e-5
    if c.holdout_bound is not None:
        holdout = math.nan if again.holdout_bound is None else again.holdout_bound
        _require_close("hold-out bound", c.holdout_bound, holdout, 0.0, 5 * rounding)
    same_platform = again.platform == c.platform
    # Counted, not compared: their wording may improve.
    if same_platform and len(set(c.assumptions)) < len(again.assumptions):
        raise CertificateError("the certificate leaves out some of its assumptions")
    if is_draw or same_platform or abs(c.empirical_risk - again.empirical_risk) <= rounding:
        _require_close("empirical risk", c.empirical_risk, again.empirical_risk, 0.0, rounding)
        _require_close("KL", c.kl, again.kl, 1e-6, 1e-3)
        if is_draw or same_platform:
            _require_close("bound", c.bound, again.bound, 0.0, 20 * rounding)
        if c.bound >= again.bound - 20 * rounding:
            return "the empirical risk matches the data"
    lesser, greater = sorted((x.empirical_risk - low) / (high - low) for x in (c, again))
    if kl_upper(lesser, c.draws, _FALSE_ALARM) < 1 - kl_upper(1 - greater, c.draws, _FALSE_ALARM):
        _require_close("empirical risk", c.empirical_risk, again.empirical_risk)
    return (
        "the draws cannot be repeated on this platform, so the empirical risk is confirmed only "
        f"within Monte Carlo error; fresh draws give a bound of {again.bound:.4g}"
    )


def _require_close(
    name: str, stored: float, found: float, relative: float = 0.0, absolute: float = 0.0
) -> None:
    if not math.isclose(stored, found, rel_tol=relative, abs_tol=absolute):
        raise CertificateError(
            f"the certificate's {name} is {stored:.10g}, but recomputing it gives {found:.10g}"
        )
