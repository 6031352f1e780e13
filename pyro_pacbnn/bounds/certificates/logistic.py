"""Corollary 1 for inputs of bounded norm: a proven bound on the unbounded NLL."""

import math
from dataclasses import asdict, dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal
from typing import Any

import torch
from torch import Tensor, nn

from pyro_pacbnn._checks import require_positive
from pyro_pacbnn._random import seeded
from pyro_pacbnn.bounds.certificates import audit as guards
from pyro_pacbnn.bounds.certificates.certificate import significant_digits
from pyro_pacbnn.bounds.certificates.certification import certifiable_kl
from pyro_pacbnn.bounds.inequalities import log_partition_gap, scalars
from pyro_pacbnn.bounds.linear_head import LinearHead, linear_head
from pyro_pacbnn.data.examples import Data, Examples
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.probing import trial_outputs
from pyro_pacbnn.model.sequences import has_forward_hooks
from pyro_pacbnn.sampling.draws import evaluating

_NORM_ROUNDING = 1 + 1e-5  # what float32 may leave above the radius


class NormClip(nn.Module):
    """Shrinks each example whose Euclidean norm exceeds `radius` to that norm.

    As a layer, it holds for every future input too. `certify_logistic` needs it before the last
    layer. Fix the radius without looking at the bound's examples.
    """

    radius: Tensor

    def __init__(self, radius: float) -> None:
        super().__init__()
        require_positive("radius", radius)
        self.register_buffer("radius", torch.tensor(float(radius)))

    def forward(self, x: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(x.reshape(len(x), -1), dim=1)
        return x * (self.radius / norms.maximum(self.radius)).view(-1, *(1,) * (x.ndim - 1))

    def extra_repr(self) -> str:
        return f"radius={float(self.radius):g}"


@dataclass(frozen=True, kw_only=True)
class LogisticCertificate:
    """A proven bound on the plain, unsmoothed NLL of the Gibbs predictor and of the average.

    Nothing in it is sampled: to check it, call `certify_logistic` again and compare.

    Attributes:
        bound: `empirical_risk_bound + gap`, in nats.
        empirical_risk_bound: A closed-form upper bound on the Gibbs NLL of the n examples.
        gap: The bound on how much higher it is on new data.
        lam: The lambda that gives it.
        kl: KL(q || p), or an upper bound on it.
        n: The number of examples that the bound counts.
        delta: The probability of failure.
        choices: The size of the grid of priors and radii that is paid for.
        radius: The largest norm of the last layer's inputs.
        trivial_risk: The NLL of guessing, log k.
        assumptions: What the library cannot check.
    """

    bound: float
    empirical_risk_bound: float
    gap: float
    lam: float
    kl: float
    n: int
    delta: float
    choices: int
    radius: float
    trivial_risk: float = field(repr=False)
    assumptions: tuple[str, ...] = field(repr=False)

    @property
    def vacuous(self) -> bool:
        """Whether the bound promises no more than guessing."""
        return self.bound >= self.trivial_risk

    @property
    def statement(self) -> str:
        """What is promised, in one sentence. The bound is rounded up, the confidence down."""
        confidence = significant_digits(100 * (1 - Decimal(repr(self.delta))), 12, ROUND_FLOOR)
        value = significant_digits(Decimal(repr(self.bound)), 3, ROUND_CEILING)
        vacuous = "; this bound is vacuous, as it promises no more than guessing would"
        return (
            f"With {confidence}% confidence, on new data from the same source, the network with "
            f"fresh weights drawn for each prediction has a mean NLL of at most {value}"
            f"{vacuous if self.vacuous else ''}."
        )

    def to_dict(self) -> dict[str, Any]:
        """Every field, ready for JSON."""
        return asdict(self) | {"assumptions": list(self.assumptions)}

    def __str__(self) -> str:
        rows = {
            "training NLL": f"at most {self.empirical_risk_bound:.4g}",
            "gap": f"{self.gap:.4g}",
            "KL": f"{self.kl:,.1f} nats",
            "examples": f"{self.n:,}",
            "radius": f"{self.radius:g}",
        }
        lines = [f"  {label:<16}{value}" for label, value in rows.items()]
        assumed = [f"  - {assumption}" for assumption in self.assumptions]
        return "\n".join([f"Certificate. {self.statement}", *lines, "Assumed:", *assumed])


def certify_logistic(
    bnn: BNN, data: Data, *, delta: float = 0.05, choices: int = 1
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

    Raises:
        CertificateError: If no valid certificate can be given. It names the way out.
    """
    delta, choices = scalars.probability("delta", delta), scalars.count("choices", choices)
    guards.check_model(bnn)
    head = linear_head(bnn)
    radius = _enforced_radius(head)
    if getattr(bnn.likelihood, "unknown_label", None) is not None:
        raise CertificateError(
            'The plain NLL of an unknown class is infinite: use certify(loss="nll").'
        )
    kl = max(0.0, certifiable_kl(bnn))
    examples, _ = guards.bound_examples(bnn, data)
    square_radius = (radius * _NORM_ROUNDING) ** 2 + (head.layer.bias is not None)
    with evaluating(bnn), torch.no_grad(), seeded(0, "logistic certificate"):
        x, _ = examples.take(slice(32))
        trial_outputs(bnn, x)
        if guards.is_noisy(bnn, bnn.place(x)):
            raise CertificateError('The network draws noise of its own: use certify(loss="nll").')
        guards.check_examples_are_separate(bnn, bnn.place(x), False)
        head.check_outputs(x)
        risk = _empirical_risk_bound(head, examples, square_radius)
    guards.check_unchanged(bnn)

    lams, terms = head.any_prior_term((1 + math.sqrt(2)) ** 2 * square_radius / 8, len(examples))
    gap, lam = min(
        (log_partition_gap(term, kl, lam, delta, choices * len(lams)), lam)
        for lam, term in zip(lams.tolist(), terms.tolist(), strict=True)
    )
    return LogisticCertificate(
        bound=scalars.round_up(risk + gap),
        empirical_risk_bound=risk,
        gap=gap,
        lam=lam,
        kl=kl,
        n=len(examples),
        delta=delta,
        choices=choices,
        radius=radius,
        trivial_risk=math.log(len(head.mean)),
        assumptions=tuple(guards.assumptions(bnn, choices)),
    )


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


def _empirical_risk_bound(head: LinearHead, examples: Examples, square_radius: float) -> float:
    """Jensen's inequality moves the expectation over the weights inside the logarithm."""
    total = 0.0
    for x, y in examples.batches(512):
        features = head.features(x)
        if features.square().sum(1).max() > square_radius:
            raise CertificateError("An input left NormClip above its radius: remove any hooks.")
        means, variances = features @ head.mean.T, features.square() @ head.variance.T
        outputs = means[:, -head.layer.out_features :]
        labels = head.bnn.likelihood.targets(outputs, y)[:, None]
        margins = means - means.gather(1, labels) + (variances + variances.gather(1, labels)) / 2
        total += float(margins.scatter(1, labels, 0.0).logsumexp(1).sum())
    return scalars.round_up(total / len(examples))
