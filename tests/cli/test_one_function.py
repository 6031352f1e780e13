"""Every way of predicting is the certified function, in whatever form the rows come."""

import html
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import pyro_pacbnn as pb
from tests.awkward_tables import TARGET, awkward_table

CLAIMS = ["recall:late=0.8", "coverage=0.9", "answered-error"]
CERTIFIED = ["prediction", "answered", "set"]


def as_value(cell, unit):
    """A typed cell as the number that the description asks for."""
    if pd.isna(cell):
        return np.nan
    if unit == "durations":
        return cell.total_seconds()
    return pd.Timestamp(cell).timestamp() / 86400 if unit == "dates" else float(cell)


def is_category(cell, step, missing):
    text = "" if pd.isna(cell) or str(cell).lower() in missing else str(cell)
    text = "" if text in step.get("also_missing", ()) else text
    if text and step["category"] and isinstance(cell, pd.Timestamp):
        return cell == pd.Timestamp(step["category"])
    return text.casefold() == step["category"].casefold()


def encoded_as_described(frame, about):
    """What someone without this package would write from model.onnx.json."""

    def position(step):
        cells = frame[step["column"]].tolist()
        if "category" in step:
            return [is_category(cell, step, about["missing"]) for cell in cells]
        if "mean" not in step:
            return pd.isna(cells)
        values = np.array([as_value(cell, step.get("unit")) for cell in cells])
        return np.nan_to_num((values - step["mean"]) / step["scale"])

    return np.column_stack([position(step) for step in about["preprocessing"]]).astype(np.float32)


def by_onnx(folder, frame):
    about = json.loads(Path(folder, "model.onnx.json").read_text())
    session = pytest.importorskip("onnxruntime").InferenceSession(f"{folder}/model.onnx")
    outputs = session.run(None, {"x": encoded_as_described(frame, about)})
    found = dict(zip(about["outputs"], outputs, strict=True))
    names = np.array(about["classes"], dtype=object)
    sets = [tuple(names[row]) for row in found["set"]]
    table = {"prediction": names[found["prediction"]], "answered": found["answered"], "set": sets}
    return pd.DataFrame(table).assign(**{"p(late)": found["probabilities"][:, 0]})


def by_the_command(pacbnn, folder, file):
    pacbnn(f"predict {folder} {file} --out decided.csv --overwrite")
    table = pd.read_csv("decided.csv")
    return table.assign(set=[tuple(json.loads(text)) for text in table["set"]])


def write(table, name):
    table.to_csv(f"{name}.csv", index=False)
    table.to_parquet(f"{name}.parquet")


@pytest.mark.parametrize(("seed", "trained_on"), [(0, "csv"), (1, "parquet"), (2, "csv")])
@pytest.mark.usefixtures("few_draws")
def test_every_front_end_and_format_gives_the_same_decisions(pacbnn, seed, trained_on):
    table, new = awkward_table(seed, 600), awkward_table(seed + 12, 150).drop(columns=TARGET)
    write(table, "old")
    write(new, "new")
    asked = " ".join(f"--claim {claim}" for claim in CLAIMS)
    options = f"--net linear --epochs 150 --seed {seed} --no-reports --out run"
    pacbnn(f"run old.{trained_on} --target {TARGET} {asked} {options}")
    pytest.importorskip("onnxscript")
    pacbnn("export run")
    loaded = pb.load_run("run")
    fitted = clone(loaded).fit(table.drop(columns=TARGET), table[TARGET])
    assert fitted.certificate_.claims == loaded.certificate_.claims
    assert fitted.certificate_.bound == loaded.certificate_.bound < 0.35

    found = {"ONNX": by_onnx("run", new)}
    found |= {file: by_the_command(pacbnn, "run", file) for file in ("new.csv", "new.parquet")}
    frames = {
        "as it was made": new,
        "from Parquet": pd.read_parquet("new.parquet"),
        "from CSV": pd.read_csv("new.csv", keep_default_na=False),
        "in another order": new[new.columns[::-1]],
    }
    for form, frame in frames.items():
        for name, model in {"load_run": loaded, "estimator": fitted}.items():
            found[f"{name}, {form}"] = model.decide(frame)
            found[f"{name}'s certificate, {form}"] = model.certificate_.decide(frame, details=True)
            assert (model.predict(frame) == found["ONNX"].prediction).all()
    for name, decisions in found.items():
        assert decisions[CERTIFIED].equals(found["ONNX"][CERTIFIED]), name
        assert np.allclose(decisions["p(late)"], found["ONNX"]["p(late)"], atol=1e-4), name

    # pandas reads the category None as a gap, which is another category.
    for decide in (loaded.decide, loaded.certificate_.decide, fitted.certificate_.decide):
        with pytest.raises(pb.DataError, match="keep_default_na=False"):
            decide(pd.read_csv("new.csv"))


