"""`sample_weight` and `class_weight` shape training, and no bound."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyro_pacbnn as pb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.normal(size=2000)})
Y = np.where(RNG.random(2000) < 0.2, "ill", "well")


def network(**arguments):
    return pb.BNNClassifier(net="linear", epochs=30, options={"lr": 0.05}, **arguments)


def committee(**arguments):
    return pb.BNNClassifier(epochs=6, **arguments)


def pipeline(**arguments):
    steps = make_pipeline(StandardScaler(), LogisticRegression())
    return pb.CertifiedClassifier(steps, **arguments)


def search(**arguments):
    steps = make_pipeline(StandardScaler(), LogisticRegression())
    grid = GridSearchCV(steps, {"logisticregression__C": [1, 10]}, cv=2)
    return pb.CertifiedClassifier(grid, **arguments)


@pytest.mark.parametrize("estimator", [network, pipeline, search])
@pytest.mark.parametrize(
    ("class_weight", "of_the_ill", "share"),
    [("balanced", None, 0.5), ({"ill": 12}, None, 0.75), (None, 12, 0.75), ({"ill": 2}, 2, 0.5)],
)
def test_the_probabilities_follow_the_weights(estimator, class_weight, of_the_ill, share):
    weights = of_the_ill and np.where(Y == "ill", of_the_ill, 1)
    model = estimator(class_weight=class_weight).fit(X, Y, sample_weight=weights)
    assert model.predict_proba(X)[:, 0].mean() == pytest.approx(share, abs=0.05)
    assert model.certificate_.empirical_risk == pytest.approx(1 - model.score(X, Y), abs=0.05)
    assert "each example counts the same" in str(model.certificate_)


def test_the_default_for_tables_follows_the_weights():
    model = committee(class_weight={"ill": 12}).fit(X, Y)
    assert model.predict_proba(X)[:, 0].mean() == pytest.approx(0.75, abs=0.06)


def test_rows_without_weight_teach_a_regression_nothing():
    is_spoilt = np.arange(len(X)) % 2 == 0
    y = X["a"] + 0.1 * RNG.normal(size=len(X)) + 3 * is_spoilt
    model = pb.BNNRegressor(net="linear", epochs=30, options={"lr": 0.05}, independent=True)
    model.fit(X, y, sample_weight=~is_spoilt)
    assert (model.predict(X) - X["a"]).abs().median() < 0.1


@pytest.mark.parametrize(
    ("model", "weights", "cause"),
    [
        (pipeline(class_weight={"sick": 2}), None, "names 'sick'"),
        (pipeline(class_weight="even"), None, "balanced"),
        (pipeline(), np.ones(5), "each of the 2,000 rows"),
        (pipeline(), -np.ones(2000), "negative"),
        (pipeline(), pd.Series(1.0, X.index[::-1]), "another index"),
        (pb.CertifiedClassifier(KNeighborsClassifier()), np.ones(2000), "takes no weights"),
    ],
)
def test_doubtful_weights_are_refused(model, weights, cause):
    with pytest.raises(ValueError, match=cause):
        model.fit(X, Y, sample_weight=weights)
