import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyro_pacbnn as pb
from tests import support
from tests.support import blobs, built, fit, mlp, same_state, state_of


def orthogonal_regression():
    """Orthogonal columns make the exact posterior factorise."""

    def draw():
        x = torch.linalg.qr(torch.randn(50, 3)).Q * torch.tensor([2.0, 4.0, 8.0])
        return x, x @ torch.tensor([1.0, -0.5, 0.25]) + 0.5 * torch.randn(50)

    return built(draw)


@pytest.mark.parametrize(
    ("guide", "options"),
    [
        ("mean-field", {"estimator": "weights", "batch_size": 16, "epochs": 600}),
        ("mean-field", {"estimator": "local", "epochs": 800}),
        ("auto-normal", {"estimator": "local", "epochs": 500, "lr": 0.05}),
    ],
)
def test_svi_recovers_the_exact_posterior_of_linear_regression(guide, options):
    x, y = orthogonal_regression()
    precision = x.square().sum(0) / 0.5**2 + 1 / 0.7**2
    net = built(lambda: nn.Linear(3, 1, bias=False))
    bnn = pb.BNN(net, pb.priors.Gaussian(0.7), pb.likelihoods.Gaussian(0.5), guide)
    fit(bnn, (x, y), **options)
    posterior, scale = bnn.posterior()["weight"], precision.rsqrt()
    assert ((posterior.mean[0] - x.T @ y / 0.5**2 / precision).abs() < 0.25 * scale).all()
    torch.testing.assert_close(posterior.stddev[0], scale, rtol=0.12, atol=0)


def test_map_is_ridge_and_maximum_likelihood_is_least_squares():
    x, y = orthogonal_regression()
    net, noise = nn.Linear(3, 1, bias=False), pb.likelihoods.Gaussian(0.5)
    for alpha, model in [
        (0, pb.baselines.maximum_likelihood(net, likelihood=noise)),
        (6.25, pb.baselines.maximum_a_posteriori(net, pb.priors.Gaussian(0.2), likelihood=noise)),
    ]:
        fit(model, (x, y), epochs=200, lr=0.05)
        expected = Ridge(alpha, fit_intercept=False).fit(x, y).coef_
        np.testing.assert_allclose(model.network().weight.detach()[0], expected, atol=2e-3)
        assert pb.predict(model, x).epistemic_variance.max() < 1e-12


def test_mc_dropout_keeps_its_masks_and_the_softmax_does_not():
    x, y = blobs()
    softmax = pb.baselines.maximum_likelihood(support.normalised_mlp())
    fit(softmax, (x, y), epochs=5)
    assert softmax.net[1].num_batches_tracked == 5
    plain, dropped = (
        pb.predict(m, x) for m in (softmax, pb.baselines.mc_dropout(softmax.network()))
    )
    assert type(plain) is type(dropped) is type(pb.predict(pb.BNN(mlp()), x))
    assert plain.mutual_information.max() < 1e-9 < 1e-4 < dropped.mutual_information.mean()
    with pytest.raises(ValueError, match="Dropout"):
        pb.baselines.mc_dropout(mlp())


def test_the_certificate_objective_beats_the_elbo_on_the_certificate():
    data, bounds = blobs(1000), {}
    for objective in ("elbo", "certificate"):
        bnn = pb.BNN(mlp(hidden=30), pb.priors.Gaussian(0.3, "init"))
        history = fit(bnn, data, objective=objective, epochs=20)
        bounds[objective] = pb.certify(bnn, data, passes=20).bound
    assert bounds["certificate"] < bounds["elbo"]
    assert history.bound_estimate.iloc[-1] == pytest.approx(bounds["certificate"], abs=0.06)


def test_every_kind_of_data_trains_alike_and_the_seed_decides():
    x, y = blobs()

    def result(data, seed=0):
        bnn = pb.BNN(mlp())
        fit(bnn, data, epochs=2, batch_size=32, seed=seed)
        return bnn.state_dict()

    expected = result((x, y))
    assert same_state(expected, result((x.double().numpy(), y.int().numpy())))
    assert same_state(expected, result(TensorDataset(x, y)))
    assert not same_state(expected, result((x, y), seed=1))
    loader = DataLoader(TensorDataset(x, y), 32, shuffle=True)
    assert same_state(result(loader), result(loader))


class Stop(Exception):
    pass


