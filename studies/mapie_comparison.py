"""Our claims beside MAPIE's, for the same model on the same rows.

A default ensemble is trained on half of a table. The other half is the population: each trial draws
its calibration rows from it, and both libraries' rules are then measured on all of it.
"""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.preprocessing import MultiLabelBinarizer
from torch import Tensor

import pyro_pacbnn as pb
from pyro_pacbnn.data.named import data_folder
from studies.coverage_problems import linear
from studies.runner import Cell, OwnPrior, Preset, Result, Table, cell

CONFIDENCE = 0.95
TARGETS = [
    ("spambase", "recall", 0.9),
    ("spambase", "recall", 0.97),
    ("spambase", "precision", 0.9),
    ("spambase", "precision", 0.95),
    ("mammography", "recall", 0.7),
    ("mammography", "recall", 0.9),
    ("mammography", "precision", 0.5),
    ("mammography", "precision", 0.7),
]
SETS = [("letter", 0.95, 500), ("letter", 0.95, 5000), ("letter", 0.99, 5000)]


def scores(*, name: str, prior: OwnPrior | None, smoke: bool, seed: int) -> Result:
    """The ensemble's log-probabilities on the half that it has not seen, and the labels."""
    if smoke:
        digits = pb.load_dataset("digits").test
        assert digits is not None
        x, y = digits
        y = y % (3 if name == "letter" else 2)
    else:
        table = pd.read_csv(data_folder() / f"{name}.csv")
        y = torch.tensor(pd.factorize(table.pop("target"), sort=True)[0])
        x = torch.tensor(table.to_numpy(), dtype=torch.float32)
        first = x[pb.split_indices(len(y), 0.5, seed)[0]]
        x = (x - first.mean(0)) / first.std(0)
    net, epochs = pb.nets.mlp(x.shape[1], int(y.max()) + 1), 2 if smoke else None
    own = prior.load() if prior else None
    fitted = pb.fit_prior(
        net, (x, y), bayesian=True, prior=own, epochs=epochs, seed=seed, progress=False
    )
    network = pb.certify(pb.BNN(net, fitted), (x, y), predictor="ensemble", seed=seed).network
    rows = pb.split_indices(len(y), 0.5, seed)[1]
    assert network is not None
    return {"outputs": network(x[rows]).detach(), "y": y[rows]}


