import json
import math
import weakref

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta
from pyro.nn import PyroModule, PyroSample
from scipy import integrate, special
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn._random import seeded
from pyro_pacbnn.paper.estimates import gradient
from pyro_pacbnn.paper.estimates.divergence import random_depth
from pyro_pacbnn.paper.estimates.gradient_terms import bennett_term, tilted_gradient
from pyro_pacbnn.sampling.draws import weight_draws

FORMS = ["paper", "corrected"]


@pytest.fixture(autouse=True)
def _fixed_initial_weights():
    with seeded(0):
        yield


def classes(n=90, d=4, k=3):
    y = torch.arange(n) % k
    return torch.randn(n, d) * torch.linspace(0.5, 2, d) + y[:, None], y


def mlp(*widths):
    layers = [part for a, b in zip(widths, widths[1:]) for part in (nn.Linear(a, b), nn.ReLU())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1])


def by_finite_differences(loss, points):
    steps = 1e-6 * torch.eye(points.shape[1], dtype=torch.float64)
    slopes = [(loss(points + step) - loss(points - step)) / 2e-6 for step in steps]
    return loss(points).numpy(), torch.stack(slopes, 1).numpy()


def networks(bnn, count, source):
    draws = weight_draws(bnn, count, 0, "gradient bound", source=source)
    return [bnn.network(weights).requires_grad_(False) for weights in draws]


def nll_and_slopes(net, x, y):
    return by_finite_differences(lambda x: -dist.Categorical(logits=net(x)).log_prob(y), x.double())


def psi(risk, v, lam, m):
    t = lam / m
    far = risk**2 * math.exp(-t * (risk**2 + v) / risk)
    return m * (t * risk + math.log((v + far) / (v + risk**2)))


def tilted_by_quadrature(losses, squares):
    def integrand(a):
        return special.softmax(-a * losses) @ squares

    return integrate.quad(integrand, 0, 1, points=np.geomspace(1e-9, 0.1, 9), limit=200)[0]


def test_the_printed_form_is_the_formula_with_finite_differences_and_quadrature():
    x, y = classes()
    bnn = pb.BNN(mlp(4, 5, 3), pb.priors.Gaussian(0.7)).double()
    with torch.no_grad():
        estimate = pb.gradient_bound(bnn, (x, y), draws=11, delta=0.1, train_size=5000)
    pairs = [nll_and_slopes(net, x, y) for net in networks(bnn, 11, "prior")]
    tilted = np.array([tilted_by_quadrature(nll, (g**2).sum(1)) for nll, g in pairs])
    lams = estimate.curve["lam"].to_numpy()
    terms = special.logsumexp(2 * lams[:, None] ** 2 / 5000 * tilted, axis=1) - math.log(11)
    gaps = (terms + pb.kl(bnn).value + math.log(10)) / lams

    assert (lams[0], lams[-1]) == pytest.approx((math.sqrt(5000), 5000))
    assert estimate.curve["gap"].to_numpy() == pytest.approx(gaps, rel=1e-6)
    assert (estimate.gap, estimate.lam) == pytest.approx((gaps.min(), lams[gaps.argmin()]))
    assert estimate.gradient_term + estimate.kl_term == pytest.approx(estimate.gap)
    assert estimate.gradient_norm == pytest.approx(np.mean([(g**2).sum(1) for _, g in pairs]))
    weights = special.softmax(2 * estimate.lam**2 / 5000 * tilted)
    assert estimate.ess == pytest.approx(1 / (weights**2).sum(), rel=1e-4)


