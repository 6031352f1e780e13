"""`certify`: from a trained network and its data to a proven bound on its risk."""

import math
import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pyro_pacbnn import __version__
from pyro_pacbnn._checks import require_count, require_one_of, require_probability
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._processes import Team
from pyro_pacbnn._random import derive_seed
from pyro_pacbnn.certificates.assumptions import note_on_labels, of_certificate
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.own import Claim
from pyro_pacbnn.certificates.claims.rates import Asked
from pyro_pacbnn.certificates.evidence import Effort, Terms
from pyro_pacbnn.certificates.held_out import as_fixed_model
from pyro_pacbnn.certificates.losses.base import Loss
from pyro_pacbnn.certificates.losses.choosing import as_loss, certified_name, is_a_count
from pyro_pacbnn.certificates.pac_bayes import audit
from pyro_pacbnn.certificates.pac_bayes.risks import Risks, in_units, measuring
from pyro_pacbnn.certificates.predictors import PREDICTORS
from pyro_pacbnn.certificates.predictors.ensemble import guide_is_prior
from pyro_pacbnn.certificates.predictors.gibbs import MC_METHODS
from pyro_pacbnn.certificates.proven import FORMAT
from pyro_pacbnn.certificates.request import as_claims, as_classes, build_request, default_tolerance
from pyro_pacbnn.certificates.rows import Rows, divide_rows
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import require_bnn
from pyro_pacbnn.sampling.reference_forward import outputs_mark
from pyro_pacbnn.stats import scalars
from pyro_pacbnn.stats.inequalities import INEQUALITIES, binomial_upper
from pyro_pacbnn.stats.monte_carlo import kl_upper

DEFAULT_EVALUATIONS = 200_000
DEFAULT_MEMBERS = 20


