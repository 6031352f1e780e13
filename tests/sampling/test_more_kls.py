"""The KL of positive latents, Gaussian mixtures, reparameterised priors and point estimates."""

import math
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoMultivariateNormal
from pyro.infer.reparam import HaarReparam, LocScaleReparam, TransformReparam
from pyro.nn import PyroModule, PyroSample
from scipy import integrate, stats
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded
from pyro_pacbnn.errors import CertificateError
from tests.support import blobs, fit, mlp

DATA = blobs()


def kl_of_one_weight(prior, loc, scale):
    bnn = pb.BNN(nn.Linear(1, 1, bias=False).double(), lambda site: prior())
    with torch.no_grad():
        bnn.variational.loc.fill_(loc)
        bnn.variational.log_scale.fill_(math.log(scale))
    return pb.kl(bnn)


def by_quadrature(log_density, loc, scale):
    def integrand(z):
        return stats.norm.pdf(z) * log_density(loc + scale * z)

    mean = integrate.quad(integrand, -12, 12, points=range(-8, 9), limit=500, epsabs=1e-12)[0]
    return -stats.norm(loc, scale).entropy() - mean


@pytest.mark.parametrize(
    ("prior", "exact", "excess"),
    [
        (partial(dist.Gamma, 3.0, 2.0), 0.9946338253818163, 0),
        (partial(dist.InverseGamma, 3.0, 2.0), 0.42739214227584743, 0),
        (partial(dist.HalfNormal, 2.0), 0.7741527478116895, 0),
        (partial(dist.HalfCauchy, 2.0), 1.043822080197934, 3e-6),
    ],
)
def test_known_values_for_a_log_normal_guide(prior, exact, excess):
    found = kl_of_one_weight(prior, -0.7, 0.6)
    assert found.kind == ("upper-bound" if excess else "exact")
    assert -1e-12 < found.value - exact < excess + 1e-12


@pytest.mark.parametrize(
    ("prior", "reference"),
    [
        (partial(dist.Exponential, 0.7), stats.expon(scale=1 / 0.7)),
        (partial(dist.Chi2, 3.0), stats.chi2(3)),
        (partial(dist.InverseGamma, 0.5, 4.0), stats.invgamma(0.5, scale=4)),
        (partial(dist.HalfCauchy, 0.01), stats.halfcauchy(scale=0.01)),
    ],
)
@pytest.mark.parametrize(("loc", "scale"), [(0.3, 0.01), (-5.0, 1.5), (2.0, 0.5)])
def test_positive_latents_against_quadrature(prior, reference, loc, scale):
    exact = by_quadrature(lambda u: reference.logpdf(math.exp(u)) + u, loc, scale)
    assert -1e-8 < (kl_of_one_weight(prior, loc, scale).value - exact) / max(1, exact) < 1e-4


@pytest.mark.parametrize("centres", [(0.0, 0.0, 0.0), (0.4, 0.4, 0.4), (-1.0, 0.0, 2.0)])
@pytest.mark.parametrize(("loc", "scale"), [(0.0, 0.02), (0.3, 0.5), (-1.5, 3.0)])
def test_a_mixture_of_gaussians_is_bounded_closely_from_above(centres, loc, scale):
    shares = (0.2, 0.5, 0.3)
    widths = (1.0, 0.1, 0.3)

    def prior():
        parts = dist.Normal(torch.tensor(centres), torch.tensor(widths))
        return dist.MixtureSameFamily(dist.Categorical(torch.tensor(shares)), parts)

    def log_density(w):
        return np.logaddexp.reduce(np.log(shares) + stats.norm.logpdf(w, centres, widths))

    found = kl_of_one_weight(prior, loc, scale)
    assert found.kind == "upper-bound"
    assert -1e-9 < found.value - by_quadrature(log_density, loc, scale) < 0.01


def test_a_mixture_over_whole_rows_is_not_taken_for_one_over_weights():
    def prior(site):
        rows = dist.Normal(0.0, torch.tensor([[1.0], [0.1]]).expand(2, site.shape[-1]))
        return dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), rows.to_event(1))

    assert pb.kl(pb.BNN(mlp(), prior), draws=1).kind == "monte-carlo"


def relevance(site):
    precision = pyro.sample("precision", dist.Gamma(3.0, 2.0).expand(site.shape[-1:]))
    return pyro.sample("z", dist.Normal(0.0, 1.0).expand(site.shape)) / precision.sqrt()


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal", AutoMultivariateNormal])
@pytest.mark.parametrize("prior", [pb.priors.Horseshoe(), relevance])
def test_hierarchies_agree_with_stock_pyro_and_are_certified(prior, guide):
    bnn = pb.BNN(nn.Linear(4, 3, bias=False), prior, guide=guide, init_scale=0.3)
    fit(bnn, DATA, epochs=3, lr=0.03)
    ratios = []
    with seeded(0), torch.no_grad():
        for _ in range(150):
            drawn = poutine.trace(bnn.guide).get_trace()
            scored = poutine.trace(poutine.replay(bnn.program, drawn)).get_trace()
            ratios.append(float(drawn.log_prob_sum() - scored.log_prob_sum()))
    assert pb.kl(bnn).value == pytest.approx(np.mean(ratios), abs=4 * stats.sem(ratios))
    assert pb.certify(bnn, DATA, passes=2).kl == pb.kl(bnn).value


