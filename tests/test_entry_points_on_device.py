"""Every public entry point, on another device: its network must run there, and nowhere else."""

import inspect
from contextlib import contextmanager
from operator import attrgetter
from types import SimpleNamespace

import pandas as pd
import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS
from torch import nn
from torch.overrides import TorchFunctionMode
from typer.testing import CliRunner

import pyro_pacbnn as pb
from pyro_pacbnn.cli.app import app
from tests.support import blobs, built, fit, fit_prior, mlp
from tests.test_devices import device  # noqa: F401

X, Y = DATA = blobs(40)
NEW = blobs(40, seed=1)
# No other tensor has an axis of this length, so it marks the network's own products.
WIDTH = 11
NO_NETWORK = {"load_dataset", "split_indices", "rows_needed", "kl", "diagnostics.layers"}
ON_THE_CPU = {"load", "load_certificate", "load_run"}


class Passes(TorchFunctionMode):
    """Notes the device of each product with the hidden layer."""

    def __init__(self):
        super().__init__()
        self.devices = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in ("linear", "addmm", "mm", "matmul", "baddbmm", "bmm"):
            tensors = [part for part in args if isinstance(part, torch.Tensor)]
            is_shape_check = len(tensors[0]) == 2  # Of a new network, before it is placed.
            if any(WIDTH in part.shape for part in tensors) and not is_shape_check:
                self.devices.append(tensors[0].device)
        return func(*args, **(kwargs or {}))


@contextmanager
def runs_on(place):
    with Passes() as passes:
        yield
    assert set(passes.devices) == {place}


def net():
    return mlp(hidden=WIDTH)


def trained(on):
    bnn = pb.BNN(net(), pb.priors.Gaussian(0.3))
    fit(bnn, DATA, epochs=1, device=on.device)
    return bnn


def logistic(on):
    body = nn.Linear(4, WIDTH).requires_grad_(False)
    head = built(lambda: nn.Sequential(body, pb.NormClip(1.0), nn.Linear(WIDTH, 3)))
    return pb.BNN(head, pb.priors.Gaussian(0.1)).to(on.device)


def certified(on, **options):
    bnn = trained(on)
    certificate = pb.certify(bnn, DATA, **options)
    pb.verify(certificate, bnn, DATA)
    return certificate


def held_out(on):
    network = net().to(on.device)
    certificate = pb.certify(network, NEW, held_out=True, claims=[pb.claims.Recall(1)])
    certificate.decide(X)
    pb.verify(certificate, network, NEW)
    pb.save(certificate, on.folder)


def from_a_prior(on, **options):
    bnn = pb.BNN(net(), fit_prior(net(), DATA, epochs=1, device=on.device, **options))
    pb.certify(bnn, DATA, members=2).decide(X)


def by_nuts(on):
    bnn = trained(on)
    kernel = NUTS(bnn.model, step_size=0.01, adapt_step_size=False, max_tree_depth=1)
    mcmc = MCMC(kernel, 4, 0, disable_progbar=True)
    mcmc.run(X.to(on.device), Y.to(on.device))
    pb.to_arviz(bnn, DATA, samples=mcmc)


def estimator(on, kind, targets, **options):
    model = kind(epochs=1, net=f"mlp:{WIDTH}", device=str(on.device), **options)
    model.fit(X.numpy(), targets.numpy())
    model.predict(X.numpy())
    model.decide(X.numpy())


def compared(on):
    options = {"epochs": 1, "draws": 30, "device": on.device, "progress": False}
    table = pb.compare(net(), DATA, priors={"a": pb.priors.Gaussian(0.3)}, test=NEW, **options)
    assert table.notna().all(axis=None), table.note["a"]  # It turns a failure into a note.


def command(on):
    table = pd.DataFrame({"size": X[:, 0], "weight": X[:, 1], "kind": [f"k{k}" for k in Y]})
    table.to_csv(on.folder.with_suffix(".csv"), index=False)
    line = f"--target kind --net mlp:{WIDTH} --device {on.device} --prior-epochs 1"
    files = ["run", str(on.folder.with_suffix(".csv")), "--out", str(on.folder)]
    result = CliRunner().invoke(app, [*files, *line.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output


CALLS = {
    "fit": lambda on: fit(pb.BNN(net()), DATA, epochs=1, validation=NEW, device=on.device),
    "fit with Pyro's optimiser": lambda on: fit(
        pb.BNN(net()), DATA, epochs=1, optimizer=pyro.optim.Adam({}), particles=2, device=on.device
    ),
    "fit_prior": from_a_prior,
    "fit_prior as a posterior": lambda on: from_a_prior(on, bayesian=True),
    "compare": compared,
    "fit with a chosen weight": lambda on: fit(
        pb.BNN(net()), DATA, epochs=1, kl_weight="auto", validation=NEW, device=on.device
    ),
    "laplace": lambda on: pb.predict(pb.laplace(net(), DATA, device=on.device), X, draws=2),
    "predict": lambda on: pb.predict(trained(on), X, draws=2),
    "evaluate": lambda on: pb.evaluate(trained(on), NEW, train=DATA, ood=X + 5, draws=2),
    "certify": lambda on: certified(on, passes=1),
    "certify a vote": lambda on: certified(on, predictor="tandem-vote", passes=1),
    "certify an ensemble": lambda on: certified(on, members=2).decide(X),
    "certify a plain module": held_out,
    "verify": lambda on: certified(on, predictor="draw"),
    "certify_logistic": lambda on: pb.certify_logistic(logistic(on), blobs(400)),
    "logistic_bound": lambda on: pb.logistic_bound(logistic(on), DATA),
    "gradient_bound": lambda on: pb.gradient_bound(trained(on), DATA, draws=2),
    "to_arviz": lambda on: pb.to_arviz(trained(on), DATA, draws=2),
    "to_arviz of NUTS": by_nuts,
    "diagnostics.guide_k": lambda on: pb.diagnostics.guide_k(trained(on), DATA, draws=30),
    "diagnostics.loo": lambda on: pb.diagnostics.loo(trained(on), DATA, draws=30),
    "save": lambda on: pb.save(trained(on), on.folder),
    "BNNClassifier": lambda on: estimator(on, pb.BNNClassifier, Y),
    "BNNRegressor": lambda on: estimator(on, pb.BNNRegressor, X[:, 0]),
    "pacbnn run": command,
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.usefixtures("few_draws")
def test_the_network_runs_on_the_device(name, device, tmp_path):  # noqa: F811
    with runs_on(device):
        CALLS[name](SimpleNamespace(device=device, folder=tmp_path / "out"))


def test_no_public_function_is_left_out():
    names = [*pb.__all__, *(f"diagnostics.{name}" for name in pb.diagnostics.__all__)]
    functions = {name for name in names if inspect.isfunction(attrgetter(name)(pb))}
    assert functions <= CALLS.keys() | NO_NETWORK | ON_THE_CPU
