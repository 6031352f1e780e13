"""Rows that a network is known to have seen are never counted, however few or disguised."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectKBest, VarianceThreshold
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import pyro_pacbnn as pb
from pyro_pacbnn.data.examples import as_examples
from pyro_pacbnn.data.seen import Seen, require_unseen
from tests.support import blobs, fit, mlp

X, Y = DATA = blobs(100)
OTHER = blobs(100, seed=1)


class Jittered(TensorDataset):
    def __getitem__(self, row):
        return X[row] + 0.05 * torch.randn(4), Y[row]


@pytest.mark.parametrize("drop_last", [False, True])
def test_an_augmenting_loader_fails_closed(drop_last):
    loader = DataLoader(Jittered(*DATA), 32, shuffle=True, drop_last=drop_last)
    posterior = pb.laplace(mlp(), loader)
    some = torch.randperm(100)[:60]
    for data in (DATA, (X[some], Y[some]), OTHER):
        with pytest.raises(pb.CertificateError, match=r"changes its inputs at random.*held_out"):
            pb.certify(posterior, data, predictor="ensemble")
    assert pb.certify(posterior.network(), OTHER, held_out=True).n == 100
    with pytest.raises(pb.CertificateError, match="fitted on these examples"):
        pb.certify(posterior.network(), DATA, held_out=True)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"shuffle": True}, range(100)),
        ({"sampler": SubsetRandomSampler(range(70))}, range(70)),
        ({"sampler": WeightedRandomSampler([1] * 90 + [0] * 10, 40)}, range(90)),
    ],
)
def test_the_rows_of_any_epoch_are_remembered(options, rows):
    bnn = pb.BNN(mlp(), None)
    fit(bnn, DataLoader(TensorDataset(*DATA), 32, drop_last=True, **options), epochs=1)
    (seen,) = pb.model.provenance.marks.seen_by(bnn.network(), ["1.weight", "0.weight"])
    assert seen.rows == Seen.of(as_examples((X[rows], Y[rows]))).rows


def is_refused(trained, counted):
    examples = as_examples(counted)
    try:
        require_unseen([Seen.of(as_examples(trained))], examples, torch.arange(len(examples)))
    except pb.CertificateError:
        return True
    return False


def rare_class(generator, n, values):
    """The common class repeats its rows, and the first 14 are of a class that does not."""
    x = generator.integers(values, size=(n, 3)).astype("f")
    x[:14] = generator.normal(size=(14, 3))
    return x, (np.arange(n) < 14).astype(int)


@pytest.mark.parametrize("values", [3, 12, 10**6])
def test_a_reused_rare_class_is_found_among_honest_repeats(values):
    generator = np.random.default_rng(0)
    trained = rare_class(generator, 400, values)
    counted = rare_class(generator, 400, values)
    assert not is_refused(trained, counted)
    counted[0][:14] = trained[0][:14]
    assert is_refused(trained, counted)


def test_one_row_that_cannot_recur_by_chance_is_named():
    bnn = pb.BNN(mlp(), None)
    fit(bnn, DATA, epochs=1)
    x, y = (part.clone() for part in OTHER)
    x[7] = X[3]
    with pytest.raises(pb.CertificateError, match=r"at least 1 of the bound's, first in row 7"):
        pb.certify(bnn.network(), (x, y), held_out=True)


@pytest.mark.parametrize("levels", [3, 10, 30])
def test_honest_tables_of_few_values_pass(levels):
    generator = np.random.default_rng(0)

    def sample(n):
        x = generator.integers(levels, size=(n, 3))
        return x, (x[:, 0] == 0) + 2 * (x[:, 1] == 0)

    assert not any(is_refused(sample(n), sample(150)) for n in (50, 150, 1000) for _ in range(10))


def test_a_step_that_read_the_targets_may_not_come_before_an_estimator():
    x, y = (part.numpy() for part in DATA)
    estimator = pb.CertifiedClassifier(LogisticRegression())
    nested = make_column_transformer((make_pipeline(SelectKBest(k=1)), [0, 1]))
    for step in (SelectKBest(k=2), nested):
        for last in (estimator, make_pipeline(estimator), pb.BNNClassifier()):
            with pytest.raises(pb.CertificateError, match=r"SelectKBest comes before.*preprocess="):
                make_pipeline(step, last).fit(x, y)
    fitted_elsewhere = FrozenEstimator(SelectKBest(k=2).fit(*(part.numpy() for part in OTHER)))
    for step in (fitted_elsewhere, StandardScaler(), VarianceThreshold(), "passthrough"):
        assert make_pipeline(step, estimator).fit(x, y)[-1].certificate_.bound < 1
    inside = pb.CertifiedClassifier(make_pipeline(SelectKBest(k=2), LogisticRegression()))
    assert inside.fit(x, y).certificate_.bound < 1


def test_a_network_that_samples_all_its_weights_in_forward_remembers_its_rows(tmp_path):
    class Model(pyro.nn.PyroModule):
        def forward(self, x, y=None):
            weight = pyro.sample("weight", dist.Normal(torch.zeros(4, 3), 1.0).to_event(2))
            with pyro.plate("data", len(x)):
                pyro.sample("obs", dist.Categorical(logits=x @ weight), obs=y)

    data = blobs()
    bnn = pb.BNN(Model())
    fit(bnn, data, epochs=1)
    pb.save(bnn, tmp_path)
    for model in (bnn, pb.load(tmp_path, Model())):
        with pytest.raises(pb.CertificateError, match="fitted on these examples"):
            pb.certify(model.network(), data, held_out=True)
        assert pb.certify(model, data, predictor="ensemble").bound <= 1


def test_a_checkpoint_carries_the_rows_of_an_earlier_training(tmp_path):
    earlier, options = blobs(seed=1), {"epochs": 2, "checkpoint": tmp_path / "c", "resume": True}
    first, resumed = pb.BNN(mlp()), pb.BNN(mlp())
    fit(first, earlier, epochs=2)
    fit(first, blobs(), **options)
    fit(resumed, blobs(), **options)
    with pytest.raises(pb.CertificateError, match="fitted on these examples"):
        pb.certify(resumed.network(), earlier, held_out=True)
    assert pb.certify(resumed.network(), blobs(seed=2), held_out=True).n == 120
