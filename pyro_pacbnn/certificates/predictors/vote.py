"""The majority vote, which errs only where at least half of the draws do."""

from torch import Tensor

from pyro_pacbnn.certificates.losses.classification import label_mean, mistakes
from pyro_pacbnn.certificates.pac_bayes.risks import Risks
from pyro_pacbnn.certificates.predictors.gibbs import Gibbs


class Vote(Gibbs):
    name = scored_as = "vote"
    subject = "the majority vote over all weight draws"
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
