"""A guide starts from the same network however its prior is written."""

import pyro
import pyro.distributions as dist
import pytest
import scipy.fft
import torch
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyro_pacbnn as pb
from tests.support import mlp


def noise(shape, name="z"):
    return pyro.sample(name, dist.Normal(0.0, 1.0).expand(shape))


def cosines(size):
    return torch.tensor(scipy.fft.dct(torch.eye(size).numpy(), norm="ortho"))


def from_one_vector(site):
    flat = site.shared("z", dist.Normal(0.0, 1.0).expand([67]))
    start = {"0.weight": 0, "0.bias": 32, "2.weight": 40, "2.bias": 64}[site.name]
    return flat[start : start + site.shape.numel()].view(site.shape)


SAME_PRIOR = {
    "direct": lambda site: dist.Normal(0.0, 1.0),
    "scaled": lambda site: (
        pyro.sample("z", dist.Normal(5.0, 100.0).expand(site.shape)) / 100 - 0.05
    ),
    "reshaped": lambda site: noise([site.shape.numel()]).reshape(site.shape),
    "rotated": lambda site: noise(site.shape) @ cosines(site.shape[-1]),
    "one vector": from_one_vector,
}


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
@pytest.mark.parametrize("form", SAME_PRIOR)
def test_it_starts_at_the_networks_values_with_the_same_noise(form, guide):
    net = mlp()
    bnn = pb.BNN(net, SAME_PRIOR[form], guide=guide)
    torch.testing.assert_close(bnn.mean_weights(), dict(net.state_dict()))
    # Every form has the same KL only if its scales stand for the same noise in the weights.
    assert pb.kl(bnn).value == pytest.approx(pb.kl(pb.BNN(net, SAME_PRIOR["direct"])).value, 1e-4)


def smooth(site):
    size = site.shape[-1]
    return noise(site.shape) * 10.0 ** -torch.arange(size) @ cosines(size)


def correlated(site):
    places = torch.arange(site.shape[-1])
    return dist.MultivariateNormal(0.0 * places, 0.9999 ** (places - places[:, None]).abs())


def product(site):
    return (noise([site.shape[0], 2], "a") @ noise([2, site.shape[1:].numel()], "b")).view(
        site.shape
    )


@pytest.mark.parametrize("prior", [pb.priors.Gaussian(1e-3), smooth, correlated, product])
def test_a_prior_that_cannot_give_those_values_starts_at_small_plausible_ones(prior):
    net = mlp()
    bnn = pb.BNN(net, prior)
    weight = bnn.mean_weights()["0.weight"]
    assert len(weight.unique(dim=0)) == len(weight)
    assert weight.norm() <= 1.001 * net[0].weight.norm()
    with torch.no_grad():
        for name, value in bnn.variational.middle().items():
            law = bnn.fixed_priors()[name]
            surprise = (law.log_prob(0 * value) - law.log_prob(value)).sum() / value.numel()
            assert surprise < 50


def test_a_bounded_prior_starts_at_the_networks_values():
    net = mlp()
    bnn = pb.BNN(net, lambda site: dist.Uniform(-2.0, 2.0))
    torch.testing.assert_close(bnn.mean_weights(), dict(net.state_dict()))


def test_a_non_centred_prior_around_a_network_starts_as_that_prior():
    bnn = pb.BNN(mlp(), lambda site: site.init + 0.05 * noise(site.shape))
    assert pb.kl(bnn).value == pytest.approx(0, abs=1e-6)


def test_the_units_of_a_hand_written_module_start_apart():
    layer = PyroModule[nn.Linear](4, 3)
    layer.weight = PyroSample(lambda _: noise([12]).view(3, 4))
    assert len(pb.BNN(layer).mean_weights()["weight"].unique()) == 12
