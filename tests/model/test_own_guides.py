"""A guide is judged by what it does: only independent Gaussians get their KL read off."""

import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.distributions import transforms as tf
from pyro.infer import Trace_ELBO, autoguide
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.sampling.density import scored_draws
from pyro_pacbnn.training.fast_step import FastStep
from pyro_pacbnn.training.objectives import Objective
from pyro_pacbnn.training.step_choice import build_step
from tests.support import blobs, built, fit

LOC = torch.linspace(-1, 1, 15)
SCALE = torch.linspace(0.1, 0.5, 15)


def parameters():
    loc = pyro.param("loc", LOC.clone())
    scale = pyro.param("scale", SCALE.clone(), constraint=constraints.positive)
    return loc, scale


def cut(flat):
    return {"weight": flat[:12].reshape(3, 4), "bias": flat[12:]}


def each_site(distribution):
    def guide(*_):
        loc, scale = map(cut, parameters())
        for name in loc:
            pyro.sample(name, distribution(loc[name], scale[name]).to_event())

    return guide


def from_noise(function, size=15):
    def guide(*_):
        noise = pyro.sample("noise", dist.Normal(torch.zeros(size), 1.0).to_event())
        for name, value in cut(function(*parameters(), noise)).items():
            pyro.sample(name, dist.Delta(value).to_event())

    return guide


def transformed(*transforms):
    return each_site(lambda m, s: dist.TransformedDistribution(dist.Normal(m, s), list(transforms)))


def in_plates(*_):
    loc, scale = map(cut, parameters())
    with pyro.plate("units", 3):
        pyro.sample("weight", dist.Normal(loc["weight"], scale["weight"]).to_event(1))
        pyro.sample("bias", dist.Normal(loc["bias"], scale["bias"]))


class AsModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.loc = nn.Parameter(LOC.clone())
        self.rho = nn.Parameter(SCALE.expm1().log())

    def forward(self, *_):
        scale = cut(nn.functional.softplus(self.rho))
        for name, loc in cut(self.loc).items():
            pyro.sample(name, dist.Normal(loc, scale[name]).to_event())


def affine(loc, scale):
    return dist.TransformedDistribution(dist.Normal(0.0, 1.0), tf.AffineTransform(loc, scale))


def there_and_back(loc, scale):
    maps = [tf.AffineTransform(0.0, -2.0), tf.AffineTransform(3.0, 4.0).inv]
    return dist.TransformedDistribution(dist.Normal(-2 * loc - 1.5, 2 * scale), maps)


def random_first_values(*_):
    pyro.param("spare", 0.1 * torch.randn(3) + torch.rand_like(torch.ones(3)))
    each_site(dist.Normal)()


def changed_afterwards(distribution):
    def guide(*_):
        loc, scale = map(cut, parameters())
        for name in loc:
            own = scale[name].detach().clone()
            pyro.sample(name, distribution(loc[name], own).to_event())
            own *= 10

    return guide


class WiderInTraining(AsModule):
    def forward(self, *_):
        each_site(lambda loc, scale: dist.Normal(loc, scale + self.training))()


FACTORISED = {
    "random first values": lambda: random_first_values,
    "a scale that changes after its site": lambda: changed_afterwards(dist.Normal),
    "wider in training": WiderInTraining,
    "plain": lambda: each_site(dist.Normal),
    "plates": lambda: in_plates,
    "module": AsModule,
    "affine": lambda: each_site(affine),
    "two maps": lambda: each_site(there_and_back),
    "noise": lambda: from_noise(lambda loc, scale, noise: loc + scale * noise),
    "negated": lambda: from_noise(lambda loc, scale, noise: 1 - (noise * scale - loc + 1)),
}


def dependent(use):
    def guide(*_):
        loc, scale = map(cut, parameters())
        weight = pyro.sample("weight", dist.Normal(loc["weight"], scale["weight"]).to_event())
        pyro.sample("bias", dist.Normal(use(loc["bias"], weight), scale["bias"]).to_event())

    return guide


def written_over(loc, scale, noise):
    values = loc + scale * noise
    values[:12].tanh_()
    return values


def with_factor(*_):
    each_site(dist.Normal)()
    pyro.factor("extra", torch.tensor(1.0), has_rsample=True)


def hidden_draw(loc, scale):
    with poutine.block():
        return dist.Normal(loc + pyro.sample("shift", dist.Normal(0.0, 1.0)), scale)


