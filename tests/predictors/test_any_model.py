"""Models that were trained elsewhere, each against counts of `decide` and SciPy's exact tail."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse, special
from sklearn.compose import make_column_transformer
from sklearn.ensemble import (
    GradientBoostingClassifier,
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from tests.predictors.problems import (
    assert_counted_as_decided,
    certify,
    chance,
    counted_rows,
    every_claim,
    patients,
    points,
    quantities,
    reviews,
)
from tests.support import Function, exact_upper

TEN = tuple(range(1, 11))


def table_pipeline():
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["marker", "age"]),
        (OneHotEncoder(handle_unknown="ignore"), ["site"]),
    )
    return make_pipeline(columns, LogisticRegression())


def labelled(*labels):
    return lambda n, seed=0: points(n, labels, seed)


def sparse_points(n, seed=0):
    x, y = points(n, seed=seed)
    return sparse.coo_matrix(x * (np.abs(x) > 0.5)), y


# name: (the estimator, its data, the class that claims name)
ESTIMATORS = {
    "boosting": (HistGradientBoostingClassifier(max_iter=15), labelled(0, 1), 1),
    "labels from 1 to 10": (RandomForestClassifier(10, random_state=0), labelled(*TEN), 10),
    "booleans": (GradientBoostingClassifier(n_estimators=10), labelled(False, True), True),
    "table with text and gaps": (table_pipeline(), patients, "ill"),
    "texts": (make_pipeline(TfidfVectorizer(), LogisticRegression()), reviews, False),
    "sparse": (LogisticRegression(), sparse_points, 0),
    "no probabilities": (SVC(), labelled("a", "b", "c"), "b"),
    "margins of pairs": (SVC(decision_function_shape="ovo"), labelled(*"abcd"), "b"),
    "own threshold": (FixedThresholdClassifier(LogisticRegression(), threshold=0.1), points, 1),
    "search": (GridSearchCV(LogisticRegression(), {"C": [0.1, 1]}), labelled(-1.0, 1.0), -1.0),
    "ridge": (Ridge(), quantities, None),
    "boosted regression": (HistGradientBoostingRegressor(max_iter=30), quantities, None),
}


def assert_every_claim_holds_as_counted(model, data, label, **options):
    asked = every_claim(data, label)
    certificate = certify(model, data, *asked, **options)
    assert len(certificate.claims) == (5 if label is None else 7)
    assert_counted_as_decided(certificate, data, label)
    stored = pb.Certificate.from_dict(json.loads(json.dumps(certificate.to_dict())))
    assert stored == certificate and str(stored) == str(certificate)
    assert "is the certified one" in pb.verify(stored, model)[0]
    assert "the empirical risk matches the data" in pb.verify(stored, model, data, claims=asked)
    assert len(certificate.decide(data[0], details=True)) == len(data[1])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_is_certified_as_it_predicts_and_takes_every_claim(name):
    estimator, sample, label = ESTIMATORS[name]
    model = estimator.fit(*sample(300, seed=5))
    data = sample(600)
    certificate = certify(model, data)
    assert_counted_as_decided(certificate, data)
    assert certificate.decide(data[0]).prediction.tolist() == model.predict(data[0]).tolist()
    assert_every_claim_holds_as_counted(model, data, label)


def of_ten(x):
    return special.softmax(-((x[:, :1] + 1.25 - 2.5 * np.arange(10)) ** 2) / 2, axis=1)


def both(x):
    return np.column_stack([1 - chance(x), chance(x)])


def named_columns(x):
    return pd.DataFrame({"yes": chance(x), "no": 1 - chance(x)})


def in_words(x):
    return ["yes" if value > 0 else "no" for value in x[:, 0]]


# name: (the function, the labels of its data, `classes`)
FUNCTIONS = {
    "probabilities": (both, (0, 1), None),
    "probabilities of booleans": (both, (False, True), None),
    "one probability": (chance, (0, 1), None),
    "one column": (lambda x: chance(x)[:, None], ("no", "yes"), ["no", "yes"]),
    "a tensor": (lambda x: torch.tensor(both(x)).float().squeeze(), (0, 1), None),
    "named columns": (named_columns, ("no", "yes"), None),
    "named columns in another order": (named_columns, ("no", "yes"), ["no", "yes"]),
    "labels from 1 to 10": (of_ten, TEN, TEN),
    "gives texts": (in_words, ("no", "yes"), ["no", "yes"]),
    "gives booleans": (lambda x: x[:, 0] > 0, (0, 1), None),
    "gives labels as floats": (lambda x: of_ten(x).argmax(1) + 1.0, TEN, TEN),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_of_classes(name):
    function, labels, classes = FUNCTIONS[name]
    x, y = data = points(600, labels)
    nearest = np.abs(x[:, :1] + 1.25 - 2.5 * np.arange(len(labels))).argmin(1)
    expected = np.array(labels)[nearest]
    certificate = certify(function, data, classes=classes)
    assert certificate.bound == pytest.approx(exact_upper((expected != y).sum(), 600, 0.05))
    assert list(map(str, certificate.decide(x).prediction)) == list(map(str, expected))
    assert certificate.decide(x[:1]).prediction.tolist() == [expected[0]]
    assert bool(certificate.cautions) == name.startswith("gives")
    assert_every_claim_holds_as_counted(function, data, labels[-1], classes=classes)


def test_a_function_of_numbers():
    def function(x):
        return 3 * x[:, 0]

    x, y = data = quantities(600)
    certificate = certify(function, data, loss=pb.losses.Tolerance(1.5))
    misses = (np.abs(function(x) - y) > 1.5).sum()
    assert certificate.bound == pytest.approx(exact_upper(misses, 600, 0.05))
    assert_every_claim_holds_as_counted(function, data, None)


@pytest.mark.parametrize(("sample", "label"), [(points, 1), (quantities, None)])
def test_a_module_without_parameters(sample, label):
    x, y = sample(600)
    data = torch.tensor(x).float(), torch.tensor(y)
    module = Function(lambda x: 3 * x[:, :1])
    assert_every_claim_holds_as_counted(module, data, label)
    with pytest.raises(pb.CertificateError, match="model is not"):
        pb.verify(certify(module, data), Function(lambda x: 3 * x[:, 1:2]))


def test_a_class_that_the_model_lacks_counts_against_it():
    model = LogisticRegression().fit(*points(300, ("a", "b"), seed=5))
    x, y = data = points(600, ("a", "b", "c"))
    certificate = certify(model, data)
    assert certificate.empirical_risk == pytest.approx((model.predict(x) != y).mean())
    assert f"class of {(y == 'c').sum()} of the 600" in pb.verify(certificate, model)[-1]
    assert_every_claim_holds_as_counted(model, data, "b")
    with pytest.raises(pb.CertificateError, match="classes are 'a', 'b'"):
        certify(model, data, claims.Recall("c"))


def test_each_subject_counts_once():
    x, y = points(200)
    ids = np.repeat(np.arange(200), 1 + np.arange(200) % 4)
    data = x[ids], y[ids]
    certificate = certify(chance, data, claims.Recall(1), groups=ids)
    errors = ((x[:, 0] > 0) != y).sum()
    assert certificate.bound == pytest.approx(exact_upper(errors, 200, 0.025))
    assert sorted(ids[counted_rows(certificate, data, ids)]) == list(range(200))
    assert_counted_as_decided(certificate, data, 1, ids)
    assert pb.verify(certificate, chance, data, groups=ids)
    with pytest.raises(pb.CertificateError, match="data is not"):
        pb.verify(certificate, chance, data, groups=ids + 1)


def test_a_table_is_decided_by_the_names_of_its_columns_and_under_its_index():
    model = table_pipeline().fit(*patients(300, seed=5))
    table, y = patients(600)
    certificate = certify(
        model, (table.assign(ward=np.arange(600) % 2), y), claims.GroupError("ward")
    )
    assert [claim.name for claim in certificate.claims] == ["error:ward=0", "error:ward=1"]
    decided = certificate.decide(table[["site", "age", "marker"]])
    assert decided.prediction.to_dict() == dict(zip(table.index, model.predict(table), strict=True))


def test_the_smoothed_nll_is_that_of_the_models_probabilities():
    model = LogisticRegression().fit(*points(300, seed=5))
    x, y = points(600)
    certificate = certify(model, (x, y), loss=pb.losses.SmoothedNLL(0.01))
    of_the_label = model.predict_proba(x)[np.arange(600), y]
    assert certificate.empirical_risk == pytest.approx(-np.log(0.98 * of_the_label + 0.01).mean())
