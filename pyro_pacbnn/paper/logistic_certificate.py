"""Corollary 1 for inputs of bounded norm: a proven bound on the unbounded NLL."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from pydantic import TypeAdapter
from torch import Tensor

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import seeded
from pyro_pacbnn.certificates import stored as storing
from pyro_pacbnn.certificates.assumptions import VOUCHED, of_the_sample
from pyro_pacbnn.certificates.base import CertificateBase
from pyro_pacbnn.certificates.pac_bayes import audit
from pyro_pacbnn.certificates.pac_bayes.gibbs_variants import FreshWeights
from pyro_pacbnn.certificates.pac_bayes.terms import assumptions_of, split_for
from pyro_pacbnn.certificates.proof import FORMAT
from pyro_pacbnn.certificates.rechecking import MATCHES, require_close
from pyro_pacbnn.certificates.row_structure import RowStructure
from pyro_pacbnn.certificates.wording import rounded
from pyro_pacbnn.data.examples import Data, Examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.model.forward.sequences import has_forward_hooks
from pyro_pacbnn.nets.norm_clip import NormClip
from pyro_pacbnn.paper.linear_head import LinearHead, linear_head
from pyro_pacbnn.sampling.kl import certifiable_kl
from pyro_pacbnn.sampling.reference_forward import ReferenceForward
from pyro_pacbnn.stats import scalars
from pyro_pacbnn.stats.inequalities import log_partition_gap
from pyro_pacbnn.storage import migrations

_NORM_ROUNDING = 1 + 1e-5  # What float32 may leave above the radius.


@dataclass(frozen=True, kw_only=True)
class LogisticCertificate(CertificateBase):
    """A proven bound on the plain, unsmoothed NLL of the Gibbs predictor and of the average.

    Nothing in it is sampled: `verify` recomputes all of it.

    Attributes:
        bound: `empirical_risk_bound + gap`, in nats.
        empirical_risk_bound: A closed-form upper bound on the Gibbs NLL of the n examples.
        gap: The bound on how much higher it is on new data.
        lam: The lambda that gives it.
        kl: KL(q || p), or an upper bound on it, with any price of a learned prior.
        n: The number of examples that the bound counts.
        delta: The probability of failure.
        choices: The size of the grid of priors and radii that is paid for.
        radius: The largest norm of the last layer's inputs.
        trivial_risk: The NLL of the class frequencies of the n examples. In format 1, log k.
        assumptions: What the library cannot check.
        model_digest: A hash of the certified model.
        data_digest: A hash of the n examples.
        format: The version of these fields and of their meaning.
    """

    empirical_risk_bound: float
    gap: float
    lam: float
    kl: float
    n: int
    choices: int
    radius: float
    model_digest: str = field(default="", repr=False)
    data_digest: str = field(default="", repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON. Without a checksum, `LogisticCertificate(**them)` works."""
        return migrations.logistic_certificate_as_released(storing.plain(vars(self)))

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """The inverse of `to_dict`, for any format. Only `verify` checks the numbers."""
        storing.require_readable(stored, FORMAT)
        with storing.naming_the_damage():
            return TypeAdapter(cls).validate_python(stored)

    def recheck(self, bnn: BNN, data: Data | None) -> list[str]:
        """What `verify` does for this kind of certificate."""
        audit.check_model(bnn)
        identity = f"of the model, {audit.what_was_trained(bnn)}"
        if self.format > 1:
            if audit.model_digest(bnn) != self.model_digest:
                raise CertificateError(
                    "the model is not the one that this certificate was made for"
                )
            identity = f"the model is the certified one, and {audit.what_was_trained(bnn)}"
        record = bnn.provenance.split
        if record is not None:
            require_close("flag for subjects", False, bool(record.tagged))
            require_close("n", self.n, record.n)
        for name, found in gap_parts(bnn, self.n, self.delta, self.choices).items():
            require_close(name, getattr(self, name), found, 1e-6, 1e-9)
        require_close("bound", self.bound, self.empirical_risk_bound + self.gap, 1e-9)
        passed = [
            identity,
            "the KL and the gap match the model",
            "the bound follows from its parts",
        ]
        return passed if data is None else [*passed, self._recheck_risk(bnn, data)]

    def _recheck_risk(self, bnn: BNN, data: Data) -> str:
        # Only its numbers are compared, so the rows need no second check.
        again = certify_logistic(
            bnn, data, delta=self.delta, choices=self.choices, independent=True
        )
        require_close("n", self.n, again.n)
        if self.format > 1 and self.data_digest != again.data_digest:
            raise CertificateError("the data is not what this certificate was made from")
        head = linear_head(bnn)
        trivial = again.trivial_risk if self.format > 1 else math.log(len(head.mean))
        require_close("trivial risk", self.trivial_risk, trivial, 1e-9)
        # The risk is smooth. Only fixed layers with weights round it by more than the last digits.
        has_products = next(head.body.parameters(), None) is not None
        risks = self.empirical_risk_bound, again.empirical_risk_bound
        require_close("empirical risk", *risks, 1e-3 if has_products else 1e-6)
        if math.isclose(*risks, rel_tol=1e-6):
            return MATCHES
        return f"{MATCHES} but for rounding; here the bound is {again.bound:.4g}"

    def _subject(self) -> str:
        return FreshWeights.subject

    def _promise(self, hedge: str, risk: float, rounding: str) -> str:
        return f"has a mean NLL of {hedge} {rounded(risk, 3, rounding)}"

    def figures(self) -> dict[str, str]:
        return super().figures() | {
            "training NLL": f"at most {self.empirical_risk_bound:.4g}",
            "gap": f"{self.gap:.4g}",
            "KL": f"{self.kl:,.1f} nats",
            "examples": f"{self.n:,}",
            "radius": f"{self.radius:g}",
        }


