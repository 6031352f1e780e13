import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy import optimize
from sklearn.datasets import load_iris
from torch import nn

import pyro_pacbnn as pb
from pyro_pacbnn.errors import CertificateError, UsageError
from pyro_pacbnn.nets.committee import KINDS, Bag
from pyro_pacbnn.nets.stacked import StackedLinear
from pyro_pacbnn.runs import pipeline
from pyro_pacbnn.sampling.estimators import LocalReparameterisation
from pyro_pacbnn.tables.read.options import ReadOptions
from pyro_pacbnn.training.checkpoints import Checkpoint
from pyro_pacbnn.training.committee import REGIMENS, stacking_shares, train_bag

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def prices(rows, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])
    return frame, 1000 + 100 * frame.a * frame.b + 10 * rng.normal(size=rows)


@pytest.fixture(scope="module")
def model():
    return pb.BNNRegressor(epochs=40).fit(*prices(600, 0))


def test_local_noise_in_a_stack_has_the_values_and_gradients_of_the_formula():
    torch.manual_seed(0)
    layer = StackedLinear(3, 4, 2)
    means = dict(layer.named_parameters())
    variances = {name: torch.rand_like(mean).requires_grad_() for name, mean in means.items()}
    x = torch.randn(3, 5, 4, requires_grad=True)
    torch.manual_seed(1)
    with LocalReparameterisation(means, variances, dict.fromkeys(means, "stacked"), 5, {}):
        found = layer(x)

    def apart(inputs, values):
        parts = zip(inputs, values["weight"].chunk(3), values["bias"].chunk(3), strict=True)
        return torch.stack([nn.functional.linear(*part) for part in parts])

    torch.manual_seed(1)
    expected = apart(x, means) + apart(x * x, variances).sqrt() * torch.randn(30).view(3, 5, 2)
    leaves = [x, *means.values(), *variances.values()]
    torch.testing.assert_close(
        *((out, torch.autograd.grad(out.sin().sum(), leaves)) for out in (found, expected))
    )


@pytest.mark.parametrize("is_quantity", [False, True])
def test_a_member_learns_nothing_from_its_own_fold(is_quantity):
    torch.manual_seed(0)
    x = torch.stack([torch.randn(60), torch.randint(5, (60,)) / 5], 1)
    y = x[:, 0] if is_quantity else (x[:, 0] > 0).long()
    folds = torch.arange(60) % 3

    def unseen(targets):
        torch.manual_seed(1)
        bag = Bag(KINDS["sparse"], 3, 2, {0: [-1, 0, 1]}, {1: 5}, 1 if is_quantity else 2)
        options = {"epochs": 5, "seed": 0, "progress": False, "device": "cpu"}
        return train_bag(bag, REGIMENS["sparse"], (x, targets), folds, folds >= 0, options).unseen

    one = unseen(y)
    other = unseen(y.where(folds != 1, 1 - y))
    assert torch.equal(one[:, folds == 1], other[:, folds == 1])
    assert not torch.allclose(one[:, folds != 1], other[:, folds != 1], atol=0.01)


def test_many_rows_give_the_shares_of_least_squares_and_of_the_true_mixture():
    torch.manual_seed(0)
    numbers = torch.randn(3, 20_000)
    y = torch.tensor([0.7, 0.3, 0.0]) @ numbers + 0.1 * torch.randn(20_000)
    expected = optimize.nnls(numbers.T, y)[0]
    np.testing.assert_allclose(stacking_shares(numbers, y), expected, atol=0.005)
    probs = (3 * torch.randn(2, 20_000, 4)).softmax(-1)
    labels = torch.multinomial(0.2 * probs[0] + 0.8 * probs[1], 1)[:, 0]
    np.testing.assert_allclose(stacking_shares(probs, labels), [0.2, 0.8], atol=0.02)


def test_an_interaction_is_learned_and_the_additive_kind_left_out(model):
    new, y = prices(1000, 1)
    assert model.bnn_.net.committee.shares[:5].sum() < 0.05
    found = model.certificate_.decide(new, details=True)
    assert (found.prediction - y).abs().median() < 15
    assert 0.8 < y.between(found.low, found.high).mean() < 0.99


