"""A Bayesian neural network as a learner."""

from dataclasses import dataclass, field, replace

import pandas as pd
from torch import nn

from pyro_pacbnn.certificates.pac_bayes import audit
from pyro_pacbnn.certificates.pac_bayes.members import Ensembles
from pyro_pacbnn.data.split import TrainingPart
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.dry_run import trial_outputs
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.predictors.network import NetworkPredictor, rows_to_try_alone
from pyro_pacbnn.workflow.training import Trainer


@dataclass(eq=False)
class NetworkLearner:
    """It trains a posterior, and gives a fixed average of networks that are drawn from it.

    Attributes:
        bnn: After `fit`, that posterior.
        history: After `fit`, its training history.
    """

    net: nn.Module
    trainer: Trainer
    bnn: BNN = field(init=False)
    history: pd.DataFrame = field(init=False)

    def fit(self, train: TrainingPart) -> NetworkPredictor:
        self.bnn, self.history = self.trainer.on_the_first_part(self.net, train)
        # A saved model notices other code only if it knows the form of its inputs.
        with evaluating(self.bnn):
            trial_outputs(self.bnn, train.examples.take(slice(2))[0])
        audit.check_model(self.bnn)
        digest = audit.model_digest(self.bnn)
        ensembles = Ensembles(self.bnn, digest, self.trainer.settings.seed, train.reference)
        predictor = ensembles.draw(ensembles.size(None))[0]
        return replace(predictor, rows_tried_alone=rows_to_try_alone(self.net, train.examples))
