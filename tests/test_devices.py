"""The whole workflow on another device: CUDA where there is one, and always a pretend one."""

import pickle
from unittest import mock

import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

import pyro_pacbnn as pb
from pyro_pacbnn.cli.app import app
from pyro_pacbnn.training.loop import choose_device
from tests import support
from tests.pretend_gpu import pretend_gpu
from tests.support import architecture, blobs, fit, fit_prior, mlp


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        yield torch.device("cuda", 0)
    else:
        with pretend_gpu() as pretend:
            yield pretend


def test_the_device_refuses_a_misplaced_tensor(device):
    assert (torch.ones(2, device=device) + 1).tolist() == [2, 2]
    assert torch.eye(2).to(device)[:, [1]].tolist() == [[0], [1]]
    with pytest.raises((AssertionError, RuntimeError), match="two devices"):
        torch.ones(2, device=device) + torch.ones(2)


def workflow(bnn, data, device, folder, net, predictor="gibbs", estimator="auto", **own_code):
    fit(
        bnn,
        data,
        epochs=1,
        objective="certificate",
        estimator=estimator,
        validation=data,
        device=device,
    )
    assert {tensor.device for tensor in bnn.state_dict().values()} == {device}
    assert pb.predict(bnn, data[0], draws=2).probs.isfinite().all()
    assert {marginal.mean.device.type for marginal in bnn.posterior().values()} == {"cpu"}
    assert pb.gradient_bound(bnn, data, draws=2).gap > 0
    certificate = pb.certify(bnn, data, passes=1, predictor=predictor)
    pb.save(bnn, folder)
    assert len(pb.verify(certificate, pb.load(folder, net, **own_code))) == 3


@pytest.mark.parametrize(
    ("name", "estimator"), [("mlp", "local"), ("cnn", "flipout"), ("batch-norm", "weights")]
)
def test_a_fitted_prior(device, name, estimator, tmp_path):
    net, data = architecture(name, n=12)
    bnn = pb.BNN(net, fit_prior(net, data, epochs=1, device=device))
    workflow(bnn, data, device, tmp_path, net, estimator=estimator)


@pytest.mark.parametrize(
    ("prior", "guide", "predictor"),
    [
        (pb.priors.ScaleMixture(0.5, 1, 0.1), "mean-field", "gibbs"),
        (pb.priors.Gaussian(0.3, "init"), "auto-normal", "gibbs"),
        (support.non_centred, "mean-field", "draw"),
        (support.torch_mixture, "auto-normal", "draw"),
    ],
)
def test_priors_and_guides(device, prior, guide, predictor, tmp_path):
    workflow(
        pb.BNN(mlp(), prior, guide=guide),
        blobs(12),
        device,
        tmp_path,
        mlp(),
        predictor,
        prior=prior,
    )


def test_a_hand_written_module(device, tmp_path):
    net = support.HandWritten(hierarchical=True)
    workflow(pb.BNN(net), blobs(12), device, tmp_path, net, "draw")


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
def test_a_model_that_observes_its_targets(device, guide):
    bnn, data = pb.BNN(support.Tutorial(), guide=guide), support.line(12)
    fit(bnn, data, epochs=1, device=device)
    assert pb.predict(bnn, data[0], draws=2).std.isfinite().all()
    assert pb.certify(bnn, data, loss=pb.losses.Tolerance(1), passes=1).n == 12


