"""A step must not wait for the device. Reading a value back is what makes it wait."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

import pyro_pacbnn as pb
from tests import support
from tests.pretend_gpu import pretend_gpu
from tests.support import blobs, fit, mlp

READS = {"item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__", "nonzero", "equal"}
STEPS = 50
RARELY = 0.2  # Every 32 steps, the figures are read and the step sizes are measured.


class Reads(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.count, self.device = 0, device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_read = getattr(func, "__name__", "") in READS and args[0].device == self.device
        self.count += is_read
        return func(*args, **(kwargs or {}))


def reads_for_each_step(bnn, data, device, **options):
    counts = []
    with Reads(torch.device(device)) as reads:
        fit(bnn, data, epochs=2, batch_size=2, device=device, **options,
            callback=lambda *_: counts.append(reads.count))  # fmt: skip
    return (counts[1] - counts[0]) / STEPS


BRIER = pb.losses.Bounded(lambda outputs, y: outputs.softmax(1)[:, 0], 0, 1)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({}, {"objective": "certificate"}),
        ({}, {"objective": "certificate", "loss": "nll", "estimator": "flipout"}),
        ({}, {"objective": "certificate", "loss": BRIER}),
        ({}, {"objective": "bayes-by-backprop"}),
        ({"guide": "auto-normal", "prior": support.layer_scale}, {}),
        ({"prior": pb.priors.ScaleMixture(0.5, 1, 0.1)}, {"precision": "bfloat16"}),
        ({"prior": pb.priors.Horseshoe()}, {}),
        ({"prior": None}, {"optimizer": "adamw"}),
    ],
)
def test_a_classifiers_step(model, options):
    assert (
        0 < reads_for_each_step(pb.BNN(mlp(), **model), blobs(2 * STEPS), "cpu", **options) < RARELY
    )


@pytest.mark.parametrize("loss", [None, pb.losses.ClippedSquaredError(-50, 50)])
def test_a_regressions_step(loss):
    bnn = pb.BNN(mlp(2, outputs=1), likelihood=pb.likelihoods.Gaussian("learned"))
    options = {"objective": "certificate", "loss": loss}
    assert reads_for_each_step(bnn, support.line(2 * STEPS), "cpu", **options) < RARELY


def test_a_pyro_models_step():
    assert reads_for_each_step(pb.BNN(support.Tutorial()), support.line(2 * STEPS), "cpu") < RARELY


def test_a_step_with_muon_and_one_over_a_frozen_body():
    data = torch.rand(2 * STEPS, 1, 4, 4), torch.arange(2 * STEPS) % 2
    net = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    assert reads_for_each_step(pb.BNN(net, None), data, "cpu", optimizer="muon") < RARELY
    net[0].requires_grad_(False)
    assert reads_for_each_step(pb.BNN(net), data, "cpu") < RARELY


def test_a_loaders_batches_are_checked_before_they_move():
    with pretend_gpu() as device:
        loader = DataLoader(TensorDataset(*blobs(2 * STEPS)), 2)
        assert reads_for_each_step(pb.BNN(mlp()), loader, device) < RARELY
