"""A claim again, from what a certificate has stored of it."""

from typing import Any

from pyro_pacbnn.certificates.claims.auc import AUC
from pyro_pacbnn.certificates.claims.cost import Cost
from pyro_pacbnn.certificates.claims.f1 import F1
from pyro_pacbnn.certificates.claims.kinds import AnsweredError, Coverage, Precision, Recall
from pyro_pacbnn.certificates.claims.rates import ClaimSpec

STORABLE: dict[str, Any] = {
    kind.__name__: kind for kind in (Recall, Precision, F1, AUC, Cost, AnsweredError, Coverage)
}


def asked_again(stored: dict[str, Any]) -> ClaimSpec:
    """The inverse of `ClaimSpec.stored`."""
    settings = dict(stored)
    return STORABLE[settings.pop("type")](**settings)
