"""One drawn network, by the disintegrated bound: log q - log p at the draw stands for the KL."""

import math
from collections.abc import Iterator

from pyro_pacbnn.certificates.evidence import Effort, Evidence, Terms
from pyro_pacbnn.certificates.pac_bayes.risks import Risks, in_units
from pyro_pacbnn.certificates.predictors.base import Predictor, same_kl, same_values, unit_risk
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.sampling.density import scored_draws
from pyro_pacbnn.stats.inequalities import risk_bound


class Draw(Predictor):
    name = "draw"
    subject = "this one drawn network"
    is_one_network = True
    kl_label = "log q - log p"

    def evidence(self, risks: Risks, effort: Effort) -> Iterator[Evidence]:
        risks.require_no_noise()
        low, high = risks.limits
        for draw in scored_draws(risks.bnn, effort.candidates, risks.stream, "candidate"):
            if not math.isfinite(draw.log_ratio):
                raise CertificateError("log q - log p is not finite at the drawn network")
            yield Evidence(
                empirical_risk=low + (high - low) * risks.fixed(draw.weights),
                kl=draw.log_ratio,
                draws=effort.candidates,
                mc_method="none",
                passes=1,
                batch_size=len(risks),
                batch_risks=(),
                network=risks.bnn.network(draw.weights),
            )

    def bounds(self, terms: Terms, evidence: Evidence) -> tuple[float, float]:
        risk, choices = unit_risk(terms, evidence), terms.choices * evidence.draws
        bound = risk_bound(terms.inequality, risk, evidence.kl, terms.n, terms.delta, choices)
        return in_units(risk, terms.loss_range), in_units(bound, terms.loss_range)

    def check(self, terms: Terms, evidence: Evidence, bnn: BNN, stream: int) -> str:
        if evidence.mc_method != "none":
            raise CertificateError(f"the method {evidence.mc_method!r} does not fit {self.name!r}")
        fault = (
            f"the certificate's log q - log p is {evidence.kl:.10g}, which none of its draws gives"
        )
        for draw in scored_draws(bnn, evidence.draws, stream, "candidate"):
            if same_kl(draw.log_ratio, evidence.kl):
                fault, stored = "the stored network is not the certified draw", evidence.network
                forms = (form.network(draw.weights) for form in (bnn, bnn.predicting()))
                if stored is None or any(same_values(stored, form) for form in forms):
                    return "log q - log p at the drawn network matches the model"
        raise CertificateError(fault)