def test_the_ensemble_is_the_mixture_that_the_posterior_draws_from(model):
    ensemble = model.certificate_.network
    x = torch.randn(6, 2, generator=torch.Generator().manual_seed(0)) / 2
    outputs = []
    with torch.no_grad():
        for network in ensemble.members:
            drawn = network.committee.choice.clone()
            for choice in torch.special.ndtri((torch.arange(200) + 0.5) / 200):
                network.committee.choice.fill_(choice)
                outputs.append(network(x)[:, 0])
            network.committee.choice.copy_(drawn)
        scores = ensemble.scores(x, ensemble.predictions(x))
    outputs = torch.stack(outputs).double()
    torch.testing.assert_close(scores.outputs, outputs.mean(0), atol=0.3, rtol=0)
    torch.testing.assert_close(scores.epistemic, outputs.std(0), atol=0, rtol=0.2)
    choice = model.bnn_.posterior()["committee.choice"]
    assert (float(choice.mean), float(choice.stddev)) == pytest.approx((0, 1))


def test_a_saved_certificate_decides_alike(model, tmp_path):
    new = prices(20, 2)[0]
    pb.save(model.certificate_, tmp_path / "kept")
    pd.testing.assert_frame_equal(
        pb.load_certificate(tmp_path / "kept").decide(new), model.certificate_.decide(new)
    )


def test_the_counted_rows_shape_nothing_in_it():
    x, y = prices(200, 0)
    counted = pb.split_indices(200, 0.5, 0)[1].numpy()
    other, other_y = x.copy(), y.copy()
    other.loc[counted] *= 3
    other_y[counted] += 50
    one, two = (
        pb.BNNRegressor(net="committee:2,8,1", epochs=2, fraction=0.5).fit(*data).bnn_.state_dict()
        for data in ((x, y), (other, other_y))
    )
    torch.testing.assert_close(one, two, rtol=0, atol=0)


def test_it_is_refused_for_an_update():
    with pytest.raises(UsageError, match="priors of its own"):
        pb.BNNRegressor(net="committee", options={"method": "pac-bayes"}).fit(*prices(100, 0))


def test_an_interrupted_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    x, y = prices(120, 0)
    x.assign(price=y).to_csv(tmp_path / "prices.csv", index=False)

    def run(out):
        pipeline.run(
            str(tmp_path / "prices.csv"),
            tmp_path / out,
            options={"net": "committee:3,8", "epochs": 3},
            read_options=ReadOptions(target="price"),
            resume=True,
            reports=False,
            progress=False,
        )
        return (tmp_path / out / "network.safetensors").read_bytes()

    write = Checkpoint.write
    written = []

    def write_and_stop(*arguments):
        written.append(write(*arguments))
        if len(written) == 6:  # Within the third kind.
            raise KeyboardInterrupt

    whole = run("whole")
    monkeypatch.setattr(Checkpoint, "write", write_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    assert run("broken") == whole
    assert len(written) == 2 + 3 * 3  # No epoch ran twice.


def test_the_history_counts_only_the_rows_that_a_member_learns_from():
    y = np.arange(200) % 2
    x = 4.0 * y[:, None] + np.random.default_rng(0).uniform(size=(200, 2))
    history = pb.BNNClassifier(epochs=30).fit(x, y).history_
    assert history.groupby("component")["error"].last().max() < 0.02
    lines = pb.plots.training_curves(history, metric="error", ax=Figure().subplots()).get_lines()
    assert [line.get_label() for line in lines] == list(KINDS)
    assert {line.get_xdata()[0] for line in lines} == {1}


def test_a_good_model_of_a_weighted_rare_class_is_not_called_a_constant():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 3))
    y = x[:, 0] + 0.5 * rng.normal(size=700) > 2.1
    model = pb.BNNClassifier(class_weight="balanced", epochs=20).fit(x, y)
    assert model.predict(x)[y].mean() > 0.7
    assert not any("constant answer" in caution for caution in model.certificate_.cautions)


@pytest.mark.parametrize("net", ["committee", "linear"])
def test_the_posterior_of_a_series_never_counts_every_later_row(net, tmp_path):
    x = np.random.default_rng(0).normal(size=(1500, 2)).astype("float32")
    y = (x[:, 0] > 0).astype(int)
    bnn = pb.BNNClassifier(net=net, time="row-order", epochs=2).fit(x, y).bnn_
    pb.save(bnn, tmp_path / "model")
    for model in (bnn, pb.load(tmp_path / "model", bnn.network())):
        with pytest.raises(CertificateError, match="fitted to a series"):
            pb.certify(model, (torch.tensor(x), torch.tensor(y)), predictor="ensemble")


def test_an_easy_table_is_not_sent_back_for_more_epochs():
    model = pb.BNNClassifier().fit(*load_iris(return_X_y=True))
    assert model.certificate_.cautions == ()
