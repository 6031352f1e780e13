"""The default run: one fixed model, and what is claimed of it."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyro_pacbnn as pb
from pyro_pacbnn.training import tempering
from pyro_pacbnn.workflow.claims import parse_claims
from tests.support import exact_upper

QUICK = "--net mlp:8 --prior-epochs 12 --no-reports"


def read(path):
    return json.loads(Path(path).read_text())


def predicted(pacbnn, arguments):
    return pd.read_csv(io.StringIO(pacbnn(f"predict {arguments}").stdout))


@pytest.fixture
def clinic(pacbnn):
    rng = np.random.default_rng(0)
    is_ill = rng.random(1500) < 0.07
    frame = pd.DataFrame(
        {
            "marker": (rng.normal(size=1500) + 3 * is_ill).round(3),
            "age": rng.integers(20, 90, 1500),
            "site": rng.choice(["North", "north ", "South", ""], 1500),
            "state": np.where(is_ill, "<ill>", "well"),
        }
    )
    frame.to_csv("clinic.csv", index=False)
    return frame


def test_the_printed_predictions_are_the_ones_that_the_claims_count(pacbnn, clinic):
    asked = "--claim recall:<ILL>=0.8 --claim coverage=99% --claim group-error:site"
    run = f"run clinic.csv --target state {QUICK} --test-fraction 0 {asked} --claim answered-error"
    assert "It finds at least 8" in pacbnn(run).stdout
    certificate = read("runs/clinic/certificate.json")
    claims = {claim["name"]: claim for claim in certificate["claims"]}
    rows = predicted(pacbnn, "runs/clinic clinic.csv").join(clinic)
    rows = rows.iloc[pb.split_indices(1500, 0.5, 0)[1].numpy()]
    wrong, site = rows.prediction != rows.state, rows.site.str.strip()
    held = [state in json.loads(text) for state, text in zip(rows.state, rows.set, strict=True)]
    recounted = {
        "recall:<ill>": wrong[rows.state == "<ill>"],
        "precision:<ill>": wrong[rows.prediction == "<ill>"],
        "coverage": ~np.array(held),
        "error:site=": wrong[site == ""],
        **{f"error:site={name}": wrong[site == name] for name in ("North", "north", "South")},
        "answered-error": wrong[rows.answered],
        "answered-share": ~rows.answered,
    }
    assert {name: (c["count"], c["n"]) for name, c in claims.items()} == {
        name: (failed.sum(), len(failed)) for name, failed in recounted.items()
    }
    level = 0.05 / 10 / certificate["grid"]
    assert certificate["bound"] == pytest.approx(exact_upper(wrong.sum(), 750, level))
    assert (rows.prediction != np.where(rows["p(well)"] > 0.5, "well", "<ill>")).any()

    assert "this one fixed model:\n  - It finds at least" in pacbnn("verify runs/clinic").stdout
    assert "already finished" in pacbnn(f"{run} --resume").stdout
    assert "claims was" in pacbnn.error(f"{run} --resume --claim precision")
    clinic.assign(site=clinic.site[::-1].to_numpy()).to_csv("clinic.csv", index=False)
    assert "not the data" in pacbnn.error("verify runs/clinic")


def test_a_rare_class_gets_its_recall_and_precision_and_the_report_opens_with_them(pacbnn, clinic):
    shown = pacbnn(f"run clinic.csv --target state {QUICK} --reports").stdout
    summary, page = read("runs/clinic/summary.json"), Path("runs/clinic/report.html").read_text()
    names = [claim["name"] for claim in summary["certificate"]["claims"]]
    assert names == ["recall:<ill>", "precision:<ill>"] and "When it predicts '<ill>'" in shown
    assert page.index("It finds at least") < page.index("It holds only if") and "<ill>" not in page
    assert "Plot: The claims" in page and "Plot: Error against the share answered" in page
    assert {"gibbs", "average", "risk", "answered"} <= {*summary["test"]} and summary["estimate"]

    Path("new.csv").write_text("marker,age,site\n0,50,South\n40,50,South\n0,5000,South\n")
    guesses = predicted(pacbnn, "runs/clinic new.csv")
    assert guesses.answered.tolist() == [True, False, False]
    assert guesses.confidence[1:].between(0.9, 0.96).all()  # The share of the common class.
    assert {"entropy", "mutual_information", "p(well)"} <= {*guesses}
    strict = predicted(pacbnn, "runs/clinic new.csv --threshold 1")
    assert strict.dont_know.all() and strict.answered.equals(guesses.answered)


def test_a_regressions_certified_interval_is_the_printed_one(pacbnn):
    run = "run prices.csv --target price --net linear --prior-epochs 200 --test-fraction 0"
    pacbnn(f"{run} --claim coverage=0.8 --claim answered-error")
    coverage = read("runs/prices/certificate.json")["claims"][0]
    rows = predicted(pacbnn, "runs/prices prices.csv").join(pd.read_csv("prices.csv").price)
    rows = rows.iloc[pb.split_indices(96, 0.5, 0)[1].numpy()]
    assert (~rows.price.between(rows.low, rows.high)).sum() == coverage["count"]
    assert coverage["bound"] >= 0.8 and 20 < coverage["mean_size"] < 400
    assert "certified coverage" in pacbnn.error("predict runs/prices prices.csv --level 0.5")
    pacbnn("verify runs/prices")


@pytest.fixture
def visits(pacbnn):
    """Ten near-copies of each of 100 patients, whose label is a coin flip."""
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(100), 10)
    x = rng.normal(size=(100, 40))[ids] + rng.normal(size=(1000, 40)) / 100
    names = [f"{'Pp'[row % 2]}{patient}" for row, patient in enumerate(ids)]
    frame = pd.DataFrame(x.round(3)).add_prefix("x").assign(patient=names)
    frame.assign(y=rng.choice([*"ab"], 100)[ids]).to_csv("visits.csv", index=False)


@pytest.mark.parametrize(
    "path", ["", "--epochs 1 --passes 9", "--prior gaussian --predictor ensemble --epochs 1"]
)
@pytest.mark.usefixtures("few_draws")
def test_subjects_are_split_tested_and_counted_whole(pacbnn, visits, path):
    run = f"run visits.csv --target y --no-reports {path} --fraction 0.5 --test-fraction 0.2"
    run += " --prior-epochs 20" * ("gaussian" not in path)
    assert "--group patient" not in pacbnn(f"{run} --group patient").stdout
    summary = read("runs/visits/summary.json")
    assert (summary["certificate"]["n"], summary["test"]["examples"]) == (40, 20)
    assert summary["certificate"]["bound"] > 0.45
    assert "patient" not in str(read("runs/visits/encoder.json")["inputs"]["columns"])
    assert "new subject" in pacbnn("verify runs/visits").stdout
    if not path:
        assert "The rows are related" in pacbnn.error(f"{run} --overwrite --merge-labels")


def test_an_updated_ensemble_pays_and_shares_its_network_with_the_nll(pacbnn):
    asked = "--method pac-bayes --predictor ensemble --epochs 2 --nll --claim answered-error"
    pacbnn(f"run fruit.csv --target fruit {QUICK} {asked}")
    assert not read("runs/fruit/certificate.json")["is_hold_out"]
    assert "certificate-nll.json: the empirical risk matches" in pacbnn("verify runs/fruit").stdout


@pytest.mark.usefixtures("few_draws")
def test_a_network_with_noise_of_its_own_still_runs(pacbnn):
    Path("mine.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x + torch.randn_like(x) / 9)\n"
        "def make(shape, outputs):\n"
        "    return Net(shape[0], outputs)\n"
    )
    run = "run fruit.csv --target fruit --net mine.py:make --prior-epochs 2 --no-reports"
    assert "noise of its own" in pacbnn.error(f"{run} --claim recall")
    pacbnn(run)
    assert read("runs/fruit/certificate.json")["predictor"] == "gibbs"


@pytest.mark.usefixtures("few_draws")
def test_an_interrupted_default_run_resumes_to_the_same_certificate(pacbnn, clinic, monkeypatch):
    def stop_in_the_second_stage(bnn, held, seed):
        if Path("broken/checkpoints/prior-1.safetensors").exists():
            raise KeyboardInterrupt
        return validated(bnn, held, seed)

    run, validated = f"run clinic.csv --target state {QUICK}", tempering._validated
    with monkeypatch.context() as patch:
        patch.setattr(tempering, "_validated", stop_in_the_second_stage)
        pacbnn(f"{run} --out broken", status=130)
    assert "Resuming" in pacbnn(f"{run} --out broken --resume").stdout
    pacbnn(f"{run} --out unbroken")
    assert read("broken/certificate.json") == read("unbroken/certificate.json")


def test_a_run_of_format_1_with_no_option_resumes_on_its_own_path(pacbnn, tmp_path):
    shutil.copytree(Path(__file__).parent / "format1", tmp_path, dirs_exist_ok=True)
    shutil.copytree(Path(__file__).parent / "format1-default-run", "run")
    assert (
        "Resuming" in pacbnn("run fruit.csv --target fruit --no-reports --out run --resume").stdout
    )
    assert read("run/certificate.json")["predictor"] == "gibbs"
    assert (
        "finished" in pacbnn("run fruit.csv --target fruit --no-reports --out run --resume").stdout
    )


@pytest.mark.parametrize(
    ("text", "claim"),
    [
        ("recall", pb.claims.Recall()),
        ("Recall=0.9", pb.claims.Recall(None, 0.9)),
        ("recall:>50K>=0.9", pb.claims.Recall(">50K", 0.9)),
        ("precision:<=50k=90%", pb.claims.Precision("<=50K", 0.9)),
        ("precision:=1", pb.claims.Precision("=1")),
        ("answered-error<=1e-2", pb.claims.AnsweredError(0.01)),
        ("coverage = .95", pb.claims.Coverage(0.95)),
    ],
)
def test_spellings(text, claim):
    assert parse_claims([text], {name: name for name in ("<=50K", ">50K", "=1")}, {})[0] == claim


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("fruit.csv --target fruit --claim recall:pear=0.9", "'melon'"),
        ("fruit.csv --target fruit --claim recall:melon=90", "between 0 and 1"),
        ("fruit.csv --target fruit --claim recall:melon=1", "between 0 and 1"),
        ("fruit.csv --target fruit --claim recall:melon<=0.9", ">="),
        ("fruit.csv --target fruit --claim coverage", "needs a level"),
        ("fruit.csv --target fruit --claim accuracy=0.9", "write it as"),
        ("fruit.csv --target fruit --claim recall --claim recall:melon=0.9", "twice"),
        ("fruit.csv --target fruit --claim group-error:skn", "skin"),
        ("fruit.csv --target fruit --claim recall --passes 3", "--predictor ensemble"),
        ("fruit.csv --target fruit --group patient", "no column 'patient'"),
        ("fruit.csv --target fruit --group fruit", "names the target"),
        ("prices.csv --target price --claim recall", "--task classification"),
        ("prices.csv --target price --cap 9 --claim answered-error", "olerance"),
        ("digits --group row", "not a table"),
    ],
)
def test_a_bad_claim_is_refused_before_training(pacbnn, arguments, cause):
    assert cause in pacbnn.error(f"run {arguments}")
    assert not Path("runs").exists()
