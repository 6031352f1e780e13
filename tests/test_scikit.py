import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import get_scorer
from sklearn.utils.estimator_checks import parametrize_with_checks
from typer.testing import CliRunner

import pyro_pacbnn as pb
from pyro_pacbnn.cli.app import app
from tests.support import weights_are_no_repeats

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUICK = {"net": "mlp:8", "epochs": 12}


@parametrize_with_checks(
    [pb.BNNClassifier(net="mlp:8"), pb.BNNRegressor(net="mlp:8")],
    expected_failed_checks=weights_are_no_repeats,
)
@pytest.mark.usefixtures("few_draws")
def test_scikit_learns_checks(estimator, check):
    needs_a_good_fit = check.func.__name__.endswith(("_train", "_weight_classifiers"))
    check(clone(estimator).set_params(epochs=100 if needs_a_good_fit else 4))


def patients(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    dose, ward = rng.normal(50, 10, rows).round(2), rng.choice(["east", "west"], rows)
    frame = pd.DataFrame(
        {
            "dose": dose,
            "ward": ward,
            "floor": pd.Categorical(rng.choice([1, 5, 12], rows)),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 99, rows), "D"),
            "age": pd.Series(rng.integers(20, 90, rows), dtype="Int64").mask(
                rng.random(rows) < 0.1
            ),
            "smokes": rng.random(rows) < 0.3,
        }
    )
    frame.index += 1000
    return frame, pd.Series(dose + 20 * (ward == "east") + rng.normal(0, 1, rows), frame.index)


@pytest.mark.parametrize("labels", [("NA", "na"), (7, -1), (True, False), (2.0, 1.0)])
def test_a_frame_as_it_comes_with_any_labels(labels):
    (x, score), (new, new_score) = patients(), patients(seed=1)
    y, new_y = (np.where(s > 65, *labels) for s in (score, new_score))
    claims = [pb.claims.Recall(labels[0], 0.9), pb.claims.GroupError("ward"), "coverage=0.9"]
    model = pb.BNNClassifier(claims, net="mlp:16", epochs=60).fit(x, y)
    predicted, table = model.predict(new), model.decide(new[new.columns[::-1]].assign(more=1))
    assert (
        predicted.dtype == y.dtype and (predicted != new_y).mean() < model.certificate_.bound < 0.3
    )
    assert table.index.equals(new.index) and (table["prediction"] == predicted).all()
    assert all(label in held for label, held in zip(predicted, table["set"], strict=True))
    assert model.predict_proba(new)[new_y == model.classes_[1], 1].mean() > 0.7
    names = [claim.name for claim in model.certificate_.claims]
    assert names == [f"recall:{labels[0]}", "error:ward=east", "error:ward=west", "coverage"]
    assert "Pipeline" in model.certificate_.assumptions[-1]


def test_a_regression_in_any_unit_survives_pickling():
    (x, y), (new, new_y) = patients(), patients(seed=1)
    model = pb.BNNRegressor([pb.claims.Coverage(0.9)], net="mlp:16", epochs=60).fit(x, 1e6 * y)
    table = pickle.loads(pickle.dumps(model)).decide(new)
    assert table.equals(model.decide(new)) and model.score(new, 1e6 * new_y) > 0.9
    assert (1e6 * new_y).between(table["low"], table["high"]).mean() > 0.85
    assert not hasattr(clone(model), "certificate_")


def test_it_gives_the_certificate_and_predictions_of_the_command(tmp_path):
    x, score = patients(200)
    x, y = x[["dose", "ward"]], (score > 65).astype(int)
    x.assign(y=y).to_csv(tmp_path / "t.csv", index=False)
    flags = "--target y --net mlp:8 --prior-epochs 12 --test-fraction 0 --no-reports"
    CliRunner().invoke(app, ["run", f"{tmp_path}/t.csv", "--out", f"{tmp_path}/r", *flags.split()])
    stored, fitted = pb.load_run(tmp_path / "r"), pb.BNNClassifier(**QUICK).fit(x, y)
    assert stored.certificate_.bound == fitted.certificate_.bound
    pd.testing.assert_frame_equal(stored.decide(x), fitted.decide(x))


