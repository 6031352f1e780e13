"""`certify`: from a model and its data to a proven bound on its risk."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from pyro_pacbnn._checks import require_count, require_one_of, require_probability
from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.claims.rates import ClaimSpec
from pyro_pacbnn.certificates.fixed_models import certify_held_out
from pyro_pacbnn.certificates.losses.base import Loss
from pyro_pacbnn.certificates.pac_bayes.gibbs import MC_METHODS
from pyro_pacbnn.certificates.pac_bayes.gibbs_variants import VARIANTS
from pyro_pacbnn.certificates.pac_bayes.terms import split_for
from pyro_pacbnn.certificates.posteriors import SamplingBudget, certify_posterior
from pyro_pacbnn.certificates.request import Request, as_claims, as_classes
from pyro_pacbnn.certificates.row_structure import RowStructure, as_declared
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.data.seen import require_recognisable
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.stats.inequalities import INEQUALITIES

PREDICTORS = ("gibbs", "draw", "ensemble", *(name for name in VARIANTS if name != "gibbs"))


@in_full_precision()
def certify(
    model: Any,
    data: Data,
    *,
    loss: str | Loss | None = None,
    predictor: str | None = None,
    claims: Sequence[ClaimSpec] = (),
    members: int | None = None,
    groups: Any = None,
    time: Any = None,
    distinct: bool = False,
    independent: bool = False,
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
    """Prove an upper bound on a model's risk: its expected loss on a new example.

    A `BNN` is certified on the data that it was trained on. With kl^-1(r, c) the largest p whose
    Bernoulli KL from r is at most c, its default is

        r     = kl^-1(measured risk, log(1/delta_mc) / draws)
        bound = kl^-1(r, (KL + log(2 choices sqrt(n) / (delta - delta_mc))) / n)

    for a loss scaled to [0, 1]. It needs independent examples and a prior that has not seen
    them. An ensemble gets the exact binomial tail, at a level that pays for its draws. So does any
    other model, on examples that it has not seen. Choose every option before looking at the result.

    Args:
        model: A trained `BNN`. With `held_out`, a plain module that gives logits or numbers, a
            fitted scikit-learn estimator or `Pipeline`, or a function that gives probabilities or
            numbers. It is not changed.
        data: A BNN's training data. With a fitted prior, only the examples held back from the
            prior are counted. For an estimator or a function, a pair of inputs and targets in the
            form that it takes.
        loss: `"zero-one"`, `"nll"`, or an object from `losses`. The default is the first, or for
            one fixed model's regression a `Tolerance` of half the targets' standard deviation
            without their outliers.
        predictor: `"ensemble"` is a fixed average of drawn networks, and `"draw"` is one of them.
            Both come back as `.network`, and work for any prior and any guide with a density.
            `"gibbs"` draws fresh weights for each prediction. `"vote"` and `"tandem-vote"` are
            two bounds on the majority vote, and `"average"` bounds the model average. The default
            is `"gibbs"`, or `"ensemble"` with any of `claims`, `members`, `classes` or `held_out`.
        claims: Objects from `claims`, for one fixed model. They share `delta` with the loss.
        members: The ensemble's size. By default 20 if the guide is still the prior. Otherwise it
            is 1, since each member then costs about the KL.
        groups: The subject of each row, by position, as `fit_prior` was given it. One random row
            of each subject counts.
        time: With `held_out`, the time of each row of a series that came after the model's
            training, or `"row-order"`. The first fifth sets a spacing, at which the rest counts.
        distinct: Count one of each set of equal rows.
        independent: Your word that the rows are independent. Without it they are checked for
            repeated subjects, copies and time order, and refused if they show any.
        classes: The names of the outputs 0, 1, 2, ..., for claims to use and `decide` to return.
            An estimator has its own.
        held_out: Your word that `model` has never seen `data`.
        inequality: `"kl"`, `"mcallester"`, `"quadratic"`, `"lambda"` or `"catoni"`.
        delta: The total probability that the bound fails.
        passes: Passes over the examples. By default, enough for 200,000 evaluations.
        mc_method: `"per-example"` gives each example its own draw. `"shared-betting"` and
            `"shared-kl"` share one by the batch. `"auto"` takes the first where it is exact and
            cheap, and betting elsewhere.
        choices: The size of the whole grid that the model and its settings were picked from
            with the bound's examples in view, not the number tried.
        candidates: For an ensemble or a draw, draw this many, pay for them, and keep the best.
        seed: Seeds the draws, in a stream that training never uses.

    Raises:
        CertificateError: If no valid certificate can be given. It names the way out.
    """
    request = checked_request(loss, claims, as_classes(classes), delta, choices, seed)
    needs_ensemble = bool(request.claims or request.classes or held_out) or members is not None
    predictor = _chosen_predictor(predictor, inequality, needs_ensemble)
    budget = _checked_budget(predictor, inequality, passes, mc_method, candidates, members)
    rows = RowStructure(groups=groups, time=time, distinct=distinct, independent=independent)
    if held_out:
        certificate = certify_held_out(model, data, rows, request)
        return as_declared(certificate, distinct=distinct, independent=independent)
    if not isinstance(model, BNN):
        raise TypeError(
            f"expected a BNN, not {type(model).__name__}. To certify a trained model on data that "
            "it has not seen, pass held_out=True. To train a network, wrap it in BNN(net)"
        )
    require_recognisable(model.provenance.seen)
    split = rows.after_training(split_for(model, data, groups, seed), model.provenance.split)
    rows.check(split, model.output_likelihood.task)
    certificate = certify_posterior(model, split, request, predictor, inequality, budget)
    return as_declared(certificate, distinct=distinct, independent=independent)


def checked_request(
    loss: str | Loss | None,
    claims: object,
    classes: tuple[Any, ...],
    delta: float,
    choices: int,
    seed: int,
) -> Request:
    try:
        require_probability("delta", delta)
        require_count("choices", choices)
    except ValueError as error:
        raise CertificateError(*error.args) from None
    if not isinstance(seed, Integral):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    return Request(
        loss=loss,
        claims=as_claims(claims),
        classes=classes,
        delta=float(delta),
        choices=int(choices),
        seed=int(seed),
    )


def _chosen_predictor(predictor: str | None, inequality: str, needs_ensemble: bool) -> str:
    if predictor is None:
        predictor = "ensemble" if needs_ensemble else "gibbs"
    if needs_ensemble and predictor != "ensemble":
        raise CertificateError('claims, members, classes and held_out need predictor="ensemble"')
    if predictor == "ensemble" and inequality != "kl":
        raise CertificateError("an ensemble gets the exact tail, which no inequality improves on")
    return predictor


def _checked_budget(
    predictor: str,
    inequality: str,
    passes: int | None,
    mc_method: str,
    candidates: int,
    members: int | None,
) -> SamplingBudget:
    try:
        require_one_of("predictor", predictor, PREDICTORS)
        require_one_of("inequality", inequality, INEQUALITIES)
        require_one_of("mc_method", mc_method, ("auto", *MC_METHODS))
        require_count("candidates", candidates)
        require_count("passes", 1 if passes is None else passes)
        require_count("members", 1 if members is None else members)
    except ValueError as error:
        raise CertificateError(*error.args) from None
    if candidates > 1 and predictor in VARIANTS:
        raise CertificateError('candidates applies only to predictor="draw" or "ensemble"')
    return SamplingBudget(
        passes and int(passes), mc_method, int(candidates), members and int(members)
    )
