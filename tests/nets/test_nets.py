import pytest
import torch
from torch import nn

from pyro_pacbnn import nets


def size(net):
    return sum(parameter.numel() for parameter in net.parameters())


def widths(net):
    return [len(layer.weight) for layer in net if isinstance(layer, nn.Linear | nn.Conv2d)]


@pytest.mark.parametrize(
    ("build", "shape", "published"),
    [
        (nets.paper_mnist, (1, 28, 28), [300, 10]),
        (nets.paper_fashion_mnist, (1, 28, 28), [10, 20, 120, 82, 10]),
        (nets.paper_cifar10, (3, 32, 32), [64, 64, 64, 64, 128, 10]),
        (nets.slides_mlp, (1, 28, 28), [512, 256, 128, 10]),
    ],
)
def test_published_networks_have_the_published_widths(build, shape, published):
    net = build(dropout=0.3)
    assert widths(net) == published
    assert net(torch.zeros(2, *shape)).shape == (2, 10)
    assert {layer.p for layer in net if isinstance(layer, nn.Dropout)} == {0.3}


def test_slides_network_has_the_size_that_the_slides_print():
    assert size(nets.slides_mlp()) == 568_970


@pytest.mark.parametrize("depth", [2, 3, 5])
@pytest.mark.parametrize(("inputs", "outputs", "budget"), [(784, 10, 80_000), (13, 1, 1500)])
def test_no_other_width_is_nearer_to_the_budget(inputs, outputs, budget, depth):
    net = nets.mlp_with_budget(inputs, outputs, depth=depth, weights=budget)
    width = widths(net)[0]
    assert widths(net) == [width] * (depth - 1) + [outputs]
    for other in (width - 1, width + 1):
        neighbour = nets.mlp(inputs, outputs, hidden=[other] * (depth - 1))
        assert abs(size(net) - budget) <= abs(size(neighbour) - budget)


def test_depth_one_is_linear_whatever_the_budget():
    assert size(nets.mlp_with_budget(784, 10, depth=1, weights=80_000)) == 7850


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (1, 8, 8), (2, 4, 21), (1, 16, 19)])
def test_cnn_fits_any_image(shape):
    assert nets.cnn(shape, 7)(torch.zeros(2, *shape)).shape == (2, 7)


def test_initial_values_depend_on_the_seed_alone():
    state = torch.get_rng_state()
    first, again, other = (nets.mlp(3, 2, seed=seed)[1].weight for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())


def test_activation_noise_stays_on_in_eval_mode():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        noisy = nets.GaussianNoise(0.5).eval()(torch.ones(20_000))
    assert noisy.mean().item() == pytest.approx(1.0, abs=0.02)
    assert noisy.std().item() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nets.mlp(3, 2, hidden=(0,)), "width"),
        (lambda: nets.mlp(3, 2, dropout=1.0), "dropout"),
        (lambda: nets.mlp_with_budget(784, 10, depth=3, weights=100), "at least 807 weights"),
        (lambda: nets.mlp_with_budget(784, 10, depth=0, weights=100), "depth"),
        (lambda: nets.cnn((64,), 10), "Use mlp"),
        (lambda: nets.GaussianNoise(float("nan")), "finite"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