@in_full_precision()
def certify_logistic(
    bnn: BNN, data: Data, *, delta: float = 0.05, choices: int = 1, independent: bool = False
) -> LogisticCertificate:
    """Prove a bound on the unbounded NLL of a logistic regression whose inputs are norm-clipped.

    Let X be the radius (with a bias, X^2 is one more), W the weights less their mean row, and m_j
    and v_j the mean and variance of logit j. With probability 1 - delta, at 64 fixed lams,

        NLL <= mean log(1 + sum_{j != y} exp(m_j - m_y + (v_j + v_y)/2))
               + c0 lam E_q|W|^2 / n + (KL + log(64 choices / delta)) / lam

    where c0 = (1 + sqrt 2)^2 X^2 / 8. It needs independent examples and a prior that has not seen
    them, but no Gaussian classes and no smoothing.

    Args:
        bnn: A mean-field model of `nn.Sequential(..., NormClip(radius), nn.Linear(d, k))`, in
            which only the last layer is random. It is not changed.
        data: Its training data. With a fitted prior, only the examples held back are counted.
        delta: The probability that the bound fails.
        choices: The size of the whole grid that the prior and the radius were picked from.
        independent: Your word that the rows are independent, as in `certify`.

    Raises:
        CertificateError: If no valid certificate can be given. It names the way out.
    """
    delta = scalars.probability("delta", delta)
    choices = scalars.count("choices", choices)
    audit.check_model(bnn)
    head = linear_head(bnn)
    _enforced_radius(head)
    if getattr(bnn.likelihood, "unknown_label", None) is not None:
        raise CertificateError(
            'The plain NLL of an unknown class is infinite: use certify(loss="nll").'
        )
    if getattr(bnn.likelihood, "ignore_label", None) is not None:
        raise CertificateError("Corollary 1 counts every example: leave the ignored ones out.")
    split = split_for(bnn, data)
    RowStructure(independent=independent).check(split, "classification")
    examples = split.counted
    has_first_part = bnn.provenance.split is not None
    assumed = of_the_sample(choices, by_subject=False, has_first_part=has_first_part)
    if independent:
        assumed.append(VOUCHED)
    parts = gap_parts(bnn, len(examples), delta, choices)
    with evaluating(bnn), torch.no_grad(), seeded(0, "logistic certificate"):
        reference = ReferenceForward(bnn, examples)
        if reference.is_noisy:
            raise CertificateError('The network draws noise of its own: use certify(loss="nll").')
        head.check_outputs(reference)
        risk, counts = _empirical_risk_bound(head, examples)
        audit.check_network_is_as_built(bnn, examples)
    return LogisticCertificate(
        **parts,
        format=FORMAT,
        bound=scalars.round_up(risk + parts["gap"]),
        empirical_risk_bound=risk,
        n=len(examples),
        delta=delta,
        choices=choices,
        trivial_risk=float(torch.special.entr(counts / len(examples)).sum()),
        assumptions=(*assumed, *assumptions_of(bnn)),
        model_digest=audit.model_digest(bnn),
        data_digest=split.digest,
    )


def gap_parts(bnn: BNN, n: int, delta: float, choices: int) -> dict[str, Any]:
    """The fields of the certificate that need no data."""
    head = linear_head(bnn)
    kl = max(0.0, certifiable_kl(bnn))
    lams, terms = head.any_prior_term((1 + math.sqrt(2)) ** 2 * _square_radius(head) / 8, n)
    gap, lam = min(
        (log_partition_gap(term, kl, lam, delta, choices * len(lams)), lam)
        for lam, term in zip(lams.tolist(), terms.tolist(), strict=True)
    )
    return {"kl": kl, "radius": _enforced_radius(head), "gap": gap, "lam": lam}


def _square_radius(head: LinearHead) -> float:
    return (_enforced_radius(head) * _NORM_ROUNDING) ** 2 + (head.layer.bias is not None)


def _enforced_radius(head: LinearHead) -> float:
    clip = head.body[-1] if len(head.body) else None
    if type(clip) is not NormClip:
        raise CertificateError(
            "The bound needs the norm of every input, future ones too, to be limited. Build the "
            "network as nn.Sequential(..., NormClip(radius), nn.Linear(d, k)) and train it so."
        )
    if any(map(has_forward_hooks, (head.bnn.net, clip, head.layer))):
        raise CertificateError(
            "The bound reads the weights and the radius, and cannot follow hooks on the network, "
            "its NormClip or its last layer: remove them."
        )
    return float(clip.radius)


def _empirical_risk_bound(head: LinearHead, examples: Examples) -> tuple[float, Tensor]:
    """Jensen's inequality moves the expectation over the weights inside the logarithm.

    It also counts the examples of each class.
    """
    total = 0.0
    counts = torch.zeros(len(head.mean), dtype=torch.float64)
    for x, y in examples.batches(512):
        features = head.features(x)
        if features.square().sum(1).max() > _square_radius(head):
            raise CertificateError("An input left NormClip above its radius: remove any hooks.")
        means = features @ head.mean.T
        variances = features.square() @ head.variance.T
        outputs = means[:, -head.layer.out_features :]
        labels = head.bnn.likelihood.targets(outputs, y)[:, None]
        margins = means - means.gather(1, labels) + (variances + variances.gather(1, labels)) / 2
        total += float(margins.scatter(1, labels, 0.0).logsumexp(1).sum())
        counts += labels.flatten().cpu().bincount(minlength=len(counts))
    return scalars.round_up(total / len(examples)), counts
