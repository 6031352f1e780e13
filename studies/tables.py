"""The default model for tables, beside gradient boosting and a linear model on the same rows.

Each trains on the first part, gets the exact binomial bound at 95% on the second, and is then
measured on a test set of a fifth of the table.
"""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from scipy import stats
from sklearn import datasets, ensemble, linear_model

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

TUNED_ON = ("letter", "pendigits", "spambase", "adult", "concrete", "diabetes")
CLASSIFICATION = ("letter", "pendigits", "spambase", "adult", "mammography", "wine", "cancer")
REGRESSION = ("concrete", "diabetes", "energy", "kin8nm", "power")
BUNDLED = {
    "wine": datasets.load_wine,
    "cancer": datasets.load_breast_cancer,
    "diabetes": datasets.load_diabetes,
}
BASELINES: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "boosting": (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor),
    "linear": (lambda **seed: linear_model.LogisticRegression(max_iter=1000), linear_model.Ridge),
}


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
    model, began = (
        BASELINES[method][not inputs.encoder.classes](random_state=seed),
        time.process_time(),
    )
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
            "RMSE": float((p - y).square().mean().sqrt()),
        }
    return {
        "error %": 100 * float((p.argmax(1) != y).double().mean()),
        "NLL": -float(p[range(len(y)), y].clamp_min(1e-12).log().mean()),
        "ECE": float(pb.metrics.ece(p, y)),
    }


def cells(preset: Preset) -> dict[Any, Cell]:
    smoke = preset.name == "smoke"
    seeds = [3 * preset.seed + run for run in range(preset.pick(smoke=1, cpu=3, paper=3))]
    names = ("wine", "diabetes") if smoke else (*CLASSIFICATION, *REGRESSION)
    methods: dict[str, Any] = {"ours": (ours, {})} | {
        m: (baseline, {"method": m}) for m in BASELINES
    }
    return {
        (name, method): repeated(
            [cell(function, name=name, smoke=smoke, seed=seed, **more) for seed in seeds]
        )
        for name in names
        for method, (function, more) in methods.items()
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    def rows(columns: list[str], is_regression: bool) -> list[dict[str, Any]]:
        return [
            {"data": name, "tuned on": "yes" if name in TUNED_ON else "no", "method": method}
            | measured(results.get((name, method)), ["bound %", "error %", *columns, "seconds"])
            for name, method in cells(preset)
            if (name in REGRESSION) == is_regression
        ]

    notes = [
        "Means over three seeds, each with its own split. Seconds are of one core, from the "
        "table in memory to the bound. The baselines are scikit-learn's, with its defaults, on "
        "our encoded columns. The `table-settings` study chose our defaults on the tables marked.",
    ]
    yield Table("classification", "Classification", rows(["NLL", "ECE"], False), notes)
    note = "An error is a miss by more than half the target's standard deviation."
    yield Table("regression", "Regression", rows(["RMSE"], True), [note, *notes])