def centred(site):
    scale = pyro.sample("s", dist.LogNormal(0.0, 1.0))
    return pyro.sample("w", dist.Normal(0.0, scale).expand(site.shape).to_event())


def non_centred(site):
    scale = pyro.sample("s", dist.LogNormal(0.0, 1.0))
    return scale * pyro.sample("z", dist.Normal(0.0, 1.0).expand(site.shape))


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
def test_a_reparameterised_prior_equals_the_one_written_by_hand(guide):
    found = []
    for prior in (non_centred, poutine.reparam(centred, {"w": LocScaleReparam(0.0)})):
        bnn = pb.BNN(mlp(), prior, guide=guide)
        fit(bnn, DATA, epochs=2)
        certificate = pb.certify(bnn, DATA, passes=2)
        pb.verify(certificate, bnn, DATA)
        pb.certify(bnn, DATA, predictor="draw")
        found.append(certificate.kl)
    assert found[1] == pytest.approx(found[0], rel=1e-4)


def test_a_partly_centred_prior_keeps_a_sampled_kl():
    partly = poutine.reparam(centred, {"w": LocScaleReparam(0.5)})
    assert pb.kl(pb.BNN(mlp(), partly), draws=1).kind == "monte-carlo"
    both = poutine.reparam(centred, {"w": LocScaleReparam(0.0), "s": TransformReparam()})
    assert pb.kl(pb.BNN(mlp(), both)).kind == "upper-bound"


def test_a_prior_in_another_basis_certifies_one_draw():
    prior = poutine.reparam(centred, {"w": HaarReparam()})
    assert pb.certify(pb.BNN(mlp(), prior), DATA, predictor="draw").kl > 0


def test_an_observation_under_reparam_is_still_refused():
    @poutine.reparam(config={"seen": LocScaleReparam(0.0)})
    def prior(site):
        scale = pyro.sample("s", dist.LogNormal(0.0, 1.0))
        pyro.sample("seen", dist.Normal(0.0, scale), obs=torch.tensor(0.3))
        return dist.Normal(0.0, 1.0)

    with pytest.raises(CertificateError, match="observation"):
        pb.certify(pb.BNN(mlp(), prior), DATA, passes=1)


@pytest.mark.parametrize(
    ("build", "fitted"),
    [
        (lambda: pb.BNN(nn.Linear(4, 3), None), "weight"),
        (lambda: pb.BNN(nn.Linear(4, 3), {"bias": None, "*": pb.priors.Gaussian(1.0)}), "bias"),
        (lambda: pb.BNN(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3))), "0.running_mean"),
    ],
)
def test_a_trained_point_estimate_has_an_infinite_kl(build, fitted, tmp_path):
    bnn = build()
    assert math.isfinite(pb.kl(bnn).value)
    fit(bnn, DATA, epochs=1)
    bnn.net.requires_grad_(False)
    pb.save(bnn, tmp_path)
    for model in (bnn, pb.load(tmp_path, build().net)):
        assert pb.kl(model).value == math.inf
        assert fitted in pb.kl(model).point_estimates
        with pytest.raises(CertificateError, match=f"{fitted}.*point estimates"):
            pb.gradient_bound(model, DATA, draws=1)


class WithNoise(PyroModule):
    def __init__(self):
        super().__init__()
        self.weight = PyroSample(dist.Normal(0.0, 1.0).expand([4]).to_event(1))

    def forward(self, x, y=None):
        noise = pyro.param("noise", torch.ones(()), constraint=dist.constraints.positive)
        with pyro.plate("data", len(x)):
            pyro.sample("obs", dist.Normal(x @ self.weight, noise), obs=y)


@pytest.mark.filterwarnings("ignore::pyro_pacbnn.errors.TrainingWarning")
def test_a_frozen_body_and_a_fitted_noise_leave_the_kl_finite():
    prior = pb.fit_prior(
        nn.Linear(4, 3), DATA, scale={"weight": 0.1, "*": None}, progress=False, epochs=1
    )
    regression = DATA[0], DATA[0][:, 0]
    learned_noise = pb.BNN(nn.Linear(4, 1), likelihood=pb.likelihoods.Gaussian("learned"))
    for bnn, data in (
        (pb.BNN(nn.Linear(4, 3), prior), DATA),
        (learned_noise, regression),
        (pb.BNN(WithNoise()), regression),
    ):
        fit(bnn, data, epochs=1)
        assert 0 < pb.kl(bnn).value < math.inf
        assert pb.gradient_bound(bnn, data, draws=1).kl == pb.kl(bnn).value
