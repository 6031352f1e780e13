import json
import subprocess
import sys

import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyro_pacbnn as pb
from tests import support
from tests.support import blobs, fit, fit_prior, mlp, same_state


@pytest.fixture
def saved(tmp_path):
    bnn = pb.BNN(mlp(), fit_prior(mlp(), blobs(), epochs=1), guide="auto-normal")
    fit(bnn, blobs(), epochs=1)
    pb.save(bnn, tmp_path)
    return bnn, tmp_path


def test_a_new_process_loads_it_before_any_forward_pass(saved):
    bnn, folder = saved
    script = (
        "import sys, pyro_pacbnn as pb; from torch import nn;"
        "net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3));"
        "print(pb.kl(pb.load(sys.argv[1], net=net)).value)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, folder], capture_output=True, check=True
    )
    assert float(printed.stdout) == pb.kl(bnn).value


def test_the_files_hold_no_training_rows(saved):
    content = b"".join(path.read_bytes() for path in saved[1].iterdir())
    assert not any(row.numpy().tobytes() in content for row in blobs()[0])


@pytest.mark.parametrize(
    "build",
    [
        lambda net: pb.BNN(net.double(), pb.priors.Gaussian(0.1, "pretrained")),
        lambda net: pb.BNN(net, {"1": None, "*": pb.priors.Horseshoe()}),
        lambda net: pb.BNN(net, likelihood=pb.likelihoods.Gaussian("learned", outputs=3)),
        lambda net: pb.BNN(net, fit_prior(net, blobs(), epochs=1, scale={"4": 0.1, "*": None})),
        pb.baselines.maximum_a_posteriori,
        pb.baselines.mc_dropout,
    ],
)
def test_a_loaded_model_predicts_and_trains_on_as_the_original(build, tmp_path):
    bnn, (x, y) = build(support.normalised_mlp()), blobs()
    data = (x, y) if bnn.likelihood.task == "classification" else (x, x[:, :3])
    fit(bnn, data, epochs=1)
    pb.save(bnn, tmp_path)
    loaded = pb.load(tmp_path, support.normalised_mlp())
    assert pb.predict(bnn, x).to_frame().equals(pb.predict(loaded, x).to_frame())
    for model in (bnn, loaded):
        fit(model, data, epochs=1)
    assert same_state(bnn.state_dict(), loaded.state_dict())


@pytest.mark.parametrize("name", ["model.safetensors", "model.json"])
@pytest.mark.parametrize(
    "damage", [lambda b: b[:-20], lambda b: b"", lambda b: b[:-40] + b"7" + b[-39:]]
)
def test_a_cut_or_altered_file_is_refused_by_name(saved, name, damage):
    path = saved[1] / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(pb.StorageError, match=name):
        pb.load(saved[1], mlp())


def test_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("pyro_pacbnn.storage.models.FORMAT", 99)
        pb.save(pb.BNN(mlp()), tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["format"] == 99
    with pytest.raises(pb.StorageError, match="upgrade"):
        pb.load(tmp_path, mlp())


def test_a_model_is_replaced_only_on_request(saved):
    with pytest.raises(pb.StorageError, match="overwrite=True"):
        pb.save(pb.BNN(mlp()), saved[1])
    pb.save(pb.BNN(mlp(hidden=2)), saved[1], overwrite=True)
    assert pb.load(saved[1], mlp(hidden=2)).sites["0.bias"] == torch.Size([2])


def test_another_network_is_refused(saved):
    other_activation = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    for net, cause in ((mlp(hidden=9), "0.weight"), (other_activation, "layers differ")):
        with pytest.raises(pb.StorageError, match=cause):
            pb.load(saved[1], net)
    with pytest.raises(pb.StorageError, match="missing"):
        pb.load(saved[1] / "nothing", mlp())


def test_own_code_must_be_passed_again_and_be_the_same(tmp_path):
    def prior(scale):
        return lambda site: dist.Normal(0.0, scale)

    pb.save(pb.BNN(mlp(), prior(0.1), guide=support.low_rank), tmp_path)
    for own_code, cause in [
        ({"prior": prior(0.1)}, "pass guide"),
        ({"guide": support.low_rank}, "pass prior"),
        ({"guide": support.low_rank, "prior": prior(0.2)}, "is not the one saved"),
    ]:
        with pytest.raises(pb.StorageError, match=cause):
            pb.load(tmp_path, mlp(), **own_code)


def test_a_network_that_computes_something_else_is_refused(tmp_path):
    def net(slope):
        return nn.Sequential(mlp()[0], nn.LeakyReLU(slope), mlp()[2])

    bnn = pb.BNN(net(0.01))
    fit(bnn, blobs(), epochs=1)
    pb.save(bnn, tmp_path)
    with pytest.raises(pb.StorageError, match="other outputs"):
        pb.load(tmp_path, net(0.9))