@pytest.mark.parametrize(
    ("guide", "options"),
    [
        ("mean-field", {"objective": "certificate"}),
        ("mean-field", {"optimizer": "sgd", "validation": blobs(seed=1), "patience": 9}),
        ("auto-normal", {"warmup": 3}),
        (support.low_rank, {"optimizer": lambda tensors: torch.optim.RMSprop(tensors, 1e-3)}),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(guide, options, tmp_path):
    def stop(_, row):
        if row["epoch"] == 2:
            raise Stop

    def run(**more):
        bnn = pb.BNN(support.normalised_mlp(), guide=guide)
        history = fit(bnn, blobs(), epochs=4, batch_size=50, **options, **more)
        return bnn.state_dict(), history.drop(columns="seconds")

    with pytest.raises(Stop):
        run(checkpoint=tmp_path / "state", callback=stop)
    state, history = run()
    for _ in range(2):
        resumed, resumed_history = run(checkpoint=tmp_path / "state", resume=True)
        assert same_state(state, resumed)
        assert history.equals(resumed_history)


def test_a_checkpoint_is_neither_overwritten_nor_used_for_another_run(tmp_path):
    path = tmp_path / "state"
    fit(pb.BNN(mlp()), blobs(), epochs=1, checkpoint=path)
    with pytest.raises(pb.StorageError, match="resume=True"):
        fit(pb.BNN(mlp()), blobs(), epochs=1, checkpoint=path)
    for bnn, data, epochs, cause in [
        (pb.BNN(mlp()), blobs(seed=1), 1, "data"),
        (pb.BNN(mlp()), blobs(), 2, "epochs"),
        (pb.BNN(mlp(), pb.priors.Gaussian(0.2)), blobs(), 1, "prior"),
    ]:
        with pytest.raises(pb.StorageError, match=f"another {cause}"):
            fit(bnn, data, epochs=epochs, checkpoint=path, resume=True)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(pb.StorageError, match="cut short"):
        fit(pb.BNN(mlp()), blobs(), epochs=1, checkpoint=path, resume=True)


@pytest.mark.parametrize("guide", ["mean-field", "auto-normal", support.low_rank])
def test_a_diverging_run_stops_and_keeps_its_last_good_state(guide):
    bnn = pb.BNN(mlp(), guide=guide)
    states = [state_of(bnn)]
    with pytest.raises(pb.TrainingError, match="learning rate"):
        fit(bnn, blobs(), optimizer="sgd", lr=1e6, callback=lambda m, _: states.append(state_of(m)))
    assert same_state(states[-1], bnn.state_dict())
    assert not bnn.training


def test_patience_goes_back_to_the_best_epoch():
    (x, y), states = blobs(), []
    bnn = pb.BNN(mlp(), pb.priors.Gaussian(1.0))
    options = {
        "epochs": 20,
        "validation": (x, (y + 1) % 3),
        "patience": 2,
        "lr": 0.05,
        "schedule": "constant",
    }
    history = fit(bnn, (x, y), callback=lambda m, _: states.append(state_of(m)), **options)
    best = history.validation_nll.idxmin()
    assert len(history) == best + 3 < 20
    assert same_state(states[best], bnn.state_dict())


def test_batch_norm_never_gets_a_batch_of_one():
    bnn = pb.BNN(support.normalised_mlp())
    fit(bnn, blobs(33), epochs=1, batch_size=16)
    assert bnn.net[1].num_batches_tracked == 2


X, Y = blobs()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"data": X}, "pair"),
        ({"data": (X, Y[1:])}, "120 inputs but 119 targets"),
        ({"data": (X[:0], Y[:0])}, "no examples"),
        ({"data": (X.log(), Y)}, "NaN or infinite"),
        ({"data": (X, ["a"] * 120)}, "encode text"),
        ({"data": (X[:, :3], Y)}, r"cannot take inputs of shape \[N, 3\]"),
        ({"data": (X, Y + 1)}, "label 3 is out of range"),
        ({"validation": (X, Y + 1)}, "label 3 is out of range"),
        ({"epochs": 0}, "epochs"),
        ({"objective": "pac"}, "objective"),
        ({"estimator": "exact"}, "estimator"),
        ({"optimizer": "lbfgs"}, "optimizer"),
        ({"lr": -1}, "lr"),
        ({"patience": 2}, "validation"),
        ({"resume": True}, "checkpoint"),
        ({"loss": "nll"}, "certificate"),
        ({"device": "abacus"}, "device"),
    ],
)
def test_bad_input_is_named_before_any_training(arguments, cause):
    bnn = pb.BNN(mlp())
    before = state_of(bnn)
    with pytest.raises(ValueError, match=cause):
        fit(bnn, **{"data": (X, Y)} | arguments)
    assert same_state(before, bnn.state_dict())


def test_an_optimiser_that_rebinds_its_parameters_trains_as_torchs_own():
    class Rebinding(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.3})

        def step(self):
            (group,) = self.param_groups
            for parameter in group["params"]:
                parameter.data = parameter.data - group["lr"] * parameter.grad

    ours, theirs = pb.BNN(mlp()), pb.BNN(mlp())
    fit(ours, blobs(), epochs=20, optimizer=Rebinding)
    fit(theirs, blobs(), epochs=20, optimizer=lambda values: torch.optim.SGD(values, 0.3))
    torch.testing.assert_close(state_of(ours), state_of(theirs))
