"""`certify`: from a trained network and its data to a proven bound on its risk."""

import math
import platform

import torch

from pyro_pacbnn import __version__
from pyro_pacbnn._checks import require_count, require_one_of, require_probability
from pyro_pacbnn._random import derive_seed
from pyro_pacbnn.bounds.certificates import audit
from pyro_pacbnn.bounds.certificates.assumptions import of_loss, of_model
from pyro_pacbnn.bounds.certificates.certificate import Certificate
from pyro_pacbnn.bounds.certificates.evidence import Effort, Terms
from pyro_pacbnn.bounds.certificates.predictors import PREDICTORS
from pyro_pacbnn.bounds.certificates.predictors.gibbs import MC_METHODS
from pyro_pacbnn.bounds.certificates.proven import FORMAT
from pyro_pacbnn.bounds.certificates.risks import Risks, in_units, measuring
from pyro_pacbnn.bounds.certificates.rows import bound_examples
from pyro_pacbnn.bounds.inequalities import INEQUALITIES, binomial_upper
from pyro_pacbnn.bounds.inequalities.monte_carlo import kl_upper
from pyro_pacbnn.bounds.losses.base import SHIPPED, Loss
from pyro_pacbnn.bounds.losses.choosing import as_loss, certified_name
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN

DEFAULT_EVALUATIONS = 200_000


def certify(
    bnn: BNN,
    data: Data,
    *,
    loss: str | Loss = "zero-one",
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
    _check_options(predictor, inequality, delta, passes, mc_method, choices, candidates)
    # The examples that count are those that the prior has not seen.
    examples, data_digest = bound_examples(bnn, data)
    # Only the guide has learned from the data, and the KL will pay for that.
    audit.check_model(bnn)
    proof, loss = PREDICTORS[predictor], as_loss(loss, bnn.reader)
    proof.require_loss(certified_name(loss))
    model_digest = audit.model_digest(bnn)
    passes = passes or math.ceil(DEFAULT_EVALUATIONS / len(examples))

    with measuring(bnn, examples, loss, draw_stream(seed, model_digest)) as risks:
        terms = Terms(
            loss=certified_name(loss),
            predictor=predictor,
            n=len(examples),
            delta=float(delta),
            delta_mc=float(delta) * proof.monte_carlo_share,
            choices=int(choices),
            inequality=inequality,
            loss_range=risks.limits,
        )
        # The predictor measures each candidate that it pays for, and the best bound wins.
        measured = proof.evidence(risks, Effort(int(passes), mc_method, int(candidates)))
        evidence = min(measured, key=lambda candidate: proof.bounds(terms, candidate)[1])
        empirical_risk_bound, bound = proof.bounds(terms, evidence)
        holdout, trivial_risk = holdout_bound(risks, terms), risks.best_constant()
        # Last, as running the network may itself have changed it.
        audit.check_network_is_as_built(bnn, examples)

    return Certificate(
        **vars(terms),
        **vars(evidence),
        format=FORMAT,
        bound=bound,
        empirical_risk_bound=empirical_risk_bound,
        holdout_bound=holdout,
        trivial_risk=trivial_risk,
        several_targets=risks.several_targets,
        assumptions=(*of_model(bnn, choices), *of_loss(risks), *proof.assumptions),
        loss_settings=loss.settings(),
        seed=int(seed),
        model_digest=model_digest,
        data_digest=data_digest,
        platform=platform_of(bnn),
    )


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
    bnn, loss, n = risks.bnn, risks.loss, terms.n
    if bnn.provenance.split is None or risks.definition.is_noisy or {*bnn.own_latents} - bnn.unread:
        return None
    delta = math.exp(math.log(terms.delta) - math.log(terms.choices))
    if delta == 0:
        return risks.limits[1]
    risk = risks.fixed({name: bnn.net.get_parameter(name) for name in bnn.sites})
    if terms.loss in SHIPPED and loss.is_zero_or_one(risks.several_targets):
        return binomial_upper(round(risk * n), n, delta)
    return in_units(kl_upper(risk, n, delta), risks.limits)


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
        raise CertificateError('candidates applies only to predictor="draw"')
