"""A Gaussian on the scale asinh(y / knee) is Johnson's SU, which scipy has."""

import numpy as np
import pytest
import torch
from scipy import stats

from pyro_pacbnn.model.likelihoods import TransformedGaussian
from pyro_pacbnn.model.likelihoods.transform import Transform
from pyro_pacbnn.predictors.base import Scores
from pyro_pacbnn.predictors.rule import Rule
from pyro_pacbnn.uncertainty.transformed import TransformedPrediction

KNEE = 3.0
MEDIANS = torch.tensor([-20.0, 0.5, 4.0, 900.0], dtype=torch.float64)
NOISE = torch.tensor([0.3, 1.0, 0.1, 0.6], dtype=torch.float64)
Y = torch.tensor([-9.0, 0.0, 4.5, 2000.0], dtype=torch.float64)
LAW = stats.johnsonsu(
    -np.arcsinh(MEDIANS.numpy() / KNEE) / NOISE.numpy(), 1 / NOISE.numpy(), 0, KNEE
)


def scores(is_nonnegative=False):
    medians = MEDIANS.clamp_min(0) if is_nonnegative else MEDIANS
    return Scores(medians, NOISE, torch.zeros(4), transform=Transform(KNEE, is_nonnegative))


def test_the_density_is_of_the_target_in_its_own_unit():
    likelihood = TransformedGaussian("input", knee=KNEE, is_nonnegative=False)
    outputs = torch.stack([MEDIANS, NOISE], 1)
    assert likelihood.log_prob(outputs, Y).numpy() == pytest.approx(LAW.logpdf(Y))
    assert likelihood.distribution(outputs).log_prob(Y).numpy() == pytest.approx(LAW.logpdf(Y))


@pytest.mark.parametrize(("scale", "shift"), [(1.0, 0.0), (-2.0, 7.0)])
def test_a_prediction_has_that_laws_figures(scale, shift):
    found = TransformedPrediction.of(MEDIANS[None], NOISE[None], Transform(KNEE))
    found = found.rescaled(scale=scale, shift=shift)
    y = Y * scale + shift
    assert found.std.numpy() == pytest.approx(LAW.std() * abs(scale))
    assert found.cdf(y).numpy() == pytest.approx(LAW.cdf(Y) if scale > 0 else LAW.sf(Y))
    assert found.quantile(0.1).numpy() == pytest.approx(
        LAW.ppf(0.1 if scale > 0 else 0.9) * scale + shift
    )
    assert found.log_likelihood(y)[0].numpy() == pytest.approx(LAW.logpdf(Y) - np.log(abs(scale)))


def test_a_rules_intervals_and_chances_are_that_laws():
    low, high = Rule(limit=stats.norm.ppf(0.95)).intervals(scores())
    assert low.numpy() == pytest.approx(LAW.ppf(0.05), rel=1e-4)
    assert high.numpy() == pytest.approx(LAW.ppf(0.95), rel=1e-4)
    within_two = LAW.cdf(MEDIANS + 2) - LAW.cdf(MEDIANS - 2)
    assert Rule(tolerance=2.0).chance_right(scores()).numpy() == pytest.approx(within_two)

    relative = Rule(tolerance=0.2, is_relative=True)
    y = torch.tensor(LAW.rvs((100_000, 4), random_state=0))
    is_right = (MEDIANS - y).abs() <= 0.2 * y.abs()
    assert torch.equal(relative.is_wrong(MEDIANS, y), ~is_right)
    assert torch.allclose(relative.chance_right(scores()), is_right.double().mean(0), atol=0.005)


@pytest.mark.parametrize("is_nonnegative", [False, True])
@pytest.mark.parametrize("limit", [0.5, 3.0, 40.0, 1e30])
def test_a_row_counts_as_covered_just_where_its_interval_holds_it(is_nonnegative, limit):
    rule = Rule(limit=limit)
    low, high = rule.intervals(scores(is_nonnegative))
    assert low.isfinite().all() and high.isfinite().all()
    for value in (-1e29, -30.0, -1e-9, 0.0, 0.6, 5.0, 1e3, 1e12, 1e29):
        y = torch.full((4,), value, dtype=torch.float64)
        is_counted = rule.least_limits(scores(is_nonnegative), y) <= limit
        assert torch.equal(is_counted, (low <= y) & (y <= high))


def test_a_prediction_that_is_held_at_zero_can_still_learn():
    below = torch.tensor([-2.0], requires_grad=True)
    prediction = Transform(KNEE, is_nonnegative=True).undone(below)
    assert prediction.item() == 0
    assert torch.autograd.grad(prediction, below)[0].item() == KNEE
