"""Each prior with each guide, and each architecture, from training to a verified certificate."""

import pyro
import pytest
import torch
from torchvision.models import resnet18

import pyro_pacbnn as pb
from tests import support
from tests.support import ARCHITECTURES, architecture, blobs, built, fit, fit_prior, mlp

# name: (prior, the kind of its KL under a factorised guide)
PRIORS = {
    "gaussian": (pb.priors.Gaussian(0.5), "exact"),
    "fan-in": (pb.priors.Gaussian(1.0, "init", fan_in=True), "exact"),
    "mixture": (pb.priors.ScaleMixture(0.5, 1.0, 0.01), "upper-bound"),
    "laplace": (pb.priors.Laplace(0.5), "upper-bound"),
    "student": (pb.priors.StudentT(3, 0.5), "upper-bound"),
    "horseshoe": (pb.priors.Horseshoe(), "upper-bound"),
    "per-layer": ({"0": pb.priors.Laplace(1.0), "*": pb.priors.Gaussian(1.0)}, "upper-bound"),
    "layer-scale": (support.layer_scale, "monte-carlo"),
    "shared-scale": (support.shared_scale, "monte-carlo"),
    "non-centred": (support.non_centred, "upper-bound"),
    "torch-mixture": (support.torch_mixture, "upper-bound"),
}
GUIDES = {"mean-field": "mean-field", "auto-normal": "auto-normal", "low-rank": support.low_rank}


def round_trip(bnn, net, data, folder, predictor="gibbs", **own_code):
    certificate = pb.certify(bnn, data, predictor=predictor, passes=2)
    pb.save(bnn, folder)
    loaded = pb.load(folder, net, **own_code)
    assert torch.equal(*(pb.predict(model, data[0], draws=2).probs for model in (bnn, loaded)))
    assert "the empirical risk matches the data" in pb.verify(certificate, loaded, data)
    assert certificate.empirical_risk <= certificate.bound <= 1
    assert not pyro.get_param_store().keys()
    return certificate


@pytest.mark.parametrize("guide", GUIDES)
@pytest.mark.parametrize("name", PRIORS)
def test_each_prior_with_each_guide(name, guide, tmp_path):
    (prior, kind), data = PRIORS[name], blobs()
    bnn = pb.BNN(mlp(), prior, guide=GUIDES[guide])
    history = fit(bnn, data, epochs=15, lr=0.05, schedule="constant")
    assert history.error.iloc[-1] < 0.35
    assert pb.kl(bnn, draws=1).kind == kind
    own_code = {"prior": prior} if hasattr(prior, "__name__") else {}
    own_code |= {"guide": support.low_rank} if guide == "low-rank" else {}
    predictor = "draw" if kind == "monte-carlo" else "gibbs"
    assert round_trip(bnn, mlp(seed=5), data, tmp_path, predictor, **own_code).n == 120


@pytest.mark.parametrize("name", ["gaussian", "horseshoe", "layer-scale"])
def test_priors_with_a_mixture_guide(name, tmp_path):
    (prior, kind), data = PRIORS[name], blobs()
    bnn = pb.BNN(mlp(), prior, guide="mixture:2")
    fit(bnn, data, epochs=15, lr=0.05, schedule="constant")
    own_code = {"prior": prior} if hasattr(prior, "__name__") else {}
    predictor = "draw" if kind == "monte-carlo" else "gibbs"
    assert round_trip(bnn, mlp(seed=5), data, tmp_path, predictor, **own_code).empirical_risk < 0.4


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
def test_hand_written_module(hierarchical, guide, tmp_path):
    net, data = support.HandWritten(hierarchical), blobs()
    bnn = pb.BNN(net, guide=guide)
    assert fit(bnn, data, epochs=15, lr=0.05).error.iloc[-1] < 0.2
    assert pb.kl(bnn, draws=1).kind == ("monte-carlo" if hierarchical else "exact")
    assert pb.gradient_bound(bnn, data, draws=2).gap > 0
    round_trip(bnn, net, data, tmp_path, "draw" if hierarchical else "gibbs")
    network = pb.certify(bnn, data, predictor="draw").network
    assert torch.equal(network(data[0]), network(data[0]))
    assert not torch.equal(net(data[0]), net(data[0])), "the user's module is still random"


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_architecture(name, tmp_path):
    net, data = architecture(name)
    before = support.state_of(net)
    bnn = pb.BNN(net)
    assert list(bnn.sites) == [name for name, _ in net.named_parameters()]
    with torch.no_grad():
        expected = net.eval()(data[0])
        torch.testing.assert_close(bnn.run(bnn.mean_weights(), data[0]), expected)
        torch.testing.assert_close(bnn.network()(data[0]), expected)
    for estimator in ("weights", "local", "flipout"):
        start = bnn.mean_weights()
        options = {"objective": "certificate", "kl_weight": 0, "estimator": estimator}
        fit(bnn, data, epochs=1, **options)
        assert not any(torch.equal(start[k], w) for k, w in bnn.mean_weights().items())
    assert round_trip(bnn, net, data, tmp_path).mc_method == ARCHITECTURES[name][2]
    assert support.same_state(before, net.state_dict())


@pytest.mark.slow
def test_resnet18(tmp_path):
    net = built(lambda: resnet18(num_classes=3))
    data = built(lambda: (torch.randn(8, 3, 16, 16), torch.randint(3, (8,))))
    prior = fit_prior(net, data, scale=1e-3, epochs=1)
    bnn = pb.BNN(net, prior)
    plain = bnn.network()
    assert all(torch.equal(value, prior.state[k]) for k, value in plain.state_dict().items())
    torch.testing.assert_close(bnn.run(bnn.mean_weights(), data[0]), plain(data[0]))
    fit(bnn, data, epochs=1, objective="certificate")
    certificate = pb.certify(bnn, data, passes=1)
    assert (certificate.n, certificate.mc_method) == (4, "shared-betting")
    pb.save(bnn, tmp_path)
    loaded = pb.load(tmp_path, net)
    assert torch.equal(*(pb.predict(model, data[0], draws=1).probs for model in (bnn, loaded)))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_architecture_certifies_below_chance_on_random_labels(name):
    net, data = architecture(name, n=8 if name == "tokens" else 16)
    bnn = pb.BNN(net, pb.priors.Gaussian(0.5), init_scale=1e-3)
    fit(bnn, data, epochs=60, objective="certificate", loss="nll", kl_weight=0, lr=0.1)
    for predictor in ("gibbs", "draw", "vote", "tandem-vote", "average"):
        certificate = pb.certify(bnn, data, predictor=predictor, passes=5)
        assert certificate.empirical_risk < 0.3, "the labels must really be fitted"
        assert certificate.bound >= 2 / 3
        assert certificate.vacuous


@pytest.mark.parametrize("guide", GUIDES)
@pytest.mark.parametrize("name", PRIORS)
def test_no_prior_or_guide_certifies_below_chance_on_random_labels(name, guide):
    data = built(lambda: (torch.randn(40, 60), torch.randint(2, (40,))))
    net = built(lambda: torch.nn.Sequential(torch.nn.Linear(60, 2)))
    bnn = pb.BNN(net, PRIORS[name][0], guide=GUIDES[guide])
    fit(bnn, data, epochs=12, kl_weight=1e-3, lr=0.1, schedule="constant", estimator="weights")
    known = pb.kl(bnn, draws=1).kind != "monte-carlo"
    for predictor in ("draw", "gibbs")[: 1 + known]:
        certificate = pb.certify(bnn, data, predictor=predictor, passes=20)
        assert certificate.empirical_risk < 0.15
        assert certificate.bound >= 0.5
