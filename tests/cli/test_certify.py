"""`pacbnn certify`: another system's scores, and thresholds that it can apply."""

import io
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from scipy.stats import beta

import pyro_pacbnn as pb
from pyro_pacbnn.runs.folder import RunFolder

ROWS = 1500
CLAIMS = "--claim recall:ill=0.9 --claim answered-error=0.1 --claim coverage=0.9"
RISK = "certify scores.csv --target outcome --scores risk --positive ill --out o"


@pytest.fixture
def table(pacbnn):
    rng = np.random.default_rng(0)
    is_ill = rng.random(ROWS) < 0.3
    margin = 1.3 * rng.normal(size=ROWS) + 3.5 * is_ill - 2.2
    kind = rng.integers(3, size=ROWS)
    logits = rng.normal(size=(ROWS, 3)) + 2.5 * np.eye(3)[kind]
    price = rng.uniform(10, 90, ROWS).round(2)
    frame = pd.DataFrame(
        {
            "id": np.arange(ROWS),
            "ward": np.arange(ROWS) // 3,
            "site": rng.choice(["north", "south"], ROWS),
            "outcome": np.where(is_ill, "ill", "well"),
            "flag": is_ill.astype(int),
            "risk": expit(margin).round(2),
            "health": expit(-margin),
            "points": (600 + 50 * margin).round(),
            "said": np.where(margin > 0, "Ill", "well"),
            "kind": np.array(list("abc"))[kind],
            **{f"prob_{k}": softmax(logits, 1)[:, i] for i, k in enumerate("abc")},
            **{f"out{i}": logits[:, i] for i in range(3)},
            "price": price,
            "guess": price + rng.normal(0, 4, ROWS),
        }
    )
    frame.to_csv("scores.csv", index=False)
    return frame


def stored(name):
    return json.loads(Path("o", name).read_text())


def predicted(pacbnn, file):
    return pd.read_csv(io.StringIO(pacbnn(f"predict o {file}").stdout))


def upper(wrong):
    """The Clopper-Pearson bound at 95%."""
    return beta.ppf(0.95, wrong.sum() + 1, len(wrong) - wrong.sum())


@pytest.mark.parametrize(
    ("options", "is_wrong"),
    [
        ("outcome --scores risk --positive ill", lambda t: (t.risk >= 0.5) != t.flag),
        ("outcome --scores ill=risk --threshold 0.3", lambda t: (t.risk >= 0.3) != t.flag),
        ("flag --scores health --positive 0", lambda t: (t.health < 0.5) != t.flag),
        ("flag --scores 1=points --raw --threshold 610", lambda t: (t.points >= 610) != t.flag),
        ("outcome --scores said", lambda t: t.said.str.lower() != t.outcome),
        (
            "kind --scores prob_c --scores prob_a --scores prob_b",
            lambda t: t.filter(like="prob_").idxmax(axis=1).str[-1] != t.kind,
        ),
        ("price --scores guess --tolerance 6", lambda t: (t.guess - t.price).abs() > 6),
    ],
)
def test_the_bound_is_that_of_the_systems_own_mistakes(pacbnn, table, options, is_wrong):
    pacbnn(f"certify scores.csv --target {options} --out o")
    certificate = pb.load_certificate("o")
    assert certificate.n == ROWS
    assert certificate.bound == pytest.approx(upper(is_wrong(table)), rel=1e-6)
    assert certificate.held_out
    assert "The caller's word" in certificate.assumptions[-1]
    assert "empirical risk matches the data" in pacbnn("verify o").stdout


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("risk", "--positive ill --threshold 0.3"),
        ("risk", f"--positive ill {CLAIMS}"),
        ("health", f"--positive well --threshold 0.7 {CLAIMS}"),
        ("points", f"--positive ill --raw --threshold 600 {CLAIMS}"),
    ],
)
def test_a_system_that_applies_the_thresholds_decides_alike(pacbnn, table, column, options):
    printed = pacbnn(f"certify scores.csv --target outcome --scores {column} {options} --out o")
    rule = stored("thresholds.json")
    assert f"{column} >= {rule['predict_positive_from']!r}," in printed.stdout
    borders = np.array([value for value in rule.values() if isinstance(value, float)])
    beside = [np.nextafter(borders, -np.inf), borders, np.nextafter(borders, np.inf)]
    scores = np.concatenate([table[column], *beside, [0, 1]])
    new = pd.DataFrame({column: scores})
    new.to_csv("new.csv", index=False)

    is_positive = scores >= rule["predict_positive_from"]
    expected = np.where(is_positive, rule["positive"], rule["negative"])
    answered = (scores >= rule["answer_positive_from"]) | (scores <= rule["answer_negative_up_to"])
    certificate = pb.load_certificate("o")
    for decided in (certificate.decide(new), predicted(pacbnn, "new.csv")):
        assert decided["prediction"].tolist() == expected.tolist()
        assert decided["answered"].tolist() == answered.tolist()
    if not certificate.claims:
        assert rule["predict_positive_from"] == 0.3
        return
    sets = certificate.decide(scores)["set"]
    assert [rule["positive"] in held for held in sets] == list(scores >= rule["set_positive_from"])
    assert [rule["negative"] in held for held in sets] == list(scores <= rule["set_negative_up_to"])
    recall = certificate.claims[0]
    assert recall.met
    assert recall.count == (expected[:ROWS][table.flag == 1] != "ill").sum()