def _trials(model: Result, size: int | None, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    x, y = torch.tensor(model["outputs"]), torch.tensor(model["y"])
    for trial in range(count):
        rows = np.random.default_rng(trial).integers(len(y), size=size or len(y))
        yield x[rows], y[rows]


def _decided(sample: tuple[Tensor, Tensor], claim: Any, model: Result) -> pd.DataFrame | None:
    net = linear(torch.eye(sample[0].shape[1]))
    # The rows are drawn with replacement, so their copies are independent draws.
    certificate = pb.certify(
        net, sample, held_out=True, claims=[claim], delta=1 - CONFIDENCE, independent=True
    )
    return certificate.decide(torch.tensor(model["outputs"])) if certificate.claims[0].met else None


def threshold(*, model: Result, metric: str, target: float, trials: int) -> Result:
    from mapie.risk_control import BinaryClassificationController

    y, found = np.array(model["y"]) == 1, []
    claim = (pb.claims.Recall if metric == "recall" else pb.claims.Precision)(1, target)
    for sample in _trials(model, None, trials):
        ours = _decided(sample, claim, model)
        predictions = {"ours": None if ours is None else ours.prediction.to_numpy()}
        controller = BinaryClassificationController(np.exp, metric, target, CONFIDENCE)
        with warnings.catch_warnings(action="ignore"):
            controller.calibrate(*(part.numpy() for part in sample))
        nearest = min(controller.valid_predict_params, key=lambda t: abs(t - 0.5), default=None)
        predictions["MAPIE"] = (
            None if nearest is None else np.exp(model["outputs"])[:, 1] >= nearest
        )
        for library, predicted in predictions.items():
            row = {"library": library, "target met": predicted is not None, "failed": False}
            if predicted is not None:
                rates = {"recall": predicted[y].mean(), "precision": y[predicted == 1].mean()}
                row |= {"failed": rates.pop(metric) < target, "the other rate": rates.popitem()[1]}
            found.append({"the other rate": 0.0} | row)
    return pd.DataFrame(found).groupby("library").mean().to_dict("index")


class _Scored(ClassifierMixin, BaseEstimator):
    """A fitted classifier whose inputs are its log-probabilities."""

    def fit(self, x: np.ndarray, y: Any = None) -> "_Scored":
        self.classes_ = np.arange(x.shape[1])
        return self

    def predict_proba(self, x: np.ndarray) -> np.ndarray:
        return np.exp(x) / np.exp(x).sum(1, keepdims=True)

    def predict(self, x: np.ndarray) -> np.ndarray:
        return x.argmax(1)


def sets(*, model: Result, level: float, size: int, trials: int) -> Result:
    from mapie.classification import SplitConformalClassifier

    x, y, found = np.array(model["outputs"]), np.array(model["y"]), []
    for sample in _trials(model, size, trials):
        ours = _decided(sample, pb.claims.Coverage(level), model)
        assert ours is not None
        conformal = SplitConformalClassifier(_Scored().fit(x), level, prefit=True)
        with warnings.catch_warnings(action="ignore"):
            conformal.conformalize(*(part.numpy() for part in sample))
        members = {
            "ours": MultiLabelBinarizer(classes=range(x.shape[1])).fit_transform(ours["set"]),
            "MAPIE": conformal.predict_set(x)[1][..., 0],
        }
        for library, held in members.items():
            coverage, mean_size = held[range(len(y)), y].mean(), held.sum(1).mean()
            row = {"coverage": coverage, "failed": coverage < level, "mean size": mean_size}
            found.append({"library": library} | row)
    return pd.DataFrame(found).groupby("library").mean().to_dict("index")


def _count(preset: Preset) -> int:
    return preset.pick(smoke=1, cpu=40, paper=1000)


def cells(preset: Preset) -> dict[Any, Cell]:
    def model(name: str) -> Cell:
        smoke = preset.name == "smoke"
        return cell(scores, name=name, prior=preset.prior, smoke=smoke, seed=preset.seed)

    trials, some = _count(preset), slice(preset.pick(smoke=1, cpu=None, paper=None))
    return {
        (n, m, t): cell(threshold, model=model(n), metric=m, target=t, trials=trials)
        for n, m, t in TARGETS[some]
    } | {
        (n, level, size): cell(sets, model=model(n), level=level, size=size, trials=trials)
        for n, level, size in SETS[some]
    }


def report(preset: Preset, results: Mapping[Any, Result]) -> Iterator[Table]:
    def rows(labels: Any, names: tuple[str, ...]) -> list[dict[str, Any]]:
        return [
            dict(zip(names, label, strict=True)) | {"library": library} | figures
            for label in labels
            for library, figures in results.get(label, {}).items()
        ]

    notes = [
        f"Means over {_count(preset)} samples as large as the population, at {CONFIDENCE:.0%} "
        "confidence. MAPIE's `BinaryClassificationController` has its defaults. Of the "
        "thresholds that it proves we take the nearest to 0.5, since ours also moves no further "
        "than it must. Our certificate bounds the error too, which takes half of its delta.",
        "The other rate is the precision under a recall target, and the recall under a precision "
        "target: higher is better. It is 0 in a trial that does not meet the target. A trial has "
        "failed if it reports a target as met that the population misses.",
    ]
    yield Table("targets", "Recall and precision", rows(TARGETS, ("data", "rate", "target")), notes)
    note = (
        "MAPIE's `SplitConformalClassifier` promises its level on average over samples, and ours "
        f"for {CONFIDENCE:.0%} of samples. A trial has failed if its coverage is below the level. "
        "Our sets are never empty."
    )
    yield Table("sets", "Prediction sets", rows(SETS, ("data", "level", "rows")), [note])