@pytest.mark.parametrize(("d", "draws", "tolerance"), [(4, 3, 1e-6), (70, 24, 0.05)])
def test_the_corrected_form_is_the_formula_with_whole_covariance_matrices(d, draws, tolerance):
    x, y = classes(n=400, d=d)
    bnn = pb.BNN(mlp(d, 5, 3), init_scale=0.05).double()
    estimate = pb.gradient_bound(bnn, (x, y), form="corrected", draws=draws, lams=[30, 300])
    terms = []
    for net in networks(bnn, draws, "posterior"):
        inputs = x.double().requires_grad_()
        losses = nn.functional.cross_entropy(net(inputs), y, reduction="none")
        slopes = torch.autograd.grad(losses.sum(), inputs)[0].numpy()
        losses, v = losses.detach().numpy(), 0
        for rows in (y.numpy() == label for label in range(3)):
            g = np.einsum("ia,ab,ib->i", slopes[rows], np.cov(x.numpy()[rows].T), slopes[rows])
            v += rows.mean() * (g.mean() + (losses[rows].mean() - losses.mean()) ** 2)
        terms.append([psi(losses.mean(), v, lam, 400) / lam for lam in (30, 300)])
    curve = estimate.curve
    assert list(curve["gradient_term"]) == pytest.approx(np.mean(terms, 0), rel=tolerance)
    assert list(curve["kl_term"] * curve["lam"]) == pytest.approx([estimate.kl + math.log(40)] * 2)
    assert not estimate.diverges


def test_regression_differentiates_in_the_target_too_and_shifts_the_nll():
    points = torch.randn(80, 4, dtype=torch.float64) @ torch.randn(4, 4, dtype=torch.float64)
    data = points[:, :3], points[:, 3]
    bnn = pb.BNN(mlp(3, 5, 1), likelihood=pb.likelihoods.Gaussian(0.1)).double()

    def measured(source):
        (net,) = networks(bnn, 1, source)
        return by_finite_differences(lambda p: (net(p[:, :3])[:, 0] - p[:, 3]) ** 2 / 0.02, points)

    losses, slopes = measured("posterior")
    v = np.einsum("ia,ab,ib->i", slopes, np.cov(points.T), slopes).mean()
    corrected = pb.gradient_bound(bnn, data, form="corrected", draws=1, lams=[0.5])
    assert corrected.gradient_term == pytest.approx(psi(losses.mean(), v, 0.5, 80) / 0.5, rel=1e-6)

    losses, slopes = measured("prior")
    tilted = tilted_by_quadrature(losses, (slopes[:, :3] ** 2).sum(1))
    printed = pb.gradient_bound(bnn, data, draws=1, lams=[9])
    assert printed.gradient_term == pytest.approx(2 * 9 / 80 * tilted, rel=1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e3, 1e8])
def test_the_tilt_is_accurate_at_any_scale_of_loss(scale):
    losses, squares = scale * np.random.default_rng(0).exponential(size=(2, 5000))
    squares *= losses
    assert tilted_gradient(losses + 1e3, squares) == pytest.approx(
        tilted_by_quadrature(losses, squares), rel=1e-3
    )


def test_bennetts_term_is_attained_by_two_points_and_is_finite_at_the_edges():
    lams = np.geomspace(1, 1e9, 10)
    exact = 100 * (lams / 100 * 0.6 + np.logaddexp(math.log(0.7), math.log(0.3) - lams / 100 * 2))
    assert bennett_term(0.6, 0.3 * 4 - 0.36, lams, 100) == pytest.approx(exact)
    for risk, variance in [(0, 0), (1, 0), (1e-300, 1e-300), (1e30, 1e-30), (1e-30, 1e30)]:
        term = bennett_term(risk, variance, lams, 100)
        assert ((term >= 0) & (term <= lams * risk * (1 + 1e-9) + 1e-9)).all()


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def linear():
    return nn.Linear(4, 4)


