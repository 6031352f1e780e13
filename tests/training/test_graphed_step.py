"""A replayed step must be the eager step, and a model that it cannot serve must not get it."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_pacbnn as pb
from pyro_pacbnn.training import cuda_graphs, graphed_step, step_choice
from tests import support
from tests.pretend_gpu import pretend_capture
from tests.support import blobs, fit, mlp, same_state, state_of


class Card:
    """Fits models on a device with graphs, real or pretend, and counts the replays."""

    def __init__(self, device, monkeypatch):
        self.device = device
        self.monkeypatch = monkeypatch
        self.replays = 0
        monkeypatch.setenv("PACBNN_CUDA_GRAPHS", "1")
        capture = cuda_graphs.capture if device == "cuda" else pretend_capture
        if device == "cpu":
            monkeypatch.setattr(step_choice, "may_use_graphs", graphed_step.runs_only_known_code)

        def counting(work, device):
            captured = capture(work, device)
            return captured and captured._replace(replay=lambda: self.count(captured.replay))

        monkeypatch.setattr(cuda_graphs, "capture", counting)

    def count(self, replay):
        self.replays += 1
        replay()

    def fit(self, bnn, data, **options):
        options = {"epochs": 6, "batch_size": 11, "device": self.device} | options
        return state_of_run(bnn, fit(bnn, data, **options))

    def fit_without_replays(self, bnn, data, **options):
        with self.monkeypatch.context() as patch:
            patch.setattr(graphed_step, "_MOST_GRAPHS", 0)
            return self.fit(bnn, data, **options)

    def fit_by_the_plain_step(self, bnn, data, **options):
        with self.monkeypatch.context() as patch:
            patch.setattr(step_choice, "may_use_graphs", lambda *_: False)
            return self.fit(bnn, data, **options)


def state_of_run(bnn, history):
    return state_of(bnn) | {"history": torch.tensor(history.drop(columns="seconds").to_numpy())}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return Card(request.param, monkeypatch)


def images():
    return support.architecture("cnn", n=120)[1]


def small_cnn():
    return support.built(
        lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.Flatten(), nn.Linear(45, 3))
    )


def under_a_posterior():
    return pb.BNN(mlp(), support.fit_prior(mlp(), blobs(), bayesian=True, epochs=1))


def regression():
    return pb.BNN(mlp(2, outputs=1), likelihood=pb.likelihoods.Gaussian("learned"))


# name: (model, data, options of fit)
CASES = {
    "defaults": (lambda: pb.BNN(mlp()), blobs, {}),
    "warm-up": (lambda: pb.BNN(mlp()), blobs, {"warmup": 4, "estimator": "weights"}),
    "auto-normal": (lambda: pb.BNN(mlp(), guide="auto-normal"), blobs, {"validation": blobs(9)}),
    "mixture": (lambda: pb.BNN(mlp(), pb.priors.ScaleMixture(0.5, 1, 0.1)), blobs, {"warmup": 3}),
    "posterior as prior": (under_a_posterior, blobs, {"batch_size": 5}),
    "certificate": (lambda: pb.BNN(mlp()), blobs, {"objective": "certificate"}),
    "learned noise": (regression, lambda: support.line(120), {}),
    "its certificate": (regression, lambda: support.line(120), {"objective": "certificate"}),
    "batch norm and dropout": (lambda: pb.BNN(support.normalised_mlp()), blobs, {}),
    "flipout": (lambda: pb.BNN(small_cnn()), images, {"estimator": "flipout"}),
    "a point, with muon": (
        lambda: pb.BNN(small_cnn(), None),
        images,
        {"optimizer": "muon", "augment": pb.augment.Affine(shift=1)},
    ),
    "a loader": (
        lambda: pb.BNN(mlp()),
        lambda: DataLoader(TensorDataset(*blobs()), 11, shuffle=True),
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_replays_give_the_eager_result(card, case):
    model, data, options = CASES[case]
    replayed = card.fit(model(), data(), **options)
    assert card.replays > 50
    assert same_state(replayed, card.fit_without_replays(model(), data(), **options))
    # The plain step multiplies by the KL's weight in another order, so it rounds otherwise.
    options = options | {"epochs": 2, "optimizer": "sgd", "lr": 1e-3}
    torch.testing.assert_close(
        card.fit(model().double(), data(), **options),
        card.fit_by_the_plain_step(model().double(), data(), **options),
    )


def test_replays_in_bfloat16(card):
    runs = [
        run(pb.BNN(mlp()), blobs(), precision="bfloat16")
        for run in (card.fit, card.fit_without_replays)
    ]
    assert card.replays > 50 and same_state(*runs)


@pytest.mark.parametrize("objective", ["elbo", "certificate"])
def test_a_resumed_run_equals_the_unbroken_one(card, objective, tmp_path):
    def stop(bnn, row):
        if row["epoch"] == 3:
            raise KeyboardInterrupt

    def run(**options):
        return card.fit(pb.BNN(support.normalised_mlp()), blobs(), objective=objective, **options)

    with pytest.raises(KeyboardInterrupt):
        run(checkpoint=tmp_path / "run", callback=stop)
    assert same_state(run(checkpoint=tmp_path / "run", resume=True), run())


def raise_dropout(bnn, row):
    bnn.net[3].p = 0.1 * (row["epoch"] // 2)


def add_a_hook(bnn, row):
    if row["epoch"] == 3:
        bnn.net[0].register_forward_hook(lambda layer, inputs, outputs: 2 * outputs)


def swap_a_layer(bnn, row):
    if row["epoch"] == 3:
        bnn.net[2] = nn.Tanh()


@pytest.mark.parametrize("callback", [raise_dropout, add_a_hook, swap_a_layer])
def test_a_callback_may_change_the_network(card, callback):
    runs = [
        run(pb.BNN(support.normalised_mlp()), blobs(), callback=callback)
        for run in (card.fit, card.fit_without_replays)
    ]
    assert card.replays > 10 and same_state(*runs)


class Rebinding(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - 0.01 * parameter.grad


def with_hook(register):
    bnn = pb.BNN(mlp(), None)
    register(bnn.net[2])
    return bnn


OWN_LOSS = pb.losses.Bounded(lambda outputs, y: outputs.softmax(1)[:, 0], 0, 1)
OWN_CODE = {
    "layer": (lambda: pb.BNN(nn.Sequential(mlp(), support.Function(torch.tanh))), {}),
    "forward hook": (lambda: with_hook(lambda m: m.register_forward_hook(lambda *_: None)), {}),
    "backward hook": (
        lambda: with_hook(lambda m: m.register_full_backward_hook(lambda *_: None)),
        {},
    ),
    "tensor hook": (lambda: with_hook(lambda m: m.weight.register_hook(lambda _: None)), {}),
    "prior": (lambda: pb.BNN(mlp(), support.layer_scale), {}),
    "likelihood": (lambda: pb.BNN(mlp(), likelihood=support.with_latent_gain), {}),
    "loss": (lambda: pb.BNN(mlp()), {"objective": "certificate", "loss": OWN_LOSS}),
    "optimiser": (lambda: pb.BNN(mlp(), None), {"optimizer": Rebinding}),
}


@pytest.mark.parametrize("case", OWN_CODE)
def test_a_users_code_is_never_captured(card, case):
    model, options = OWN_CODE[case]
    card.fit(model(), blobs(), epochs=1, **options)
    assert card.replays == 0


def test_a_hook_on_all_layers_is_never_captured(card):
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        card.fit(pb.BNN(mlp()), blobs(), epochs=1)
    assert card.replays == 0


def test_a_layer_that_reads_a_value_falls_back_unharmed(card):
    runs = [
        run(pb.BNN(support.normalised_mlp(momentum=None)), blobs())
        for run in (card.fit, card.fit_without_replays)
    ]
    assert card.replays == 0 and same_state(*runs)


@pytest.mark.gpu
def test_a_capture_that_breaks_falls_back_unharmed(monkeypatch):
    card = Card("cuda", monkeypatch)
    expected = card.fit_without_replays(pb.BNN(support.normalised_mlp()), blobs())

    def out_of_memory(layer, x):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError
        return x.relu()

    monkeypatch.setattr(nn.ReLU, "forward", out_of_memory)
    assert same_state(card.fit(pb.BNN(support.normalised_mlp()), blobs()), expected)
    assert card.replays == 0
    card.fit(pb.BNN(mlp()), blobs())
    assert card.replays > 50


@pytest.mark.gpu
def test_a_live_autograd_graph_of_the_users_does_no_harm(monkeypatch):
    card = Card("cuda", monkeypatch)
    bnn = pb.BNN(mlp(), None).cuda()
    outputs = bnn(blobs()[0])
    expected = card.fit_without_replays(pb.BNN(mlp(), None), blobs())
    assert same_state(card.fit(bnn, blobs()), expected) and outputs.grad_fn


@pytest.mark.gpu
def test_graphs_can_be_turned_off(monkeypatch):
    card = Card("cuda", monkeypatch)
    monkeypatch.setenv("PACBNN_CUDA_GRAPHS", "0")
    card.fit(pb.BNN(mlp()), blobs())
    assert card.replays == 0