def test_subjects_count_once_as_a_column_or_an_array():
    x, score = patients(200)
    who, y = np.arange(200) // 5, score > 65
    by_array = pb.BNNClassifier(**QUICK).fit(x, y, groups=who)
    by_name = pb.BNNClassifier(**QUICK).fit(x.assign(patient=who), y, groups="patient")
    assert by_array.certificate_.by_subject and by_array.certificate_.n < 40
    assert by_name.certificate_.bound == by_array.certificate_.bound
    assert by_name.decide(x).equals(by_array.decide(x))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x, y: (x, y.mask(y.index == 1003)), "first in row 3"),
        (lambda x, y: (x, y[::-1]), "another index"),
        (lambda x, y: (x.assign(ill=y), y.rename("ill")), "holds the target"),
        (lambda x, y: (x.assign(dose=x.dose.astype(str) + " mg"), y), "drop='dose' leaves it"),
    ],
)
def test_bad_data_is_refused_and_no_old_certificate_stays(change, cause):
    x, score = patients(60)
    model = pb.BNNClassifier(net="linear", epochs=1).fit(x, y := (score > 65).astype(float))
    with pytest.raises(pb.DataError, match=cause):
        model.fit(*change(x, y))
    assert not hasattr(model, "certificate_")


def test_a_claim_about_an_unknown_class_is_refused():
    x, score = patients(60)
    with pytest.raises(pb.CertificateError, match="the classes are 'ill', 'well'"):
        pb.BNNClassifier([pb.claims.Recall(1)]).fit(x, np.where(score > 65, "ill", "well"))


@pytest.mark.parametrize(
    "labels",
    [
        lambda score: (score > 65).astype("Int64"),
        lambda score: (score > 65).astype("boolean"),
        lambda score: pd.cut(score, [0, 65, 200]),
        lambda score: (score > 65).map({True: 1, False: "none"}),
    ],
)
def test_labels_come_back_as_they_were_given(labels):
    x, score = patients(60)
    model = pb.BNNClassifier(net="linear", epochs=1, missing=-999, categorical=x.columns[1:3])
    assert {*map(str, model.fit(x, labels(score)).predict(x))} <= {*map(str, labels(score))}


def test_what_may_be_misread_at_prediction_is_warned_of():
    x, score = patients(60)
    numbers = x[["dose", "smokes"]]
    model = pb.BNNRegressor(net="linear", epochs=1).fit(numbers, score)
    assert np.array_equal(model.predict(numbers.astype({"smokes": int})), model.predict(numbers))
    with pytest.warns(UserWarning, match="'smokes' has a category"):
        model.predict(numbers.assign(smokes="daily"))
    with pytest.warns(UserWarning, match="taken to be 'dose', 'smokes'"):
        model.predict(numbers.to_numpy(float))
    model.fit(numbers.rename(columns={"smokes": 0}), score)
    with pytest.raises(pb.DataError, match="lacks 1 column"):
        model.predict(numbers.set_axis(["other", 0], axis=1))


def test_a_grouping_cannot_take_the_place_of_the_subjects():
    x, score = patients(200)
    x = x.assign(patient=np.arange(200) // 2)
    model = pb.BNNClassifier([pb.claims.GroupError(x.patient % 2)], **QUICK)
    certificate = model.fit(x, score > 65, groups=x.patient).certificate_
    assert certificate.n == sum(claim.n for claim in certificate.claims) == 50


def test_a_loaded_run_orders_its_classes_as_scikit_learn_does(tmp_path):
    x, score = patients(200)
    x, y = score.to_frame("score"), np.where(score > 60, "Yes", "no")
    x.assign(y=y).to_csv(tmp_path / "t.csv", index=False)
    flags = "--target y --net linear --prior-epochs 30 --no-reports"
    CliRunner().invoke(app, ["run", f"{tmp_path}/t.csv", "--out", f"{tmp_path}/r", *flags.split()])
    assert get_scorer("roc_auc")(pb.load_run(tmp_path / "r"), x, y) > 0.99
