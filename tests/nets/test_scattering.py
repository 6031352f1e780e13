import math

import numpy as np
import pytest
import torch
from scipy import signal
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.nets import scattering


def images(*shape):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 9, 14), (1, 2, 2)])
def test_rows_have_the_stated_size_and_mean_square(shape):
    features = pb.nets.Scattering(grid=3)(images(2, *shape))
    assert features.shape == (2, 81 * shape[0] * 9)
    assert features.square().mean(1) == pytest.approx(1, rel=1e-4)


def test_it_is_data_free_and_treats_each_image_alone():
    layer, batch = pb.nets.Scattering().train(), images(4, 2, 16, 16)
    assert not layer.state_dict()
    torch.testing.assert_close(layer(batch)[2:3], layer(batch[2:3]), atol=1e-3, rtol=0)


def test_contrast_does_not_matter():
    layer, batch = pb.nets.Scattering(), images(2, 1, 28, 28).double()
    torch.testing.assert_close(layer.double()(255 * batch), layer(batch))


def test_moduli_agree_with_a_complex_correlation_in_scipy():
    layer, image = pb.nets.Scattering(), images(1, 1, 12, 15)
    real, imaginary = layer.fine[:, 0].numpy().reshape(2, 8, 7, 7)
    expected = [abs(signal.correlate2d(image[0, 0], w, "same")) for w in real + 1j * imaginary]
    np.testing.assert_allclose(scattering._moduli(image, layer.fine)[0, 0], expected, atol=1e-5)


@pytest.mark.parametrize("orientation", range(8))
def test_stripes_excite_the_wavelet_of_their_orientation(orientation):
    angle, pixels = orientation * math.pi / 8, torch.arange(28.0)
    stripes = 1 + torch.cos(1.2 * (pixels[:, None] * math.cos(angle) + pixels * math.sin(angle)))
    moduli = scattering._moduli(stripes[None, None], pb.nets.Scattering().coarse)
    assert moduli[0, 0, :, 8:20, 8:20].mean((1, 2)).argmax() == orientation


def test_blank_regions_give_finite_features_and_gradients():
    batch = torch.zeros(2, 1, 28, 28)
    batch[1, 0, 3, 3] = 1
    features = pb.nets.Scattering()(batch.requires_grad_())
    features[:, ::7].sum().backward()
    assert features[0].abs().max() < 1e-3
    assert batch.grad.isfinite().all()


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="grid"):
        pb.nets.Scattering(grid=1)
    with pytest.raises(ValueError, match=r"\[N, C, H, W\]"):
        pb.nets.Scattering()(torch.zeros(3, 64))


def test_as_a_layer_it_keeps_per_example_draws():
    net = nn.Sequential(pb.nets.Scattering(grid=2), nn.Linear(81 * 4, 2))
    data = images(40, 1, 8, 8), torch.arange(40) % 2
    assert pb.certify(pb.BNN(net), data, passes=2).draws == 80