OTHERS = {
    "tanh": transformed(tf.TanhTransform()),
    "softplus": transformed(tf.SoftplusTransform()),
    "exp of a real latent": transformed(tf.ExpTransform()),
    "laplace": each_site(dist.Laplace),
    "subclass": each_site(type("Wider", (dist.Normal,), {})),
    "point": each_site(lambda loc, _: dist.Delta(loc)),
    "mean reads a site": dependent(lambda loc, weight: loc + weight.sum(1)),
    "detached": dependent(lambda loc, weight: loc + weight.detach()[:, 0]),
    "rare branch": dependent(lambda loc, weight: loc + 5 if weight.max() > 9 else loc),
    "shared noise": from_noise(lambda loc, scale, noise: loc + scale * noise, size=1),
    "repeated noise": from_noise(lambda m, s, noise: m + s * noise[torch.arange(15) // 2]),
    "mixed noise": from_noise(lambda loc, scale, noise: loc + scale * noise.cumsum(0)),
    "squared": from_noise(lambda loc, scale, noise: loc + noise * noise),
    "divided by noise": from_noise(lambda loc, scale, noise: scale / noise),
    "written over": from_noise(written_over),
    "relu in place": from_noise(lambda m, s, z: nn.functional.relu(m + s * z, inplace=True)),
    "torch's noise": each_site(lambda loc, scale: dist.Normal(loc + 0 * torch.randn(()), scale)),
    "numpy's noise": each_site(lambda loc, scale: dist.Normal(loc + np.random.rand(), scale)),
    "Python's rare noise": each_site(lambda m, s: dist.Normal(m + (random.random() < 1e-9), s)),
    "numpy's rare noise": each_site(lambda m, s: dist.Normal(m + (np.random.rand() < 1e-9), s)),
    "torch's rare noise": each_site(lambda m, s: dist.Normal(m + bool(torch.rand(()) < 1e-9), s)),
    "noise as a factor": from_noise(lambda m, s, noise: m + s * noise * torch.rand(15)),
    "hidden site": each_site(hidden_draw),
    "factor": with_factor,
    "scaled": poutine.scale(each_site(dist.Normal), 0.1),
    "conditioned": poutine.condition(each_site(dist.Normal), {"weight": torch.zeros(3, 4)}),
}


def model(make_guide, prior=None):
    net = built(lambda: nn.Linear(4, 3))
    return pb.BNN(net, prior or pb.priors.Gaussian(2.0), guide=lambda _: make_guide())


@pytest.mark.parametrize("name", FACTORISED)
def test_independent_gaussians_have_an_exact_kl_and_their_marginals(name):
    bnn = model(FACTORISED[name])
    exact = torch.distributions.kl_divergence(dist.Normal(LOC, SCALE), dist.Normal(0.0, 2.0)).sum()
    assert (pb.kl(bnn).kind, pb.kl(bnn).value) == ("exact", pytest.approx(float(exact), rel=1e-5))
    for site, marginal in bnn.posterior().items():
        torch.testing.assert_close(marginal.mean, cut(LOC)[site])
        torch.testing.assert_close(marginal.stddev, cut(SCALE)[site])


@pytest.mark.parametrize("name", [name for name in OTHERS if name != "conditioned"])
def test_no_other_guide_passes_for_them(name):
    bnn = model(lambda: OTHERS[name])
    assert bnn.variational.normals() is None
    with pytest.raises(pb.CertificateError):
        pb.certify(bnn, blobs(20))


def signs(loc, _):
    return dist.TransformedDistribution(dist.Bernoulli(logits=loc), tf.AffineTransform(-1.0, 2.0))


SINGULAR = {
    "bits": lambda loc, _: dist.Bernoulli(logits=loc),
    "signs": signs,
    "spike and slab": lambda m, s: dist.ZeroInflatedDistribution(dist.Normal(m, s), gate=s),
    "straight through": lambda m, s: dist.RelaxedBernoulliStraightThrough(s.mean(), logits=m),
    "simplex": lambda _, scale: dist.Dirichlet(10 * scale),
    "sphere": lambda loc, _: dist.ProjectedNormal(loc),
}


@pytest.mark.parametrize("name", SINGULAR)
def test_a_guide_on_points_or_a_surface_has_no_density_under_a_gaussian_prior(name):
    bnn = model(lambda: each_site(SINGULAR[name]))
    for predictor in ("draw", "ensemble"):
        with pytest.raises(pb.CertificateError, match="KL is infinite"):
            pb.certify(bnn, blobs(20), predictor=predictor)


def test_a_simplex_or_a_mixture_keeps_its_density_where_the_prior_has_one():
    def mixture(loc, scale):
        parts = dist.Normal(loc[..., None].expand(*loc.shape, 2), scale[..., None])
        return dist.MixtureSameFamily(dist.Categorical(torch.ones(*loc.shape, 2)), parts)

    def flat(site):
        return dist.Dirichlet(torch.ones(site.shape))

    same = model(lambda: each_site(lambda loc, _: dist.Dirichlet(torch.ones_like(loc))), flat)
    assert pb.kl(same, draws=2).value == pytest.approx(0, abs=1e-6)
    assert pb.kl(model(lambda: each_site(mixture)), draws=2).value > 0


def test_a_density_that_is_changed_after_its_draw_is_refused():
    with pytest.raises(pb.CertificateError, match="in place"):
        pb.certify(model(lambda: changed_afterwards(dist.Laplace)), blobs(20), predictor="draw")


def with_sample_shape(*_):
    for name, loc in cut(LOC).items():
        pyro.sample(name, dist.Normal(pyro.param("loc", LOC[0]), 1.0), sample_shape=loc.shape)


def subsampled(*_):
    for name, loc in cut(parameters()[0]).items():
        with pyro.plate(f"rows of {name}", len(loc), subsample_size=1) as rows:
            pyro.sample(name, dist.Normal(loc[rows], 1.0).to_event(loc.ndim - 1))


@pytest.mark.parametrize(
    ("guide", "cause"),
    [
        (with_sample_shape, "'weight' with sample_shape"),
        (subsampled, r"'weight' in the shape \[1, 4\], and the prior in \[3, 4\]"),
    ],
)
def test_a_guide_that_draws_another_shape_is_refused_at_once(guide, cause):
    with pytest.raises(ValueError, match=cause):
        model(lambda: guide)


def test_a_conditioned_site_is_no_latent():
    with pytest.raises(ValueError, match="does not sample"):
        model(lambda: OTHERS["conditioned"])


def test_a_guide_that_stops_factorising_loses_its_kl():
    bnn = model(lambda: dependent(lambda loc, weight: loc + weight[:, 0] if loc[0] > 5 else loc))
    # Even a branch on its own parameter is followed, since the guide is read anew each time.
    assert pb.kl(bnn).kind == "exact"
    with torch.no_grad():
        bnn.variational.shelf.get_parameter("param:loc").add_(10)
    assert pb.kl(bnn, draws=2).kind == "monte-carlo"


def scaled_prior(site):
    scale = site.shared("scale", dist.LogNormal(0.0, 1.0))
    return scale * pyro.sample("z", dist.Normal(0.0, 1.0).expand(site.shape))


def with_scale(distribution):
    def guide(*_):
        pyro.sample("shared__scale", distribution(pyro.param("centre", torch.tensor(0.3))))
        pyro.sample("weight__z", dist.Normal(torch.zeros(3, 4), 1.0).to_event())
        pyro.sample("bias__z", dist.Normal(torch.zeros(3), 1.0).to_event())

    return model(lambda: guide, scaled_prior)


def test_a_positive_latent_may_be_the_exponential_of_a_gaussian_and_nothing_else():
    def mapped(*maps):
        return with_scale(lambda m: dist.TransformedDistribution(dist.Normal(m, 0.5), list(maps)))

    def exact(loc):
        return float(torch.distributions.kl_divergence(dist.Normal(loc, 0.5), dist.Normal(0, 1)))

    assert pb.kl(with_scale(lambda m: dist.LogNormal(m, 0.5))).value == pytest.approx(exact(0.3))
    doubled = mapped(tf.ExpTransform(), tf.AffineTransform(0.0, 2.0))
    assert pb.kl(doubled).value == pytest.approx(exact(0.3 + np.log(2)))
    assert mapped(tf.SoftplusTransform()).variational.normals() is None
    assert mapped(tf.ExpTransform(), tf.AffineTransform(1.0, 1.0)).variational.normals() is None
    assert mapped(tf.ExpTransform(), tf.ExpTransform()).variational.normals() is None
    assert with_scale(lambda m: dist.Normal(m, 0.01)).variational.normals() is None


def listed(prior_model):
    guide = autoguide.AutoGuideList(prior_model)
    guide.append(autoguide.AutoNormal(poutine.block(prior_model, expose=["shared__scale"])))
    guide.append(autoguide.AutoDiagonalNormal(poutine.block(prior_model, hide=["shared__scale"])))
    return guide


def test_a_list_of_pyros_mean_field_guides_is_one():
    bnn = pb.BNN(nn.Linear(4, 3), scaled_prior, guide=listed)
    with torch.no_grad():
        medians = bnn.variational.inner.median(None, None, None)
    for name, middle in bnn.variational.middle().items():
        torch.testing.assert_close(middle, medians[name])
    assert pb.kl(bnn).kind == "upper-bound"


@pytest.mark.parametrize("name", ["plain", "module", "affine"])
def test_its_fast_step_has_the_mean_gradient_of_pyros_elbo(name):
    x, y = blobs(20)
    bnn = model(FACTORISED[name])
    step = build_step(bnn, Objective(bnn.likelihood, 20, 1.0, False), "auto", x)
    assert isinstance(step, FastStep) and step.is_local and step.kinds

    def gradients(backward):
        found = []
        for _ in range(150):
            bnn.zero_grad()
            backward()
            found.append(torch.cat([p.grad.flatten() for p in bnn.variational.parameters()]))
        return torch.var_mean(torch.stack(found), 0)

    torch.manual_seed(0)
    our_variance, ours = gradients(lambda: step(bnn.model, bnn.guide, x, y))
    elbo = Trace_ELBO().differentiable_loss
    variance, stock = gradients(lambda: (elbo(bnn.model, bnn.guide, x, y) / 20).backward())
    assert ((ours - stock).abs() < 4 * ((variance + our_variance) / 150).sqrt()).all()


def test_its_certificate_is_that_of_our_guide_at_the_same_values(tmp_path):
    data = blobs(200)
    own = model(FACTORISED["noise"])
    fit(own, data, epochs=30)
    ours = pb.BNN(built(lambda: nn.Linear(4, 3)), pb.priors.Gaussian(2.0))
    with torch.no_grad():
        loc, scale = zip(*own.variational.normals().values(), strict=True)
        ours.variational.loc.copy_(torch.cat([part.flatten() for part in loc]))
        ours.variational.log_scale.copy_(torch.cat([part.flatten() for part in scale]).log())
    certificate, expected = (pb.certify(bnn, data, passes=50) for bnn in (own, ours))
    assert certificate.kl == pytest.approx(expected.kl, rel=1e-5)
    assert certificate.mc_method == "per-example"
    assert certificate.bound == pytest.approx(expected.bound, abs=0.02)
    pb.save(own, tmp_path / "model")
    loaded = pb.load(tmp_path / "model", nn.Linear(4, 3), guide=lambda _: FACTORISED["noise"]())
    pb.verify(certificate, loaded, data)
    # Its Delta sites leave out the Jacobian, which the density must not.
    sampled = np.mean([draw.log_ratio for draw in scored_draws(own, 40, 0)])
    assert sampled == pytest.approx(certificate.kl, abs=2)


def changing_its_draws(change):
    def guide(*_):
        loc, scale = map(cut, parameters())
        for name in loc:
            change(pyro.sample(name, dist.Normal(loc[name], scale[name]).to_event()).data)

    return guide


MISSCORED = {
    "shrunk": (changing_its_draws(lambda value: value.mul_(0.01)), "in place"),
    "clamped": (changing_its_draws(lambda value: value.clamp_(-0.1, 0.1)), "in place"),
    "squared": (transformed(tf.PowerTransform(torch.tensor(2.0))), "no known density"),
}


@pytest.mark.parametrize("name", MISSCORED)
def test_a_value_that_its_site_would_score_wrongly_is_refused(name):
    guide, cause = MISSCORED[name]
    with pytest.raises(pb.CertificateError, match=cause):
        pb.kl(model(lambda: guide), draws=1)


def test_a_replayed_value_has_no_density():
    trace = poutine.trace(pyro.sample).get_trace("bias", dist.Normal(torch.zeros(3), 1.0))
    with pytest.raises(pb.CertificateError, match="given its value"):
        pb.kl(model(lambda: poutine.replay(each_site(dist.Normal), trace=trace)), draws=1)


@pytest.mark.parametrize(
    "guide",
    [
        poutine.seed(each_site(dist.Normal), rng_seed=0),
        lambda *_: (torch.manual_seed(0), each_site(dist.Normal)()),
        lambda *_: (each_site(dist.Normal)(), torch.manual_seed(0)),
    ],
)
def test_a_guide_that_seeds_the_generator_is_refused(guide):
    with pytest.raises(ValueError, match="draws repeat"):
        model(lambda: guide)


def test_the_posterior_is_never_that_of_a_guide_with_other_constants():
    def with_random_signs():
        signs = torch.randn(15).sign()
        return from_noise(lambda loc, scale, noise: signs * loc + scale * noise)

    with pytest.raises(ValueError, match="a copy of the guide"):
        model(with_random_signs).posterior()
