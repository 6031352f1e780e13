"""A trained model with its certificates, and the function that they are about."""

import math
from dataclasses import dataclass, replace
from typing import Any

from pyro_pacbnn.certificates.certificate import Certificate
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.predictors.deployed import DeployedFunction
from pyro_pacbnn.predictors.posterior import PosteriorPredictor
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.tables.encode.encoder import Encoder
from pyro_pacbnn.uncertainty.predicting import DRAWS
from pyro_pacbnn.workflow.encoded import EncodedPredictor
from pyro_pacbnn.workflow.new_inputs import InputReader
from pyro_pacbnn.workflow.settings import Settings


@dataclass(frozen=True, eq=False)
class CertifiedModel:
    """The result of a job, or a run folder that was opened.

    Attributes:
        bnn: The posterior, which takes encoded inputs.
        proven: The certificates as they were proven, on encoded inputs. The main one is under
            None. A user gets `certificate()`, which includes the encoder.
    """

    settings: Settings
    encoder: Encoder
    bnn: BNN
    proven: dict[str | None, Certificate]

    def certificate(
        self,
        *,
        classes: tuple[Any, ...] | None = None,
        reader: InputReader | None = None,
        draws: int = DRAWS,
        seed: int = 0,
    ) -> Certificate:
        """The main certificate, with its whole function from the user's inputs to their labels.

        Args:
            classes: The user's label for each of the encoder's classes. By default its text.
            reader: How inputs in memory are matched with the encoder's.
            draws: Without an ensemble, how many networks describe a prediction.
            seed: Seeds those, and the draws of a Gibbs predictor.
        """
        proven = self.proven[None]
        function = proven.function
        if function is None or proven.rule is None:
            drawn = None if function is None else function.predictor
            posterior = PosteriorPredictor(self.bnn, proven.model_digest, drawn, draws, seed)
            function = DeployedFunction(posterior, self._uncertified_rule())
        predictor = EncodedPredictor(
            self.encoder,
            function.predictor,
            self.settings,
            reader or InputReader.of(self.encoder),
            self.largest_input,
        )
        classes = self.encoder.classes if classes is None else classes
        return replace(proven, function=DeployedFunction(predictor, function.rule, classes))

    @property
    def largest_input(self) -> float:
        """An encoded input beyond it is known to be in another unit."""
        return math.inf

    def _uncertified_rule(self) -> Rule:
        """It declines a close call, or a number that is less sure than the target is spread."""
        if self.encoder.classes:
            return Rule.for_classes(len(self.encoder.classes))
        within_one_deviation = math.erf(1 / math.sqrt(2))
        return Rule(
            confidence=within_one_deviation,
            tolerance=self.encoder.target_scale,
            clip=self.settings.target_range,
        )
