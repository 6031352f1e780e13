"""`certify`: from a trained network and its data to a proven bound on its risk."""

import math
import platform
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn import __version__
from pyro_pacbnn._checks import require_count, require_one_of, require_probability
from pyro_pacbnn._random import derive_seed, seeded
from pyro_pacbnn.bounds import losses
from pyro_pacbnn.bounds.certificates import audit as guards
from pyro_pacbnn.bounds.certificates import risks
from pyro_pacbnn.bounds.certificates.assembly import in_units, with_bound
from pyro_pacbnn.bounds.certificates.certificate import Certificate
from pyro_pacbnn.bounds.inequalities import INEQUALITIES, binomial_upper
from pyro_pacbnn.bounds.inequalities.monte_carlo import kl_upper
from pyro_pacbnn.bounds.kl import deterministic_kl
from pyro_pacbnn.data.examples import Data, Examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.fitted_prior import FittedPrior
from pyro_pacbnn.model.probing import trial_outputs
from pyro_pacbnn.sampling.density import ScoredDraw, scored_draws
from pyro_pacbnn.sampling.draws import evaluating
from pyro_pacbnn.sampling.per_example import plan_per_example

PREDICTORS = ("gibbs", "draw", "vote", "tandem-vote", "average")
MC_METHODS = ("auto", "per-example", "shared-betting", "shared-kl")
DEFAULT_EVALUATIONS = 200_000
# The literature's 0.01 of 0.035. The bound barely depends on the share.
MONTE_CARLO_SHARE = 2 / 7


def certify(
    bnn: BNN,
    data: Data,
    *,
    loss: str | losses.Loss = "zero-one",
    predictor: str = "gibbs",
    inequality: str = "kl",
    delta: float = 0.05,
    passes: int | None = None,
    mc_method: str = "auto",
    choices: int = 1,
    candidates: int = 1,
    seed: int = 0,
) -> Certificate:
    """Prove an upper bound on the network's risk from the data that it was trained on.

    With kl^-1(r, c) the largest p whose Bernoulli KL from r is at most c, the default is

        r     = kl^-1(measured risk, log(1/delta_mc) / draws)
        bound = kl^-1(r, (KL + log(2 choices sqrt(n) / (delta - delta_mc))) / n)

    for a loss scaled to [0, 1]. It needs independent examples and a prior that has not seen
    them. Choose every option before looking at the result.

    Args:
        bnn: The trained model. It is not changed.
        data: Its training data. With a fitted prior, only the examples held back from the prior
            are counted.
        loss: `"zero-one"`, `"nll"`, or an object from `losses`.
        predictor: `"gibbs"` draws fresh weights for each prediction. `"draw"` is one drawn
            network, returned as `.network`; it works for any prior and any guide with a density.
            `"vote"` and `"tandem-vote"` are two bounds on the majority vote, and `"average"`
            bounds the model average.
        inequality: `"kl"`, `"mcallester"`, `"quadratic"`, `"lambda"` or `"catoni"`.
        delta: The total probability that the bound fails.
        passes: Passes over the examples. By default, enough for 200,000 evaluations.
        mc_method: `"per-example"` gives each example its own draw. `"shared-betting"` and
            `"shared-kl"` share one by the batch. `"auto"` takes the first where it is exact and
            cheap, and betting elsewhere.
        choices: The size of the whole grid that the prior and its settings were picked from
            with the bound's examples in view, not the number tried.
        candidates: For `"draw"`, draw this many networks, pay for them, and keep the best.
        seed: Seeds the draws, in a stream that training never uses.

    Raises:
        CertificateError: If no valid certificate can be given. It names the way out.
    """
    guards.check_model(bnn)
    chosen_loss = losses.as_loss(loss, bnn.likelihood)
    _check_options(
        chosen_loss, predictor, inequality, delta, passes, mc_method, choices, candidates
    )
    kl = 0.0 if predictor == "draw" else certifiable_kl(bnn)
    examples, data_digest = guards.bound_examples(bnn, data)
    model_digest = guards.model_digest(bnn)
    stream = draw_stream(seed, model_digest)

    with evaluating(bnn), torch.no_grad(), seeded(stream, "network noise"):
        x, y = examples.take(slice(32))
        outputs, x = trial_outputs(bnn, x), bnn.place(x)
        guards.require_finite(outputs)
        noisy = guards.is_noisy(bnn, x)
        guards.check_examples_are_separate(bnn, x, noisy)
        limits = chosen_loss.limits(bnn.likelihood, outputs)
        _check_loss_is_per_example(bnn, chosen_loss, outputs, y)
        unit_loss = risks.UnitLoss(bnn, chosen_loss, limits, predictor)
        shared: dict[str, Any] = {
            "loss": chosen_loss.name,
            "loss_range": limits,
            "loss_settings": chosen_loss.settings(),
            "trivial_risk": chosen_loss.trivial_risk(bnn.likelihood, outputs),
            "predictor": predictor,
            "inequality": inequality,
            "n": len(examples),
            "delta": float(delta),
            "choices": int(choices),
            "seed": int(seed),
            "holdout_bound": None,
            "assumptions": _assumptions(bnn, chosen_loss, predictor, choices),
            "model_digest": model_digest,
            "data_digest": data_digest,
            "platform": platform_of(bnn),
            "bound": math.nan,
            "empirical_risk_bound": math.nan,
        }
        if predictor == "draw":
            if noisy:
                raise CertificateError(
                    "the network draws noise of its own, so fixed weights do not make it one "
                    'predictor: use predictor="gibbs"'
                )
            certificate = _best_draw(unit_loss, examples, int(candidates), stream, shared)
        else:
            passes = int(passes or math.ceil(DEFAULT_EVALUATIONS / len(examples)))
            method, measured = _measure(unit_loss, examples, x, noisy, mc_method, passes, stream)
            parts = _parts(measured, shared, kl=kl, mc_method=method, passes=passes)
            certificate = with_bound(replace(parts, delta_mc=parts.delta * MONTE_CARLO_SHARE))
        if isinstance(bnn.prior, FittedPrior) and not noisy:
            holdout = _holdout_bound(unit_loss, examples, y[0].numel() == 1, delta, choices)
            certificate = replace(certificate, holdout_bound=holdout)
    guards.check_unchanged(bnn)  # A layer may update its state even in evaluation mode.
    return certificate


