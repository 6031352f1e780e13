"""Trials of models that are no network: a fitted estimator, a function, and a selector on noise.

A trial returns {kind: (bound, what it bounds)}, both as rates of failure.
"""

import numpy as np
from scipy import special
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from studies.claim_problems import SAMPLE_SIZE, SMOOTH, failure_bounds
from studies.coverage_problems import DELTA, Trial

NOISE_ROWS = 200
NOISE_COLUMNS = 5000
COLUMNS_KEPT = 50


def _sample(size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = SMOOTH.sample(size, seed)
    return x.numpy(), y.numpy()


def _overconfident(x: np.ndarray) -> np.ndarray:
    return special.expit(3 * np.asarray(x)[:, 0] + 1)


def of_foreign_models(seed: int) -> Trial:
    """The estimator is fitted anew in each trial, on a sample of its own."""
    boosting = HistGradientBoostingClassifier(max_iter=20).fit(*_sample(300, seed + 2**31))
    data = _sample(SAMPLE_SIZE, seed)
    free = [claims.Recall(1, at_least=0.8), claims.Coverage(0.95)]
    on_grids = [claims.Precision(1, at_least=0.8), claims.AnsweredError(at_most=0.1)]
    # name: (the claims, the number of bounds with that on the error)
    requests = {
        "no target": ([claims.Recall(1), claims.Precision(1)], 3),
        "free targets": (free, 3),
        "targets on grids": (on_grids, 4),
    }
    trial = Trial()
    for name, model in (("boosting", boosting), ("function", _overconfident)):
        for case, (asked, bounds) in requests.items():
            certificate = pb.certify(
                model, data, held_out=True, claims=asked, delta=bounds * DELTA, independent=True
            )
            truths = SMOOTH.truths(certificate)
            for kind, bound in failure_bounds(certificate).items():
                trial[f"{name}, {case}: {kind}"] = bound, truths[kind]
    return trial


def selection_on_all_rows(seed: int) -> Trial:
    """The labels are coin flips. The fault picks its columns before the rows are split."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(NOISE_ROWS, NOISE_COLUMNS))
    y = rng.integers(2, size=NOISE_ROWS)

    def bound(estimator: Pipeline, inputs: np.ndarray) -> float:
        model = pb.CertifiedClassifier(estimator, delta=DELTA, random_state=seed)
        return model.fit(inputs, y).certificate_.bound

    sound = bound(make_pipeline(SelectKBest(k=COLUMNS_KEPT), LogisticRegression()), x)
    selected = SelectKBest(k=COLUMNS_KEPT).fit_transform(x, y)
    faulty = bound(make_pipeline(LogisticRegression()), selected)
    return {"sound": (sound, 0.5), "faulty": (faulty, 0.5)}
