"""The shortcut for a few rows, against the reading of every column."""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import pyro_pacbnn as pb
from pyro_pacbnn.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def table(rows):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "double": rng.normal(size=rows),
            "single": rng.normal(1000, 0.1, rows).astype(np.float32),
            "count": rng.poisson(30, rows),
            "flag": rng.random(rows) < 0.5,
            "gappy": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(size=rows)),
            "colour": rng.choice(["red", "Green", "None"], rows),
            "size": pd.Categorical(rng.choice(["S", "XL", "7"], rows)),
            "shop": [
                f"shop {chr(97 + s % 9)}{chr(97 + s // 9)}" for s in rng.integers(0, 80, rows)
            ],
            "share": [f"{share}%" for share in rng.integers(1, 99, rows)],
        }
    )


@pytest.fixture(scope="module")
def predictor():
    frame = table(1500)
    model = pb.BNNRegressor(net="table:8", epochs=1).fit(frame, np.sin(frame.double.to_numpy()))
    return model.certificate_.function.predictor


def outcome(predict, frame):
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            scores = predict(frame)
        except DataError as error:
            return str(error)
    return scores.outputs.tolist(), scores.novelty.tolist(), [str(w.message) for w in caught]


CHANGES = [
    {},
    *({"double": value} for value in (np.nan, np.inf, 1e300, 3, "1,5", True, -999.0)),
    *({"colour": value} for value in ("RED", " red", "blue", None, "None", 7)),
    *({"size": value} for value in ("S", 7, "7.0", "s")),
    {"flag": 1, "gappy": np.nan, "share": 0.5},
    {"count": pd.Timedelta(1, "s")},
    {"unused": "text"},
    {"double ": 1.0},
]


@pytest.mark.parametrize(
    ("change", "missing"),
    [*((change, ()) for change in CHANGES), ({"double": -999.0}, ("-999", "red", "true"))],
    ids=str,
)
def test_it_changes_no_score_warning_or_refusal(predictor, change, missing):
    inputs = replace(predictor.encoder.inputs, missing=missing)
    predictor = replace(predictor, encoder=replace(predictor.encoder, inputs=inputs))

    def by_reading(frame):
        return predictor(predictor.reader.source(frame, predictor.encoder))

    frame = table(5).assign(**change).iloc[:, ::-1]
    assert outcome(predictor, frame) == outcome(by_reading, frame)


def test_it_takes_the_usual_columns(predictor):
    frame = table(1500).dropna().query("colour != 'None' and size != '7'")[:3]
    x, is_done = predictor.plain.encode(frame)
    assert [*frame.columns[~is_done]] == ["share"]
    read = predictor.encoder.encode(predictor.reader.source(frame, predictor.encoder))
    assert torch.equal(torch.tensor(x[:, :-1]), torch.tensor(read.x[:, :-1]))
