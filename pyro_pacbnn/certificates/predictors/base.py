"""What `certify` and `verify` ask of a predictor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch

from pyro_pacbnn.certificates.evidence import Effort, Evidence, Terms
from pyro_pacbnn.certificates.pac_bayes.risks import Risks
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN


class Predictor(ABC):
    """A way to predict with a posterior, and the proof of a bound on its risk.

    Attributes:
        subject: What a certificate's sentence calls it.
        scored_as: Its name in the table of `evaluate`, if it has one.
        losses: The names of the losses that the proof covers, or None for all.
        monte_carlo_share: The share of delta that its Monte Carlo step spends.
        is_one_network: Whether it is fixed, so that its risk is measured without sampling.
        kl_label: What the evidence's `kl` is.
    """

    name: str
    subject: str
    scored_as: str | None = None
    losses: tuple[str, ...] | None = None
    assumptions: tuple[str, ...] = ()
    monte_carlo_share = 0.0
    is_one_network = False
    kl_label = "KL"

    @abstractmethod
    def evidence(self, risks: Risks, effort: Effort) -> Iterator[Evidence]:
        """The measurements of each candidate. `bounds` must pay for choosing among them."""

    @abstractmethod
    def bounds(self, terms: Terms, evidence: Evidence) -> tuple[float, float]:
        """Upper bounds on the empirical risk and on the risk, in the loss's units."""

    @abstractmethod
    def check(self, terms: Terms, evidence: Evidence, bnn: BNN, stream: int) -> str:
        """Confirm what of the evidence needs no data, and say what that was."""

    def factor(self, loss: str) -> int:
        """How many times its risk may exceed that of the measured statistic."""
        return 1

    def require_loss(self, loss: str) -> None:
        if self.losses is not None and loss not in self.losses:
            raise CertificateError(
                f"no bound on the loss {loss!r} of the {self.name} follows from the Gibbs risk: "
                'use predictor="gibbs", "draw" or "ensemble"'
            )


def unit_risk(terms: Terms, evidence: Evidence) -> float:
    low, high = terms.loss_range
    return min(1.0, max(0.0, (evidence.empirical_risk - low) / (high - low)))


def same_kl(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6, abs_tol=1e-3)


def same_values(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    ours, theirs = (  # Under all their names, since members may share or repeat a frozen layer.
        dict(module.named_parameters(remove_duplicate=False))
        | dict(module.named_buffers(remove_duplicate=False))
        for module in (first, second)
    )
    pairs = {(id(ours.get(name)), id(value)): name for name, value in theirs.items()}
    return ours.keys() == theirs.keys() and all(
        ours[name].shape == theirs[name].shape
        and torch.allclose(ours[name].to(theirs[name]), theirs[name])
        for name in pairs.values()
    )


def require_close(
    name: str, stored: float, found: float, relative: float = 0.0, absolute: float = 0.0
) -> None:
    if not math.isclose(stored, found, rel_tol=relative, abs_tol=absolute):
        raise CertificateError(
            f"the certificate's {name} is {stored:.10g}, but recomputing it gives {found:.10g}"
        )
