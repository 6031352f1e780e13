"""Which method a run's options choose, and what becomes of its rows."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import pyro_pacbnn as pb
from pyro_pacbnn.data.files import ReadOptions
from pyro_pacbnn.errors import UsageError
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.named_sets import open_data
from tests.support import exact_upper

DIGITS = open_data("digits", ReadOptions())
TUNING = {"epochs": 7, "lr": 0.123, "batch_size": 64}


@pytest.mark.parametrize(
    ("options", "method", "predictor", "bayesian"),
    [
        ({}, "holdout", "ensemble", "*"),
        ({"net": "mlp:9", "prior_epochs": 3, "fraction": 0.3}, "holdout", "ensemble", "*"),
        ({"prior": "split:0.1"}, "holdout", "ensemble", None),
        ({"predictor": "ensemble", "further_losses": ("nll",)}, "holdout", "ensemble", "*"),
        ({"method": "holdout", "further_losses": ("nll",)}, "holdout", "ensemble", "*"),
        ({"method": "pac-bayes"}, "pac-bayes", None, None),
        ({"predictor": "draw"}, "pac-bayes", "draw", None),
        ({"predictor": "gibbs"}, "pac-bayes", "gibbs", None),
        ({"passes": 2}, "pac-bayes", None, None),
        ({"objective": "elbo"}, "pac-bayes", None, None),
        ({"further_losses": ("nll",)}, "pac-bayes", None, None),
        ({"prior": "laplace"}, "pac-bayes", None, None),
        ({"predictor": "ensemble", "method": "pac-bayes"}, "pac-bayes", "ensemble", "*"),
        ({"predictor": "ensemble", "prior": "laplace"}, "pac-bayes", "ensemble", None),
    ],
)
def test_tuning_changes_the_methods_own_training_and_nothing_else(
    options, method, predictor, bayesian
):
    plain = choose_settings(DIGITS, None, options)
    assert (plain.method, plain.predictor, plain.bayesian) == (method, predictor, bayesian)
    own = "prior_training" if method == "holdout" else "training"
    for name, value in TUNING.items():
        if name != "epochs" or "prior_epochs" not in options:
            expected = replace(plain, **{own: replace(getattr(plain, own), **{name: value})})
            assert choose_settings(DIGITS, None, options | {name: value}) == expected


def test_a_recipe_names_its_method_and_is_tuned_within_it():
    cifar = replace(DIGITS, name="cifar10")
    settings = choose_settings(cifar, "pretrained-split", {"epochs": 5, "predictor": "ensemble"})
    assert (settings.method, settings.prior_training.epochs) == ("holdout", 5)
    assert choose_settings(cifar, "split-prior", {"epochs": 5}).training.epochs == 5
    for recipe, options in (
        ("pretrained-split", {"method": "pac-bayes"}),
        ("pretrained-split", {"objective": "elbo"}),
        ("pretrained-split", {"passes": 3}),
        ("split-prior", {"method": "holdout"}),
    ):
        with pytest.raises(UsageError, match="recipe"):
            choose_settings(cifar, recipe, options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--method bayes", "--method must be holdout or pac-bayes"),
        ("--method holdout --passes 3", "--passes is for PAC-Bayes"),
        ("--method holdout --objective elbo", "--objective is for PAC-Bayes"),
        ("--method holdout --prior gaussian", "--prior gaussian is for PAC-Bayes"),
        ("--method holdout --predictor draw", "--predictor draw is for PAC-Bayes"),
        ("--epochs 3 --prior-epochs 4", "--method pac-bayes"),
        ("--predictor draw --passes 3", "--passes applies to --predictor gibbs"),
        ("--predictor ensemble --passes 3", "--passes applies to --predictor gibbs"),
        ("--smoothing 0.01", "--smoothing applies to --nll"),
        ("--batch-size 0", "--batch-size must"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(pacbnn, options, cause):
    assert cause in pacbnn.error(f"run fruit.csv --target fruit {options}")
    assert not Path("runs").exists()


def test_the_hold_out_method_counts_every_row_that_did_not_train(pacbnn):
    shown = pacbnn("run fruit.csv --target fruit --net linear --epochs 3 --out run").stdout
    summary = json.loads(Path("run/summary.json").read_text())
    fruit = pd.read_csv("fruit.csv").iloc[pb.split_indices(96, 0.5, 0)[1].numpy()]
    errors = (pb.load_run("run").predict(fruit) != fruit.fruit).sum()
    assert summary["certificate"]["bound"] == pytest.approx(exact_upper(errors, 48, 0.05))
    assert (summary["test"]["rows"], summary["test"]["examples"]) == ("counted", 48)
    assert summary["test"]["risk"] == pytest.approx(errors / 48)
    assert "Measured on the 48 rows that the certificate counts" in shown
    assert "rows that the certificate counts" in Path("run/report.html").read_text()

    options = "--net linear --epochs 3 --test-fraction 0.25 --no-reports --out aside"
    assert "24 test examples" in pacbnn(f"run fruit.csv --target fruit {options}").stdout


def test_a_run_that_epochs_made_an_update_resumes_as_it_began(pacbnn):
    pinned = Path(__file__).parent / "format4/unfinished-update"
    shutil.copytree(pinned, Path(), dirs_exist_ok=True)
    command = "run fruit.csv --target fruit --net mlp:4 --no-reports --out run --resume"
    assert "epochs was 3 and is now 4" in pacbnn.error(f"{command} --epochs 4")
    assert "Resuming" in pacbnn(f"{command} --epochs 3").stdout
    now, then = (json.loads(Path(p).read_text()) for p in ("run/certificate.json", "unbroken.json"))
    assert (now["predictor"], now["n"]) == (then["predictor"], then["n"]) == ("gibbs", 39)
    assert now["bound"] == pytest.approx(then["bound"], abs=0.005)
    assert "the data is that of the run" in pacbnn("verify run").stdout
    assert "already finished" in pacbnn(f"{command} --epochs 3").stdout
