"""Predictors for a certificate that can be read, and cannot decide. Each says why."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.predictors.base import OuterPredictor, Predictor, Scores
from pyro_pacbnn.storage.specs import Spec


@dataclass(eq=False)
class WithoutCode(Predictor):
    """For a certificate that was opened without the caller's code.

    Attributes:
        cause: What to pass.
        description: That of the stored predictor, so that it can be saved again as it is.
        tensors: Its tensors.
    """

    cause: str
    model_digest: str
    description: Spec | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def __call__(self, x: Any) -> Scores:
        raise CertificateError(self.cause)

    @property
    def digest(self) -> str:
        return self.model_digest


@dataclass(eq=False)
class Incomplete(OuterPredictor):
    """For a pickled certificate that has its network, and lacks another part of its function."""

    cause: str
    inner: Predictor

    def __call__(self, x: Any) -> Scores:
        raise CertificateError(self.cause)