@in_full_precision()
def certify(
    bnn: nn.Module,
    data: Data,
    *,
    loss: str | Loss | None = None,
    predictor: str | None = None,
    claims: Sequence[Asked] = (),
    members: int | None = None,
    groups: Any = None,
    classes: Sequence[Any] | None = None,
    held_out: bool = False,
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
    them. An ensemble gets the exact binomial tail, at a level that pays for its draws. Choose
    every option before looking at the result.

    Args:
        bnn: The trained model. It is not changed. With `held_out`, a plain network.
        data: Its training data. With a fitted prior, only the examples held back from the prior
            are counted.
        loss: `"zero-one"`, `"nll"`, or an object from `losses`. The default is the first, or for
            an ensemble's regression a `Tolerance` of half the targets' standard deviation.
        predictor: `"ensemble"` is a fixed average of drawn networks, and `"draw"` is one of them.
            Both come back as `.network`, and work for any prior and any guide with a density.
            `"gibbs"` draws fresh weights for each prediction. `"vote"` and `"tandem-vote"` are
            two bounds on the majority vote, and `"average"` bounds the model average. The default
            is `"gibbs"`, or `"ensemble"` with any of `claims`, `members`, `classes` or `held_out`.
        claims: Objects from `claims`, for the ensemble. They share `delta` with the loss's bound.
        members: The ensemble's size. By default 20 if the guide is still the prior. Otherwise it
            is 1, since each member then costs about the KL.
        groups: The subject of each row, by position, as `fit_prior` was given it. One random row
            of each subject counts.
        classes: The names of the labels 0, 1, 2, ..., for claims to use and `decide` to return.
        held_out: Your word that the plain network `bnn` has never seen `data`.
        inequality: `"kl"`, `"mcallester"`, `"quadratic"`, `"lambda"` or `"catoni"`.
        delta: The total probability that the bound fails.
        passes: Passes over the examples. By default, enough for 200,000 evaluations.
        mc_method: `"per-example"` gives each example its own draw. `"shared-betting"` and
            `"shared-kl"` share one by the batch. `"auto"` takes the first where it is exact and
            cheap, and betting elsewhere.
        choices: The size of the whole grid that the prior and its settings were picked from
            with the bound's examples in view, not the number tried.
        candidates: For one fixed model, draw this many, pay for them, and keep the best.
        seed: Seeds the draws, in a stream that training never uses.

    Raises:
        CertificateError: If no valid certificate can be given. It names the way out.
    """
    claims, classes = as_claims(claims), as_classes(classes)
    predictor = _choose_predictor(
        predictor, inequality, members, bool(claims or classes or held_out)
    )
    _check_options(predictor, inequality, delta, passes, mc_method, choices, candidates)
    model: Any = as_fixed_model(bnn, data, loss) if held_out else bnn
    require_bnn(model)
    proof, is_ensemble = PREDICTORS[predictor], predictor == "ensemble"
    # The examples that count are those that the prior has not seen.
    rows = divide_rows(model, data, groups, seed, any(c.needs_reference for c in claims))
    if loss is None and is_ensemble and model.output_likelihood.task == "regression":
        rows = rows if len(rows.reference_rows) else divide_rows(model, data, groups, seed, True)
        loss = default_tolerance(rows)
    # Only the guide has learned from the data, and the KL will pay for that.
    audit.check_model(model)
    loss = as_loss("zero-one" if loss is None else loss, model.output_likelihood)
    proof.require_loss(certified_name(loss))
    examples, model_digest = rows.counted, audit.model_digest(model)
    passes = passes or math.ceil(DEFAULT_EVALUATIONS / len(examples))

    options = (predictor, passes, mc_method, candidates, members, seed, loss.name, loss.settings())
    team = Team.joined(lambda: _identity(model, model_digest, rows, options))

    with measuring(model, examples, loss, draw_stream(seed, model_digest), team) as risks:
        is_binomial = is_ensemble and is_a_count(certified_name(loss), risks.several_targets)
        terms = Terms(
            loss=certified_name(loss),
            predictor=predictor,
            n=len(examples),
            delta=float(delta),
            delta_mc=float(delta) * proof.monte_carlo_share,
            choices=int(choices),
            inequality="binomial" if is_binomial else inequality,
            loss_range=risks.limits,
            by_subject=groups is not None,
            held_out=bool(held_out),
            set_aside=rows.set_aside,
            classes=classes,
        )
        request = None
        if is_ensemble:
            members = members or (DEFAULT_MEMBERS if guide_is_prior(model) else 1)
            request = build_request(
                risks, rows, terms, claims, int(members) if model.latents else 1
            )
        # The predictor measures each candidate that it pays for, and the best bound wins.
        measured = proof.evidence(risks, Effort(int(passes), mc_method, int(candidates), request))
        evidence = min(measured, key=lambda candidate: proof.bounds(terms, candidate)[1])
        empirical_risk_bound, bound = proof.bounds(terms, evidence)
        holdout, trivial_risk = holdout_bound(risks, terms), risks.best_constant()
        # Last, as running the network may itself have changed it.
        team.gathered(lambda: audit.check_network_is_as_built(model, examples))

    return Certificate(
        **vars(terms),
        **vars(evidence),
        format=FORMAT,
        bound=bound,
        empirical_risk_bound=empirical_risk_bound,
        holdout_bound=holdout,
        trivial_risk=trivial_risk,
        several_targets=risks.several_targets,
        assumptions=(
            *of_certificate(risks, terms, any(isinstance(c, Claim) for c in claims)),
            *proof.assumptions,
        ),
        note=note_on_labels(risks),
        loss_settings=loss.settings(),
        seed=int(seed),
        model_digest=model_digest,
        data_digest=rows.digest,
        platform=platform_of(model) + f", {team.size} processes" * (team.size > 1),
        columns=(model.columns or column_names(data)) if is_ensemble else (),
        asked=tuple(claim.stored() for claim in claims),
    )


def _identity(bnn: BNN, model_digest: str, rows: Rows, options: Any) -> dict[str, Any]:
    """What processes must agree on before their counts may be added."""
    outputs = outputs_mark(bnn, rows.counted.take(slice(32))[0])
    model = model_digest, repr(bnn.net), repr(bnn.likelihood)
    return {"model": model, "data": rows.digest, "options": options, "networks' outputs": outputs}


def draw_stream(seed: int, model_digest: str) -> int:
    """The noise depends on the trained model, so no training can have adapted to it."""
    return derive_seed(seed, "certify", model_digest)


def platform_of(bnn: BNN) -> str:
    device = torch.cuda.get_device_name(bnn.device) if bnn.device.type == "cuda" else "cpu"
    return (
        f"pyro-pacbnn {__version__}, torch {torch.__version__}, {platform.machine()}, {device}, "
        f"{bnn.dtype}"
    )


def holdout_bound(risks: Risks, terms: Terms) -> float | None:
    """The plain test-set bound on a fitted prior's own network."""
    bnn, n = risks.bnn, terms.n
    if terms.predictor == "ensemble":  # A second figure would only invite choosing between them.
        return None
    if (
        bnn.provenance.split is None
        or risks.definition.is_noisy
        or {*bnn.own_latents} - bnn.nuisance_latents
    ):
        return None
    delta = math.exp(math.log(terms.delta) - math.log(terms.choices))
    if delta == 0:
        return risks.limits[1]
    risk = risks.fixed({name: bnn.net.get_parameter(name) for name in bnn.sites})
    if is_a_count(terms.loss, risks.several_targets):
        return binomial_upper(round(risk * n), n, delta)
    return in_units(kl_upper(risk, n, delta), risks.limits)


def _choose_predictor(
    predictor: str | None, inequality: str, members: int | None, needs_ensemble: bool
) -> str:
    needs_ensemble |= members is not None
    predictor = ("ensemble" if needs_ensemble else "gibbs") if predictor is None else predictor
    if needs_ensemble and predictor != "ensemble":
        raise CertificateError('claims, members, classes and held_out need predictor="ensemble"')
    if predictor == "ensemble" and inequality != "kl":
        raise CertificateError("an ensemble gets the exact tail, which no inequality improves on")
    scalars.count("members", 1 if members is None else members)
    return predictor


def _check_options(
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
        require_one_of("mc_method", mc_method, ("auto", *MC_METHODS))
        require_probability("delta", delta)
        require_count("choices", choices)
        require_count("candidates", candidates)
        require_count("passes", 1 if passes is None else passes)
    except ValueError as error:
        raise CertificateError(*error.args) from None
    if candidates > 1 and not PREDICTORS[predictor].is_one_network:
        raise CertificateError('candidates applies only to predictor="draw" or "ensemble"')
