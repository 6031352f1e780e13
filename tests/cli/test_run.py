import json
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer
from PIL import Image

import pyro_pacbnn as pb
from pyro_pacbnn.cli.app import app
from pyro_pacbnn.data.files import ReadOptions
from pyro_pacbnn.data.named import data_folder
from pyro_pacbnn.runs import pipeline

BOSTON = data_folder() / "boston.csv"


def read(path):
    return json.loads(Path(path).read_text())


def test_help_imports_nothing_heavy():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "pyro_pacbnn", "run", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "--target" in shown.stdout and "typer" in imported
    assert not imported & {"torch", "numpy", "pandas"}


def test_every_reading_option_has_its_flag():
    flags = {parameter.name for parameter in typer.main.get_command(app).commands["run"].params}
    assert {field.name for field in fields(ReadOptions)} - flags == {"edition"}


@pytest.mark.slow
def test_digits_with_no_option_certifies_a_tenth(pacbnn):
    shown = pacbnn("run digits").stdout
    summary, certificate = read("runs/digits/summary.json"), read("runs/digits/certificate.json")
    assert summary["test"]["risk"] < certificate["bound"] <= 0.10
    assert (certificate["n"], certificate["delta"]) == (719, 0.05) and certificate["choices"] > 1
    assert pb.Certificate.from_dict(certificate).statement in shown
    for words in (
        "one fixed model",
        "Gibbs",
        "average",
        "NLL",
        "guarantees nothing",
        "independent",
    ):
        assert words in shown
    assert {path.name for path in Path("runs/digits").iterdir()} == {
        *("run.json", "encoder.json", "model", "certificate.json", "manifest.json"),
        "network.safetensors",
        *("summary.json", "history.csv", "posterior.nc", "report.html"),
    }

    x, y = pb.load_dataset("digits").test
    pd.DataFrame(x.numpy(), columns=pb.load_dataset("digits").features).to_csv("new.csv")
    pacbnn("predict runs/digits new.csv --out guesses.csv")
    error = (pd.read_csv("guesses.csv")["prediction"] != y.numpy()).mean()
    assert error == pytest.approx(summary["test"]["risk"])
    (16 * pd.read_csv("new.csv")).to_csv("raw.csv", index=False)
    assert "by 16" in pacbnn.error("predict runs/digits raw.csv")


@pytest.mark.real_data
@pytest.mark.skipif(not BOSTON.exists(), reason="boston.csv is not in $PACBNN_DATA")
@pytest.mark.slow
def test_boston_goes_from_file_to_certificate_to_predictions(pacbnn):
    assert "Task: regression" in pacbnn(f"run '{BOSTON}' --target MEDV").stdout
    summary = read("runs/boston/summary.json")
    certificate = summary["certificate"]
    assert 3 < certificate["loss_settings"]["tolerance"] < 6  # Thousands of dollars.
    assert summary["test"]["risk"] < certificate["bound"] < 0.5
    pacbnn(f"predict runs/boston '{BOSTON}' --out guesses.csv")
    guesses, truth = pd.read_csv("guesses.csv"), pd.read_csv(BOSTON)["MEDV"]
    assert (guesses["prediction"] - truth).std() < 0.6 * truth.std()
    assert truth.between(guesses["low"], guesses["high"]).mean() > 0.75


def test_a_data_free_prior_on_a_table_leaves_the_preprocessing_rows_out_of_n(pacbnn):
    pacbnn(
        "run prices.csv --target price --prior laplace --net linear --epochs 2 --passes 2 "
        "--no-reports --test-fraction 0 --fraction 0.25 --range 0 5000 --delta 0.01 --choices 7"
    )
    certificate = read("runs/prices/certificate.json")
    assert [certificate[key] for key in ("n", "delta", "choices")] == [72, 0.01, 7]
    assert certificate["loss_range"] == [0, 5000**2]
    assert any("How the file is written" in line for line in certificate["assumptions"])
    pacbnn("verify runs/prices")


