"""Ways for the bound's examples to reach the predictions from outside the KL."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import pyro_pacbnn as pb
from tests.support import blobs, fit, fit_prior, mlp

DATA = blobs()


class Indirect(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.routes = {
            "lambda": lambda x: self.layer(x),
            "alias": [self.layer.weight],
            "unregistered": nn.Linear(4, 3),
        }
        self.route = route

    def forward(self, x):
        route = self.routes[self.route]
        return x @ route[0].T if self.route == "alias" else route(x)


@pytest.mark.parametrize("route", ["lambda", "alias", "unregistered"])
def test_parameters_that_no_prior_reaches(route):
    bnn = pb.BNN(Indirect(route), pb.priors.Gaussian(0.1, "init"))
    for use in (fit, pb.certify):
        with pytest.raises(ValueError, match="no prior reaches it"):
            use(bnn, DATA)


def test_a_plain_tensor_attribute_is_watched_listed_and_saved(tmp_path):
    class RandomFeatures(nn.Module):
        def __init__(self):
            super().__init__()
            self.basis, self.out = torch.randn(4, 9), nn.Linear(9, 3)

        def forward(self, x):
            return self.out((x @ self.basis).cos())

    bnn = pb.BNN(RandomFeatures())
    certificate = pb.certify(bnn, DATA, passes=1)
    assert "basis" in " ".join(certificate.assumptions)
    pb.save(bnn, tmp_path)
    pb.verify(certificate, pb.load(tmp_path, RandomFeatures()), DATA)
    bnn.net.basis = DATA[0][:9].T
    with pytest.raises(pb.CertificateError, match="basis"):
        pb.certify(bnn, DATA)


def test_a_network_that_was_fitted_here_is_known_again_as_pretrained(tmp_path):
    point = pb.baselines.maximum_likelihood(mlp())
    fit(point, DATA, epochs=1)
    pb.save(point, tmp_path)
    for trained in (point.network(), pb.load(tmp_path, mlp()).network()):
        backbone = nn.Sequential(trained[0], nn.Linear(8, 3))
        pretrained = pb.BNN(trained, pb.priors.Gaussian(0.1, "pretrained"))
        backbone[0].requires_grad_(False)
        on_backbone = pb.BNN(backbone, fit_prior(backbone, DATA, epochs=1))
        for bnn in (pretrained, pb.BNN(backbone), on_backbone):
            with pytest.raises(pb.CertificateError, match="fitted on these examples"):
                pb.certify(bnn, DATA)
        assert pb.certify(pretrained, blobs(seed=1), passes=1).n == 120
    assert pb.certify(pb.BNN(point.network()), DATA, passes=1).n == 120


def test_a_prior_does_not_resume_onto_another_split(tmp_path):
    options = {"epochs": 1, "checkpoint": tmp_path / "prior", "resume": True}
    fit_prior(mlp(), TensorDataset(*DATA), **options)
    with pytest.raises(pb.StorageError, match="another data"):
        fit_prior(mlp(), Subset(TensorDataset(*DATA), range(119, -1, -1)), **options)


def test_rows_that_float32_cannot_tell_apart():
    x = 1e12 + torch.arange(480, dtype=torch.float64).view(120, 4)
    with pytest.raises(pb.CertificateError, match="seven digits"):
        fit_prior(mlp().double(), (x, DATA[1]))


def test_a_point_mass_inside_a_transform():
    def hidden_point(model):
        def guide(*_):
            point = dist.Delta(pyro.param("w", torch.zeros(3, 4)), event_dim=2)
            moved = dist.TransformedDistribution(point, dist.transforms.AffineTransform(0.0, 1.0))
            pyro.sample("weight", moved)

        return guide

    bnn = pb.BNN(nn.Linear(4, 3, bias=False), guide=hidden_point)
    with pytest.raises(pb.CertificateError, match="no known density"):
        pb.certify(bnn, DATA, predictor="draw")


def test_the_noise_of_a_certificate_depends_on_the_trained_model():
    first, second = (pb.BNN(mlp(seed=seed)) for seed in (0, 1))
    noises = [
        pb.certify(bnn, DATA, predictor="draw").network[0].weight - bnn.mean_weights()["0.weight"]
        for bnn in (first, second)
    ]
    assert not torch.allclose(*noises, atol=1e-3)
