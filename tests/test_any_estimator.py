"""`CertifiedClassifier`, `CertifiedRegressor` and `preprocess=`: nothing sees the counted rows."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from tests.support import exact_upper, weights_are_no_repeats

QUICK = {"net": "linear", "epochs": 40}


def clinic(n, seed=0):
    rng = np.random.default_rng(seed)
    is_ill = rng.random(n) < 0.25
    columns = {"marker": rng.normal(size=n) + 2 * is_ill, "age": rng.integers(20, 90, n)}
    frame = pd.DataFrame(columns).assign(site=rng.choice(["north", "south"], n))
    frame = frame.set_axis(rng.permutation(n))
    return frame, pd.Series(np.where(is_ill, "ill", "well"), frame.index)


def one_hot():
    return make_column_transformer((OneHotEncoder(), ["site"]), remainder=StandardScaler())


def counted_rows(n, fraction=0.5):
    return pb.split_indices(n, fraction, 0)[1].numpy()


@parametrize_with_checks(
    [pb.CertifiedClassifier(LogisticRegression()), pb.CertifiedRegressor(Ridge())],
    expected_failed_checks=weights_are_no_repeats,
)
@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_a_pipeline_gets_every_claim_about_its_own_decisions():
    X, y = clinic(3000)
    pipeline = make_pipeline(one_hot(), HistGradientBoostingClassifier(max_iter=20))
    asked = [claims.Recall("ill", at_least=0.9), "precision:ill", "group-error:site"]
    asked += [claims.AnsweredError(at_most=0.1), claims.Coverage(0.95)]
    model = pb.CertifiedClassifier(pipeline, asked, fraction=0.5).fit(X, y)
    rows = model.decide(X).join(X).assign(y=y).iloc[counted_rows(3000)]
    wrong = rows.prediction != rows.y
    recounted = {
        "recall:ill": wrong[rows.y == "ill"],
        "precision:ill": wrong[rows.prediction == "ill"],
        "error:site=north": wrong[rows.site == "north"],
        "error:site=south": wrong[rows.site == "south"],
        "answered-error": wrong[rows.answered],
        "answered-share": ~rows.answered,
        "coverage": np.array([row.y not in row.set for row in rows.itertuples()]),
    }
    certificate = model.certificate_
    found = {claim.name: (claim.count, claim.n) for claim in certificate.claims}
    assert found == {name: (failed.sum(), len(failed)) for name, failed in recounted.items()}
    level = 0.05 / 8 / certificate.grid
    assert certificate.bound == pytest.approx(exact_upper(wrong.sum(), 1500, level))
    assert certificate.claims[0].met and not hasattr(pipeline, "classes_")
    assert (model.predict(X) == certificate.decide(X[X.columns[::-1]]).prediction).all()
    assert np.allclose(model.predict_proba(X), model.estimator_.predict_proba(X))
    asked[1:3] = claims.Precision("ill"), claims.GroupError("site")
    assert "match the data" in pb.verify(certificate, model.estimator_, (X, y), claims=asked)[-1]
    assert pickle.loads(pickle.dumps(model)).decide(X).equals(model.decide(X))


@pytest.mark.parametrize(
    "model",
    [
        pb.CertifiedClassifier(make_pipeline(SelectKBest(k=50), LogisticRegression())),
        pb.CertifiedClassifier(
            GridSearchCV(
                make_pipeline(SelectKBest(), LogisticRegression()), {"selectkbest__k": [20, 50]}
            )
        ),
        pb.BNNClassifier(preprocess=SelectKBest(k=50), **QUICK),
    ],
    ids=["pipeline", "search", "preprocess"],
)
def test_a_selector_on_pure_noise_proves_nothing(model):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 3000)).astype("f"), rng.integers(2, size=200)
    fitted = clone(model).fit(X, y)
    assert fitted.certificate_.bound > 0.5
    rows = counted_rows(200, fitted.certificate_.proof.first_part / 200)
    assert fitted.certificate_.empirical_risk == (fitted.predict(X) != y)[rows].mean()

    y[rows] = 1 - y[rows]  # The model is the same, whatever the counted rows hold.
    assert np.array_equal(clone(model).fit(X, y).predict_proba(X), fitted.predict_proba(X))


@pytest.mark.parametrize(
    "model",
    [
        pb.CertifiedClassifier(make_pipeline(one_hot(), LogisticRegression()), group="mrn"),
        pb.BNNClassifier(preprocess=one_hot(), group="mrn", **QUICK),
        pb.BNNClassifier(group="mrn", **QUICK),
    ],
    ids=["estimator", "preprocess", "network"],
)
def test_a_clone_keeps_its_subjects_whose_id_is_no_input(model):
    X, y = clinic(400)
    with_ids = X.assign(mrn=np.arange(400) // 4)
    fitted = clone(model).set_params(fraction=0.5).fit(with_ids, y)
    assert fitted.certificate_.by_subject and fitted.certificate_.n == 50
    assert fitted.decide(X).equals(fitted.decide(with_ids))
    with pytest.raises(pb.DataError, match="mrn"):
        clone(model).fit(X, y)


@pytest.mark.parametrize(
    "make",
    [
        lambda asked: pb.CertifiedClassifier(LogisticRegression(), asked, fraction=0.5),
        lambda asked: pb.BNNClassifier(asked, fraction=0.5, **QUICK),
    ],
    ids=["estimator", "network"],
)
def test_ones_own_claim_sees_the_labels_of_y_and_the_columns_of_x(make):
    class SevenForTen(claims.Claim):
        def among(self, rows):
            return (rows.y == 10) & (rows.columns["age"] > 50).to_numpy()

        def failed(self, rows):
            return rows.prediction == 7

    X, y = clinic(600)
    X, y = X.drop(columns="site"), y.map({"ill": 10, "well": 7})
    model = make([SevenForTen()]).fit(X, y)
    rows = X.assign(y=y, prediction=model.predict(X)).iloc[counted_rows(600)]
    missed = rows.query("y == 10 and age > 50").prediction == 7
    (claim,) = model.certificate_.claims
    assert (claim.count, claim.n) == (missed.sum(), len(missed)) and claim.count > 0


def test_a_regressor_gets_certified_intervals_in_the_targets_units():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(22_000, 2))
    y = 1e-4 * (X[:, 0] + 0.3 * rng.normal(size=22_000))
    boosting = HistGradientBoostingRegressor(max_iter=30)
    model = pb.CertifiedRegressor(boosting, [claims.Coverage(0.9)], tolerance=5e-5)
    table = model.fit(X[:2000], y[:2000]).decide(X[2000:])
    assert 0.9 < ((table.low <= y[2000:]) & (y[2000:] <= table.high)).mean() < 0.95
    assert (np.abs(model.predict(X[2000:]) - y[2000:]) > 5e-5).mean() < model.certificate_.bound


def test_texts_go_through_the_users_own_vectoriser():
    rng = np.random.default_rng(0)
    y = rng.random(200) < 0.5
    texts = [f"a {'fine' if liked else 'dull'} film {row}" for row, liked in enumerate(y)]
    for model in (
        pb.CertifiedClassifier(make_pipeline(CountVectorizer(), LogisticRegression())),
        pb.BNNClassifier(preprocess=CountVectorizer(min_df=5), net="linear", epochs=300),
    ):
        assert model.fit(texts, y).predict(["so fine", "so dull"]).tolist() == [True, False]


def test_a_step_that_reads_its_whole_batch_is_refused():
    X, y = clinic(200)
    X, centring = X.drop(columns="site"), FunctionTransformer(lambda x: x - x.mean(axis=0))
    for model in (
        pb.CertifiedClassifier(make_pipeline(centring, LogisticRegression())),
        pb.BNNClassifier(preprocess=centring, **QUICK),
    ):
        with pytest.raises(pb.CertificateError, match="batch"):
            model.fit(X, y)
        assert not hasattr(model, "certificate_")


def test_the_wrong_kind_of_model_is_named():
    X, y = clinic(50)
    with pytest.raises(ValueError, match="needs a classifier"):
        pb.CertifiedClassifier(Ridge()).fit(X, y)
    with pytest.raises(pb.DataError, match="use CertifiedClassifier"):
        pb.BNNClassifier(net=LogisticRegression()).fit(X, y)


def test_a_part_that_stays_fitted_in_a_clone_is_refused():
    X, y = clinic(200)
    X = X.drop(columns="site")
    frozen = FrozenEstimator(LogisticRegression().fit(X, y))
    selector = SelectKBest(k=1).fit(X, y)
    search = GridSearchCV(make_pipeline(LogisticRegression()), {"logisticregression": [frozen]})
    through_a_method = make_pipeline(FunctionTransformer(selector.transform), LogisticRegression())
    for model in (
        pb.CertifiedClassifier(frozen),
        pb.CertifiedClassifier(CalibratedClassifierCV(frozen)),
        pb.CertifiedClassifier(search),
        pb.CertifiedClassifier(through_a_method),
        pb.BNNClassifier(preprocess=make_pipeline(FrozenEstimator(selector)), **QUICK),
    ):
        with pytest.raises(pb.CertificateError, match="keeps what it has learned"):
            model.fit(X, y)


@pytest.mark.parametrize(
    "model",
    [pb.CertifiedClassifier(LogisticRegression()), pb.BNNClassifier(preprocess=StandardScaler())],
)
def test_the_target_among_the_inputs_is_refused(model):
    X, y = clinic(100)
    table = X.drop(columns="site").assign(ill=(y == "ill").astype(int))
    with pytest.raises(pb.DataError, match="X holds the target 'ill'"):
        model.fit(table, table["ill"])


@pytest.mark.filterwarnings("ignore:The loss was still falling")
@pytest.mark.parametrize(
    ("model", "part"),
    [
        (pb.CertifiedClassifier(LogisticRegression()), "estimator_"),
        (pb.BNNClassifier(preprocess=StandardScaler(), **QUICK), "preprocess_"),
    ],
)
def test_fitting_a_part_again_leaves_the_certified_function_alone(model, part):
    X, y = clinic(200)
    X = X.drop(columns="site")
    certified = model.fit(X, y).decide(X)
    assert "the bound follows from its parts" in pb.verify(model.certificate_, model)
    getattr(model, part).fit(X + 50, y.to_numpy()[::-1])
    assert model.decide(X).equals(certified)


def test_verify_takes_the_data_as_fit_took_it():
    X, y = clinic(200)
    X = X.drop(columns="site").assign(patient=np.arange(200) // 2)
    model = pb.CertifiedClassifier(LogisticRegression(), group="patient").fit(X, y)
    for groups in (None, "patient", X["patient"]):
        checks = pb.verify(model.certificate_, model, (X, y), groups=groups)
        assert "the empirical risk matches the data" in checks


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"delta": 0.2}, "argument of its own"), ({"task": "regression"}, "no setting 'task'")],
)
def test_an_option_that_would_override_an_argument_or_be_ignored_is_refused(options, cause):
    with pytest.raises(pb.DataError, match=cause):
        pb.BNNClassifier(options=options).fit(*clinic(50))