def test_the_prediction_of_a_gibbs_run_is_a_draw_and_not_the_average(pacbnn):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=4000)})
    table.assign(y=np.where(table.x > 0, "a", "b")).to_csv("t.csv", index=False)
    options = "--prior gaussian:1 --net linear --epochs 1 --lr 1e-9 --no-reports"
    pacbnn(f"run t.csv --target y {options} --out run")
    pacbnn("predict run t.csv --out decided.csv --draws 200")
    decided, model = pd.read_csv("decided.csv"), pb.load_run("run")
    wrong = decided.prediction != np.where(table.x > 0, "a", "b")
    assert wrong.mean() == pytest.approx(model.certificate_.empirical_risk, abs=0.03)
    assert (decided.prediction != np.where(decided["p(a)"] > 0.5, "a", "b")).mean() > 0.1
    assert (model.certificate_.decide(table).prediction == decided.prediction).all()
    assert not {"dont_know", "certified_prediction"} & set(decided)


def test_a_clipped_prediction_is_clipped_by_the_certificate_too(pacbnn):
    options = "--range 500 2600 --net linear --epochs 200 --no-reports --out run"
    pacbnn(f"run prices.csv --target price {options}")
    model, far = pb.load_run("run"), pd.DataFrame({"weight": [-9e3, 9e3], "skin": "rough"})
    assert model.certificate_.decide(far).prediction.tolist() == [500, 2600]
    assert model.predict(far).tolist() == [500, 2600]


def test_a_loaded_run_is_refitted_with_all_its_settings(pacbnn):
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(60), 5)
    table = pd.DataFrame({"x": rng.normal(size=300).round(2), "code": rng.integers(3, size=300)})
    table = table.assign(leak=table.x, mrn=ids + 7000, y=(3 * table.x + rng.normal(size=300)))
    table.loc[::9, "x"] = -999
    table.to_csv("t.csv", index=False)
    reading = "--group mrn --drop leak --categorical code --missing -999"
    training = "--net mlp:4 --epochs 5 --batch-size 16 --lr 0.02 --seed 3 --cap 4 --delta 0.1"
    pacbnn(f"run t.csv --target y {reading} {training} --no-reports --out run")
    loaded, table = pb.load_run("run"), pd.read_csv("t.csv")
    refitted = clone(loaded).fit(table.drop(columns="y"), table.y)
    assert refitted.certificate_.by_subject and refitted.certificate_.loss == "capped-squared-error"
    assert refitted.certificate_.proof == loaded.certificate_.proof
    assert refitted.certificate_.model_digest == loaded.certificate_.model_digest
    with pytest.raises(pb.DataError, match="mrn"):
        clone(loaded).fit(table.drop(columns=["y", "mrn"]), table.y)


def test_a_caution_is_stored_printed_and_repeated(pacbnn):
    fruit = pd.read_csv("fruit.csv").drop(columns="id")
    fruit.assign(number=range(len(fruit))).to_csv("numbered.csv", index=False)
    shown = pacbnn("run numbered.csv --target fruit --net linear --epochs 3 --out run").stdout
    cautions = json.loads(Path("run/certificate.json").read_text())["cautions"]
    (caution,) = (text for text in cautions if "a row number" in text)
    model = pb.load_run("run")
    assert caution in html.unescape(Path("run/report.html").read_text())
    for text in (
        shown,
        pacbnn("verify run").stdout,
        str(model.certificate_),
        "\n".join(pb.verify(model.certificate_, model.bnn_)),
    ):
        assert f"Caution: {caution}" in text
