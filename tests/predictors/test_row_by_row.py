"""A function of its batch-mates is refused, and a model that only rounds otherwise is not."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn.decomposition import PCA
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import pyro_pacbnn as pb
from tests.predictors.problems import certify, chance, points, quantities
from tests.support import Function, mlp

X, Y = points(5000)
X[::1000, 1] = np.nan
NOISE = np.random.default_rng(0)
CALLS = itertools.count()


def shifted(x, by):
    return special.expit(2.5 * x[:, 0] + by)


def filled(x, how):
    return shifted(x, how(pd.Series(x[:, 1])).fillna(0).to_numpy())


DEPENDENT = {
    "rank": lambda x: stats.rankdata(x[:, 0]) / (len(x) + 1),
    "mean": lambda x: shifted(x, -x[:, 0].mean()),
    "a little of the mean": lambda x: shifted(x, -0.02 * x[:, 0].mean()),
    "mean at a small scale": lambda x: 0.5 + 1e-9 * (x[:, 0] - x[:, 0].mean()),
    "maximum": lambda x: chance(x) / chance(x).max(),
    "median of labels": lambda x: x[:, 0] > np.median(x[:, 0]),
    "size": lambda x: shifted(x, 0.5 * (len(x) > 1000)),
    "a lone row": lambda x: shifted(x, 1.0 * (len(x) == 1)),
    "position": lambda x: shifted(x, 0.3 * (np.arange(len(x)) % 2)),
    "the row before": lambda x: shifted(x, 0.1 * np.roll(x[:, 2], 1)),
    "sorted": lambda x: np.sort(chance(x)),
    "five gaps filled by the mean": lambda x: filled(x, lambda c: c.fillna(c.mean())),
    "five gaps filled from above": lambda x: filled(x, pd.Series.ffill),
    "five outliers clipped": lambda x: shifted(x, x[:, 2].clip(max=np.quantile(x[:, 2], 0.999))),
    "dummies": lambda x: shifted(x, pd.get_dummies(x[:, 0] > 0).to_numpy() @ [0.0, 1.0]),
    "noise": lambda x: shifted(x, NOISE.normal(0, 0.05, len(x))),
    "rare noise": lambda x: shifted(x, 3.0 * (NOISE.random(len(x)) < 0.002)),
    "noise that is seeded in each call": lambda x: shifted(
        x, np.random.default_rng(0).random(len(x))
    ),
    "earlier calls": lambda x: shifted(x, 0.01 * next(CALLS)),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_probabilities_that_depend_on_other_rows_are_refused(name):
    with pytest.raises(pb.CertificateError, match="not one predictor"):
        certify(DEPENDENT[name], (X, Y))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-9, 0), (1e9, 0), (1, 1e5)])
def test_numbers_that_depend_on_other_rows_are_refused_at_any_scale(scale, offset):
    x, y = quantities(1000)
    with pytest.raises(pb.CertificateError, match="batch-mates"):
        certify(lambda x: offset + scale * (x[:, 0] - x[:, 0].mean()), (x, offset + scale * y))


def test_a_pipeline_that_scales_each_batch_is_refused():
    model = make_pipeline(FunctionTransformer(lambda x: x - x.mean(0)), LogisticRegression())
    with pytest.raises(pb.CertificateError, match="batch-mates"):
        certify(model.fit(*points(200, seed=5)), points(500))


def test_a_predict_that_flags_a_share_of_its_batch_is_refused():
    class TopTenth(LogisticRegression):
        def predict(self, x):
            scores = self.decision_function(x)
            return (scores > np.quantile(scores, 0.9)).astype(int)

    with pytest.raises(pb.CertificateError, match="batch-mates"):
        certify(TopTenth().fit(*points(200, seed=5)), points(500))


@pytest.mark.parametrize(
    "forward",
    [lambda x: x[:, :1] + (len(x) == 1), lambda x: 1e-9 * (x[:, :1] - x[:, :1].mean())],
)
def test_a_module_is_held_to_the_same(forward):
    with pytest.raises(pb.CertificateError, match="batch-mates"):
        certify(Function(forward), points(500))


def test_a_model_that_fails_on_a_lone_row_still_decides_one():
    def function(x):
        return special.softmax(np.column_stack([-x[:, 0], x[:, 0]]).squeeze(), axis=1)

    x, y = points(8193)  # The last batch is a lone row.
    certificate = certify(function, (x, y))
    assert certificate.empirical_risk == pytest.approx(((x[:, 0] > 0) != y).mean())
    assert certificate.decide(x[:1]).prediction.tolist() == [int(x[0, 0] > 0)]


def test_decide_uses_no_larger_batch_than_was_certified():
    certificate = certify(lambda x: shifted(x, 9.0 * (len(x) > 10_000)), points(500))
    x, _ = points(20_000)
    assert (certificate.decide(x).prediction == (x[:, 0] > 0)).all()


def wide(n, seed, form, task=points):
    x, y = task(n, seed=seed)
    more = np.random.default_rng(seed + 1).normal(size=(n, 26))
    return form(np.hstack([x, more])), y


def single(x):
    return x.astype(np.float32)


def cancelling(x):
    return single(x + 1e4)


HONEST = {
    "float32 MLP": (MLPClassifier(max_iter=20, random_state=0), single, points),
    "MLP on whole numbers": (MLPClassifier(max_iter=20), lambda x: single(30 * x).round(), points),
    "MLP for numbers": (MLPRegressor(max_iter=20, random_state=0), single, quantities),
    "forest": (RandomForestClassifier(20, n_jobs=2, random_state=0), single, points),
    "forest for numbers": (RandomForestRegressor(5, random_state=0), single, quantities),
    "forest after float32 PCA": (
        make_pipeline(PCA(8), RandomForestClassifier(50, random_state=0)),
        lambda x: single(x + 300),
        points,
    ),
    "kNN": (KNeighborsClassifier(), single, points),
    "kNN with ties": (KNeighborsClassifier(4), lambda x: (x > 0).astype(float), points),
    "kNN with scaled ties": (
        make_pipeline(StandardScaler(), KNeighborsClassifier()),
        lambda x: (x > 0).astype(int),
        points,
    ),
    "kNN on tenths": (KNeighborsClassifier(), lambda x: (x / 10).round(1), points),
    "saturated": (GaussianNB(), lambda x: single(np.tile(x[:, :1], 200)), points),
    "constant": (DummyClassifier(), single, points),
    "constant number": (DummyRegressor(), single, quantities),
    "large inputs that cancel": (LinearRegression(), cancelling, quantities),
    "large inputs of classes": (LogisticRegression(), cancelling, points),
}


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_estimator_is_not_refused(name):
    estimator, form, task = HONEST[name]
    with warnings.catch_warnings(action="ignore"):  # Short training is enough here.
        model = estimator.fit(*wide(400, 5, form, task))
    x, y = wide(3000, 0, form, task)
    certificate = certify(
        model, (x, y), loss=pb.losses.Tolerance(1) if task is quantities else None
    )
    wrong = np.abs(model.predict(x) - y) > (1 if task is quantities else 0)
    assert certificate.empirical_risk == pytest.approx(wrong.mean(), abs=0.004)


@pytest.mark.parametrize("gain", [1, 1000])
def test_a_network_inside_a_function_is_not_refused(gain):
    net = mlp(30, 200, 2)
    x, y = wide(3000, 0, lambda x: torch.tensor(x).float())
    certificate = certify(lambda x: (gain * net(x)).softmax(1), (x, y))
    assert certificate.empirical_risk == pytest.approx((net(x).argmax(1).numpy() != y).mean())


def test_a_function_that_joins_on_the_index_is_not_refused():
    x, y = points(300)

    def function(table):
        return chance(table[[0]].join(table[[1]]))

    certificate = certify(function, (pd.DataFrame(x), y))
    assert certificate.empirical_risk == pytest.approx(((x[:, 0] > 0) != y).mean())
