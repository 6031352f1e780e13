"""The default model for tables, beside CatBoost and a linear model on the same rows.

Each trains on the first part, gets the exact binomial bound at 95% on the second, and is then
measured on a test set of a fifth of the table.
"""

import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import geometric_mean, median
from typing import Any

import numpy as np
import torch
from scipy import stats
from sklearn import datasets, linear_model

import pyro_pacbnn as pb
from pyro_pacbnn.data.files import ReadOptions, Source, read_labelled
from pyro_pacbnn.data.named import data_folder
from pyro_pacbnn.tables.read.typed import frame_table
from pyro_pacbnn.training.loop import choose_device
from pyro_pacbnn.workflow.defaults import choose_settings
from pyro_pacbnn.workflow.inputs import Inputs, prepare, take
from pyro_pacbnn.workflow.job import Job
from pyro_pacbnn.workflow.training import Trainer
from studies.runner import Cell, Preset, Result, Table, cell, measured, repeated

# Fourteen tables that earlier defaults had never seen. Half of them stay out of all tuning.
TUNING = ("heart", "dermatology", "german", "cmc", "churn", "college", "abalone")
UNSEEN = ("glass", "pima", "anneal", "splice", "waveform", "wage", "diamonds")
SMALL = ("wine", "cancer", "diabetes", "energy", "concrete")
# The `cpu` preset gives these one seed.
LARGE = ("spambase", "kin8nm", "power", "pendigits", "mammography", "letter", "adult")
# Those on which the committee, or the features that it took over, were chosen.
TUNED_ON = (*TUNING, "concrete", "diabetes", "spambase", "power", "pendigits", "letter", "adult")
REGRESSION = (
    *("college", "abalone", "wage", "diamonds"),
    *("concrete", "diabetes", "energy", "kin8nm", "power"),
)
BUNDLED = {
    "wine": datasets.load_wine,
    "cancer": datasets.load_breast_cancer,
    "diabetes": datasets.load_diabetes,
}


def catboost(is_regression: bool, seed: int) -> Any:
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostRegressor if is_regression else CatBoostClassifier
    return kind(random_seed=seed, thread_count=1, verbose=False, allow_writing_files=False)


def linear(is_regression: bool, seed: int) -> Any:
    return linear_model.Ridge() if is_regression else linear_model.LogisticRegression(max_iter=1000)


BASELINES = {"CatBoost": catboost, "linear": linear}


def opened(name: str) -> Source:
    task: Any = "regression" if name in REGRESSION else "classification"
    options = ReadOptions(target="target", task=task)
    if name not in BUNDLED:
        return read_labelled(data_folder() / f"{name}.csv", options)
    table = frame_table(BUNDLED[name](as_frame=True).frame, options)
    return Source(
        inputs=table, target=table.find("target"), options=options, lines=range(len(table.lines))
    )


def trained(job: Job) -> pb.Certificate:
    """For the error alone at the whole delta: without the claims that a rare class gets."""
    with warnings.catch_warnings(action="ignore"):
        job = replace(job, settings=replace(job.settings, claims=()))
        trainer = Trainer(job.settings, job.inputs.encoder, choose_device("auto"))
        return job.run(trainer)[0].proven[None]


def default_job(source: Source, seed: int, smoke: bool) -> Job:
    """A fifth of the rows is set aside, on which the models are also compared."""
    options = {"seed": seed, "test_fraction": 0.2} | ({"epochs": 2} if smoke else {})
    settings = choose_settings(source, None, options)
    return Job.set_up(prepare(source, settings), settings)


def ours(*, name: str, smoke: bool, seed: int) -> Result:
    source, began = opened(name), time.process_time()
    job = default_job(source, seed, smoke)
    certificate, seconds = trained(job), time.process_time() - began
    assert job.inputs.test is not None
    found = scores(job, predictions(certificate, job.inputs.test[0]), job.inputs.test[1])
    return found | {"bound %": 100 * certificate.bound, "seconds": seconds}


def predictions(certificate: pb.Certificate, x: torch.Tensor) -> np.ndarray:
    """Probabilities, or the mean of a quantity."""
    assert certificate.network is not None
    outputs = (
        certificate.network(x.to(next(certificate.network.parameters()))).detach().double().cpu()
    )
    return (outputs.exp() if certificate.classes else outputs.flatten()).numpy()


