"""`pacbnn run` and `pacbnn certify` on files of subjects, copies and time series."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyro_pacbnn as pb
from studies import related_problems as problems

pytestmark = pytest.mark.usefixtures("few_draws")

QUICK = "--target ill --net linear --epochs 2 --no-reports"


def write(problem, rows=400):
    x, y = problem(np.random.default_rng(0), rows)
    table = x.round(4).assign(ill=np.where(y, "yes", "no"))
    table.to_csv("rows.csv", index=False)
    return table


def stored(folder="runs/rows"):
    return pb.Certificate.from_dict(json.loads(Path(folder, "certificate.json").read_text()))


def test_subjects_are_refused_until_they_are_named_or_vouched_for(pacbnn):
    write(problems.shuffled(problems.subjects(0.1, has_id=True)))
    message = pacbnn.error(f"run rows.csv {QUICK} --drop mrn")
    assert "add --group mrn." in message and "--independent" in message and "0.0%" in message
    assert not Path("runs").exists()
    pacbnn(f"run rows.csv {QUICK} --group mrn")
    assert stored().by_subject and not stored().independent
    pacbnn(f"run rows.csv {QUICK} --independent --overwrite")
    assert "the caller's word that the rows are independent" in pacbnn("verify runs/rows").stdout
    assert pb.load_run("runs/rows").independent


def test_copies_are_dropped_apart_from_their_row_numbers(pacbnn):
    write(problems.shuffled(problems.repeated(1.0))).to_csv("rows.csv", index_label="row")
    assert "--distinct" in pacbnn.error(f"run rows.csv {QUICK}")
    output = pacbnn(f"run rows.csv {QUICK} --distinct --fraction 0.5").stdout
    assert "dropped 200 of 400" in output and stored().n == 100
    assert "among distinct rows" in pacbnn("verify runs/rows").stdout


def test_a_series_is_refused_and_then_measured_by_period(pacbnn):
    write(problems.series(0.9975, has_dates=True), 1500)
    assert "add --time time." in pacbnn.error(f"run rows.csv {QUICK}")
    message = pacbnn.error(f"run rows.csv {QUICK} --time time")
    assert "measured on each later period" in message and message.count(" from 2020-") == 5
    assert not Path("runs").exists()


def test_a_run_in_time_order_is_verified_and_predicts_without_the_time(pacbnn):
    table = write(problems.dated, 600).drop(columns="row")
    table.to_csv("rows.csv", index=False)
    pacbnn(f"run rows.csv {QUICK} --time day")
    assert stored().time == "day" and len(stored().periods) == 5
    assert "the risk of each period matches" in pacbnn("verify runs/rows").stdout
    model = pb.load_run("runs/rows")
    assert model.time == "day" and len(model.predict(table.drop(columns="day"))) == 600
    assert "finished" in pacbnn(f"run rows.csv {QUICK} --time day --resume").stdout


def test_another_systems_scores_are_checked_too(pacbnn):
    rng = np.random.default_rng(0)
    patient = rng.permutation(600) // 10
    ill = rng.integers(2, size=60)
    score = (0.2 * ill + 0.7 * rng.random(60))[patient] + 0.1 * rng.random(600)
    table = pd.DataFrame({"who": [f"P{p}" for p in patient], "score": score, "ill": ill[patient]})
    table.to_csv("rows.csv", index=False)
    command = "certify rows.csv --target ill --scores score --positive 1 --out out --overwrite"
    assert "add --group who." in pacbnn.error(command)

    pd.concat([table.drop_duplicates("who")] * 2).to_csv("rows.csv", index=False)
    pacbnn(f"{command} --distinct")
    assert stored("out").n == 60 and "distinct rows" in pacbnn("verify out").stdout

    table.drop(columns="who").to_csv("rows.csv", index=False)
    pacbnn(f"{command} --time row-order --independent")
    assert stored("out").n == 480 and "from row 121 to row 600" in pacbnn("verify out").stdout
    assert "The error of each period" in Path("out/report.html").read_text()


def test_a_run_from_before_the_check_resumes_with_a_caution(pacbnn):
    write(problems.shuffled(problems.subjects(0.1, has_id=True)))
    pacbnn(f"run rows.csv {QUICK} --independent --out new")
    plan = json.loads(Path("new/run.json").read_text()) | {"format": 5}
    del plan["settings"]["independent"]
    Path("old/checkpoints").mkdir(parents=True)
    Path("old/checkpoints/run.json").write_text(json.dumps(plan))
    pacbnn(f"run rows.csv {QUICK} --out old --resume")
    assert any("--group mrn" in caution for caution in stored("old").cautions)
