"""A fixed average of drawn networks. A hold-out test of it holds at a level that pays for them."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from pyro_pacbnn._random import generator
from pyro_pacbnn.certificates.claims.results import stated_bound
from pyro_pacbnn.certificates.claims.thresholds import Sample, Search
from pyro_pacbnn.certificates.evidence import Effort, Evidence, Terms
from pyro_pacbnn.certificates.losses import ZeroOne
from pyro_pacbnn.certificates.losses.base import within_limits
from pyro_pacbnn.certificates.losses.classification import label_mean
from pyro_pacbnn.certificates.pac_bayes.risks import Risks, in_units
from pyro_pacbnn.certificates.predictors.base import (
    Predictor,
    require_close,
    same_kl,
    same_values,
    unit_risk,
)
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model import likelihoods
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import is_family
from pyro_pacbnn.model.dry_run import require_finite
from pyro_pacbnn.model.likelihoods.classification import for_log_probs
from pyro_pacbnn.predictors import ensemble
from pyro_pacbnn.predictors.ensemble import Reading
from pyro_pacbnn.sampling.density import scored_draws
from pyro_pacbnn.stats.binomial import log_level, rate_upper
from pyro_pacbnn.stats.inequalities import kl_inverse


class Ensemble(Predictor):
    name = "ensemble"
    subject = "this one fixed model"
    is_one_network = True
    kl_label = "log q - log p"

    def evidence(self, risks: Risks, effort: Effort) -> Iterator[Evidence]:
        risks.require_no_noise()
        request, bnn = effort.request, risks.bnn
        assert request is not None
        is_hold_out, tests = guide_is_prior(bnn), 1 + len(request.rates)
        for candidate in range(effort.candidates):
            draws, log_ratio = members_of(bnn, request.members, risks.stream, candidate)
            network = ensemble.Ensemble(bnn, draws, request.familiarity)
            sample = _read(risks, network, draws)
            choices = request.choices * effort.candidates * tests
            level = log_level(
                request.delta, choices, None if is_hold_out else log_ratio, len(risks)
            )
            search = Search(request.rates, sample, request.rule, level)
            # The 0-1 loss is that of the rule's predictions. Any other reads the module's outputs.
            reads_rule = type(risks.loss) is ZeroOne
            wrong = sample.under(search.rule, "prediction").wrong if reads_rule else None
            yield Evidence(
                empirical_risk=_mean_loss(risks, sample, wrong),
                kl=log_ratio,
                draws=effort.candidates,
                mc_method="none",
                passes=1,
                batch_size=len(risks),
                batch_risks=(),
                network=network,
                members=request.members,
                is_hold_out=is_hold_out,
                grid=search.grid if reads_rule else 1,
                claims=search.claims(),
                rule=search.rule,
            )

    def bounds(self, terms: Terms, evidence: Evidence) -> tuple[float, float]:
        risk, level = unit_risk(terms, evidence), _level(terms, evidence, evidence.grid)
        if terms.inequality == "binomial":
            bound = rate_upper(math.ceil(risk * terms.n - 1e-6), terms.n, level)
        else:
            bound = kl_inverse(risk, -level / terms.n)
        return in_units(risk, terms.loss_range), in_units(bound, terms.loss_range)

    def check(self, terms: Terms, evidence: Evidence, bnn: BNN, stream: int) -> str:
        if evidence.rule is None or min(evidence.members, evidence.grid) < 1:
            raise CertificateError("the certificate of an ensemble lacks its rule or its members")
        if evidence.is_hold_out and not guide_is_prior(bnn):
            raise CertificateError("the certificate pays nothing for a guide that is not the prior")
        for claim in evidence.claims:
            count, level = max(claim.count, claim.allowed), _level(terms, evidence, claim.grid)
            found = stated_bound(count, claim.n, level, claim.is_lower)
            require_close(f"bound on {claim.name}", claim.bound, found, 1e-9, 1e-12)
        fault = (
            f"the certificate's log q - log p is {evidence.kl:.10g}, which its draws do not give"
        )
        stored: Any = evidence.network
        for candidate in range(evidence.draws):
            draws, log_ratio = members_of(bnn, evidence.members, stream, candidate)
            if same_kl(log_ratio, evidence.kl):
                fault = "the stored network is not the certified ensemble"
                familiarity = getattr(stored, "familiarity", None)
                if stored is None or same_values(
                    stored, ensemble.Ensemble(bnn, draws, familiarity)
                ):
                    return "the ensemble's members and their price match the model"
        raise CertificateError(fault)


def guide_is_prior(bnn: BNN) -> bool:
    """No training has touched it, and its tensors are the prior's but for the rounding of a log."""
    bnn.note_training()
    if not bnn.latents:
        return True
    normals, priors = bnn.variational.normals(), bnn.fixed_priors()
    if bnn.provenance.is_trained or normals is None or priors is None:
        return False
    return all(
        name in priors
        and is_family(priors[name], "Normal")
        and bool((priors[name].loc == loc).all())
        and torch.allclose(scale, priors[name].scale, rtol=2e-6, atol=0)
        for name, (loc, scale) in normals.items()
    )


