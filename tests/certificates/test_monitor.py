"""The monitor: its evidence, what it counts, and what it remembers."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from pyro_pacbnn.stats.evidence import Evidence
from tests.support import scored, scorer


def patients(n, seed, signal=3.0):
    rng = np.random.default_rng(seed)
    is_ill = rng.random(n) < 0.3
    frame = pd.DataFrame({"marker": rng.normal(size=n) + signal * is_ill})
    frame["ward"] = rng.choice([1, 2], n)
    return frame, pd.Series(np.where(is_ill, "ill", "well"))


class Missed(claims.Claim):
    def among(self, rows):
        return (rows.y == "ill") & (rows.columns["ward"] == 2)


@pytest.fixture(scope="module")
def model():
    asked = [
        *(
            claims.Recall("ill", at_least=0.85),
            claims.F1("ill"),
            claims.Precision("ill", by="ward"),
        ),
        *(claims.Coverage(0.9), claims.AnsweredError(), Missed(), claims.AUC("ill")),
        claims.Gap(claims.GroupError("ward")),
    ]
    return pb.CertifiedClassifier(LogisticRegression(), asked).fit(*patients(4000, 0))


def of_a_network(**options):
    return pb.certify(scorer(), scored(), held_out=True, independent=True, **options)


def test_the_evidence_matches_its_reference_values():
    evidence = Evidence.against([0.1])
    found = []
    for failures, rows in zip([4, 9, 22, 1], [50, 50, 100, 20], strict=True):
        evidence = evidence.after([failures], [rows])
        found += evidence.log_value.tolist()
    expected = [-0.48924116426586894, -0.03961049286409224, 4.602327914664229, 3.32276255364295]
    assert found == pytest.approx(expected, rel=1e-12)


def test_false_alarms_stay_under_their_level_however_often_it_is_asked():
    rng = np.random.default_rng(0)
    evidence = Evidence.against(np.full(4000, 0.1))
    is_raised = np.zeros(4000, dtype=bool)
    for _ in range(200):
        evidence = evidence.after(rng.binomial(50, 0.1, 4000), 50)
        is_raised |= evidence.log_value >= np.log(20)
    assert 0.005 < is_raised.mean() < 0.05


def test_it_counts_what_decide_gives(model):
    x, y = patients(3000, 1)
    monitor = pb.Monitor(model).update(x, y)
    rows = model.decide(x)
    right, is_ill, says_ill = rows.prediction == y, y == "ill", rows.prediction == "ill"
    expected = {
        "error": 1 - right.mean(),
        "recall:ill": right[is_ill].mean(),
        "f1:ill": 2 * (is_ill & says_ill).sum() / (is_ill.sum() + says_ill.sum()),
        "precision:ill:ward=1": right[says_ill & (x.ward == 1)].mean(),
        "precision:ill:ward=2": right[says_ill & (x.ward == 2)].mean(),
        "coverage": np.mean([a in b for a, b in zip(y, rows["set"], strict=True)]),
        "answered-error": 1 - right[rows.answered].mean(),
        "answered-share": rows.answered.mean(),
        "Missed": 1 - right[is_ill & (x.ward == 2)].mean(),
    }
    assert monitor.table()["measured"].to_dict() == pytest.approx(expected)
    assert list(monitor.unwatched) == ["auc:ill", "gap:error:ward"]
    assert monitor.alarms == [] and "no proof" in str(monitor)
    assert "pass it again" in pb.Monitor(model.certificate_).unwatched["Missed"]


def test_an_alarm_names_the_claim_and_stays(model):
    monitor = pb.Monitor(model).update(*patients(2000, 1)).update(*patients(300, 2, signal=1))
    assert "recall:ill" in monitor.alarms and str(monitor).startswith("ALARM")
    monitor.update(*patients(20_000, 3))
    assert "recall:ill" in monitor.alarms
    assert monitor.table().loc["recall:ill", "alarm"] == 2
    assert monitor.table().loc["recall:ill", "log_evidence"] < 0
    assert len(pb.plots.evidence(monitor).lines) == 1 + len(monitor.watched)


def test_a_batch_that_is_sent_again_counts_once(model):
    x, y = patients(200, 1)
    monitor = pb.Monitor(model).update(x, y)
    shuffled = np.random.default_rng(0).permutation(200)
    for again in ((x, y), (x.iloc[shuffled, ::-1], y[shuffled]), (x, y.str.upper() + " ")):
        assert monitor.update(*again, batch="other").repeats == 1
    assert len(monitor.batches) == 1


def test_rows_that_repeat_a_part_of_a_batch_are_refused(model):
    x, y = patients(400, 1)
    monitor = pb.Monitor(model).update(x[:200], y[:200])
    for again in ((x, y), (x[:200], y[:200].mask(y.index[:200] == 7))):
        with pytest.raises(pb.DataError, match="only the rows that are new"):
            monitor.update(*again)
    assert monitor.update(x[200:], y[200:]).table()["n"]["error"] == 400


def test_equal_rows_and_small_equal_batches_all_count():
    monitor = pb.Monitor(of_a_network())
    x, y = torch.ones(30, 1), torch.ones(30).long()
    monitor.update(x, y, batch="monday").update(x, y, batch="tuesday").update(x, y, batch="monday")
    assert monitor.table()["n"]["error"] == 60
    with pytest.raises(pb.DataError, match="a name of its own"):
        monitor.update(x, y)


def test_without_labels_it_measures_and_tests_nothing():
    x = torch.cat([scored(900, seed=1)[0], torch.full((100, 1), 99.0)])
    certificate = of_a_network(claims=[claims.AnsweredError()])
    monitor = pb.Monitor(certificate).update(x)
    decided = certificate.decide(x)
    assert monitor.latest.unfamiliar == (decided.novelty > 1).sum() >= 100
    assert monitor.latest.declined == (~decided.answered).sum()
    assert not monitor.table()["n"].any() and "tests no claim" in str(monitor)


def test_one_row_of_each_new_subject_counts():
    certificate = of_a_network(groups=np.arange(2000))
    monitor = pb.Monitor(certificate, known_subjects=range(2000))
    ids = np.repeat(np.arange(1990, 2400), 2)
    x = torch.tensor([[1.0], [-1.0]]).repeat(410, 1) + torch.rand(820, 1) / 2
    monitor.update(x, torch.ones(820).long(), groups=ids)
    assert monitor.latest.counted == 400 and 160 < monitor.latest.failures[0] < 240
    monitor.update(*scored(3, seed=2), groups=["002399", "2400", "2400.0"])
    assert monitor.latest.counted == 1
    with pytest.raises(pb.DataError, match="about subjects"):
        monitor.update(*scored(3))


def test_a_series_is_spaced_across_batches():
    rng = np.random.default_rng(0)
    noise = np.repeat(rng.normal(size=3000), 4)
    x = pd.DataFrame({"a": rng.normal(size=12_000), "day": np.arange(12_000)})
    y = x["a"] + noise
    model = pb.CertifiedRegressor(LinearRegression(), time="day").fit(x[:8000], y[:8000])
    spacing = model.certificate_.spacing
    monitor = pb.Monitor(model)
    for rows in np.array_split(np.arange(8000, 12_000), 7):
        monitor.update(x.iloc[rows[::-1]], y.iloc[rows[::-1]])
    wrong = (y - model.predict(x)).abs() > model.certificate_.rule.tolerance
    assert spacing > 2
    assert monitor.table()["measured"]["error"] == pytest.approx(wrong[8000::spacing].mean())


def test_its_state_outlives_it_and_is_shared(model, tmp_path):
    first, second = (pb.Monitor(model, 0.01, path=tmp_path) for _ in range(2))
    first.update(*patients(300, 1))
    second.update(*patients(300, 2, signal=0))
    whole = pb.Monitor(model, 0.01).update(*patients(300, 1)).update(*patients(300, 2, signal=0))
    later = pb.Monitor(model, path=tmp_path)
    pd.testing.assert_frame_equal(later.history, whole.history)
    assert later.alarms and later.false_alarm == 0.01
    assert first.update(*patients(300, 2, signal=0)).repeats == 2


def test_a_failed_write_loses_no_batch(model, tmp_path, monkeypatch):
    monitor = pb.Monitor(model, path=tmp_path).update(*patients(100, 1))
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr("os.fsync", lambda _: 1 / 0)
        monitor.update(*patients(100, 2))
    assert len(monitor.batches) == len(pb.Monitor(model, path=tmp_path).batches) == 1
    assert monitor.update(*patients(100, 2)).repeats is None


def test_a_state_is_refused_for_anything_else(model, tmp_path):
    pb.Monitor(model, path=tmp_path).update(*patients(100, 1))
    others = {"another certificate": (of_a_network(),), "other claims": (model.certificate_,)}
    for cause, arguments in (others | {"cannot change": (model, 0.2)}).items():
        with pytest.raises(pb.StorageError, match=cause):
            pb.Monitor(*arguments, path=tmp_path)
    file = tmp_path / "monitor.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"batches": []}))
    with pytest.raises(pb.StorageError, match="edited"):
        pb.Monitor(model, path=tmp_path)


def test_bad_rows_are_named_and_count_for_nothing(model):
    x, y = patients(100, 1)
    monitor = pb.Monitor(model)
    bad = {"None of the labels": (x, y == "ill"), "shape": (x, y[:5].to_numpy())}
    bad |= {"another index": (x, y[::-1]), "no rows": (x[:0], y[:0])}
    for cause, batch in (bad | {"no column 'ward'": (x[["marker"]], y)}).items():
        with pytest.raises(pb.DataError, match=cause):
            monitor.update(*batch)
    assert not monitor.batches
    monitor.update(x.assign(ward=x.ward + 1), y.mask(y.index < 10, "dead").mask(y.index > 89))
    assert all(words in str(monitor) for words in ("only 90", "10 of them are of a class", "group"))


def test_a_certificate_of_fresh_weights_cannot_be_watched():
    certificate = pb.certify(pb.BNN(torch.nn.Linear(1, 2)), scored(100), passes=1)
    with pytest.raises(pb.CertificateError, match="one fixed function"):
        pb.Monitor(certificate)


def test_a_certificate_about_distinct_rows_cannot_be_watched():
    with pytest.raises(pb.CertificateError, match="cannot tell a copy"):
        pb.Monitor(of_a_network(distinct=True))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("learner", ["logistic", "network"])
def test_a_grouping_is_read_from_a_column_only_if_it_is_that_column(learner):
    x, y = patients(600, 0)
    asked = [claims.GroupError(x["marker"] > 1), claims.Recall("ill", by=x["ward"], name="site")]
    model = pb.CertifiedClassifier(LogisticRegression(), asked)
    if learner == "network":
        model = pb.BNNClassifier(asked, net="linear", epochs=20, options={"lr": 0.1})
    monitor = pb.Monitor(model.fit(x, y))
    x, y = patients(300, 1)
    with pytest.raises(pb.DataError, match="'marker' were given row by row"):
        monitor.update(x, y)
    counts = monitor.update(x, y, by={"marker": x["marker"] > 1}).table()["n"]
    assert counts["error:marker=True"] == (x["marker"] > 1).sum()
    assert counts["recall:ill:site=2"] == ((x["ward"] == 2) & (y == "ill")).sum()
    assert monitor.update(x.assign(id=1, y=y), y, by={"marker": x["marker"] > 1}).repeats == 1


def test_inputs_from_a_calendar_count_under_a_new_name():
    monitor = pb.Monitor(of_a_network())
    x = torch.linspace(-3, 3, 48)[:, None]
    first, second = (scored(48, seed=seed)[1] for seed in (1, 2))
    monitor.update(x, first, batch="week 1").update(x, second, batch="week 2")
    assert len(monitor.batches) == 2
    with pytest.raises(pb.DataError, match="begin with those of batch 1"):
        monitor.update(x.repeat(2, 1), torch.cat([first, second]), batch="both")


def test_a_blank_label_is_none(model):
    x, y = patients(100, 1)
    assert pb.Monitor(model).update(x, y.mask(y.index < 40, "")).latest.counted == 60


def test_memory_does_not_grow_with_the_rows():
    model = pb.CertifiedClassifier(LogisticRegression()).fit(*patients(500, 0))
    peaks = []
    for rows in (70_000, 280_000):
        x, y = patients(rows, 1)
        labels = y.to_numpy(str)
        tracemalloc.start()
        pb.Monitor(model).update(x, labels)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
