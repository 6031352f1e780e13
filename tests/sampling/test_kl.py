import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal
from scipy import integrate, stats
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.sampling.density import scored_draws
from tests import support
from tests.support import blobs, fit, mlp


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
def test_gaussian_kl_is_the_sum_over_weights_after_the_last_step(guide):
    bnn = pb.BNN(mlp(), pb.priors.Gaussian(0.25), guide=guide)
    fit(bnn, blobs(), epochs=3, lr=0.1)
    by_hand = {
        name: float((math.log(0.25) - q.scale.log() + (q.scale**2 + q.loc**2) * 8 - 0.5).sum())
        for name, q in bnn.posterior().items()
    }
    kl = pb.kl(bnn)
    assert (kl.kind, kl.by_site) == ("exact", pytest.approx(by_hand, rel=1e-5))
    assert kl.value == pytest.approx(sum(by_hand.values()), rel=1e-5)


@pytest.mark.parametrize(("loc", "scale"), [(0.0, 0.01), (0.3, 0.2), (-2.0, 1.5)])
@pytest.mark.parametrize(
    ("prior", "log_density"),
    [
        (pb.priors.Laplace(0.25), stats.laplace(0, 0.25).logpdf),
        (pb.priors.StudentT(3, 0.25), stats.t(3, 0, 0.25).logpdf),
        (lambda site: dist.Cauchy(0.5, 0.25), stats.cauchy(0.5, 0.25).logpdf),
        (
            pb.priors.ScaleMixture(0.25, 2, 0.125),
            lambda w: math.log(stats.norm.pdf(w, 0, 2) / 4 + 0.75 * stats.norm.pdf(w, 0, 0.125)),
        ),
    ],
)
def test_the_scale_mixture_bound_is_above_the_integral_and_close(prior, log_density, loc, scale):
    net = nn.Linear(1, 1, bias=False).double()
    nn.init.constant_(net.weight, loc)
    q = stats.norm(loc, scale)
    limits = loc - 9 * scale, loc + 9 * scale
    cross = integrate.quad(lambda w: q.pdf(w) * log_density(w), *limits, points=[0], limit=200)[0]
    kl = pb.kl(pb.BNN(net, prior, init_scale=scale))
    assert kl.kind == "upper-bound"
    assert -1e-8 < kl.value - (-q.entropy() - cross) < 2e-3


@pytest.mark.parametrize("prior", [pb.priors.Gaussian(0.3), support.non_centred])
def test_a_sampled_kl_agrees_with_the_known_one(prior):
    def unknown_subclass(model):
        return type("Guide", (AutoMultivariateNormal,), {})(model, init_scale=0.05)

    known = pb.kl(pb.BNN(mlp(), prior, init_scale=0.05))
    sampled = pb.kl(pb.BNN(mlp(), prior, guide=unknown_subclass), draws=40)
    assert sampled.kind == "monte-carlo"
    assert sampled.value == pytest.approx(known.value, abs=4)


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
def test_a_latent_under_softplus_is_not_taken_for_a_log_normal(guide):
    class SoftGamma(dist.Gamma):
        support = dist.constraints.softplus_positive

    bnn = pb.BNN(nn.Linear(1, 1, bias=False), lambda _: SoftGamma(20.0, 2.0), guide=guide)
    with torch.no_grad():
        loc, scale = (part.double() for part in bnn.variational.normals()["weight"])
    (draw,) = scored_draws(bnn, 1, 0)
    value = draw.weights["weight"].double()
    free = value.expm1().log()
    log_q = dist.Normal(loc, scale).log_prob(free) - free.sigmoid().log()
    expected = log_q - dist.Gamma(20.0, 2.0).log_prob(value)
    assert draw.log_ratio == pytest.approx(float(expected), abs=1e-2)


def rarely_dependent(site):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    return dist.Normal(0.0, 5.0 if scale > 100 else 1.0)


