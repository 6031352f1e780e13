"""One drawn network, by the disintegrated bound: log q - log p at the draw stands for the KL."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

from torch import nn

from pyro_pacbnn.certificates.pac_bayes.proof import PacBayes, same_kl, same_values
from pyro_pacbnn.certificates.pac_bayes.risks import Risks
from pyro_pacbnn.certificates.proof import Terms
from pyro_pacbnn.certificates.rechecking import require_positive_counts
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.sampling.density import scored_draws
from pyro_pacbnn.sampling.reference_forward import Weights
from pyro_pacbnn.stats.inequalities import risk_bound


@dataclass(frozen=True, kw_only=True)
class OneDraw(PacBayes):
    """`kl` is log q - log p at the drawn weights, with any price of a learned prior.

    `draws` is the number of candidates.
    """

    kind: ClassVar[str] = "one-draw"
    predictors: ClassVar[tuple[str, ...]] = ("draw",)

    @classmethod
    def candidates(
        cls, risks: Risks, inequality: str, count: int
    ) -> Iterator[tuple[Self, Weights]]:
        """The proof for each of `count` draws, which pays for a choice among them."""
        risks.require_no_noise()
        low, high = risks.limits
        for draw in scored_draws(risks.bnn, count, risks.stream, "candidate"):
            if not math.isfinite(draw.log_ratio):
                raise CertificateError("log q - log p is not finite at the drawn network")
            proof = cls(
                predictor="draw",
                empirical_risk=low + (high - low) * risks.fixed(draw.weights),
                inequality=inequality,
                kl=draw.log_ratio + risks.bnn.program.price,
                draws=count,
            )
            yield proof, draw.weights

    def bound(self, terms: Terms) -> float:
        risk = terms.scaled(self.empirical_risk)
        choices = terms.choices * self.draws
        bound = risk_bound(self.inequality, risk, self.kl, terms.n, terms.delta, choices)
        return terms.in_units(bound)

    def subject(self, terms: Terms) -> str:
        return "this one drawn network"

    def figures(self) -> dict[str, str]:
        own = {"log q - log p": f"{self.kl:,.1f} nats"}
        if self.draws > 1:
            own["candidates"] = f"{self.draws:,}"
        return own | super().figures()

    def _recheck_price(self, terms: Terms, bnn: BNN, network: nn.Module | None, stream: int) -> str:
        require_positive_counts(self.draws)
        fault = f"the certificate's log q - log p is {self.kl:.10g}, which none of its draws gives"
        for draw in scored_draws(bnn, self.draws, stream, "candidate"):
            if not same_kl(draw.log_ratio + bnn.program.price, self.kl):
                continue
            forms = (form.network(draw.weights) for form in (bnn, bnn.predicting()))
            if network is None or any(same_values(network, form) for form in forms):
                return "log q - log p at the drawn network matches the model"
            fault = "the stored network is not the certified draw"
        raise CertificateError(fault)

    def _measured_again(self, terms: Terms, risks: Risks) -> Self:
        found = (proof for proof, _ in self.candidates(risks, self.inequality, self.draws))
        # Rounding might pick another candidate, and any of them is paid for.
        alike = (proof for proof in found if same_kl(proof.kl, self.kl))
        return min(alike, key=lambda proof: proof.bound(terms))
