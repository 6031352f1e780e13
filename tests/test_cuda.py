"""What only a real GPU can show: its rounding, its generator, cuDNN and its own kernels."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pyro_pacbnn as pb
from tests import support
from tests.support import architecture, blobs, fit, fit_prior, mlp, same_state, state_of

pytestmark = pytest.mark.gpu
GPU = "cuda"


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Older releases of torch ask for it.
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def pictures(n=96):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(n, 1, 16, 16, generator=generator), torch.arange(n) % 3


@pytest.mark.parametrize(
    "build",
    [
        lambda: pb.nets.mlp(256, 3, dropout=0.1),
        lambda: pb.nets.cnn((1, 16, 16), 3),
        lambda: pb.nets.normalised_cnn((1, 16, 16), 3),
        lambda: pb.nets.batch_norm_cnn((1, 16, 16), 3, width=4),
    ],
    ids=["mlp", "cnn", "normalised", "batch-norm"],
)
def test_a_seed_repeats_in_deterministic_mode(deterministic, build):
    def run(seed):
        data = pictures()
        options = {"epochs": 2, "batch_size": 8, "device": GPU, "seed": seed}
        prior = fit_prior(build(), data, augment=pb.augment.Affine(shift=1), **options)
        bnn = pb.BNN(build(), prior)
        fit(bnn, data, objective="certificate", **options)
        bounds = [pb.certify(bnn, data, passes=2).bound, pb.certify(bnn, data, members=2).bound]
        probs = pb.predict(bnn, data[0], draws=2).probs
        return state_of(bnn) | {"bounds": torch.tensor(bounds), "probs": probs}

    first = run(0)
    assert same_state(first, run(0))
    assert not same_state(first, run(1))


def sequences(n, seed):
    """The class shows only in the first of five steps, so the cell must learn to carry it."""
    first, y = blobs(n, seed=seed)
    rest = torch.randn(n, 4, 4, generator=torch.Generator().manual_seed(seed + 100))
    return torch.cat([first[:, None], 0.3 * rest], 1), y


@pytest.mark.parametrize("objective", ["elbo", "certificate"])
def test_an_lstm_trains_as_on_the_cpu(objective):
    x, y = sequences(1000, seed=1)
    errors, losses = {}, {}
    for device in ("cpu", GPU):
        bnn = pb.BNN(architecture("lstm")[0], pb.priors.Gaussian(0.5))
        history = fit(bnn, sequences(2000, 0), epochs=20, objective=objective, device=device)
        errors[device] = float((pb.predict(bnn, x).probs.argmax(1) != y).float().mean())
        losses[device] = history.loss.iloc[-1]
    print(errors, losses)
    assert errors[GPU] < errors["cpu"] + 0.02 < 0.1
    assert losses[GPU] == pytest.approx(losses["cpu"], rel=0.15)


def test_gradients_pass_through_an_lstm_in_evaluation_mode():
    net, data = architecture("lstm")
    assert pb.gradient_bound(pb.BNN(net).to(GPU), data, draws=2).gap > 0
    net.cell.requires_grad_(False)
    bnn = pb.BNN(torch.nn.Sequential(torch.nn.Linear(4, 4), net))
    assert fit(bnn, data, epochs=1, device=GPU).loss.notna().all()


@pytest.mark.parametrize(("made_on", "checked_on"), [(GPU, "cpu"), ("cpu", GPU)])
@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm"])
@pytest.mark.parametrize(
    "options",
    [{"passes": 2}, {"predictor": "draw"}, {"members": 3}, {"loss": "nll", "passes": 2}],
    ids=["gibbs", "draw", "ensemble", "nll"],
)
def test_a_certificate_verifies_on_the_other_device(name, options, made_on, checked_on, tmp_path):
    net, data = architecture(name, n=400)
    bnn = pb.BNN(net, fit_prior(net, data, bayesian=True, kl_weight=1, epochs=2, device=made_on))
    if "members" not in options:
        fit(bnn, data, epochs=1, objective="certificate", device=made_on)
    certificate = pb.certify(bnn, data, **options)
    pb.save(bnn, tmp_path)
    checks = pb.verify(certificate, pb.load(tmp_path, net).to(checked_on), data)
    assert any("empirical risk" in check for check in checks)


def test_bfloat16_reaches_the_elbo_of_float32():
    losses = [
        fit(pb.BNN(mlp()), blobs(2000), epochs=30, precision=precision, device=GPU).loss.iloc[-1]
        for precision in ("float32", "bfloat16")
    ]
    print(losses)
    assert losses[1] == pytest.approx(losses[0], rel=0.05)


@pytest.mark.parametrize("estimator", ["local", "weights"])
def test_the_posterior_of_a_conjugate_regression(estimator):
    noise, prior_scale = 0.5, 1.0
    x, y = support.line(512, noise)
    precision = x.T @ x / noise**2 + torch.eye(2) / prior_scale**2
    mean = torch.linalg.solve(precision, x.T @ y / noise**2)
    scale = precision.diagonal() ** -0.5  # That of the best factorised Gaussian.
    net = torch.nn.Linear(2, 1, bias=False)
    bnn = pb.BNN(net, pb.priors.Gaussian(prior_scale), pb.likelihoods.Gaussian(noise))
    fit(bnn, (x, y), epochs=500, estimator=estimator, device=GPU)
    found = bnn.posterior()["weight"]
    print((found.mean[0] - mean) / scale, found.stddev[0] / scale)
    assert ((found.mean[0] - mean).abs() < 0.3 * scale).all()
    torch.testing.assert_close(found.stddev[0], scale, rtol=0.15, atol=0)


SCRIPT = f"""
import torch
import pyro_pacbnn as pb
from tests.support import blobs, mlp

bnn = pb.BNN(mlp())
history = pb.fit(bnn, blobs(600), epochs=10, batch_size=32, device="{GPU}", progress=False)
certificate = pb.certify(bnn, blobs(600))
assert torch.distributed.get_world_size() == 2 and history.error.iloc[-1] < 0.1
print(f"result {{certificate.model_digest}} {{certificate.bound}}\\n", end="")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="gloo needs more set-up elsewhere")
def test_two_processes_end_with_one_model(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    paths = filter(None, [str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH")])
    environment = {"PYTHONPATH": os.pathsep.join(paths), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--local-addr=127.0.0.1", str(tmp_path / "train.py")]
    ended = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=200
    )
    assert ended.returncode == 0, ended.stderr
    first, second = (line for line in ended.stdout.splitlines() if line.startswith("result"))
    assert first == second
