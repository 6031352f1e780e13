"""What to prove about one fixed model, beside its mean loss. Pass a list of these to `certify`.

A claim bounds the mean of some failure among some examples. All of a certificate's claims hold
together, under its one `delta`.
"""

from pyro_pacbnn.certificates.claims.auc import AUC
from pyro_pacbnn.certificates.claims.cost import Cost
from pyro_pacbnn.certificates.claims.f1 import F1
from pyro_pacbnn.certificates.claims.gap import Gap
from pyro_pacbnn.certificates.claims.groups import GroupError
from pyro_pacbnn.certificates.claims.kinds import AnsweredError, Coverage, Precision, Recall
from pyro_pacbnn.certificates.claims.own import Claim, Outcomes
from pyro_pacbnn.certificates.claims.results import ProvenClaim

__all__ = [
    "AUC",
    "F1",
    "AnsweredError",
    "Claim",
    "Cost",
    "Coverage",
    "Gap",
    "GroupError",
    "Outcomes",
    "Precision",
    "ProvenClaim",
    "Recall",
]
