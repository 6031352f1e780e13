"""The reference is Bayesian linear regression with one weight, where all has a closed form."""

import math

import numpy as np
import pytest
import torch
from pyro.infer.autoguide import AutoLowRankMultivariateNormal
from scipy import stats
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded

with seeded(0):
    X = torch.randn(30, 1, dtype=torch.float64)
    Y = 2 * X[:, 0] + torch.randn(30, dtype=torch.float64)
PRECISION = 1 + X.square().sum().item()
MEAN, SCALE = (X[:, 0] @ Y).item() / PRECISION, PRECISION**-0.5


def regression(mean=MEAN, scale=SCALE, **options):
    net = nn.Linear(1, 1, bias=False).double()
    nn.init.constant_(net.weight, mean)
    prior, likelihood = pb.priors.Gaussian(1.0), pb.likelihoods.Gaussian(1.0)
    return pb.BNN(net, prior, likelihood, init_scale=scale, **options)


def exact_loo():
    x = X[:, 0]
    precision = PRECISION - x.square()
    mean = (x @ Y - x * Y) / precision
    return stats.norm(mean * x, (1 + x.square() / precision).sqrt()).logpdf(Y).sum()


def test_loo_is_right_and_trusted_when_the_guide_is_the_posterior():
    result = pb.diagnostics.loo(regression(), (X, Y))
    assert result.elpd == pytest.approx(exact_loo(), abs=0.3)
    assert result.guide.k == -math.inf  # The ratios are the evidence, a constant.
    assert result.reliable
    assert "can be trusted" in str(result)


def test_a_guide_off_the_posterior_is_caught_although_each_example_s_k_is_small():
    bnn = regression(mean=MEAN + 20 * SCALE, scale=SCALE / 4)
    result = pb.diagnostics.loo(bnn, (X, Y))
    assert np.median(result.k) < 0.3
    assert not result.reliable
    assert "Do not trust it" in result.verdict
    assert "not from the Bayesian posterior" in result.verdict
    assert result.guide.k > 0.7


def test_a_guide_with_a_stuck_component_is_caught_although_its_k_is_small():
    bnn = regression(guide="mixture:2")
    for part, loc in zip(bnn.variational.parts, (MEAN, MEAN + 8 * SCALE), strict=True):
        part.loc.data.fill_(loc)
        part.log_scale.data.fill_(math.log(1.2 * SCALE))
    result = pb.diagnostics.loo(bnn, (X, Y))
    assert result.guide.k < 0.5 and not result.guide.reliable
    assert result.guide.divergence == pytest.approx(8**2 / 4 - math.log(2), rel=0.15)
    assert "a divergence of" in result.verdict


def test_a_slightly_wide_guide_passes():
    check = pb.diagnostics.guide_k(regression(scale=1.3 * SCALE), (X, Y), draws=200)
    assert check.k < 0
    assert "is close" in str(check)


@pytest.mark.filterwarnings("ignore:Estimated shape parameter")
def test_loo_of_samples_equals_arviz_s():
    from pyro_pacbnn._arviz import _arviz

    with seeded(0):
        samples = {"weight": MEAN + 8 * SCALE * torch.randn(200, 1, 1, dtype=torch.float64)}
    ours = pb.diagnostics.loo(regression(), (X, Y), samples=samples)
    exported = pb.to_arviz(regression(), (X, Y), samples=samples)
    theirs = _arviz().loo(exported, pointwise=True, reff=1.0)
    elpd = theirs.elpd if hasattr(theirs, "elpd") else theirs.elpd_loo
    assert ours.elpd == pytest.approx(elpd, rel=1e-4)
    assert theirs.se in [pytest.approx(ours.se * math.sqrt(30 / n), rel=1e-4) for n in (30, 29)]
    assert np.allclose(ours.k, theirs.pareto_k, atol=1e-3)
    assert f"{(ours.k > theirs.good_k).sum()} of 30 examples" in ours.verdict


def test_a_point_estimate_cannot_be_checked():
    point = pb.baselines.maximum_a_posteriori(
        nn.Linear(1, 1), pb.priors.Gaussian(1.0), likelihood=pb.likelihoods.Gaussian(1.0)
    )
    result = pb.diagnostics.loo(point, (X, Y), draws=30)
    assert not result.reliable
    assert "cannot be checked" in result.guide.verdict


def test_too_few_draws_are_refused():
    with pytest.raises(ValueError, match="30 or more"):
        pb.diagnostics.guide_k(regression(), (X, Y), draws=10)


def test_layers_by_hand():
    net = nn.Linear(2, 1)
    net.load_state_dict({"weight": torch.tensor([[3.0, -1.0]]), "bias": torch.tensor([0.0])})
    table = pb.diagnostics.layers(pb.BNN(net, pb.priors.Gaussian(2.0), init_scale=0.5))
    narrowing = math.log(4) + 1 / 32 - 0.5
    kls = 2 * narrowing + 10 / 8, narrowing
    assert table.iloc[0].to_dict() == pytest.approx(
        {
            "layer": "weight",
            "weights": 2,
            "mean": 1,
            "mean_abs": 2,
            "scale": 0.5,
            "signal_to_noise": 4,
            "prior_scale": 2,
            "kl": kls[0],
            "kl_share": kls[0] / sum(kls),
        }
    )


def test_layers_are_sampled_where_the_guide_does_not_factorise():
    bnn = regression(guide=lambda model: AutoLowRankMultivariateNormal(model, rank=1))
    row, exact = pb.diagnostics.layers(bnn, draws=200).iloc[0], bnn.posterior()["weight"]
    assert row["mean"] == pytest.approx(exact.mean.item(), abs=0.3 * exact.stddev.item())
    assert row["scale"] == pytest.approx(exact.stddev.item(), rel=0.2)
    assert math.isnan(row["kl"])
