"""What to prove about one fixed model, beside its mean loss. Pass a list of these to `certify`.

A claim bounds the rate of some failure among some examples. All of a certificate's claims hold
together, under its one `delta`.
"""

from pyro_pacbnn.certificates.claims.kinds import (
    AnsweredError,
    Coverage,
    GroupError,
    Precision,
    Recall,
)
from pyro_pacbnn.certificates.claims.own import Claim, Outcomes
from pyro_pacbnn.certificates.claims.results import ProvenClaim

__all__ = [
    "AnsweredError",
    "Claim",
    "Coverage",
    "GroupError",
    "Outcomes",
    "Precision",
    "ProvenClaim",
    "Recall",
]