def test_a_likelihood_with_a_latent_under_a_random_scale(device):
    bnn = pb.BNN(mlp(2, outputs=1), support.layer_scale, support.with_latent_noise)
    fit(bnn, support.line(12), epochs=1, device=device)
    assert pb.evaluate(bnn, support.line(12), draws=2).value.notna().all()


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_an_ensemble_with_claims_decides_as_on_the_cpu(device, task):
    net, data, likelihood = mlp(), blobs(60), None
    if task == "regression":
        net, data, likelihood = mlp(2, outputs=1), support.line(60), pb.likelihoods.Gaussian(0.3)
    options = {"bayesian": True, "epochs": 1, "likelihood": likelihood, "device": device}
    prior = fit_prior(net, data, **options)
    asked = {"claims": [pb.claims.AnsweredError(), pb.claims.Coverage(0.5)], "members": 2}
    here, there = (pb.certify(pb.BNN(net, prior).to(d), data, **asked) for d in ("cpu", device))
    assert there.decide(data[0]).answered.equals(here.decide(data[0]).answered)
    assert there.bound == here.bound


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal"])
def test_a_prior_with_tensor_bounds(device, guide):
    def bounded(site):
        return dist.Uniform(-2 * torch.ones(site.shape), 2 * torch.ones(site.shape))

    bnn = pb.BNN(mlp(), bounded, guide=guide)
    fit(bnn, blobs(12), epochs=1, device=device)
    assert pb.certify(bnn, blobs(12), predictor="draw").n == 12


def test_a_frozen_body_with_several_inputs_and_a_laplace_posterior(device):
    net = support.FrozenPair()
    x, y = blobs(12)
    data = (x[:, :2], x[:, 2:]), y
    bnn = pb.BNN(net)
    fit(bnn, data, epochs=1, validation=data, device=device)
    assert pb.certify(bnn, data, members=2).decide(data[0]).shape[0] == 12
    assert pb.predict(pb.laplace(net, data, device=device), data[0], draws=2).probs.isfinite().all()


@pytest.mark.parametrize("bayesian", [False, True])
def test_a_model_starts_where_its_prior_was_fitted(device, bayesian):
    prior = fit_prior(mlp(), blobs(12), bayesian=bayesian, epochs=1, device=device)
    bnn = pb.BNN(mlp(), prior)
    assert {tensor.device for tensor in bnn.state_dict().values()} == {device}
    assert pb.certify(bnn, blobs(12), passes=1).n == 6


@pytest.mark.usefixtures("few_draws")
@pytest.mark.parametrize("net", ["linear", "committee:2,8,1"])
def test_an_estimator_stays_on_its_device(device, net):
    x, y = (part.numpy() for part in blobs(60))
    model = pb.BNNClassifier(epochs=1, net=net, device=str(device)).fit(x, y)
    assert model.bnn_.device == device
    assert len(model.predict_proba(x)) == len(model.decide(x)) == 60


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["kind", "size"])
@pytest.mark.parametrize("predictor", ["ensemble", "gibbs"])
def test_a_run_on_the_gpu_verifies_and_predicts_on_the_cpu(
    target, predictor, tmp_path, monkeypatch
):
    x, y = blobs(200)
    table = pd.DataFrame({"size": x[:, 0], "weight": x[:, 1], "kind": [f"k{k}" for k in y]})
    monkeypatch.chdir(tmp_path)
    table.to_csv("table.csv", index=False)
    run = f"run table.csv --target {target} --predictor {predictor} --prior-epochs 4 --epochs 3"
    for line in (f"{run} --device cuda --out run", "verify run", "predict run table.csv"):
        result = CliRunner().invoke(app, line.split())
        assert result.exit_code == 0, result.output


def test_a_pickled_prior_does_not_need_its_gpu():
    prior = fit_prior(mlp(), blobs(12), epochs=1)
    vars(prior)["device"] = torch.device("cuda", torch.cuda.device_count())
    assert pb.BNN(mlp(), pickle.loads(pickle.dumps(prior))).device.type == "cpu"


def test_certify_takes_no_median_that_deterministic_cuda_refuses():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert "median.dim" not in str(func)
            return func(*args, **(kwargs or {}))

    with Refusing():
        pb.certify(pb.BNN(mlp()), blobs(40), passes=1)


@pytest.mark.parametrize("asked", ["auto", "cuda"])
@pytest.mark.parametrize(("gpus", "index"), [(4, 3), (2, 1), (1, 0)])
def test_a_process_of_torchrun_takes_the_gpu_of_its_rank(asked, gpus, index, monkeypatch):
    current = [0]
    monkeypatch.setenv("LOCAL_RANK", "3")
    with mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: gpus,
        set_device=current.append,
        current_device=lambda: current[-1],
    ):
        assert choose_device(asked) == torch.device("cuda", index)
    assert current[-1] == index
