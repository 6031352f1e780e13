"""The command, the estimators and `pacbnn certify` read values alike, and certify what they do."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import pyro_pacbnn as pb
from pyro_pacbnn.errors import DataError

ROWS = 200
QUICK = {"net": "linear", "epochs": 30, "options": {"lr": 0.1}}
RUN = "--target y --net linear --epochs 30 --lr 0.1 --no-reports --out run"
UPDATED = "pac-bayes --predictor ensemble --prior-epochs 30 --lr 0.001 --test-fraction 0"

pytestmark = pytest.mark.filterwarnings("ignore:Left .* unanswered", "ignore:The loss was still")


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    is_ill = rng.random(ROWS) < 0.5
    columns = {"marker": rng.normal(size=ROWS) + 8 * is_ill, "age": rng.normal(size=ROWS)}
    return pd.DataFrame(columns).assign(y=is_ill)


def counted_rows():
    return pb.split_indices(ROWS, 0.5, 0)[1].numpy()


def answered_count(certificate):
    (claim,) = (claim for claim in certificate.claims if claim.name == "answered-error")
    return claim.n


@pytest.mark.parametrize("kind", ["network", "preprocess", "estimator"])
def test_the_count_and_the_saved_function_decline_the_same_gaps(kind, frame, tmp_path):
    X = frame[["marker", "age"]].copy()
    X.loc[counted_rows()[:30], "age"] = np.nan
    shared = {"claims": [pb.claims.AnsweredError()], "fraction": 0.5}
    if kind == "estimator":
        pipeline = make_pipeline(SimpleImputer(), LogisticRegression())
        model = pb.CertifiedClassifier(pipeline, **shared)
    else:
        step = SimpleImputer() if kind == "preprocess" else None
        model = pb.BNNClassifier(preprocess=step, **shared, **QUICK)
    model.fit(X, frame.y)
    with pytest.warns(UserWarning, match="Left 30 rows unanswered.*'age'"):
        answered = model.decide(X).answered
    assert not answered[X.age.isna()].any()
    assert 50 < answered_count(model.certificate_) == answered[counted_rows()].sum()
    pb.save(model.certificate_, tmp_path / "saved")
    opened = pb.load_certificate(tmp_path / "saved", None if kind == "network" else model)
    assert opened.decide(X).answered.equals(answered)


@pytest.mark.parametrize("method", ["holdout", UPDATED])
def test_a_run_counts_what_it_predicts(method, pacbnn, frame):
    frame.loc[counted_rows()[:30], "age"] = np.nan
    frame.assign(y=frame.y.map({True: "+", False: "-"})).to_csv("t.csv", index=False)
    pacbnn(f"run t.csv {RUN} --fraction 0.5 --claim answered-error --method {method}")
    pacbnn("verify run")
    written = pacbnn("predict run t.csv")
    assert "Left 30 rows unanswered" in written.stderr
    decided = pd.read_csv(io.StringIO(written.stdout))
    assert set(decided.prediction) == {"+", "-"}
    assert not decided.answered[frame.age.isna()].any()
    assert answered_count(pb.load_run("run").certificate_) == decided.answered[counted_rows()].sum()


def test_parquet_holds_a_class_that_csv_must_escape(pacbnn, done):
    assert ".parquet" in pacbnn("predict done fruit.csv --out out.csv").stderr
    pacbnn("predict done fruit.csv --out out.parquet")
    written = pd.read_parquet("out.parquet")
    assert set(written.prediction) == {"=apple", "melon"}
    np.testing.assert_allclose(written["p(melon)"], pd.read_csv("out.csv")["p(melon)"])


def test_dropped_rows_are_in_the_statement(pacbnn, frame):
    labels = np.where(frame.age > 0.5, "NA", np.where(frame.y, "EU", "AS"))
    frame.assign(y=labels, guess=np.where(frame.y, "EU", "AS")).to_csv("t.csv", index=False)
    share = f"{(labels == 'NA').mean():.1%} of the data"
    for command in (f"run t.csv {RUN}", "certify t.csv --target y --scores guess --out run"):
        assert "--not-missing NA" in pacbnn.error(f"{command} --overwrite")
        pacbnn(f"{command} --overwrite --missing NA")
        assert share in pb.load_certificate("run").statement


def test_the_estimators_ask_about_spellings_and_keep_groups_apart(frame):
    X = frame[["marker"]].assign(gene=np.resize(["AA", "Aa", "aa"], ROWS))
    with pytest.raises(DataError, match=r"exact_labels=True.*merge_labels=True"):
        pb.BNNClassifier(**QUICK).fit(X, frame.y)
    groups = np.resize(["3.1", "3.10", "NA", "Yes", "yes"], ROWS)
    claims = [pb.claims.GroupError(groups, name="version")]
    ours = pb.BNNClassifier(claims, **QUICK)
    for model in (ours, pb.CertifiedClassifier(LogisticRegression(), claims)):
        sentences = " ".join(map(str, model.fit(X[["marker"]], frame.y).certificate_.claims))
        assert all(f"version is {name!r}" in sentences for name in set(groups.tolist()))


def test_an_array_with_text_is_read_like_its_frame(frame):
    X = frame[["marker"]].assign(plan=np.resize(["basic", "pro", "007"], ROWS))
    encoding = make_column_transformer((OneHotEncoder(), ["plan"]), remainder="passthrough")
    foreign = pb.CertifiedClassifier(make_pipeline(encoding, LogisticRegression())).fit(X, frame.y)
    np.testing.assert_array_equal(foreign.predict_proba(X.to_numpy()), foreign.predict_proba(X))
    expected = pb.BNNClassifier(**QUICK).fit(X, frame.y).predict_proba(X)
    of_the_array = pb.BNNClassifier(**QUICK).fit(X.to_numpy(), frame.y)
    np.testing.assert_array_equal(of_the_array.predict_proba(X.to_numpy()), expected)


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_the_regressors_read_durations_in_seconds(unit, frame):
    seconds = (1000 + 100 * frame.age).round()
    y = pd.to_timedelta(seconds, "s").astype(f"timedelta64[{unit}]")
    X = frame[["age"]]
    for model in (pb.CertifiedRegressor(LinearRegression()), pb.BNNRegressor(**QUICK)):
        assert np.median(np.abs(model.fit(X, y).predict(X) - seconds)) < 30
        assert "is read in seconds" in model.certificate_.statement and model.score(X, y) > 0.8


def test_the_estimators_refuse_a_row_of_totals(frame):
    table = frame.assign(y=frame.marker + 5)
    table.loc["Gesamt"] = table.sum()
    for model in (pb.CertifiedRegressor(LinearRegression()), pb.BNNRegressor()):
        with pytest.raises(DataError, match=f"Row {ROWS} .* holds the sums"):
            model.fit(table[["marker", "age"]], table.y)


def test_certify_matches_true_with_one_and_asks_about_spellings(pacbnn, frame):
    guess = frame.y ^ (np.arange(ROWS) < 10)
    frame.assign(guess=guess.astype(int), p=0.1 + 0.8 * guess).to_csv("t.csv", index=False)
    for scores in ("guess --claim recall:1", "p --positive 1"):
        pacbnn(f"certify t.csv --target y --scores {scores} --out run --overwrite")
        pacbnn("verify run")
        assert pb.load_certificate("run").empirical_risk == pytest.approx(10 / ROWS)
    frame.assign(y=np.resize([*"aAbB"], ROWS), guess=np.resize([*"aabb"], ROWS)).to_csv("t.csv")
    command = "certify t.csv --target y --scores guess --out run --overwrite"
    assert "--merge-labels" in pacbnn.error(command)
    for option, risk in {"--exact-labels": 0.5, "--merge-labels": 0}.items():
        pacbnn(f"{command} {option}")
        assert pb.load_certificate("run").empirical_risk == risk


def test_certify_compares_durations_in_one_unit(pacbnn, frame):
    seconds = np.random.default_rng(0).integers(1000, 9000, ROWS)
    guess = seconds + 100 * (np.arange(ROWS) % 10 == 0)
    columns = {"y": seconds.astype("m8[s]").astype("m8[ns]"), "guess": guess.astype("m8[s]")}
    frame.assign(**columns, bare=guess).to_parquet("t.parquet")
    command = "certify t.parquet --target y --tolerance 60 --out run --scores"
    assert "no unit in common" in pacbnn.error(f"{command} bare")
    pacbnn(f"{command} guess")
    pacbnn("verify run")
    certificate = pb.load_certificate("run")
    assert certificate.empirical_risk == pytest.approx(0.1) and "seconds" in certificate.statement
    assert certificate.decide(pd.read_parquet("t.parquet")).prediction.tolist() == guess.tolist()


def test_the_summary_and_the_report_count_new_gaps_as_unanswered(pacbnn, frame):
    frame.loc[counted_rows()[:30], "age"] = np.nan
    frame.to_csv("t.csv", index=False)
    pacbnn(f"run t.csv {RUN.replace('--no-reports', '')} --fraction 0.5")
    answered = pb.load_run("run").decide(frame).answered[counted_rows()]
    assert f"answers {answered.sum()} of" in Path("run/report.html").read_text()
    summary = pd.read_json("run/summary.json", typ="series")
    assert summary["test"]["answered"] == pytest.approx(answered.mean())
