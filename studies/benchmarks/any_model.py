"""What a certificate of a fitted scikit-learn model costs beyond the model's own prediction."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OrdinalEncoder

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from studies.benchmarks.problems import Row, interleaved, seconds

EXAMPLES = 100_000
TRAINING_EXAMPLES = 5000
NUMBERS = [f"number {index}" for index in range(20)]
TEXTS = [f"text {index}" for index in range(5)]


def table(rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Columns of numbers and of texts, and a label that three of the numbers bear on."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, len(NUMBERS)))
    is_ill = x[:, 0] + x[:, 1] * x[:, 2] + rng.normal(size=rows) > 1
    names = [f"name {index}" for index in range(30)]
    texts = {column: rng.choice(names, rows) for column in TEXTS}
    return pd.DataFrame(x, columns=NUMBERS).assign(**texts), np.where(is_ill, "ill", "well")


def boosting_costs(rounds: int) -> Iterator[Row]:
    """A fitted boosting model on 100,000 rows with five claims, four of them with targets."""
    train, train_labels = table(TRAINING_EXAMPLES, seed=1)
    frame, y = table(EXAMPLES, seed=0)
    asked = [
        claims.Recall("ill", at_least=0.9),
        claims.Precision("ill", at_least=0.5),
        claims.AnsweredError(at_most=0.05),
        claims.Coverage(0.9),
        claims.GroupError(np.arange(EXAMPLES) % 5),
    ]
    boosting = partial(HistGradientBoostingClassifier, early_stopping=False)
    encoder = make_column_transformer((OrdinalEncoder(), TEXTS), remainder="passthrough")
    cases = {
        "an array": (boosting(), train[NUMBERS].to_numpy(), frame[NUMBERS].to_numpy()),
        "a DataFrame with text": (make_pipeline(encoder, boosting()), train, frame),
    }
    for name, (model, train_inputs, x) in cases.items():
        model.fit(train_inputs, train_labels)
        certify = partial(pb.certify, model, (x, y), held_out=True, claims=asked)
        timers = {
            "predict": partial(seconds, partial(model.predict_proba, x)),
            "certify": partial(seconds, certify),
        }
        times = interleaved(timers, rounds)
        yield {
            "inputs": name,
            "prediction, s": times["predict"],
            "certify, s": times["certify"],
            "beyond the prediction, s": times["certify"] - times["predict"],
        }