def baseline(*, name: str, method: str, smoke: bool, seed: int) -> Result:
    source = opened(name)
    job = default_job(source, seed, smoke)
    inputs: Inputs = job.inputs
    model = BASELINES[method](not inputs.encoder.classes, seed)
    began = time.process_time()
    model.fit(*(part.numpy() for part in take(inputs.train, inputs.split.first_rows)))
    predict = getattr(model, "predict_proba", model.predict)
    x, y = take(inputs.train, inputs.split.held_rows)
    errors = round(len(y) * scores(job, predict(x.numpy()), y)["error %"] / 100)
    bound = stats.binomtest(errors, len(y), alternative="less").proportion_ci(0.95).high
    assert inputs.test is not None
    found = scores(job, predict(inputs.test[0].numpy()), inputs.test[1])
    return found | {"bound %": 100 * bound, "seconds": time.process_time() - began}


def scores(job: Job, predicted: np.ndarray, y: torch.Tensor) -> Result:
    p = torch.tensor(predicted)
    if p.ndim == 1:
        misses = ((p - y).abs() > job.losses[None].settings()["tolerance"]).double()
        return {
            "error %": 100 * float(misses.mean()),
            "squared error": float((p - y).square().mean()),
        }
    of_the_truth = p[range(len(y)), y] * (y >= 0)
    return {
        "error %": 100 * float((p.argmax(1) != y).double().mean()),
        # The Brier score. A class that training lacked has no column, and a probability of 0.
        "squared error": float((p.square().sum(1) - 2 * of_the_truth + 1).mean()),
        "NLL": -float(of_the_truth.clamp_min(1e-12).log().mean()),
    }


def cells(preset: Preset) -> dict[Any, Cell]:
    smoke = preset.name == "smoke"
    names = ("wine", "diabetes") if smoke else (*UNSEEN, *TUNING, *SMALL, *LARGE)
    methods: dict[str, Any] = {"ours": (ours, {})}
    methods |= {m: (baseline, {"method": m}) for m in (["linear"] if smoke else BASELINES)}

    def seeds(name: str) -> list[int]:
        runs = preset.pick(smoke=1, cpu=1 if name in LARGE else 3, paper=3)
        return [3 * preset.seed + run for run in range(runs)]

    return {
        (name, method): repeated(
            [cell(function, name=name, smoke=smoke, seed=seed, **more) for seed in seeds(name)]
        )
        for name in names
        for method, (function, more) in methods.items()
    }


def summary(results: Mapping[Any, Result]) -> Iterator[dict[str, Any]]:
    groups = {
        "seven that no tuning saw": UNSEEN,
        "seven that were tuned on": TUNING,
        "those fourteen": (*UNSEEN, *TUNING),
        "twelve others, seven of them tuned on": (*SMALL, *LARGE),
    }
    for label, names in groups.items():
        if not all((name, method) in results for name in names for method in ("ours", "CatBoost")):
            yield {"tables": label} | measured(None, ["bound ratio"])
            continue
        pairs = [(results[name, "ours"], results[name, "CatBoost"]) for name in names]
        yield {
            "tables": label,
            "bound ratio": geometric_mean(a["bound %"] / b["bound %"] for a, b in pairs),
            "tighter on": sum(a["bound %"] < b["bound %"] for a, b in pairs),
            "squared error ratio": geometric_mean(
                a["squared error"] / b["squared error"] for a, b in pairs
            ),
            "our seconds": median(a["seconds"] for a, _ in pairs),
            "CatBoost's seconds": median(b["seconds"] for _, b in pairs),
        }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    def rows(columns: list[str], is_regression: bool) -> list[dict[str, Any]]:
        columns = ["bound %", "error %", "squared error", *columns, "seconds"]
        return [
            {"data": name, "tuned on": "yes" if name in TUNED_ON else "no", "method": method}
            | measured(results.get((name, method)), columns)
            for name, method in cells(preset)
            if (name in REGRESSION) == is_regression
        ]

    note = (
        "A ratio is ours over CatBoost's, as a geometric mean over the tables. Seconds are the "
        "median over them. For classes, the squared error is the Brier score."
    )
    if preset.name != "smoke":  # That one runs without CatBoost.
        yield Table("summary", "Beside CatBoost", list(summary(results)), [note])
    notes = [
        "Means over three seeds, each with its own split. The `cpu` preset has one seed for "
        f"{', '.join(LARGE)}. Seconds are of one core, from the table in memory to the bound. "
        "The baselines have their defaults and take our encoded columns, so CatBoost does not use "
        "its own encoding of categories. Our defaults were chosen on the tables marked.",
    ]
    yield Table("classification", "Classification", rows(["NLL"], False), notes)
    note = "An error is a miss by more than half the target's standard deviation, without outliers."
    yield Table("regression", "Regression", rows([], True), [note, *notes])