def copied_out(site):
    scale = torch.ones(())
    scale.copy_(pyro.sample("scale", dist.LogNormal(0.0, 1.0)))
    return dist.Normal(0.0, scale)


def through_a_constructor(site):
    return dist.Normal(0.0, torch.full(site.shape, pyro.sample("scale", dist.LogNormal(0.0, 1.0))))


def through_a_number(site):
    return dist.Normal(0.0, pyro.sample("scale", dist.LogNormal(0.0, 1.0)).item())


@pytest.mark.parametrize(
    "prior",
    [support.layer_scale, rarely_dependent, copied_out, through_a_number, through_a_constructor],
)
def test_a_hierarchical_kl_is_never_taken_as_known(prior):
    assert pb.kl(pb.BNN(mlp(), prior), draws=1).kind == "monte-carlo"


def test_a_point_guide_has_infinite_kl():
    assert pb.kl(pb.baselines.maximum_a_posteriori(mlp())).value == math.inf


COVARIANCE = 0.5 * torch.eye(4) + 0.3
FACTOR = torch.linspace(-1, 1, 8).view(4, 2)
# name: (the prior of a weight's rows, their covariance)
ROW_PRIORS = {
    "independent": (lambda site: dist.Normal(0.1, 0.7), 0.49 * torch.eye(4)),
    "full": (lambda site: dist.MultivariateNormal(torch.full((4,), 0.1), COVARIANCE), COVARIANCE),
    "renamed": (
        lambda site: pyro.sample(
            "rows", dist.MultivariateNormal(torch.full((3, 4), 0.1), COVARIANCE)
        ),
        COVARIANCE,
    ),
    "low-rank": (
        lambda site: dist.LowRankMultivariateNormal(torch.full((4,), 0.1), FACTOR, torch.ones(4)),
        FACTOR @ FACTOR.T + torch.eye(4),
    ),
}


@pytest.mark.parametrize("guide", [AutoDiagonalNormal, support.low_rank, AutoMultivariateNormal])
@pytest.mark.parametrize("name", ROW_PRIORS)
def test_correlated_gaussians_have_the_kl_of_their_joint_laws(name, guide):
    prior, block = ROW_PRIORS[name]
    priors = {"weight": prior, "bias": pb.priors.Gaussian(2.0, 0.1)}
    bnn = pb.BNN(support.built(lambda: nn.Linear(4, 3)), priors, guide=guide)
    fit(bnn, blobs(), epochs=30, lr=0.05)
    q = bnn.variational.inner.get_posterior()
    covariance = getattr(q, "covariance_matrix", q.variance.diag())
    q = dist.MultivariateNormal(q.mean.double(), covariance.double())
    joint = torch.block_diag(block, block, block, 4 * torch.eye(3)).double()
    expected = torch.distributions.kl_divergence(
        q, dist.MultivariateNormal(torch.full((15,), 0.1).double(), joint)
    )
    assert (pb.kl(bnn).kind, pb.kl(bnn).value) == (
        "exact",
        pytest.approx(expected.item(), rel=1e-4),
    )
    certificate = pb.certify(bnn, blobs(), passes=1)
    assert certificate.kl == pb.kl(bnn).value
    is_factorised = guide is AutoDiagonalNormal and name != "renamed"
    assert certificate.mc_method == ("per-example" if is_factorised else "shared-betting")


def test_a_correlated_guide_bounds_the_kl_of_a_heavy_tailed_prior_from_above():
    bnn = pb.BNN(nn.Linear(4, 3), pb.priors.Laplace(0.5), guide=support.low_rank)
    fit(bnn, blobs(), epochs=30, lr=0.05)
    q = bnn.variational.inner.get_posterior()
    draws = support.built(lambda: q.sample((200_000,)))
    sampled = (q.log_prob(draws) - dist.Laplace(0.0, 0.5).log_prob(draws).sum(1)).mean().item()
    assert sampled - 0.03 < pb.kl(bnn).value < sampled + 0.05
