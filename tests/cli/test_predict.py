import io
from pathlib import Path

import pandas as pd
import pytest


def test_columns_are_matched_by_name_and_labels_stay_text(pacbnn, done):
    Path("new.csv").write_text(
        "Skin;note;Weight;id\nrough;x;880,5;A\nsmooth;y;140,5;B\nhairy;z;;C\n", encoding="utf-8"
    )
    result = pacbnn("predict done new.csv")
    guesses = pd.read_csv(io.StringIO(result.stdout))
    assert guesses["id"].tolist() == ["A", "B", "C"] and guesses["row"].tolist() == [2, 3, 4]
    assert guesses["prediction"][:2].tolist() == ["melon", "'=apple"]
    assert (guesses["p(melon)"] + guesses["p(=apple)"]).tolist() == pytest.approx([1, 1, 1])
    assert "skin" in result.stderr.lower()  # The unseen category is counted.

    between = (guesses["confidence"][:2].min() + guesses["confidence"][2]) / 2
    pacbnn(f"predict done new.csv --threshold {between} --out flagged.csv")
    assert pd.read_csv("flagged.csv")["dont_know"].tolist() == [False, False, True]


def test_by_default_a_tie_between_two_classes_is_flagged(pacbnn, done):
    weights = pd.DataFrame({"weight": range(0, 1200, 5), "skin": "furry"})
    weights.to_csv("new.csv", index=False)
    guesses = pd.read_csv(io.StringIO(pacbnn("predict done new.csv").stdout))
    flagged = ~guesses["answered"]
    assert flagged[guesses["confidence"].idxmin()]
    assert not flagged[guesses["confidence"].idxmax()]


def test_a_regression_answers_in_the_users_units_and_flags_far_inputs(pacbnn):
    pacbnn(f"run prices.csv --target price {pacbnn.quick} --prior-epochs 100 --tolerance 300")
    Path("new.csv").write_text("weight,skin\n150,smooth\n900,rough\n90000,rough\n")
    guesses = pd.read_csv(io.StringIO(pacbnn("predict runs/prices new.csv").stdout))
    assert guesses["prediction"][:2].tolist() == pytest.approx([800, 2300], rel=0.15)
    assert guesses["prediction"].between(guesses["low"], guesses["high"]).all()
    assert guesses["answered"].tolist() == [True, True, False]
    assert "misses by more than 300 at most" in pacbnn("verify runs/prices").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("done fruit.csv --out prices.csv", "--overwrite"),
        ("done fruit.csv --out fruit.csv --overwrite", "is the input"),
        ("done fruit.csv --out done/certificate.json --overwrite", ".csv"),
        ("done fruit.csv --threshold 2", "--threshold"),
        ("done fruit.csv --draws 0", "--draws"),
        ("done fruit.csv --net mlp:3", "Leave --net out"),
        ("done narrow.csv", "weight"),
        ("nowhere fruit.csv", "not a run folder"),
    ],
)
def test_bad_input_gets_one_line(pacbnn, done, arguments, cause):
    Path("narrow.csv").write_text("id,skin\nA,rough\n")
    assert cause in pacbnn.error(f"predict {arguments}")
