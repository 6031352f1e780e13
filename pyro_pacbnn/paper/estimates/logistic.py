"""Corollary 1 of the paper, for logistic regression, as printed and corrected."""

import math

import numpy as np
import torch

from pyro_pacbnn._guard import in_full_precision
from pyro_pacbnn._random import seeded
from pyro_pacbnn.data.examples import Data
from pyro_pacbnn.errors import CertificateError
from pyro_pacbnn.model.bnn import BNN
from pyro_pacbnn.model.distributions import is_family
from pyro_pacbnn.model.forward.modes import evaluating
from pyro_pacbnn.paper.estimates.estimate import Estimate, best_on_curve
from pyro_pacbnn.paper.estimates.sample import Sample, estimate_kl, estimate_sample
from pyro_pacbnn.paper.linear_head import LinearHead, linear_head
from pyro_pacbnn.sampling.reference_forward import ReferenceForward
from pyro_pacbnn.stats import scalars

FORMS = ("paper", "corrected", "any-prior")


@in_full_precision()
def logistic_bound(
    bnn: BNN,
    data: Data,
    *,
    form: str = "paper",
    delta: float = 0.05,
    train_size: int | None = None,
) -> Estimate:
    """Estimate Corollary 1's bound on the gap between test and training NLL. It is no guarantee.

    It is for a k x d weight matrix W and Gaussian classes, whose covariances are at most s^2 I and
    whose means have norm at most R. With c0 = 2 s^2 + R^2, the gap is at most
    (term + KL + log(J/delta)) / lam for J values of lam:

    | form | term | needs |
    |---|---|---|
    | `"paper"` | k d log 2, and J = 1 | a N(0, sigma^2) prior; lam^2 <= m / (16 sigma^2) |
    | `"corrected"` | -(k d/2) log(1 - 2 c0 lam^2 sigma^2/m) | a N(0, sigma^2) prior |
    | `"any-prior"` | c0 lam^2 E_posterior norm(W - its mean row)^2 / m | |

    The paper's form follows from the corrected one if c0 <= 6, and can fail otherwise. s and R
    are measured on `data`; `certify_logistic` needs neither them nor Gaussian classes.

    Args:
        bnn: A model whose only random layer is its last, an `nn.Linear`. It is not changed.
        data: Examples that stand in for their distribution.
        form: One of the above.
        delta: The failure probability in the formula.
        train_size: m, where `data` is held out or a subset.
    """
    if form not in FORMS:
        raise CertificateError(f"form must be one of {', '.join(FORMS)}, not {form!r}.")
    delta = scalars.probability("delta", delta)
    kl, model_caveats = estimate_kl(bnn, 0)
    head = linear_head(bnn)
    with evaluating(bnn), torch.no_grad(), seeded(0, "logistic bound"):
        sample = estimate_sample(bnn, data, train_size, 0)
        head.check_outputs(ReferenceForward(bnn, sample.examples))
        c0 = max(_class_constant(head, sample), 1e-12)
    caveats = [
        f"It assumes Gaussian classes, and their constant c0 = {c0:.4g} is measured on a sample. "
        "certify_logistic gives a proven bound."
    ]
    weights = sum(part.numel() for part in head.layer.parameters())
    m = sample.m
    if form == "paper":
        lams = math.sqrt(m) / (4 * _prior_scale(head)) * np.geomspace(0.01, 1, 50)
        term = np.full_like(lams, weights * math.log(2))
        if c0 > 6:
            caveats.insert(0, 'The printed corollary can fail for c0 > 6: use form="corrected".')
    elif form == "corrected":
        sigma = _prior_scale(head)
        lams = math.sqrt(m / (2 * c0)) / sigma * np.sqrt(-np.expm1(-np.geomspace(1e-6, 10, 64)))
        term = gaussian_prior_term(c0, weights, sigma, lams, m)
    else:
        lams, term = head.any_prior_term(c0, m)
    cost = kl + scalars.confidence_cost(delta, 1 if form == "paper" else len(lams))
    return Estimate(
        source="Corollary 1",
        form=form,
        kl=kl,
        m=m,
        delta=delta,
        caveats=(*caveats, *model_caveats, *sample.caveats),
        **best_on_curve(lams, term, cost),
    )


def class_constant(class_scale: float, mean_norm: float) -> float:
    """c0, such that the log-partition term at W is at most c0 lam^2 |W|^2 / m."""
    return 2 * class_scale**2 + mean_norm**2


def gaussian_prior_term(
    c0: float, weights: int, sigma: float, lams: np.ndarray, m: int
) -> np.ndarray:
    """log E exp(c0 lam^2 |W|^2 / m) under N(0, sigma^2), for 2 c0 lam^2 sigma^2 < m."""
    return -weights / 2 * np.log1p(-2 * c0 * (lams * sigma) ** 2 / m)


def _class_constant(head: LinearHead, sample: Sample) -> float:
    """c0 on the sample. It goes one class at a time, as each takes a d x d matrix."""
    top_variance = 0.0
    mean_norm = 0.0
    width = head.mean.shape[1]
    for rows in sample.class_rows():
        total = head.mean.new_zeros(width)
        products = head.mean.new_zeros(width, width)
        for x, _ in sample.examples.subset(rows).batches(sample.batch_size):
            features = head.features(x)
            total += features.sum(0)
            products.addmm_(features.T, features)
        mean = total / len(rows)
        covariance = products.addr_(mean, total, alpha=-1) / max(len(rows) - 1, 1)
        top_variance = max(top_variance, float(torch.linalg.eigvalsh(covariance)[-1]))
        mean_norm = max(mean_norm, float(mean.norm()))
    return class_constant(math.sqrt(top_variance), mean_norm)


def _prior_scale(head: LinearHead) -> float:
    priors = head.bnn.fixed_priors() or {}
    if priors.keys() == set(head.names) and all(
        is_family(prior, "Normal") and not prior.loc.any() for prior in priors.values()
    ):
        # The term grows with each weight's scale, so the largest covers them all.
        return max(float(prior.scale.max()) for prior in priors.values())
    raise CertificateError(
        'This form needs a zero-mean Gaussian prior on the whole last layer: use form="any-prior".'
    )
