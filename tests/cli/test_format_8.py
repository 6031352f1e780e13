"""What release 0.8.0 stored. The files are never made again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import pyro_pacbnn as pb

RUN = "run houses.csv --target price --claim coverage=0.8 --net committee:2,4,1 --epochs 60"


@pytest.fixture(autouse=True)
def format8(pacbnn, tmp_path):
    shutil.copytree(Path(__file__).parent / "format8", tmp_path, dirs_exist_ok=True)


@pytest.mark.parametrize(("run", "then"), [("run", "decided"), ("draw-run", "draw-decided")])
def test_a_run_on_a_logarithmic_scale_verifies_and_predicts(pacbnn, run, then):
    assert "the empirical risk matches" in pacbnn(f"verify {run}").stdout
    pacbnn(f"predict {run} new.csv --out now.csv")
    pd.testing.assert_frame_equal(pd.read_csv("now.csv"), pd.read_csv(f"{then}.csv"), rtol=1e-4)


def test_its_saved_certificate_decides_alike():
    saved = pb.load_certificate("saved")
    assert saved.to_dict() == json.loads(Path("run/certificate.json").read_text())
    found = saved.decide(pd.read_csv("new.csv"))
    pd.testing.assert_frame_equal(found, pd.read_csv("decided.csv")[list(found)], rtol=1e-4)


def test_an_unfinished_run_ends_where_the_unbroken_one_did(pacbnn):
    command = f"{RUN} --tolerance 30% --no-reports --out unfinished-run --resume"
    assert "Resuming" in pacbnn(command).stdout
    resumed, unbroken = (pd.read_csv(f"{name}/history.csv") for name in ("unfinished-run", "run"))
    assert resumed.loss.to_numpy() == pytest.approx(unbroken.loss.to_numpy(), abs=1e-3)


def test_thresholds_under_a_tolerance_in_per_cent_give_the_certified_intervals(pacbnn):
    assert "thresholds.json is the certified rule" in pacbnn("verify scores").stdout
    share = json.loads(Path("scores/thresholds.json").read_text())["half_width_as_a_share"]
    pacbnn("predict scores estimates.csv --out now.csv")
    found = pd.read_csv("now.csv")
    assert found.low.to_numpy() == pytest.approx(found.prediction * (1 - share))
    assert found.high.to_numpy() == pytest.approx(found.prediction * (1 + share))


def test_the_export_gives_the_certified_intervals(pacbnn):
    pytest.importorskip("onnxscript")
    pytest.importorskip("onnxruntime")
    pacbnn("export run")  # It writes nothing unless onnxruntime agrees.
    outputs = json.loads(Path("run/model.onnx.json").read_text())["outputs"]
    assert {"prediction", "std", "low", "high"} <= outputs.keys()