@pytest.mark.parametrize("raw", [False, True])
def test_the_offsets_of_several_classes_give_the_same_decisions(pacbnn, table, raw):
    columns = ["out0", "out1", "out2"] if raw else ["prob_a", "prob_b", "prob_c"]
    named = " ".join(f"--scores {k}={name}" for k, name in zip("abc", columns, strict=True))
    options = f"{'--raw' if raw else ''} --claim recall:b=0.95 --claim coverage=0.97"
    pacbnn(f"certify scores.csv --target kind {named} {options} --out o")
    rule = stored("thresholds.json")
    logits = table[columns].to_numpy() if raw else np.log(table[columns].to_numpy())
    moved = logits + rule["offsets"]
    is_held = softmax(logits, 1) >= rule["set_share_from"]
    is_held[np.arange(ROWS), moved.argmax(1)] = is_held[np.arange(ROWS), logits.argmax(1)] = True
    classes = np.array(rule["classes"])
    decided = pb.load_certificate("o").decide(table)
    assert any(rule["offsets"])
    assert decided["prediction"].tolist() == classes[moved.argmax(1)].tolist()
    assert decided["set"].tolist() == [tuple(classes[row]) for row in is_held]
    is_sure = softmax(moved, 1).max(1) >= rule["answer_moved_share_from"]
    assert decided["answered"].tolist() == is_sure.tolist()


def test_intervals_and_clipping_are_in_the_targets_units(pacbnn, table):
    options = "--range 10 90 --claim coverage=0.9"
    pacbnn(f"certify scores.csv --target price --scores guess {options} --out o")
    decided = predicted(pacbnn, "scores.csv")
    half_width = stored("thresholds.json")["half_width"]
    assert decided["prediction"].to_numpy() == pytest.approx(table.guess.clip(10, 90))
    assert decided["high"].to_numpy() == pytest.approx(table.guess + half_width, abs=1e-3)
    assert 1.64 * 4 < half_width < 1.64 * 4 * 1.15
    assert decided["id"].equals(table["id"])
    pacbnn("verify o")


@pytest.mark.parametrize(("claim", "is_moved"), [("recall:ill", False), ("recall:ill=0.95", True)])
def test_it_says_when_the_systems_own_decisions_are_not_the_certified(
    pacbnn, table, claim, is_moved
):
    for output in (pacbnn(f"{RISK} --claim {claim}"), pacbnn("verify o")):
        assert ("not for the decisions that it makes now" in output.stdout) == is_moved


def test_scores_in_per_cent_are_said_to_be_fractions(pacbnn, table):
    in_percent = (100 * table.risk).round().astype(int).astype(str) + "%"
    table.assign(risk=in_percent).to_csv("scores.csv", index=False, sep=";")
    assert "85% is 0.85" in pacbnn(RISK).stdout
    assert pb.load_certificate("o").bound == pytest.approx(upper((table.risk >= 0.5) != table.flag))


def test_a_row_is_decided_without_regard_to_the_counted_ones(pacbnn, table):
    table.assign(points=table.points * 3 - 1000).to_csv("other.csv", index=False)
    options = "--target outcome --scores ill=points --raw --threshold 600 --out o --overwrite"
    decided = []
    for file in ("scores.csv", "other.csv"):
        pacbnn(f"certify {file} {options}")
        decided.append(pb.load_certificate("o").decide(table, details=True))
    assert decided[0].equals(decided[1])


def test_subjects_and_groups(pacbnn, table):
    table.rename(columns={"ward": "patient"}).to_csv("scores.csv", index=False)
    assert "Caution" not in pacbnn(RISK).stdout  # Despite the name, its rows are independent.
    pacbnn(f"{RISK} --group patient --claim group-error:site --overwrite")
    certificate = pb.load_certificate("o")
    assert certificate.by_subject
    assert certificate.n + certificate.set_aside == 500
    assert len(certificate.claims) == 2
    assert not certificate.cautions
    pacbnn("verify o")