@pytest.mark.parametrize(
    ("build", "depth"),
    [
        (linear, 1),
        (lambda: mlp(4, 5, 5, 4), 3),
        (lambda: nn.Sequential(nn.ReLU(inplace=True), linear(), nn.Tanh(), linear()), 2),
        (lambda: nn.Sequential(linear().requires_grad_(False), nn.ReLU(), linear()), 1),
        (lambda: nn.Sequential(nn.LayerNorm(4), linear()), 2),
        (lambda: nn.Sequential(nn.Unflatten(1, (1, 4)), nn.Conv1d(1, 2, 3), nn.Flatten()), 1),
        (lambda: Function(lambda m, x: m.a(x) + m.b(x), a=linear(), b=linear()), 1),
        (lambda: Function(lambda m, x: m.a(m.a(x).relu()), a=linear()), 2),
        (lambda: Function(lambda m, x: m.a(x.view(-1, 2, 2).mT)[1][0][0], a=lstm()), 2),
    ],
)
def test_divergence_follows_the_random_layers_in_series(build, depth):
    bnn, (x, y) = pb.BNN(build()), classes(12)
    assert min(random_depth(bnn, bnn.mean_weights(), x), max(depth, 2)) == depth
    assert pb.gradient_bound(bnn, (x, y), draws=1).diverges == (depth > 1)


def cubed_gaussian(site):
    return pyro.sample("z", dist.Normal(0.0, 1.0).expand(site.shape)) ** 3


def lstm():
    return nn.LSTM(2, 3, batch_first=True)


@pytest.mark.parametrize(
    ("net", "prior", "likelihood", "diverges"),
    [
        ((4, 3), pb.priors.ScaleMixture(0.5, 1.0, 0.1), None, False),
        ((4, 3), pb.priors.Laplace(0.1), None, True),
        ((4, 3), pb.priors.Horseshoe(), None, True),
        ((4, 3), cubed_gaussian, None, True),
        ((4, 1), pb.priors.Gaussian(0.1), pb.likelihoods.Gaussian(), True),
        ((4, 2, 3), lambda site: dist.Uniform(-1.0, 1.0), None, False),
    ],
)
def test_divergence_follows_the_tails_and_the_loss(net, prior, likelihood, diverges):
    estimate = pb.gradient_bound(pb.BNN(mlp(*net), prior, likelihood), classes(12), draws=2)
    assert estimate.diverges == diverges
    assert ("diverges" in str(estimate)) == diverges


def test_good_diagnostics_do_not_clear_a_deep_network():
    bnn = pb.BNN(mlp(4, 5, 5, 5, 3), pb.priors.Gaussian(0.1))
    estimate = pb.gradient_bound(bnn, classes(30), draws=100, lams=[6])
    assert estimate.ess > 99
    assert math.isfinite(estimate.pareto_k)
    assert estimate.diverges


@pytest.mark.parametrize("form", FORMS)
def test_an_estimate_repeats_and_changes_nothing(form):
    x, y = classes()
    bnn = pb.BNN(nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 3)))
    bnn.train()
    state, rng = {k: v.clone() for k, v in bnn.state_dict().items()}, torch.get_rng_state()
    first = pb.gradient_bound(bnn, (x, y), form=form, draws=2)
    assert torch.equal(rng, torch.get_rng_state())
    loader = DataLoader(TensorDataset(x, y), batch_size=7)
    with torch.inference_mode():
        assert pb.gradient_bound(bnn, loader, form=form, draws=2) == first
    assert pb.gradient_bound(bnn, (x, y), form=form, draws=2, seed=1) != first
    assert bnn.net[2].training
    assert all(torch.equal(state[name], value) for name, value in bnn.state_dict().items())
    assert all(parameter.grad is None for parameter in bnn.parameters())


@pytest.mark.parametrize("form", FORMS)
def test_a_draw_costs_one_pass_and_few_are_held_at_once(form, monkeypatch):
    rows, alive, most = [], weakref.WeakValueDictionary(), 0

    def watched(*arguments, **options):
        nonlocal most
        for index, weights in enumerate(weight_draws(*arguments, **options)):
            alive[index] = weights["weight"]
            most = max(most, len(alive))
            yield weights

    monkeypatch.setattr(gradient, "weight_draws", watched)
    monkeypatch.setattr("pyro_pacbnn.sampling.draws._NUMBERS_IN_A_CHUNK", 4 * 15)
    net = nn.Linear(4, 3)
    net.register_forward_hook(lambda _, inputs, outputs: rows.append(len(outputs)))
    pb.gradient_bound(pb.BNN(net), classes(300), form=form, draws=40)
    assert 40 * 300 <= sum(rows) < 41 * 300
    assert most <= 9


