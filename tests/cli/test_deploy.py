import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pyro_pacbnn as pb
from pyro_pacbnn.tables.encode import table_inputs
from pyro_pacbnn.tables.read import limits

FORMAT_1 = Path(__file__).parent / "format1"


def encoded_as_described(frame, about):
    """What someone without this package would write from the description."""

    def position(step):
        cells = frame[step["column"]]
        cells = cells.mask(cells.map(lambda c: str(c).removesuffix(".0") in about["missing"]))
        if "values" in step:
            return cells.fillna("").map(step["values"]).fillna(0)
        if "category" in step:
            return cells.fillna("") == step["category"]
        return (
            ((cells - step["mean"]) / step["scale"]).fillna(0) if "mean" in step else cells.isna()
        )

    return np.column_stack([*map(position, about["preprocessing"])]).astype(np.float32)


@pytest.mark.parametrize(
    "command",
    [
        "fruit.csv --target fruit --claim recall:melon=0.8 --claim coverage=0.7 "
        "--claim cost:melon/=apple=3,=apple/melon=1",
        "prices.csv --target price --claim coverage=0.7 --claim answered-error=0.5",
    ],
)
@pytest.mark.usefixtures("few_draws")
def test_onnxruntime_decides_as_the_run_does(pacbnn, command, monkeypatch):
    if "prices" in command:  # Its one column of text is embedded.
        monkeypatch.setattr(table_inputs, "MOST_ONE_HOT", 1)
    pacbnn(f"run {command} --missing -999 --prior-epochs 30 --fraction 0.5 --no-reports --out run")
    pytest.importorskip("onnxscript")
    pacbnn("export run")
    new = pd.read_csv("fruit.csv").assign(weight=[*np.linspace(-500, 2000, 94), -999, np.nan])
    table, about = (
        pb.load_run("run").decide(new),
        json.loads(Path("run/model.onnx.json").read_text()),
    )
    session = pytest.importorskip("onnxruntime").InferenceSession("run/model.onnx")
    x = encoded_as_described(new, about)
    found = dict(zip(about["outputs"], session.run(None, {"x": x}), strict=True))
    assert session.run(None, {"x": x[:1]})[1].shape == (1,)
    assert (found["answered"] == table["answered"]).all() and 0 < table["answered"].mean() < 1
    if names := np.array(about["classes"]).tolist():
        assert [names[index] for index in found["prediction"]] == table["prediction"].tolist()
        assert [(*np.array(names)[row],) for row in found["set"]] == table["set"].tolist()
    else:
        for name in ("prediction", "low", "high", "std"):
            np.testing.assert_allclose(found[name], table[name], 1e-4, 1e-2)
    assert pb.__path__[0].encode() not in Path("run/model.onnx").read_bytes()
    pacbnn(f"run {command} --net linear --prior-epochs 1 --no-reports --out run --overwrite")
    assert not [*Path("run").glob("*.onnx*")]


def test_fresh_weights_are_no_function_to_export(pacbnn, done):
    pytest.importorskip("onnxscript")
    assert "--predictor ensemble" in pacbnn.error("export done")


@pytest.mark.parametrize("name", ["classification", "regression"])
def test_load_run_predicts_a_released_run_as_the_command_does(pacbnn, name):
    shutil.copytree(FORMAT_1 / name, "old")
    written = pd.read_csv(io.StringIO(pacbnn(f"predict old {FORMAT_1}/new.csv").stdout))
    predicted = pb.load_run("old").predict(pd.read_csv(FORMAT_1 / "new.csv"))
    if name == "regression":
        np.testing.assert_allclose(predicted, written["prediction"], 1e-6)
    else:
        assert [*predicted] == [*written["prediction"].str.removeprefix("'")]


@pytest.mark.parametrize("file", ["new.csv", "new.parquet"])
@pytest.mark.usefixtures("few_draws")
def test_a_file_in_parts_gives_the_predictions_of_the_whole(pacbnn, monkeypatch, file):
    pacbnn("run fruit.csv --target fruit --net mlp:8 --prior-epochs 4 --no-reports --out run")
    new = pd.read_csv("fruit.csv")
    new.loc[::7, "weight"] = None
    new.to_csv("new.csv", index=False)
    new.to_parquet("new.parquet")
    pacbnn(f"predict run {file} --out whole.csv")
    monkeypatch.setattr(limits, "CELLS_IN_A_PART", 250)
    said = " ".join(pacbnn(f"predict run {file} --out parts.csv").stderr.split())
    pd.testing.assert_frame_equal(pd.read_csv("parts.csv"), pd.read_csv("whole.csv"), atol=1e-5)
    assert said.count("Filled") == 1 and "in 3 later parts" in said and "96 examples" in said


def test_a_fault_in_a_late_part_leaves_no_file(pacbnn, done, monkeypatch):
    Path("new.csv").write_text(Path("fruit.csv").read_text() + "F99,heavy,rough,melon\n")
    monkeypatch.setattr(limits, "CELLS_IN_A_PART", 250)
    assert "line 98" in pacbnn.error("predict done new.csv --out out.csv")
    assert not [*Path().glob("*out*")]