def test_gaps_are_never_dropped_in_silence(pacbnn, table):
    table.loc[:99, "risk"] = np.nan
    table.loc[200:209, "outcome"] = None
    table.to_csv("scores.csv", index=False)
    assert "no value in 100 rows (first: line 2)" in pacbnn.error(RISK)
    assert not Path("o").exists()
    pacbnn(f"{RISK} --fallback 0.9")
    certificate = pb.load_certificate("o")
    kept = table.dropna(subset="outcome")
    assert certificate.bound == pytest.approx(upper((kept.risk.fillna(0.9) >= 0.5) != kept.flag))
    assert "left out: 10 of 1,500" in certificate.cautions[0]
    assert set(certificate.decide(table[:100])["prediction"]) == {"ill"}
    assert len(predicted(pacbnn, "scores.csv")) == ROWS


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("outcome --scores risk", "--positive CLASS"),
        ("flag --scores risk", "--positive CLASS"),
        ("flag --scores points", "--positive CLASS"),
        ("outcome --scores risk --positive sick", "the classes are 'ill'"),
        ("outcome --scores points --positive ill", "no probability"),
        ("outcome --scores points --positive ill --raw", "need --threshold"),
        ("outcome --scores ill=risk --threshold 600", "between 0 and 1"),
        ("outcome --scores ill=risk --fallback 7", "must be a probability"),
        ("outcome --scores ill=risk --tolerance 1", "--tolerance does not apply"),
        ("outcome --scores ill=risk --delta 2", "--delta must"),
        ("outcome --scores ill=rsk", "Did you mean 'risk'"),
        ("outcome --scores outcome", "not the target"),
        ("outcome --scores site", "as the targets are written"),
        ("outcome --scores said --threshold 0.2", "--threshold does not apply"),
        ("kind --scores a=prob_a", "a column for each"),
        ("kind --scores prob_a --scores prob_b", "and not to 1"),
        ("kind --scores out0 --scores out1 --scores out2 --raw", "--scores a=out0"),
        ("price --scores guess --range 20 90", "outside --range 20 90"),
    ],
)
def test_what_is_unclear_is_refused(pacbnn, table, options, cause):
    assert cause in pacbnn.error(f"certify scores.csv --target {options} --out o")


def test_the_folder_among_the_other_commands(pacbnn, table):
    pacbnn("certify scores.csv --target flag --scores 1=risk --claim recall:1=0.9 --out o")
    assert "--overwrite" in pacbnn.error(RISK)
    if find_spec("onnxscript"):
        assert "another system's scores" in pacbnn.error("export o")
    assert "--threshold does not apply" in pacbnn.error("predict o scores.csv --threshold 0.9")
    assert "no column 'risk'" in pacbnn.error("predict o fruit.csv")
    with pytest.raises(ValueError, match="another system's scores"):
        pb.load_run("o")
    decided = pb.load_certificate("o").decide(table)
    assert decided["prediction"].dtype == table["flag"].dtype
    pb.save(pb.load_certificate("o"), "kept")
    assert pb.load_certificate("kept").decide(table).equals(decided)
    page = Path("o/report.html").read_text()
    assert repr(stored("thresholds.json")["predict_positive_from"]) in page
    assert "neural network" not in page

    pacbnn(f"run fruit.csv --target fruit {pacbnn.quick} --out o --overwrite")
    assert not Path("o/thresholds.json").exists()
    pb.load_run("o")
    pacbnn(f"{RISK} --overwrite")
    assert not Path("o/encoder.json").exists()
    pacbnn("verify o")


def test_verify_notices_other_data_and_other_thresholds(pacbnn, table):
    pacbnn(RISK)
    shutil.move("scores.csv", "moved.csv")
    assert "was not recomputed" in pacbnn("verify o").stdout
    assert "was not recomputed" not in pacbnn("verify o --data moved.csv").stdout
    table.assign(risk=table.risk.round(1)).to_csv("scores.csv", index=False)
    assert "is not the data" in pacbnn.error("verify o")
    changed = stored("thresholds.json") | {"predict_positive_from": 0.4}
    Path("o/thresholds.json").write_text(json.dumps(changed))
    assert "thresholds.json was altered" in pacbnn.error("verify o --no-data")
    RunFolder("o").seal()
    assert "is not the certified rule" in pacbnn.error("verify o --no-data")


@pytest.mark.parametrize(
    "command",
    [
        "certify points.csv --scores z --raw --threshold 8000 --positive ill",
        "run points.csv --net linear --epochs 60 --drop other --no-reports",
    ],
)
def test_another_column_does_not_overrule_the_certified_decimal_mark(pacbnn, command):
    points = np.random.default_rng(0).choice([7251, 7500, 8750, 9125], 200)
    written = [f"{number // 1000}.{number % 1000}" for number in points]
    state = np.where(points > 8000, "ill", "well")
    pd.DataFrame({"z": written, "other": 0.32, "state": state}).to_csv("points.csv", index=False)
    pacbnn(f"{command} --target state --decimal , --out o")
    assert "Pass --decimal" in pacbnn.error("predict o points.csv")
    assert (predicted(pacbnn, "points.csv --decimal ,").prediction == state).all()
    decided = pb.load_certificate("o").decide(pd.read_csv("points.csv", dtype=str))
    assert (decided.prediction == state).all()
