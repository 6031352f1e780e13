"""The encoder depends on the prior's rows alone, survives JSON, and reads new files by name."""

import csv
import json

import numpy as np
import pandas as pd
import pytest

from pyro_pacbnn.data import files
from pyro_pacbnn.errors import DataError, StorageError

PRIOR = np.arange(20)


def predict(encoder, path, **options):
    source = files.read_unlabelled(path, encoder, files.ReadOptions(**options))
    return source, encoder.encode(source)


@pytest.mark.parametrize("targets", [["a", "b"], [0, 1, 2], [0.5, 1.25, 7.0]])
def test_the_bounds_rows_cannot_change_the_encoder(targets, table, read):
    prior = {
        "x": [1.5, 2.5, 8.0],
        "colour": ["red", "blue"],
        "constant": [1],
        "empty": [""],
        "name": [f"n{i}" for i in range(20)],
        "day": ["2024-01-01", "2024-05-01"],
        "y": targets,
    }
    prior = {name: (cells * 20)[:20] for name, cells in prior.items()}
    other = {
        "x": ["", 1e6],
        "colour": ["green", "RED", "RED", "", "7"],
        "constant": [2, 3],
        "empty": [4, 5],
        "name": ["same"],
        "day": ["1980-01-01", ""],
        "y": [100.5 + i for i in range(20)],
    }
    same = read(table(**prior), rows=PRIOR)
    changed = read(table(**{k: prior[k] + (other[k] * 20)[:20] for k in prior}), rows=PRIOR)
    assert changed.encoder == same.encoder
    np.testing.assert_array_equal(changed.x[PRIOR], same.x[PRIOR])
    np.testing.assert_array_equal(changed.y[PRIOR], same.y[PRIOR])


def test_unseen_labels_and_categories_are_kept_and_counted(table, read):
    path = table(x=["u", "v"] * 19 + ["w", "w"], y=["a", "b"] * 19 + ["a", "c"])
    result = read(path, rows=PRIOR)
    assert result.y[-3:].tolist() == [1, 0, -1]
    assert result.x[-3:].tolist() == [[0, 1], [0, 0], [0, 0]]
    assert "in 2 rows ('w')" in result.notes and "in 1 row ('c')" in result.notes


def test_a_large_offset_keeps_its_digits(table, read):
    x = read(table(x=[1e12, 1e12 + 0.5, 1e12 + 1])).x
    assert np.diff(x[:3, 0]) == pytest.approx([1.2, 1.2], abs=0.05)


def test_overflow_in_scaling_is_refused(table, refusal):
    assert "overflows" in refusal(table(x=[1e-20, 2e-20, 3e-20] * 13 + [1e29]))


@pytest.mark.parametrize("rows", [[], [3], [0, 40], [-1, 2], [0.5, 1.5]])
def test_bad_rows(rows, table, refusal):
    assert "prior" in refusal(table(), rows=rows)


@pytest.fixture
def trained(table, read):
    path = table(id=range(40), mass=[1, 2, -9, 4, 8], city=["Bonn", "Köln", "Ulm"])
    result = read(path, missing=["-9"])
    result.encoder = files.Encoder.from_dict(json.loads(json.dumps(result.encoder.to_dict())))
    return result


def test_json_round_trip(trained):
    assert trained.encoder == files.fit_encoder(trained.source, np.arange(0, 40, 2))


def test_damaged_or_newer_encoder_is_refused(trained):
    stored = trained.encoder.to_dict()
    for broken in ([], {}, stored | {"inputs": {"columns": [{}]}}, stored | {"output": 3}):
        with pytest.raises(StorageError, match="damaged"):
            files.Encoder.from_dict(broken)
    with pytest.raises(StorageError, match="Upgrade"):
        files.Encoder.from_dict(stored | {"format": 99})


def test_new_rows_are_matched_by_name_in_any_notation(trained, save):
    path = save("CITY;extra;Mass ;y;X;id\nulm;q;-9;;4,0;007\nBonn;q;1;;0,5;008\n")
    source, encoded = predict(trained.encoder, path)
    np.testing.assert_array_equal(encoded.x, trained.x[[2, 0]])
    assert encoded.y is None
    assert source.lines == [2, 3] and source.identifiers == {"id": ["007", "008"]}
    assert "does not use 'extra', 'y'" in source.notes[-1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("x,masss,city\n1,2,Ulm\n", "'mass'. Did you mean 'masss'?"),
        ("x,city\n1,Ulm\n", "lacks 1 column"),
        ("1,2,Ulm\n3,4,Ulm\n", "--header 0"),
        ("x,mass,city\n1,heavy,Ulm\n", "'heavy' at line 2"),
        ("x,mass,mass,city\n1,2,3,Ulm\n", "2 columns are named"),
    ],
)
def test_new_rows_that_do_not_fit(content, cause, trained, save):
    with pytest.raises(DataError) as caught:
        predict(trained.encoder, save(content))
    assert cause in str(caught.value)
    assert "--drop" not in str(caught.value)  # predict has no such option


def test_a_category_named_like_a_total_is_predicted(table, read, save):
    result = read(table(x=["good", "average", "poor"]))
    np.testing.assert_array_equal(
        predict(result.encoder, save("x\ngood\naverage"))[1].x, result.x[:2]
    )


def test_one_column_does_not_stand_in_for_two(table, read, save):
    encoder = read(table(X=[3, 4, 9])).encoder
    assert predict(encoder, save("X,x\n3,0.5\n"))[1].x.shape == (1, 2)
    with pytest.raises(DataError, match="needs: 'X'"):
        predict(encoder, save("x\n0.5\n"))


@pytest.mark.parametrize(
    "content",
    ["Body mass\n1.5\n2\n", ",Body mass\n0,1.5\n1,2\n", "body_mass\n1,5\n2\n", "Body mass\n1.5\n2"],
)
def test_a_model_of_one_column(content, save):
    encoder = files.Encoder.plain((1,), columns=["Body mass"], mean=1.0, scale=0.5)
    assert predict(encoder, save(content))[1].x.tolist() == [[1.0], [2.0]]


def test_written_text_cannot_run_as_a_formula(tmp_path):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "a;=1", "-1", "bénin", 'say "a,b"']
    frame = pd.DataFrame({"=name": pd.Categorical(texts), "value": -1.5})
    files.write_csv(tmp_path / "out.csv", frame)
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=name", "value"]
    assert [row[0] for row in rows] == [*(f"'{text}" for text in texts[:5]), "a;'=1", *texts[6:]]
    assert {row[1] for row in rows} == {"-1.5"}
    assert frame["=name"].tolist() == texts
