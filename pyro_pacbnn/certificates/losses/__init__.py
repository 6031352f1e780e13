"""Bounded losses, which a certificate needs.

Their constants must be fixed without looking at the bound's examples, or paid for with `choices`.
"""

from pyro_pacbnn.certificates.losses.base import Loss
from pyro_pacbnn.certificates.losses.classification import SmoothedNLL, ZeroOne
from pyro_pacbnn.certificates.losses.own import Bounded
from pyro_pacbnn.certificates.losses.regression import (
    CappedSquaredError,
    ClippedSquaredError,
    RelativeTolerance,
    Tolerance,
)

__all__ = [
    "Bounded",
    "CappedSquaredError",
    "ClippedSquaredError",
    "Loss",
    "RelativeTolerance",
    "SmoothedNLL",
    "Tolerance",
    "ZeroOne",
]