def certifiable_kl(bnn: BNN) -> float:
    kl = deterministic_kl(bnn)
    if kl is None:
        raise CertificateError(
            "the KL of this prior and guide can only be sampled, and a sampled KL may be too low. "
            'Use predictor="draw", which certifies one drawn network and needs no KL'
        )
    if not math.isfinite(kl.value):
        raise CertificateError("the KL is not finite: some of the guide's scales have collapsed")
    return kl.value


def draw_stream(seed: int, model_digest: str) -> int:
    """The noise depends on the trained model, so no training can have adapted to it."""
    return derive_seed(seed, "certify", model_digest)


def candidate_draws(bnn: BNN, count: int, stream: int) -> Iterator[ScoredDraw]:
    return scored_draws(bnn, count, stream, "candidate")


def platform_of(bnn: BNN) -> str:
    device = torch.cuda.get_device_name(bnn.device) if bnn.device.type == "cuda" else "cpu"
    return (
        f"pyro-pacbnn {__version__}, torch {torch.__version__}, {platform.machine()}, {device}, "
        f"{bnn.dtype}"
    )


def _parts(measured: risks.Measurement, shared: dict[str, Any], **own: Any) -> Certificate:
    low, high = shared["loss_range"]
    return Certificate(
        empirical_risk=low + (high - low) * measured.risk,
        draws=measured.draws,
        batch_size=measured.batch_size,
        batch_risks=measured.batch_risks,
        delta_mc=0.0,
        **shared,
        **own,
    )


def _measure(
    unit_loss: risks.UnitLoss,
    examples: Examples,
    x: Tensor,
    noisy: bool,
    method: str,
    passes: int,
    stream: int,
) -> tuple[str, risks.Measurement]:
    if method in ("auto", "per-example"):
        own_noise = "it draws noise of its own, which the examples of a batch may share"
        plan = own_noise if noisy else plan_per_example(unit_loss.bnn, x)
        if not isinstance(plan, str) and (plan.is_cheap or method == "per-example"):
            return "per-example", risks.per_example_risk(unit_loss, examples, plan, passes, stream)
        if method == "per-example":
            raise CertificateError(
                f'this network cannot have a draw for each example: {plan}. Use mc_method="auto"'
            )
        method = "shared-betting"
    return method, risks.shared_risk(unit_loss, examples, passes, stream)


