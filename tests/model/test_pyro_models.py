"""A `PyroModule` whose `forward` samples its noise and observes the targets."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroParam, PyroSample
from torch import nn

import pyro_pacbnn as pb
from tests.support import Tutorial, bayesian_linear, blobs, built, fit, line, low_rank

X, Y = DATA = line()
MISS = pb.losses.Tolerance(0.6)
POSITIVE = dist.constraints.positive


def with_pyro_param():
    model = Tutorial(lambda self: self.sigma)
    model.sigma = PyroParam(torch.tensor(1.0), POSITIVE)
    return model


def hierarchical(_):
    return pyro.sample("sigma", dist.HalfNormal(pyro.sample("width", dist.LogNormal(0.0, 0.5))))


class Bare(PyroModule):
    def forward(self, x, obs=None):
        w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        sigma = pyro.sample("sigma", dist.Uniform(0.0, 10.0))
        with pyro.plate("rows", 5000, subsample=x):
            return pyro.sample(
                "price", dist.Normal(pyro.deterministic("mu", x @ w), sigma), obs=obs
            )


def with_pyro_sample():
    model = Tutorial(lambda self: self.sigma)
    model.sigma = PyroSample(dist.Uniform(0.0, 10.0))
    return model


MODELS = {
    "PyroSample": with_pyro_sample,
    "gamma": Tutorial,
    "uniform": lambda: Tutorial(lambda _: pyro.sample("sigma", dist.Uniform(0.0, 10.0))),
    "hierarchical": lambda: Tutorial(hierarchical),
    "PyroParam": with_pyro_param,
    "pyro.param": lambda: Tutorial(lambda _: pyro.param("sigma", torch.ones(()), POSITIVE)),
    "fixed": lambda: Tutorial(lambda _: 0.3),
    "no attributes": Bare,
}


@pytest.mark.parametrize("name", ["gamma", "hierarchical", "fixed"])
def test_the_log_joint_is_the_users_own_with_minibatches_scaled(name):
    model = MODELS[name]()
    bnn = pb.BNN(model)
    draw = poutine.trace(bnn.guide).get_trace(X)

    @torch.no_grad()
    def log_joint(program, *arguments):
        return float(
            poutine.trace(poutine.replay(program, draw)).get_trace(*arguments).log_prob_sum()
        )

    whole = log_joint(model, X, Y)
    pyro.clear_param_store()
    assert log_joint(bnn.model, X, Y[:, None]) == pytest.approx(whole, rel=1e-5)
    parts = [log_joint(bnn.model, x, y, 200) for x, y in zip(X.split(50), Y.split(50), strict=True)]
    assert sum(parts) / 4 == pytest.approx(whole, rel=1e-5)


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
@pytest.mark.parametrize("name", MODELS)
def test_from_training_to_a_verified_certificate(name, guide, tmp_path):
    bnn = pb.BNN(MODELS[name](), guide=guide)
    fit(bnn, DATA, epochs=15, batch_size=20, lr=0.05, validation=(X[:2], Y[:2]))
    x, y = line(2000, seed=1)
    prediction = pb.predict(bnn, x, draws=30)
    assert 0.85 < pb.metrics.coverage(*prediction.interval(0.9), y) < 0.97
    assert 0.25 < prediction.aleatoric_variance.sqrt().mean() < 0.45
    exported = pb.to_arviz(bnn, DATA, draws=4)
    assert exported.posterior_predictive["price"].shape == exported.prior_predictive["price"].shape
    assert ("sigma" in exported.posterior) == ("sigma" in bnn.posterior())

    predictor = "draw" if guide == "auto-normal" else "gibbs"
    certificate = pb.certify(bnn, DATA, loss=MISS, predictor=predictor, passes=20)
    means = prediction.draw_means if predictor == "gibbs" else certificate.network(x)
    assert ((means - y).abs() > 0.6).float().mean() < certificate.bound < 1
    pb.save(bnn, tmp_path)
    for twin in (pb.load(tmp_path, MODELS[name]()), copy.deepcopy(bnn)):
        assert "the empirical risk matches the data" in pb.verify(certificate, twin, DATA)
        assert torch.equal(pb.predict(twin, x, draws=30).draw_noise, prediction.draw_noise)
    assert torch.equal(bnn.network()(x), bnn.network()(x))
    assert not pyro.get_param_store().keys()


@pytest.mark.parametrize("noise", [0.3, 1.0, 3.0])
@pytest.mark.parametrize("name", ["gamma", "uniform", "PyroParam"])
def test_the_default_fit_gives_intervals_that_cover(name, noise):
    bnn = pb.BNN(MODELS[name]())
    fit(bnn, line(1000, noise), epochs=20)
    x, y = line(5000, noise, seed=1)
    assert 0.87 <= pb.metrics.coverage(*pb.predict(bnn, x).interval(0.9), y) <= 0.93


def test_the_kl_of_a_certificate_leaves_out_only_what_no_prediction_reads():
    def weights_kl(bnn):
        marginals = (q for name, q in bnn.posterior().items() if name not in ("sigma", "width"))
        return sum(
            float(torch.distributions.kl_divergence(q, dist.Normal(0.0, 1.0)).sum())
            for q in marginals
        )

    for model in (Tutorial(), with_pyro_sample(), Tutorial(hierarchical), Bare()):
        bnn, method = pb.BNN(model), "shared-betting" if isinstance(model, Bare) else "per-example"
        fit(bnn, DATA, epochs=2, objective="certificate", loss=MISS)
        certificate = pb.certify(bnn, DATA, loss=MISS, passes=1)
        assert certificate.kl == pytest.approx(weights_kl(bnn), rel=1e-5)
        assert certificate.mc_method == method


def test_stock_svi_predictive_and_nuts_run_on_it():
    bnn = pb.BNN(Bare())
    held = [*bnn.parameters()]
    svi = SVI(bnn.model, bnn.guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    built(lambda: [svi.step(X, Y) for _ in range(100)])
    assert [*map(id, held)] == [*map(id, bnn.parameters())]
    assert bnn.posterior()["w"].loc.tolist() == pytest.approx([1, -0.5], abs=0.15)
    draws = Predictive(bnn.model, guide=bnn.guide, num_samples=3)(X)
    assert draws.keys() == {"w", "sigma", "mu", "price"}
    mcmc = MCMC(NUTS(bnn.model, max_tree_depth=3), 10, 30, disable_progbar=True)
    built(lambda: mcmc.run(X, Y))
    noise = pb.predict(bnn, X[:1], samples=mcmc.get_samples()).draw_noise
    torch.testing.assert_close(noise[:, 0], mcmc.get_samples()["sigma"])


class Observing(PyroModule):
    def __init__(self, observe, outputs=1):
        super().__init__()
        self.out, self.observe = bayesian_linear(2 if outputs == 1 else 4, outputs), observe

    def forward(self, x, y=None):
        self.observe(self.out(x), x, y)


def test_a_classifier_that_returns_nothing():
    def observe(logits, x, y):
        with pyro.plate("data", len(x)):
            pyro.sample("obs", dist.Categorical(logits=logits), obs=y)

    bnn, data = pb.BNN(Observing(observe, 3)), blobs()
    assert fit(bnn, data, epochs=30, lr=0.1).error.iloc[-1] < 0.1
    certificate = pb.certify(bnn, data, predictor="draw")
    errors = certificate.network(data[0]).argmax(1) != data[1]
    assert certificate.empirical_risk == pytest.approx(errors.double().mean())


def normal(mean, y, scale=1.0):
    return pyro.sample("obs", dist.Normal(mean[:, 0], scale), obs=y)


def in_plate(mean, x, y):
    with pyro.plate("data", len(x)):
        pyro.sample("obs", dist.Normal(mean, 1.0), obs=y)


def subsampled(mean, x, y):
    with pyro.plate("data", len(x), subsample_size=5) as rows:
        normal(mean[rows], y if y is None else y[rows])


def scaled_by_hand(mean, x, y):
    with poutine.scale(scale=1000 / len(x)):
        normal(mean, y)


def with_prior_from(value):
    def observe(mean, x, y):
        normal(mean, y, pyro.sample("sigma", dist.HalfNormal(value(x, y))))

    return observe


def only_with_targets(mean, x, y):
    sigma = pyro.sample("sigma", dist.HalfNormal(1.0))
    return None if y is None else normal(mean, y, sigma)


@pytest.mark.parametrize(
    ("observe", "cause"),
    [
        (in_plate, "squeeze"),
        (subsampled, "subsample_size"),
        (scaled_by_hand, "poutine.scale"),
        (with_prior_from(lambda x, y: x.std()), "depends on the inputs"),
        (with_prior_from(lambda x, y: 1.0 if y is None else y.std()), "or the targets"),
        (with_prior_from(lambda x, y: float(len(x))), "each minibatch"),
        (only_with_targets, "even when y is None"),
        (lambda mean, x, y: normal(mean, y if y is None else 2 * y), "other than y"),
        (
            lambda mean, x, y: normal(pyro.sample("z", dist.Normal(mean, 1.0)), y),
            "for each example",
        ),
        (lambda mean, x, y: (normal(mean, y), pyro.factor("penalty", mean.sum())), "'penalty'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(observe, cause):
    with pytest.raises(ValueError, match=cause):
        fit(pb.BNN(Observing(observe)), DATA, epochs=1)


def test_it_takes_no_second_likelihood():
    with pytest.raises(ValueError, match="pass no likelihood"):
        fit(pb.BNN(Tutorial(), likelihood=pb.likelihoods.Gaussian()), DATA)


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(2, 1)

    def forward(self, x, y=None):
        normal(self.out(x), y, pyro.sample("sigma", dist.LogNormal(0.0, 1.0)))


def test_a_plain_module_takes_a_fitted_prior():
    prior = pb.fit_prior(Plain(), DATA, epochs=30, lr=0.05, progress=False, device="cpu")
    certificate = pb.certify(pb.BNN(Plain(), prior), DATA, loss=MISS, passes=20)
    assert certificate.empirical_risk < certificate.holdout_bound < certificate.bound < 0.3


def test_the_latents_behind_a_derived_weight_are_paid_for():
    model = Tutorial()
    model.z = PyroSample(dist.Normal(0.0, 1.0).expand([1, 5]).to_event(2))
    model.out.weight = PyroSample(lambda _: 2 * model.z)
    bnn = pb.BNN(model)
    fit(bnn, DATA, epochs=1)
    shares = pb.kl(bnn, draws=200).by_site
    expected = sum(shares.values()) - shares["sigma"]
    assert shares["z"] > 10
    assert pb.certify(bnn, DATA, loss=MISS, passes=1).kl == pytest.approx(expected, abs=1.5)


@pytest.mark.parametrize("guide", ["auto-normal", low_rank])
def test_the_guide_keeps_its_parameters_when_the_noise_joins_it(guide):
    bnn = pb.BNN(Tutorial(), guide=guide)
    held, before = {*map(id, bnn.parameters())}, bnn.mean_weights()
    with pytest.raises(RuntimeError) as error:
        bnn.load_state_dict({})
    assert "bnn(x)" in error.value.__notes__[0]
    bnn(X)
    assert held <= {*map(id, bnn.parameters())}
    torch.testing.assert_close({name: bnn.mean_weights()[name] for name in before}, before)


def test_codes_that_start_at_one_and_a_distribution_that_caches(tmp_path):
    class Counts(PyroModule):
        def __init__(self):
            super().__init__()
            self.out = bayesian_linear(3, 2)

        def forward(self, x, unused=None, y=None):
            rate, gate = self.out(nn.functional.one_hot(x - 1, 3).float()).unbind(-1)
            pyro.sample("obs", dist.ZeroInflatedPoisson(rate.exp(), gate_logits=gate), obs=y)

    bnn, data = pb.BNN(Counts()), (torch.arange(30) % 3 + 1, torch.arange(30.0) % 4)
    fit(bnn, data, epochs=1)
    assert Trace_ELBO().loss(bnn.model, bnn.guide, *data) > 0
    pb.save(bnn, tmp_path)
    pb.verify(pb.certify(bnn, data, loss=MISS, passes=1), pb.load(tmp_path, Counts()), data)


@pytest.mark.parametrize("net", [Tutorial, Plain])
def test_an_autoguide_of_the_users_own_trains_on_the_model(net):
    with pyro.get_param_store().scope():
        model = pb.BNN(net()).model
        svi = SVI(model, AutoNormal(model), pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
        losses = built(lambda: [svi.step(X, Y) for _ in range(40)])
    assert losses[-1] < losses[0] / 2


def test_a_likelihood_may_be_a_pyro_module():
    class Noise(PyroModule):
        def __init__(self):
            super().__init__()
            self.df = PyroParam(torch.tensor(5.0), POSITIVE)
            self.scale = PyroSample(dist.LogNormal(0.0, 1.0))

        def forward(self, outputs):
            return dist.StudentT(self.df, outputs, self.scale)

    given = Noise()
    bnn = pb.BNN(nn.Linear(2, 1), pb.priors.Gaussian(1.0), given)
    fit(bnn, DATA, epochs=50)
    assert bnn.posterior()["scale"].mean.item() == pytest.approx(0.3, abs=0.1)
    assert given.df.item() == pytest.approx(5) != bnn.likelihood.function.df.item()
    assert pb.certify(bnn, DATA, loss=MISS, passes=1).n == 200
    assert not pyro.get_param_store().keys()
