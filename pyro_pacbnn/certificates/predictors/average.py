"""The averaged probabilities. They err only where p(y) <= 1/2, and Jensen bounds their NLL."""

from torch import Tensor

from pyro_pacbnn.certificates.losses.classification import label_mean, label_probability
from pyro_pacbnn.certificates.pac_bayes.risks import Risks
from pyro_pacbnn.certificates.predictors.gibbs import Gibbs
from pyro_pacbnn.certificates.predictors.vote import Vote


class Average(Gibbs):
    name = scored_as = "average"
    subject = "the average prediction over all weight draws"
    losses = ("zero-one", "nll")
    assumptions = Vote.assumptions

    def statistic(self, risks: Risks, outputs: list[Tensor], targets: Tensor) -> Tensor:
        if risks.loss.name == "nll":
            return risks.unit_loss(outputs, targets)
        missed = 1 - label_probability(risks.likelihood, outputs[0], targets)
        return label_mean(risks.likelihood, missed, targets)

    def factor(self, loss: str) -> int:
        return 1 if loss == "nll" else 2
