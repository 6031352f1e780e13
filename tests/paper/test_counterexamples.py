"""Theorem 2 as printed fails on these, and its corrected form holds.

Each network is fixed in effect, so KL = 0, and each failure probability is exact.
"""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch import nn

import pyro_pacbnn as pb

DELTA = 0.05


class Fixed(nn.Module):
    """`function` of the input, plus a random offset too small to matter."""

    def __init__(self, function):
        super().__init__()
        self.function, self.offset = function, nn.Parameter(torch.zeros(1, dtype=torch.float64))

    def forward(self, x):
        return self.function(x) + self.offset


def gaussian(n):
    return torch.from_numpy(stats.norm.ppf((np.arange(n) + 0.5) / n))[:, None]


def estimates(function, data, lam, m, likelihood=None):
    bnn = pb.BNN(Fixed(function), pb.priors.Gaussian(1e-9), likelihood, init_scale=1e-9)
    options = {"draws": 1, "lams": [lam], "train_size": m, "delta": DELTA}
    results = [pb.gradient_bound(bnn, data, form=f, **options) for f in ("paper", "corrected")]
    assert results[0].kl == pytest.approx(0, abs=1e-9)
    return results


def quadratic(scale, factor, lam, m):
    """The loss factor (x/scale)^2, for x ~ N(0, scale^2), and how often each bound fails."""
    data = scale * gaussian(50_000), torch.zeros(50_000)
    noise = pb.likelihoods.Gaussian(math.sqrt(0.5 / factor))
    results = estimates(lambda x: x / scale, data, lam, m, noise)
    return results, [special.gammainc(m / 2, m / 2 * max(0, 1 - r.gap / factor)) for r in results]


def test_the_change_of_variable():
    (printed, corrected), failures = quadratic(scale=1, factor=1000, lam=1, m=10_000)
    assert printed.gradient_term == pytest.approx(3.04, abs=0.005)
    assert failures[0] == pytest.approx(0.336, abs=0.001)
    assert corrected.gradient_term > 88.39  # the true term
    assert failures[1] <= DELTA


def test_the_units_of_the_input():
    # At lam = m the change of variable is harmless, and one class has no between-class term.
    unit, unit_failures = quadratic(scale=1, factor=0.5, lam=1000, m=1000)
    wide, wide_failures = quadratic(scale=100, factor=0.5, lam=1000, m=1000)
    assert wide[0].gradient_term == pytest.approx(unit[0].gradient_term / 100**2)
    assert unit_failures[0] <= DELTA
    assert wide_failures[0] == pytest.approx(0.45, abs=0.01)
    assert wide[1].gap == pytest.approx(unit[1].gap)
    assert wide_failures[1] <= DELTA


def test_the_difference_between_classes():
    m, logits = 1000, torch.tensor([0.9, 0.1], dtype=torch.float64).log()
    data = gaussian(100), torch.arange(100) % 2
    printed, corrected = estimates(lambda x: logits.expand(len(x), 2), data, lam=m, m=m)
    second_class = np.arange(m + 1)
    true_gaps = math.log(9) * (0.5 - second_class / m)
    chances = stats.binom.pmf(second_class, m, 0.5)
    assert printed.gradient_term == 0
    assert chances[true_gaps > printed.gap].sum() == pytest.approx(0.462, abs=0.001)
    assert corrected.gradient_term * m > 510.8  # the true term
    assert chances[true_gaps > corrected.gap].sum() <= DELTA
