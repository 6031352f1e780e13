"""What a monitor costs beyond the model's own prediction, in time and in memory."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import pyro_pacbnn as pb
from pyro_pacbnn import claims
from studies.benchmarks.any_model import NUMBERS, table
from studies.benchmarks.memory import with_peak
from studies.benchmarks.problems import Row

SIZES = (100_000, 1_000_000)


def monitor_costs(rounds: int) -> Iterator[Row]:
    """One batch of 25 columns, with 35 bounds to watch. Times are those of the processor."""
    steps = make_column_transformer(("passthrough", NUMBERS)), LogisticRegression()
    asked = [claims.Recall("ill", at_least=0.9), claims.F1("ill"), claims.AnsweredError()]
    model = pb.CertifiedClassifier(make_pipeline(*steps), [*asked, claims.GroupError("text 0")])
    model.fit(*table(20_000, seed=1))
    for size in SIZES:
        x, y = table(size, seed=0)
        beyond = []
        for _ in range(rounds):
            start = time.process_time()
            model.estimator_.predict_proba(x)
            predicted = time.process_time()
            megabytes = with_peak(partial(pb.Monitor(model).update, x, y))[1]
            beyond.append(time.process_time() - 2 * predicted + start)
        yield {
            "rows": size,
            "beyond the prediction, s": float(np.median(beyond)),
            "peak above start, MB": megabytes,
        }