def test_an_estimate_never_passes_for_a_certificate_and_survives_json():
    estimate = pb.gradient_bound(pb.BNN(mlp(4, 5, 3)), classes(), draws=3)
    assert not hasattr(estimate, "bound")
    assert str(estimate).startswith("Estimate, not a guarantee")
    assert "not a guarantee" in estimate._repr_html_()
    stored = json.loads(json.dumps(estimate.to_dict(), allow_nan=False))
    assert pb.Estimate.from_dict(stored) == estimate
    with pytest.raises(pb.CertificateError):
        pb.Certificate.from_dict(stored)
    with pytest.raises(pb.StorageError):
        pb.Estimate.from_dict({"gap": 1})


@pytest.mark.parametrize("form", FORMS)
def test_a_hand_written_model_and_other_likelihoods(form):
    x, y = classes()
    net = PyroModule[nn.Linear](4, 3, bias=False)
    net.weight = PyroSample(dist.Normal(0.0, 0.3).expand([3, 4]).to_event(2))
    several_labels = (x[:, :2] > 1).float()
    for bnn, targets in [
        (pb.BNN(net), y),
        (pb.BNN(mlp(4, 2), likelihood=pb.likelihoods.Bernoulli()), several_labels),
        (pb.BNN(mlp(4, 2), likelihood=pb.likelihoods.Gaussian("input")), y),
        (pb.BNN(mlp(4, 2), likelihood=pb.likelihoods.Gaussian("learned")), several_labels),
    ]:
        assert 0 < pb.gradient_bound(bnn, (x, targets), form=form, draws=2).gradient_term < math.inf


def test_what_the_theorem_does_not_cover_is_said():
    x, y = classes()
    likelihood = pb.likelihoods.Categorical(unknown_label=-1)
    scale = torch.tensor(0.1, requires_grad=True)
    bnn = pb.BNN(mlp(4, 5, 3), lambda site: dist.Normal(0.0, scale), likelihood)
    caveats = " ".join(pb.gradient_bound(bnn, (x, y - 1), form="corrected", draws=1).caveats)
    for phrase in ("30 examples of unknown classes", "the prior is learnable", "held-out data"):
        assert phrase in caveats


def test_a_fitted_priors_examples_do_not_count():
    data = classes()
    prior = pb.fit_prior(mlp(4, 3), data, fraction=0.6, scale=0.05, epochs=1, progress=False)
    bnn = pb.BNN(mlp(4, 3), prior)
    assert pb.gradient_bound(bnn, data, draws=1).m == 36
    assert pb.gradient_bound(bnn, classes(20), draws=1, train_size=90).m == 36


def test_where_it_does_not_apply_it_says_why():
    x, y = classes()
    tokens = nn.Sequential(nn.Embedding(3, 2), nn.Flatten(), nn.Linear(2, 3))
    mates = nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3))
    rounding = Function(lambda m, x: m.a(x.long().float()), a=linear())
    for bnn, inputs, options, message in [
        (pb.BNN(tokens), y[:, None], {}, "do not apply to inputs of type torch.int64"),
        (pb.BNN(linear(), None), x, {}, "point estimate"),
        (pb.BNN(linear(), guide=AutoDelta), x, {}, "point estimate"),
        (pb.BNN(mates), x, {}, "batch-mates"),
        (pb.BNN(rounding), x, {}, "not differentiable"),
        (pb.BNN(mlp(4, 4, 4, 3), pb.priors.Gaussian(1e15)), x, {}, "not finite"),
        (pb.BNN(linear()), x, {"form": "printed"}, "form must be"),
        (pb.BNN(linear()), x, {"lams": [0]}, "lams must"),
        (pb.BNN(linear()), x, {"train_size": 0}, "train_size must"),
    ]:
        with pytest.raises(pb.CertificateError, match=message):
            pb.gradient_bound(bnn, (inputs, y), draws=2, **options)
    with pytest.raises(pb.DataError, match="cannot take inputs"):
        pb.gradient_bound(pb.BNN(linear()), (x[:, :2], y))
