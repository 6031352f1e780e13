"""What the Gibbs proof and the proof for one draw share: a KL, and the plain hold-out figure."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from pyro_pacbnn._random import seeded
from pyro_pacbnn.certificates import rechecking
from pyro_pacbnn.certificates.losses.choosing import as_loss, is_a_count
from pyro_pacbnn.certificates.pac_bayes import audit
from pyro_pacbnn.certificates.pac_bayes.risks import Risks, measuring
from pyro_pacbnn.certificates.pac_bayes.terms import draw_stream, terms_again
from pyro_pacbnn.certificates.proof import Proof, Remeasuring, Terms
from pyro_pacbnn.certificates.wording import rounded
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.stats.inequalities import binomial_upper
from pyro_pacbnn.stats.monte_carlo import kl_upper


@dataclass(frozen=True, kw_only=True)
class PacBayes(Proof[BNN]):
    """A bound on a posterior that has learned from the counted examples, and pays its KL.

    Attributes:
        kl: What it pays.
        draws: The number of independent draws of the weights.
        holdout_bound: With a fitted prior, the plain hold-out bound on the prior's own network.
    """

    kl: float
    draws: int
    holdout_bound: float | None = None

    def recheck(
        self, terms: Terms, model: BNN, network: nn.Module | None, again: Remeasuring | None
    ) -> list[str]:
        stream = draw_stream(terms.seed, terms.model_digest)
        passed = [self._recheck_price(terms, model, network, stream)]
        if again is None:
            return passed
        loss = as_loss(again.loss, model.output_likelihood)
        with measuring(model, again.split.counted, loss, stream) as risks:
            passed.append(self._recheck_risk(terms, risks))
            passed += self._recheck_holdout(terms, risks)
            found = terms_again(terms, risks, again.split)
            rechecking.require_same_terms(terms, self.with_assumptions(found))
            audit.check_network_is_as_built(model, again.split.counted)
        return passed

    def with_assumptions(self, terms: Terms) -> Terms:
        """The terms, with anything more that this proof assumes."""
        return terms

    def figures(self) -> dict[str, str]:
        if self.holdout_bound is None:
            return {}
        separate = "(a separate claim, on the prior's network)"
        return {"hold-out bound": f"{rounded(self.holdout_bound, 4)} {separate}"}

    @abstractmethod
    def _recheck_price(self, terms: Terms, bnn: BNN, network: nn.Module | None, stream: int) -> str:
        """Confirm what needs no data, and say what that was."""

    @abstractmethod
    def _measured_again(self, terms: Terms, risks: Risks) -> Self: ...

    def _measured_figures(self) -> dict[str, float]:
        return {"empirical risk": self.empirical_risk}

    def _is_repeatable(self, terms: Terms, bnn: BNN) -> bool:
        """Whether measuring again here makes the same draws."""
        return True

    def _is_within_sampling_error(self, terms: Terms, found: "PacBayes") -> bool:
        return False

    def _recheck_risk(self, terms: Terms, risks: Risks) -> str:
        def measure(rounding: AbstractContextManager[Any] | None) -> "PacBayes":
            with risks.under(rounding), seeded(risks.stream, "network noise"):
                return self._measured_again(terms, risks)

        proof = measure(None)
        rechecking.require_close("number of draws", self.draws, proof.draws)
        stored = self._measured_figures()
        found = proof._measured_figures()
        if rechecking.are_equal(terms, stored, found):
            return rechecking.MATCHES
        if self._is_repeatable(terms, risks.bnn):
            if rechecking.rounding_explains(
                terms, stored, found, lambda r: measure(r)._measured_figures(), risks.bnn.dtype
            ):
                return rechecking.but_for_rounding(proof.empirical_risk, proof.bound(terms))
        elif self._is_within_sampling_error(terms, proof):
            return (
                "the draws or the rounding of the certificate's platform cannot be repeated on "
                "this one, so the empirical risk is confirmed only within Monte Carlo error; "
                + rechecking.here(proof.empirical_risk, proof.bound(terms))
            )
        raise rechecking.mismatch(stored, found)

    def _recheck_holdout(self, terms: Terms, risks: Risks) -> list[str]:
        def measure(rounding: AbstractContextManager[Any] | None) -> Mapping[str, float]:
            with risks.under(rounding):
                bound = holdout_bound(risks, terms)
            return {"hold-out bound": math.nan if bound is None else bound}

        if self.holdout_bound is None:
            return []
        stored = {"hold-out bound": self.holdout_bound}
        found = measure(None)
        if rechecking.are_equal(terms, stored, found):
            return []
        if not rechecking.rounding_explains(terms, stored, found, measure, risks.bnn.dtype):
            raise rechecking.mismatch(stored, found)
        here = found["hold-out bound"]
        return [f"the hold-out bound matches the data but for rounding; here it is {here:.4g}"]


def holdout_bound(risks: Risks, terms: Terms) -> float | None:
    """The plain test-set bound on a fitted prior's own network."""
    bnn = risks.bnn
    reads_own_latents = set(bnn.own_latents) - bnn.nuisance_latents
    if bnn.provenance.split is None or risks.reference.is_noisy or reads_own_latents:
        return None
    delta = math.exp(math.log(terms.delta) - math.log(terms.choices))
    if delta == 0:
        return risks.limits[1]
    risk = risks.fixed({name: bnn.net.get_parameter(name) for name in bnn.sites})
    if is_a_count(terms.loss, risks.several_targets):
        return binomial_upper(round(risk * terms.n), terms.n, delta)
    return terms.in_units(kl_upper(risk, terms.n, delta))


def same_kl(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-3)


def same_values(first: nn.Module, second: nn.Module) -> bool:
    """Compared under all their names, since members may share or repeat a frozen layer."""
    ours, theirs = (
        dict(module.named_parameters(remove_duplicate=False))
        | dict(module.named_buffers(remove_duplicate=False))
        for module in (first, second)
    )
    distinct = {(id(ours.get(name)), id(value)): name for name, value in theirs.items()}
    return ours.keys() == theirs.keys() and all(
        ours[name].shape == theirs[name].shape
        and torch.allclose(ours[name].to(theirs[name]), theirs[name])
        for name in distinct.values()
    )
