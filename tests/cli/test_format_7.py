"""What release 0.7.0 stored. The files are never made again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import pyro_pacbnn as pb

CLAIMS = (
    "--claim recall:late=0.6 --claim f1:late --claim auc:late --claim gap:region:error "
    "--claim by:region:recall:late --claim cost:late/paid=3,paid/late=1"
)


@pytest.fixture(autouse=True)
def format7(pacbnn, tmp_path):
    shutil.copytree(Path(__file__).parent / "format7", tmp_path, dirs_exist_ok=True)


def test_a_committees_run_with_every_kind_of_claim_verifies_and_predicts(pacbnn):
    assert "the claims and their thresholds match" in pacbnn("verify run").stdout
    pacbnn("predict run march.csv --out now.csv")
    then = pd.read_csv("march-decided.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), then, atol=1e-4)
    saved = pb.load_certificate("saved")
    assert saved.to_dict() == json.loads(Path("run/certificate.json").read_text())
    assert saved.decide(pd.read_csv("march.csv")).prediction.equals(then.prediction)
    assert [claim.measure for claim in saved.claims] == [
        "rate",
        "f1",
        "auc",
        "gap",
        "rate",
        "rate",
        "cost",
    ]
    assert saved.claims[3].bound == pytest.approx(0.311, abs=1e-3)


def test_a_monitor_knows_its_batch_and_its_subjects_and_goes_on(pacbnn):
    assert "measured 7.32% on 41 new rows" in pacbnn("monitor run").stdout
    assert "count once" in pacbnn("monitor run march.csv").stdout
    assert "labelled rows 0 count" in pacbnn("monitor run loans.csv").stdout
    assert "ALARM" in pacbnn("monitor run april.csv", status=3).stdout


def test_an_unfinished_committee_ends_where_the_unbroken_one_did(pacbnn):
    options = "--group client --net committee:2,4,1 --epochs 12 --no-reports"
    command = f"run loans.csv --target outcome {options} {CLAIMS} --out unfinished-run --resume"
    assert "Resuming" in pacbnn(command).stdout
    resumed, unbroken = (pd.read_csv(f"{name}/history.csv") for name in ("unfinished-run", "run"))
    assert resumed.loss.to_numpy() == pytest.approx(unbroken.loss.to_numpy(), abs=1e-3)


def test_the_thresholds_of_a_rule_with_costs_verify(pacbnn):
    assert "thresholds.json is the certified rule" in pacbnn("verify scores").stdout
    assert json.loads(Path("scores/thresholds.json").read_text())["format"] == 2


def test_a_backbone_gives_the_features_that_it_was_stored_with(pacbnn):
    pytest.importorskip("transformers")
    assert "the empirical risk matches" in pacbnn("verify scan-run").stdout
    pacbnn("predict scan-run scans --out now.csv")
    then = pd.read_csv("scans-decided.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), then, atol=1e-3)

    body = pb.nets.backbone("vit")
    body.model.later = torch.nn.Identity()  # Versions of its library differ in their layers.
    bnn = pb.load("image-model", torch.nn.Sequential(body, torch.nn.Linear(body.width, 2)))
    images = torch.rand(12, 3, 20, 28, generator=torch.Generator().manual_seed(0))
    expected = torch.tensor([[-0.172229, -0.290211], [-0.428776, -0.983197]])
    torch.testing.assert_close(bnn.network()(images[:2]), expected, atol=1e-4, rtol=0)


def test_a_model_remembers_that_it_was_fitted_to_a_series():
    bnn = pb.load("series", torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(2, 2)))
    assert bnn.provenance.split.n == 750  # The later half of 1,500 rows.
    with pytest.raises(pb.CertificateError, match="fitted to a series"):
        pb.certify(bnn, (torch.zeros(9, 2), torch.zeros(9, dtype=torch.long)))


def test_a_skewed_quantity_is_predicted_and_resumed_without_a_transform(pacbnn, monkeypatch):
    monkeypatch.chdir("houses")
    options = "--claim coverage=0.8 --net committee:2,4,1 --epochs 60 --no-reports"
    pacbnn(f"run houses.csv --target price {options} --out unfinished-run --resume")
    for run, closeness in (("run", 1e-4), ("unfinished-run", 1e-2)):
        assert "by more than 1,100,000" in pacbnn(f"verify {run}").stdout
        pacbnn(f"predict {run} new.csv --out {run}.csv")
        now = pd.read_csv(f"{run}.csv")
        pd.testing.assert_frame_equal(now, pd.read_csv("decided.csv"), rtol=closeness)