def _best_draw(
    unit_loss: risks.UnitLoss, examples: Examples, count: int, stream: int, shared: dict[str, Any]
) -> Certificate:
    def certified(draw: ScoredDraw) -> tuple[Certificate, ScoredDraw]:
        if not math.isfinite(draw.log_ratio):
            raise CertificateError("log q - log p is not finite at the drawn network")
        risk = risks.fixed_risk(unit_loss, examples, draw.weights)
        measured = risks.Measurement(risk, count, len(examples))
        parts = _parts(measured, shared, kl=draw.log_ratio, mc_method="none", passes=1)
        return with_bound(parts), draw

    results = map(certified, candidate_draws(unit_loss.bnn, count, stream))
    certificate, draw = min(results, key=lambda result: result[0].bound)
    return replace(certificate, network=unit_loss.bnn.network(draw.weights))


def _holdout_bound(
    unit_loss: risks.UnitLoss, examples: Examples, has_one_target: bool, delta: float, choices: int
) -> float:
    delta = math.exp(math.log(delta) - math.log(choices))
    if delta == 0:
        return unit_loss.limits[1]
    bnn, n = unit_loss.bnn, len(examples)
    centre: dict[str, Tensor] = {name: bnn.net.get_parameter(name) for name in bnn.sites}
    risk = risks.fixed_risk(replace(unit_loss, predictor="gibbs"), examples, centre)
    loss = unit_loss.loss
    if isinstance(loss, losses.Tolerance) or (isinstance(loss, losses.ZeroOne) and has_one_target):
        return binomial_upper(round(risk * n), n, delta)
    return in_units(kl_upper(risk, n, delta), unit_loss.limits)


def _check_loss_is_per_example(bnn: BNN, loss: losses.Loss, outputs: Tensor, y: Tensor) -> None:
    if not isinstance(loss, losses.Bounded):
        return
    outputs = outputs.double()
    targets = bnn.likelihood.targets(outputs, y)
    pairs = [[row, row] for row in range(len(outputs))]
    alone = torch.stack([loss(bnn.likelihood, outputs[p], targets[p])[0] for p in pairs])
    if not torch.allclose(alone, loss(bnn.likelihood, outputs, targets)):
        raise CertificateError(
            f"the loss {loss.name!r} of an example depends on its batch-mates or on chance. "
            "Compute it from that example's output and target alone"
        )


def _assumptions(bnn: BNN, loss: losses.Loss, predictor: str, choices: int) -> tuple[str, ...]:
    listed = guards.assumptions(bnn, choices)
    if isinstance(loss, losses.ClippedSquaredError):
        listed.append(
            f"Every target lies in [{loss.low:g}, {loss.high:g}], a range known in advance."
        )
    has_unknown_class = getattr(bnn.likelihood, "unknown_label", None) is not None
    if isinstance(loss, losses.SmoothedNLL) and has_unknown_class:
        listed.append(
            f"A class that the network has no output for is scored at a probability of "
            f"{loss.smoothing:g}."
        )
    if isinstance(loss, losses.Bounded):
        listed.append(
            f"The loss stays in [{loss.low:g}, {loss.high:g}] on every possible example, and "
            "reads nothing that was fitted to the bound's examples."
        )
    if predictor in ("vote", "tandem-vote", "average"):
        listed.append("The predictor uses the whole posterior, not one frozen set of draws.")
    return tuple(listed)


def _check_options(
    loss: losses.Loss,
    predictor: str,
    inequality: str,
    delta: float,
    passes: int | None,
    mc_method: str,
    choices: int,
    candidates: int,
) -> None:
    try:
        require_one_of("predictor", predictor, PREDICTORS)
        require_one_of("inequality", inequality, INEQUALITIES)
        require_one_of("mc_method", mc_method, MC_METHODS)
        require_probability("delta", delta)
        require_count("choices", choices)
        require_count("candidates", candidates)
        require_count("passes", 1 if passes is None else passes)
    except ValueError as error:
        raise CertificateError(*error.args) from None
    if candidates > 1 and predictor != "draw":
        raise CertificateError('candidates applies only to predictor="draw"')
    require_bound_exists(loss.name, predictor)


def require_bound_exists(loss: str, predictor: str) -> None:
    allowed = {"average": ("zero-one", "nll"), "vote": ("zero-one",), "tandem-vote": ("zero-one",)}
    if loss not in allowed.get(predictor, (loss,)):
        raise CertificateError(
            f"no bound on the loss {loss!r} of the {predictor} follows from the Gibbs risk: "
            'use predictor="gibbs" or "draw"'
        )
