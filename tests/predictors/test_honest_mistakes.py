"""Slips with a foreign model give the right certificate, a caution, or a refusal with the cause."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from tests.predictors.problems import certify, chance, points

X, Y = DATA = points(400)
TRAIN = points(200, seed=5)


def both(x):
    return np.column_stack([1 - chance(x), chance(x)])


def test_a_later_fit_changes_no_certified_function_in_silence():
    model = LogisticRegression().fit(*TRAIN)
    copied = [certify(model, DATA), certify(model.predict_proba, DATA)]
    enclosed = certify(lambda x: model.predict_proba(x), DATA)
    before = model.predict(X).tolist()
    assert enclosed.decide(X).prediction.tolist() == before
    model.fit(TRAIN[0], 1 - TRAIN[1])
    for certificate in copied:
        assert certificate.decide(X).prediction.tolist() == before
    with pytest.raises(pb.CertificateError, match="no longer gives"):
        enclosed.decide(X)


def test_a_pickled_certificate_holds_none_of_the_rows():
    stored = pickle.dumps(certify(chance, DATA))
    assert not any(row.tobytes() in stored for row in X)
    assert pickle.loads(stored).decide(X).prediction.tolist() == (X[:, 0] > 0).tolist()


def test_a_moved_threshold_is_said_not_to_be_the_models_own():
    model = LogisticRegression().fit(*TRAIN)
    assert not certify(model, DATA, claims.Recall(1)).cautions
    moved = certify(model, DATA, claims.Recall(1, at_least=0.95))
    assert (model.predict(X)[Y == 1] == 1).mean() < moved.claims[0].bound
    assert "do not hold for the model's own" in str(moved)
    assert "do not hold for the model's own" in pb.verify(moved, model, DATA)[-1]


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(3),
        GradientBoostingClassifier(n_estimators=3),
        HistGradientBoostingClassifier(max_iter=3),
        KNeighborsClassifier(1),
        SVC(),
        make_pipeline(StandardScaler(), LogisticRegression()),
    ],
)
def test_the_training_rows_draw_a_caution(estimator):
    assert "fitted on 400 rows" in str(certify(clone(estimator).fit(X, Y), DATA))
    assert "fitted on" not in str(certify(clone(estimator).fit(*TRAIN), DATA))


def test_a_model_that_works_in_place_gets_each_row_once_and_leaves_the_users_alone():
    model = make_pipeline(StandardScaler(copy=False), LogisticRegression())
    model.fit(3 * TRAIN[0] + 5, TRAIN[1])
    x = 3 * X + 5
    decided = certify(model, (x, Y)).decide(x, details=True)
    assert (x == 3 * X + 5).all()
    assert decided["p(1)"].to_numpy() == pytest.approx(model.predict_proba(x)[:, 1])


def test_a_tie_is_broken_as_the_model_breaks_it():
    model = GradientBoostingClassifier(n_estimators=2).fit(np.zeros((10, 4)), np.arange(10) % 2)
    assert (model.predict_proba(X) == 0.5).all()
    assert certify(model, DATA).decide(X).prediction.tolist() == model.predict(X).tolist()
    wrong = pb.losses.Bounded(lambda p, y: p.argmax(1) != y, 0, 1)
    brier = pb.losses.Bounded(lambda p, y: (p[:, 1] - y) ** 2, 0, 1)
    assert certify(model, DATA, loss=wrong).empirical_risk == (model.predict(X) != Y).mean()
    assert certify(model, DATA, loss=brier).empirical_risk == pytest.approx(0.25, abs=1e-5)


def test_a_subclass_under_the_same_name_is_asked_for_its_predictions():
    wary = {"predict": lambda self, x: (self.predict_proba(x)[:, 1] > 0.1).astype(int)}
    model = type("RandomForestClassifier", (RandomForestClassifier,), wary)(20).fit(*TRAIN)
    assert certify(model, DATA).empirical_risk == pytest.approx((model.predict(X) != Y).mean())


def test_a_predict_that_gives_probabilities_is_no_regression():
    class Booster:
        def predict(self, x):
            return chance(x)

    certificate = certify(Booster(), DATA)
    assert certificate.loss == "zero-one"
    assert certificate.empirical_risk == pytest.approx(((X[:, 0] > 0) != Y).mean())


def test_rows_that_were_drawn_again_are_refused():
    rows = np.concatenate([np.arange(400), np.flatnonzero(Y)])
    with pytest.raises(pb.RelatedRowsError, match="exact copies"):
        certify(chance, (X[rows], Y[rows]))
    assert not certify(chance, (X[rows], Y[rows]), groups=rows).cautions


def test_labels_are_read_whatever_their_type():
    expected = ((X[:, 0] > 0) != Y).mean()
    assert certify(chance, (X, Y.astype(object))).empirical_risk == expected
    model = LogisticRegression().fit(TRAIN[0], TRAIN[1] + 1.0)
    assert certify(model.predict, (X, Y + 1)).empirical_risk == (model.predict(X) != Y + 1).mean()


FITTED = LogisticRegression().fit(*points(200, ("a", "b"), seed=5))


@pytest.mark.parametrize(
    ("model", "data", "options", "cause"),
    [
        (both, (X, Y + 1), {}, "label 2 is none of 0 to 1"),
        (chance, (X, 2 * Y - 1), {}, "a class or a quantity"),
        (lambda x: np.sign(x[:, 0]) + 2, points(400, (1, 2, 3)), {}, "a class or a quantity"),
        (lambda x: x[:, 0], DATA, {}, "must give probabilities"),
        (lambda x: x[:, :2], DATA, {}, "must give probabilities"),
        (chance, points(400, ("a", "b")), {}, "classes="),
        (FITTED, DATA, {}, "none of the targets"),
        (FITTED.predict_proba, points(400, ("a", "b")), {"classes": ["b", "a"]}, "order"),
        (lambda x: chance(X), DATA, {}, "batch-mates"),
        (lambda x: np.where(x[:, 0] > 2, np.nan, chance(x)), DATA, {}, "not a finite"),
        (chance, (pd.DataFrame(X)[::-1], pd.Series(Y)), {}, "another index"),
        (chance, (pd.DataFrame(X)[::-1], pd.DataFrame(Y)), {}, "another index"),
        (chance, DATA, {"groups": "patient"}, "each row's subject"),
        (RandomForestClassifier(2).fit(X, 0 * Y), DATA, {}, "only the class 0"),
        (LogisticRegression(), DATA, {}, "not fitted"),
        (KMeans(2).fit(X), DATA, {}, "neither a classifier"),
    ],
)
def test_what_cannot_be_read_safely_is_refused(model, data, options, cause):
    with pytest.raises(ValueError, match=cause):
        certify(model, data, **options)
