import math

import pytest
import torch
from torch import nn
from torch.distributions import MultivariateNormal
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import pyro_pacbnn as pb
from tests.support import blobs, fit


def trained(data, outputs=3, bias=True, likelihood=None):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs, bias=bias))
    bnn = pb.baselines.maximum_likelihood(net, likelihood=likelihood)
    fit(bnn, data, epochs=60, lr=0.05)
    net.load_state_dict(bnn.network().state_dict())
    return net


def covariance(bnn):
    """From the density itself."""
    law = bnn.variational.inner.get_posterior()
    return torch.autograd.functional.hessian(
        lambda w: -law.log_prob(w), law.mean.detach()
    ).inverse()


def test_a_regression_gets_the_exact_posterior_and_the_best_evidence():
    x = torch.randn(200, 4) + 2
    y = x @ torch.tensor([1.0, -2, 0, 0.5]) + 1 + 0.3 * torch.randn(200)
    net, rows = nn.Linear(4, 1), nn.functional.pad(x, (0, 1), value=1).double()
    likelihood = pb.likelihoods.Gaussian("learned")
    for _ in range(6):  # To the mode under the chosen scales, where the approximation is exact.
        bnn = pb.laplace(net, (x, y), likelihood=likelihood)
        scale, noise = bnn.prior.scale, bnn.likelihood.log_scale.exp().item()
        exact = (rows.T @ rows / noise**2 + torch.eye(5) / scale**2).inverse()
        mode = (exact @ rows.T @ y.double() / noise**2).float()
        net.load_state_dict({"weight": mode[None, :4], "bias": mode[4:]})
    assert torch.allclose(covariance(bnn).double(), exact, rtol=1e-2, atol=1e-6)

    def evidence(scale, noise):
        spread = scale**2 * rows @ rows.T + noise**2 * torch.eye(200)
        return MultivariateNormal(0 * y.double(), spread).log_prob(y.double())

    for a, b in [(1.02, 1), (0.98, 1), (1, 1.01), (1, 0.99)]:
        assert evidence(a * scale, b * noise) < evidence(scale, noise)
    variance = pb.predict(bnn, x[:5], draws=1000).epistemic_variance.double()
    assert torch.allclose(variance, (rows[:5] @ exact * rows[:5]).sum(1), rtol=0.15)
    marginal = bnn.posterior()["weight"].stddev.flatten().double()
    assert torch.allclose(marginal, exact.diag()[:4].sqrt(), rtol=1e-3)


def test_a_classifier_gets_the_posterior_and_the_prior_of_laplace_torch():
    """Without a bias, to which that library gives a block of its own."""
    other = pytest.importorskip("laplace")
    data = blobs(300)
    net = trained(data, bias=False)
    bnn = pb.laplace(net, data)
    theirs = other.Laplace(net, "classification", "last_layer", "kron")
    theirs.fit(DataLoader(TensorDataset(*data), 64))
    theirs.optimize_prior_precision("glm", method="marglik", n_steps=400)
    assert bnn.prior.scale == pytest.approx(theirs.prior_precision.item() ** -0.5, rel=1e-3)
    expected = theirs.posterior_precision.to_matrix(-1).detach()
    assert torch.allclose(covariance(bnn), expected, rtol=1e-2, atol=1e-3 * expected.max())


@pytest.mark.parametrize("outputs", [10, 1])
def test_a_network_that_fits_its_data_perfectly_keeps_its_accuracy(outputs):
    digits = pb.load_dataset("digits")
    (x, y), (new, truth) = (part[:200] for part in digits.train), digits.test
    likelihood = pb.likelihoods.Categorical()
    if outputs == 1:
        y, truth, likelihood = y % 2, truth % 2, pb.likelihoods.Bernoulli()
    net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, outputs))
    adam = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(400):
        adam.zero_grad()
        likelihood.log_prob(net(x), y).mean().neg().backward()
        adam.step()
    own = pb.predict(pb.baselines.maximum_likelihood(net, likelihood=likelihood), new)
    posterior = pb.laplace(net, (x, y), likelihood=likelihood)
    drawn = pb.predict(posterior, new)
    assert (drawn.labels != truth).sum() <= (own.labels != truth).sum() + 4
    assert drawn.mutual_information.mean() > 0.01

    # By whole networks: the draws add what is tolerated, which is at least 1 nat.
    added = -pb.predict(posterior, x, draws=300).log_likelihood(y).mean(0).sum()
    assert 0.5 < added < 0.2 * len(y)


@pytest.mark.parametrize("outputs", [3, 1])
def test_the_result_is_an_ordinary_model_that_remembers_its_examples(tmp_path, outputs):
    likelihood = pb.likelihoods.Bernoulli() if outputs == 1 else None
    data, new = (blobs(classes=max(2, outputs), seed=seed) for seed in (0, 1))
    net = trained(data, outputs, likelihood=likelihood)
    rows = []
    hook = net[0].register_forward_hook(lambda _, x, __: rows.append(len(x[0])))
    bnn = pb.laplace(net, data, likelihood=likelihood)
    hook.remove()
    assert sum(rows) < 2 * 120 and all(p.requires_grad for p in net.parameters())
    assert torch.equal(bnn.network()(data[0]), net(data[0]))
    pb.save(bnn, tmp_path)
    loaded = pb.load(tmp_path, net)
    assert torch.equal(pb.predict(loaded, new[0]).probs, pb.predict(bnn, new[0]).probs)
    for model in (bnn, loaded):
        with pytest.raises(pb.CertificateError, match="fitted on these examples"):
            pb.certify(model, data, predictor="draw")
    assert pb.verify(pb.certify(bnn, new, predictor="draw"), loaded, new)
    q = MultivariateNormal(bnn.variational.inner.loc, (covariance(bnn) + covariance(bnn).T) / 2)
    p = MultivariateNormal(0 * q.mean, bnn.prior.scale**2 * torch.eye(len(q.mean)))
    exact = torch.distributions.kl_divergence(q, p).item()
    assert pb.kl(bnn, draws=200).value == pytest.approx(exact, abs=4 * math.sqrt(21 / 200))


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), {}, "those of an nn.Linear"),
        (nn.Sequential(*[nn.Linear(4, 4)] * 2), {}, "used elsewhere"),
        (nn.Linear(4, 1), {"likelihood": pb.likelihoods.Poisson()}, "use fit"),
        (nn.Linear(4, 3), {"prior_scale": 0}, "prior_scale"),
    ],
)
def test_what_it_cannot_approximate_is_refused(net, options, message):
    with pytest.raises(ValueError, match=message):
        pb.laplace(net, blobs(), **options)


def test_a_layer_that_lists_its_bias_first_gets_the_same_posterior():
    net, data = nn.Linear(4, 3), blobs()
    usual = pb.laplace(net, data)
    prune.remove(prune.identity(net, "weight"), "weight")
    assert next(net.parameters()) is net.bias
    other = pb.laplace(net, data)
    for name, law in usual.posterior().items():
        assert torch.allclose(other.posterior()[name].mean, law.mean)
        assert torch.allclose(other.posterior()[name].stddev, law.stddev)
    assert torch.allclose(covariance(other), covariance(usual).roll((3, 3), (0, 1)), atol=1e-3)


def test_a_bnn_in_place_of_its_network_is_refused():
    with pytest.raises(ValueError, match=r"bnn\.network\(\)"):
        pb.laplace(pb.BNN(nn.Linear(4, 3)), (torch.zeros(8, 4), torch.zeros(8).long()))