def test_a_class_that_the_prior_never_saw_counts_as_an_error(pacbnn):
    frame = pd.read_csv("fruit.csv")
    frame.loc[::8, "fruit"] = [f"rare{index}" for index in range(12)]
    frame.to_csv("fruit.csv", index=False)
    pacbnn(f"run fruit.csv --target fruit {pacbnn.quick} --test-fraction 0")
    summary = read("runs/fruit/summary.json")
    unseen = 14 - len(summary["classes"])
    assert unseen > 0 and summary["certificate"]["n"] == 48
    assert summary["certificate"]["empirical_risk"] >= unseen / 48


def test_arrays_whose_test_labels_are_all_new_still_get_their_reports(pacbnn):
    x = np.random.default_rng(0).normal(size=(40, 3))
    np.savez("a.npz", x_train=x, y_train=x[:, 0] > 0, x_test=x[:2], y_test=[5, 6])
    pacbnn(f"run a.npz {pacbnn.quick} --reports")
    assert read("runs/a/summary.json")["test"]["gibbs"]["error"] == 1
    assert Path("runs/a/posterior.nc").exists()


def test_a_folder_of_images(pacbnn):
    rng = np.random.default_rng(0)
    for index in range(40):
        Path("pictures", name := ("dark", "light")[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 60, (8, 8)) + 190 * (index % 2)
        Image.fromarray(pixels.astype(np.uint8)).save(f"pictures/{name}/{index}.png")
    pacbnn("run pictures --prior-epochs 25 --passes 2 --no-reports")
    pacbnn("predict runs/pictures pictures --out guesses.csv")
    guesses = pd.read_csv("guesses.csv")
    assert guesses["file"].str.split("/").str[0].tolist() == guesses["prediction"].tolist()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("digit", "Did you mean 'digits'"),
        ("absent.csv", "no file"),
        ("digits --target y", "--target applies to files"),
        ("digits --recipe data-free", "no recipe"),
        ("digits --test-fraction 0.1", "own test set"),
        ("digits --prior gaussian --fraction 0.1", "--fraction does not apply"),
        ("fruit.csv", "--target"),
        ("fruit.csv --target friut", "fruit"),
        ("fruit.csv --target fruit --delta 1", "--delta"),
        ("fruit.csv --target fruit --delta nan", "--delta"),
        ("fruit.csv --target fruit --choices 0", "--choices"),
        ("fruit.csv --target fruit --epochs 0", "--epochs"),
        ("fruit.csv --target fruit --device abacus", "abacus"),
        ("fruit.csv --target fruit --net mlp:ten", "sizes"),
        ("fruit.csv --target fruit --net mlp:0", "positive"),
        ("fruit.csv --target fruit --net resnet", "Unknown --net"),
        ("fruit.csv --target fruit --net cnn", "needs images"),
        ("fruit.csv --target fruit --net absent.py:make", "no file absent.py"),
        ("fruit.csv --target fruit --prior cauchy", "Unknown --prior"),
        ("fruit.csv --target fruit --prior gaussian:-1", "positive scale"),
        ("fruit.csv --target fruit --tolerance 1", "--task regression"),
        ("fruit.csv --target fruit --nll --smoothing 0.5", "below 1/2"),
        ("fruit.csv --target fruit --out fruit.csv", "is a file"),
        ("prices.csv --target price --nll", "classification"),
        ("prices.csv --target price --range 0 1000", "outside --range"),
        ("prices.csv --target price --cap 1 --tolerance 1", "only one"),
    ],
)
def test_bad_input_gets_one_line_before_anything_is_written(pacbnn, arguments, cause):
    assert cause in pacbnn.error(f"run {arguments}")
    assert not Path("runs").exists()


def test_a_run_that_began_with_the_earlier_default_for_tables_keeps_it(tmp_path):
    rows = (f"{row * 37 % 101},{'ab'[row * 37 % 101 > 50]}" for row in range(60))
    (tmp_path / "rows.csv").write_text("\n".join(["size,kind", *rows]))
    said = []
    for options in ({"net": "table"}, {}):
        pipeline.run(
            str(tmp_path / "rows.csv"),
            tmp_path / "run",
            options=options | {"epochs": 1, "independent": True},
            read_options=ReadOptions(target="kind"),
            resume=True,
            reports=False,
            tell=said.append,
        )
    assert said[-1] == "This run had already finished."
