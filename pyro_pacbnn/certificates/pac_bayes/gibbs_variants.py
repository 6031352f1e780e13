"""The predictors whose risk is at most a multiple of some Gibbs risk."""

from torch import Tensor

from pyro_pacbnn.certificates.losses.classification import label_mean, label_probability, mistakes
from pyro_pacbnn.certificates.pac_bayes.risks import Risks
from pyro_pacbnn.errors import CertificateError


class FreshWeights:
    """The Gibbs predictor itself, and the base of the others.

    Attributes:
        subject: What a certificate's sentence calls it.
        scored_as: Its name in the table of `evaluate`.
        losses: The names of the losses that the proof covers, or None for all.
        draws_at_once: k independent draws are one draw from q x ... x q, with k times the KL.
    """

    name = "gibbs"
    subject = "the network with fresh weights drawn for each prediction"
    scored_as = "gibbs"
    losses: tuple[str, ...] | None = None
    assumptions: tuple[str, ...] = ()
    draws_at_once = 1

    def statistic(self, risks: Risks, outputs: list[Tensor], targets: Tensor) -> Tensor:
        """What is measured on each example, in [0, 1], from the outputs of each draw."""
        return risks.unit_loss(outputs, targets)

    def factor(self, loss: str) -> int:
        """How many times its risk may exceed the mean of the statistic."""
        return 1

    def require_loss(self, loss: str) -> None:
        if self.losses is not None and loss not in self.losses:
            raise CertificateError(
                f"no bound on the loss {loss!r} of the {self.name} follows from the Gibbs risk: "
                'use predictor="gibbs", "draw" or "ensemble"'
            )


class Vote(FreshWeights):
    """The majority vote errs only where at least half of the draws do."""

    name = "vote"
    subject = "the majority vote over all weight draws"
    scored_as = "vote"
    losses = ("zero-one",)
    assumptions = ("The predictor uses the whole posterior, not one frozen set of draws.",)

    def factor(self, loss: str) -> int:
        return 2


class TandemVote(Vote):
    """Where half of the draws err, two independent ones both err a quarter of the time."""

    name = "tandem-vote"
    draws_at_once = 2

    def statistic(self, risks: Risks, outputs: list[Tensor], targets: Tensor) -> Tensor:
        first, second = (mistakes(risks.likelihood, drawn, targets) for drawn in outputs)
        return label_mean(risks.likelihood, (first & second).double(), targets)

    def factor(self, loss: str) -> int:
        return 4


class Average(FreshWeights):
    """The averaged probabilities err only where p(y) <= 1/2, and Jensen bounds their NLL."""

    name = "average"
    subject = "the average prediction over all weight draws"
    scored_as = "average"
    losses = ("zero-one", "nll")
    assumptions = Vote.assumptions

    def statistic(self, risks: Risks, outputs: list[Tensor], targets: Tensor) -> Tensor:
        if risks.loss.name == "nll":
            return risks.unit_loss(outputs, targets)
        missed = 1 - label_probability(risks.likelihood, outputs[0], targets)
        return label_mean(risks.likelihood, missed, targets)

    def factor(self, loss: str) -> int:
        return 1 if loss == "nll" else 2


VARIANTS: dict[str, FreshWeights] = {
    v.name: v for v in (FreshWeights(), Vote(), TandemVote(), Average())
}