def members_of(
    bnn: BNN, count: int, stream: int, candidate: int
) -> tuple[list[dict[str, Tensor]], float]:
    """The members' weights, and the sum of their log q - log p."""
    if guide_is_prior(bnn):
        return [*_from_the_prior(bnn, count, generator(stream, "members", candidate))], 0.0
    draws = [*scored_draws(bnn, count, stream, "members", candidate)]
    return [draw.weights for draw in draws], math.fsum(draw.log_ratio for draw in draws)


def _from_the_prior(bnn: BNN, count: int, noise: torch.Generator) -> Iterator[dict[str, Tensor]]:
    """The noise is drawn on the CPU, so that a seed names the same members on any device."""
    priors = bnn.fixed_priors() or {}
    for _ in range(count):
        steps = {n: torch.randn(z.shape, generator=noise) for n, z in bnn.latents.items()}
        latents = {n: priors[n].loc + priors[n].scale * bnn.place(e) for n, e in steps.items()}
        yield bnn.weights_at(latents)


def _level(terms: Terms, evidence: Evidence, grid: int) -> float:
    choices = terms.choices * evidence.draws * (1 + len(evidence.claims)) * grid
    return log_level(terms.delta, choices, None if evidence.is_hold_out else evidence.kl, terms.n)


def _read(risks: Risks, network: ensemble.Ensemble, draws: list[dict[str, Tensor]]) -> Sample:
    is_own_loss = not risks.loss.reads_predictions

    def run(x: Tensor) -> tuple[Tensor, tuple[Reading, Tensor]]:
        if (inputs := risks.inputs(x)) is x or risks.bnn.observer is not None:
            predictions = network.predictions(x)
        else:
            predictions = torch.stack([risks.definition.run(w, inputs) for w in draws])
        require_finite(predictions)
        own = predictions[0].cpu().clone() if is_own_loss else torch.empty(0)
        return predictions[0], (Reading.joined([network.read(x, predictions)]), own)

    results, targets = zip(*risks.judged_pass(run, draws[0]), strict=True)
    (parts, own), y = zip(*results, strict=True), torch.cat(targets)
    if is_own_loss:
        _require_same_meaning(risks, torch.cat(own).double(), y)
    return Sample(Reading.joined(parts), y)


def _require_same_meaning(risks: Risks, outputs: Tensor, y: Tensor) -> None:
    """A loss of the user's was written for one network's outputs, and will get an average."""
    reader = risks.likelihood
    given = reader.log_probs(outputs) if reader.task == "classification" else reader.mean(outputs)
    with suppress(IndexError, RuntimeError):
        before = risks.loss(reader, outputs, y).double()
        after = risks.loss(reader, _as_the_network_gives(reader, given, outputs), y).double()
        if torch.allclose(before, after, atol=1e-5):
            return
    raise CertificateError(
        "an ensemble gives log-probabilities or a mean, on which your loss differs from its value "
        "on the network's own outputs. Write it in terms of outputs.softmax(-1), or of the mean"
    )


def _mean_loss(risks: Risks, sample: Sample, wrong: Tensor | None) -> float:
    if wrong is not None:
        return float(label_mean(risks.likelihood, wrong.double(), sample.y).mean())
    reader: Any = likelihoods.Gaussian()
    if risks.likelihood.task == "classification":
        reader = for_log_probs(risks.likelihood)
    outputs, loss = sample.reading.outputs, risks.loss
    if not loss.reads_predictions:
        outputs = _as_the_network_gives(risks.likelihood, outputs, risks.outputs)
    values = loss(reader, outputs, sample.y).double()
    return float(within_limits(loss.name, values, len(outputs), *risks.limits).mean())


def _as_the_network_gives(reader: Any, outputs: Tensor, own: Tensor) -> Tensor:
    """A loss of the user's was written for the shape of their network's outputs."""
    if outputs[0].numel() == 2 * own[0].numel():  # One logit stands for two classes.
        outputs = outputs[..., 1] - outputs[..., 0]
    outputs = outputs.movedim(-1, getattr(reader, "class_axis", -1))
    return outputs.reshape(-1, *own.shape[1:]) if outputs[0].numel() == own[0].numel() else outputs
