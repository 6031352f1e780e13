"""Certificates of a BNN, on the data that it was trained on."""

import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._processes import Team
from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.certificates.fixed_models import certify_predictor
from pyro_pacbnn.certificates.holdout.measuring import starting_rule
from pyro_pacbnn.certificates.holdout.proof import HoldOut
from pyro_pacbnn.certificates.losses import Loss
from pyro_pacbnn.certificates.losses.choosing import as_loss, certified_name
from pyro_pacbnn.certificates.losses.classification import class_count
from pyro_pacbnn.certificates.pac_bayes import audit
from pyro_pacbnn.certificates.pac_bayes.gibbs import Gibbs
from pyro_pacbnn.certificates.pac_bayes.gibbs_variants import VARIANTS
from pyro_pacbnn.certificates.pac_bayes.members import Ensembles, require_averageable
from pyro_pacbnn.certificates.pac_bayes.one_draw import OneDraw
from pyro_pacbnn.certificates.pac_bayes.proof import holdout_bound
from pyro_pacbnn.certificates.pac_bayes.risks import Risks, measuring
from pyro_pacbnn.certificates.pac_bayes.terms import draw_stream, terms_of
from pyro_pacbnn.certificates.pac_bayes.updated_ensemble import UpdatedEnsemble
from pyro_pacbnn.certificates.request import Request
from pyro_pacbnn.data.frames import column_names
from pyro_pacbnn.data.split import Split
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.network import NetworkPredictor
from pyro_pacbnn.sampling.reference_forward import outputs_mark

DEFAULT_EVALUATIONS = 200_000


@dataclass(frozen=True)
class SamplingBudget:
    """How much to sample: the arguments of `certify` with these names."""

    passes: int | None = None
    mc_method: str = "auto"
    candidates: int = 1
    members: int | None = None


@in_full_precision()
def certify_posterior(
    bnn: BNN,
    split: Split,
    request: Request,
    predictor: str,
    inequality: str,
    budget: SamplingBudget,
) -> Certificate:
    """`split` comes from `split_for`, so its counted rows are those that the prior has not seen."""
    if predictor == "ensemble":
        request, split = request.settled(split, bnn.output_likelihood.task)
    # Only what the KL will pay for has learned from the data.
    audit.check_model(bnn)
    loss = as_loss("zero-one" if request.loss is None else request.loss, bnn.output_likelihood)
    if predictor in VARIANTS:
        VARIANTS[predictor].require_loss(certified_name(loss))
    model_digest = audit.model_digest(bnn)
    if predictor == "ensemble":
        return _of_an_ensemble(bnn, split, request, loss, budget, model_digest)

    options = (predictor, budget, request.seed, loss.name, loss.settings())
    team = Team.joined(lambda: _identity(bnn, model_digest, split, options))
    stream = draw_stream(request.seed, model_digest)
    with measuring(bnn, split.counted, loss, stream, team) as risks:
        measure = _of_one_draw if predictor == "draw" else partial(_of_fresh_draws, predictor)
        certificate = measure(risks, split, request, inequality, budget, model_digest)
        # Last, as running the network may itself have changed it.
        team.gathered(lambda: audit.check_network_is_as_built(bnn, split.counted))
    return certificate


def _of_fresh_draws(
    predictor: str,
    risks: Risks,
    split: Split,
    request: Request,
    inequality: str,
    budget: SamplingBudget,
    model_digest: str,
) -> Certificate:
    passes = budget.passes or math.ceil(DEFAULT_EVALUATIONS / len(risks))
    proof = Gibbs.measured(risks, predictor, inequality, request.delta, passes, budget.mc_method)
    terms = proof.with_assumptions(terms_of(risks, split, request, model_digest))
    proof = replace(proof.with_monte_carlo_bound(terms), holdout_bound=holdout_bound(risks, terms))
    return Certificate.of(terms, proof, None)


def _of_one_draw(
    risks: Risks,
    split: Split,
    request: Request,
    inequality: str,
    budget: SamplingBudget,
    model_digest: str,
) -> Certificate:
    candidates = OneDraw.candidates(risks, inequality, budget.candidates)
    first = next(candidates)
    terms = terms_of(risks, split, request, model_digest)
    proof, weights = min(chain([first], candidates), key=lambda drawn: drawn[0].bound(terms))
    proof = replace(proof, holdout_bound=holdout_bound(risks, terms))
    terms = replace(terms, columns=risks.bnn.columns or column_names(split.given))
    predictor = NetworkPredictor.of_a_draw(risks.bnn, weights, model_digest, terms.columns)
    has_classes = risks.likelihood.task == "classification"
    classes = class_count(risks.likelihood, risks.predictions) if has_classes else 0
    rule = starting_rule(risks.loss, classes)
    return Certificate.of(terms, proof, DeployedFunction(predictor, rule))


def _of_an_ensemble(
    bnn: BNN, split: Split, request: Request, loss: Loss, budget: SamplingBudget, model_digest: str
) -> Certificate:
    require_averageable(bnn, loss)
    stream = draw_stream(request.seed, model_digest)
    with measuring(bnn, split.counted, loss, stream) as risks:
        risks.require_no_noise()
    columns = bnn.columns or column_names(split.given)
    ensembles = Ensembles(bnn, model_digest, request.seed, split.reference, columns)

    def certified(candidate: int) -> Certificate:
        predictor, log_ratio = ensembles.draw(ensembles.size(budget.members), candidate)
        kind = HoldOut if ensembles.are_free else partial(UpdatedEnsemble, kl=log_ratio)
        return certify_predictor(predictor, split, request, partial(kind, draws=budget.candidates))

    best = min(map(certified, range(budget.candidates)), key=lambda found: found.bound)
    audit.check_network_is_as_built(bnn, split.counted)
    return best


def _identity(bnn: BNN, model_digest: str, split: Split, options: object) -> dict[str, object]:
    """What processes must agree on before their counts may be added."""
    return {
        "model": (model_digest, repr(bnn.net), repr(bnn.likelihood)),
        "data": split.digest,
        "options": options,
        "networks' outputs": outputs_mark(bnn, split.counted.take(slice(32))[0]),
    }
