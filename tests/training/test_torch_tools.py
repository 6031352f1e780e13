"""Training and measuring under the tools that GPU users turn on by habit."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import pyro_pacbnn as pb
from tests import support
from tests.support import blobs, fit, fit_prior, mlp, normalised_mlp

X, Y = DATA = blobs(200)


def error(bnn):
    return float((pb.predict(bnn, X).labels != Y).float().mean())


def test_an_autocast_around_any_call_changes_nothing():
    def results():
        bnn = pb.BNN(mlp(), fit_prior(mlp(), DATA, epochs=5))
        fit(bnn, DATA, epochs=2, objective="certificate")
        gibbs, ensemble = pb.certify(bnn, DATA, passes=2), pb.certify(bnn, DATA, members=2)
        decided = ensemble.decide(X).confidence.tolist()
        return gibbs.to_dict(), ensemble.to_dict(), decided, pb.predict(bnn, X).probs.tolist()

    with torch.autocast("cpu", torch.bfloat16):
        mixed = results()
        assert torch.is_autocast_enabled("cpu")
    assert mixed == results()


def test_a_network_with_an_autocast_of_its_own_learns():
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x).float()

    found = [
        pb.BNN(net, fit_prior(net, DATA, epochs=30, lr=0.03)) for net in (mlp(), Mixed(*mlp()))
    ]
    assert error(found[1]) == pytest.approx(error(found[0]), abs=0.03)


def test_tf32_is_off_while_a_certificate_is_measured_and_back_after():
    def switches():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32

    net, seen = mlp(), set()
    net.register_forward_hook(lambda *_: seen.add(switches()))
    torch.set_float32_matmul_precision("high")
    try:
        pb.certify(pb.BNN(net), DATA, passes=1)
        assert seen == {("highest", False)} and switches() == ("high", True)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("estimator", ["local", "flipout", "weights"])
def test_bfloat16_runs_the_network_coarsely_and_keeps_the_rest_exact(estimator):
    found = []
    for precision in ("float32", "bfloat16"):
        net, types = mlp(), set()
        net[-1].register_forward_hook(lambda _, __, outputs, types=types: types.add(outputs.dtype))
        bnn = pb.BNN(net)
        history = fit(bnn, DATA, epochs=30, estimator=estimator, precision=precision)
        assert (torch.bfloat16 in types) == (precision == "bfloat16")
        assert {p.dtype for p in bnn.parameters()} == {torch.float32}
        found.append([history.loss.iloc[-1], pb.kl(bnn).value])
    assert found[1] == pytest.approx(found[0], rel=0.03) and found[1] != found[0]


def test_bfloat16_trains_a_prior_and_a_pyro_model():
    priors = (
        fit_prior(mlp(), DATA, epochs=30, lr=0.03, precision=p) for p in ("float32", "bfloat16")
    )
    exact, coarse = (error(pb.BNN(mlp(), prior)) for prior in priors)
    assert coarse == pytest.approx(exact, abs=0.02) and coarse < 0.1
    losses = fit(pb.BNN(support.Tutorial()), support.line(), epochs=20, precision="bfloat16").loss
    assert losses.iloc[-1] < losses.iloc[0]
    with pytest.raises(ValueError, match="precision must be"):
        fit(pb.BNN(mlp()), DATA, precision="float16")


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.reentrant = nn.Linear(4, 8), nn.Linear(8, 3), reentrant
        self.middle = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.1), nn.Tanh())

    def forward(self, x):
        h = self.first(x)
        if self.reentrant is None:
            return self.last(self.middle(h))
        return self.last(checkpoint(self.middle, h, use_reentrant=self.reentrant))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("objective", ["elbo", "bayes-by-backprop"])
def test_activation_checkpointing_gives_the_plain_networks_gradients(reentrant, objective):
    def results(net, estimator):
        bnn = pb.BNN(net, {"last": None, "*": pb.priors.Gaussian(1.0)})
        fit(bnn, DATA, epochs=3, objective=objective, estimator=estimator)
        pyro.set_rng_seed(0)
        Trace_ELBO(num_particles=2).differentiable_loss(bnn.model, bnn.guide, X, Y).backward()
        # torch itself refuses the gradient in the inputs of a reentrant checkpoint.
        random = pb.BNN(net, pb.priors.Gaussian(1.0))
        gap = torch.tensor(0.0 if reentrant else pb.gradient_bound(random, DATA, draws=2).gap)
        return bnn.variational.loc, bnn.variational.loc.grad, bnn.net.last.weight, gap

    plain = results(Checkpointed(None), "weights")
    for found, expected in zip(results(Checkpointed(reentrant), "auto"), plain, strict=True):
        assert torch.allclose(found, expected, rtol=1e-3, atol=1e-4)


def test_a_compiled_network_trains_and_is_certified_as_the_plain_one():
    plain, compiled = pb.BNN(mlp()), pb.BNN(torch.compile(mlp(), backend="eager"))
    for bnn in (plain, compiled):
        fit(bnn, DATA, epochs=3)
    assert torch.allclose(compiled.variational.loc, plain.variational.loc, atol=1e-6)
    assert pb.certify(compiled, DATA, passes=5).mc_method == "per-example"


def test_a_loaders_last_example_joins_the_batch_before_it():
    net, sizes = normalised_mlp(), []
    net.register_forward_hook(lambda layer, x, _: sizes.extend([len(x[0])] * layer.training))
    fit(pb.BNN(net), DataLoader(TensorDataset(X[:41], Y[:41]), 20, shuffle=True), epochs=1)
    assert sizes[-2:] == [20, 21]


def test_threads_may_share_a_model():
    bnn = pb.BNN(mlp())
    fit(bnn, DATA, epochs=2)
    before, certificate = copy.deepcopy(bnn.state_dict()), pb.certify(bnn, DATA, members=3)
    calls = [
        lambda: pb.predict(bnn, X).probs.tolist(),
        lambda: pb.certify(bnn, DATA, passes=2).bound,
        lambda: certificate.decide(X).confidence.tolist(),
        lambda: bnn.network()(X).tolist(),
        lambda: fit(pb.BNN(mlp_of_seed), DATA, epochs=1).loss.tolist(),
    ] * 4
    mlp_of_seed = mlp()
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(lambda call: call(), calls)] == expected
    assert all(torch.equal(value, before[name]) for name, value in bnn.state_dict().items())


def test_an_lstm_whose_weights_are_moved_as_cudnn_moves_them_learns_the_same(monkeypatch):
    def flatten(self):
        weights = self._flat_weights
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            parts = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.set_(part.view_as(weight))

    net, data = support.architecture("lstm")
    plain = pb.BNN(net)
    fit(plain, data, epochs=3)
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten)
    moved = pb.BNN(net)
    fit(moved, data, epochs=3)
    assert torch.equal(moved.variational.loc, plain.variational.loc)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("build", [pb.nets.cnn, pb.nets.batch_norm_cnn, pb.nets.normalised_cnn])
def test_the_shipped_networks_use_no_operation_that_cuda_cannot_repeat(build):
    with Operations() as operations:
        build((1, 16, 16), 3)(torch.rand(2, 1, 16, 16)).sum().backward()
    assert "convolution_backward.default" in operations.names
    assert not [name for name in operations.names if "adaptive" in name or "upsample" in name]


def test_apples_gpu_is_refused_at_once():
    with pytest.raises(ValueError, match="no float64"):
        pb.fit(pb.BNN(mlp()), DATA, device="mps")
