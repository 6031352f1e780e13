import pytest
import torch
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.training.muon import Muon, orthogonalised


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(shape):
    left, _, right = torch.linalg.svd(noise(*shape), full_matrices=False)
    matrix = left @ torch.diag(torch.logspace(2, 3, 8)) @ right
    core = left.T @ orthogonalised(matrix) @ right.T
    assert torch.allclose(core, torch.diag(core.diag()), atol=1e-4)
    assert core.diag() == pytest.approx(1, abs=0.35)


def test_filters_keep_their_norm_and_the_rest_follows_adamw():
    filters, matrix, twin = (nn.Parameter(noise(*s)) for s in [(4, 2, 3, 3), (3, 5), (3, 5)])
    start = filters.detach().clone()
    ours = Muon([{"params": [filters, matrix], "weight_decay": 0.1}], lr=0.01)
    reference = torch.optim.AdamW([twin], lr=0.01, weight_decay=0.1)
    for step in range(3):
        filters.grad = noise(4, 2, 3, 3, seed=9)
        matrix.grad, twin.grad = noise(3, 5, seed=step), noise(3, 5, seed=step)
        ours.step()
        reference.step()
    assert torch.allclose(matrix, twin, rtol=0, atol=1e-6)
    assert filters.detach().norm() == pytest.approx(float(start.norm()), rel=1e-5)
    assert ((filters - start) * noise(4, 2, 3, 3, seed=9)).sum() < 0


@pytest.mark.parametrize("gradient", [0.0, 1.0])
def test_filters_of_zeros_stay_finite(gradient):
    filters = nn.Parameter(torch.zeros(2, 1, 3, 3))
    filters.grad = torch.full_like(filters, gradient)
    Muon([filters], lr=0.01).step()
    assert filters.isfinite().all()
    assert bool(filters.any()) == bool(gradient)


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    data = noise(64, 1, 8, 8), torch.arange(64) % 3
    net = pb.nets.batch_norm_cnn((1, 8, 8), 3, width=2)
    options = {"epochs": 3, "batch_size": 32, "optimizer": "muon", "progress": False}
    whole, broken, resumed = (pb.baselines.maximum_likelihood(net) for _ in range(3))
    pb.fit(whole, data, **options)

    def interrupt(bnn, row):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        pb.fit(broken, data, checkpoint=tmp_path / "state", callback=interrupt, **options)
    pb.fit(resumed, data, checkpoint=tmp_path / "state", resume=True, **options)
    torch.testing.assert_close(resumed.net.state_dict(), whole.net.state_dict(), rtol=0, atol=0)
