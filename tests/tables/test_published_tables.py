"""Columns as well-known public tables have them."""

import numpy as np
import pandas as pd
import pytest

from pyro_pacbnn.data import files
from pyro_pacbnn.errors import DataError


@pytest.mark.parametrize(
    "codes",
    [
        [f"{7000 + 37 * i}-OJIQ{chr(65 + i % 26)}" for i in range(40)],
        [f"{'PC ' * (i % 4 == 0)}{17599 + 131 * i * i}" for i in range(40)],
    ],
)
def test_codes_that_hardly_repeat_are_left_out(codes, table, read):
    result = read(table(code=codes))
    assert "Left out 'code'" in result.notes and result.x.shape[1] == 1


def test_mixed_codes_that_repeat_are_categories(table, read):
    result = read(table(code=["PC 17599", "113803", "CA 2144", "A/5 21171", "373450"]))
    assert "Read as categories: 'code'" in result.notes and result.x.shape[1] == 6


def test_a_price_index_is_no_identifier(table, read):
    result = read(table(**{"cons.price.idx": [92.893, 93.994, 94.465]}))
    assert result.x.shape[1] == 2 and "subjects" not in result.notes


@pytest.mark.parametrize(
    ("trained", "later", "is_refused"),
    [("{}%", "{}", True), ("{}", "{}%", True), ("{}%", "0.{}", False)],
)
def test_a_change_of_per_cent_notation_is_never_silent(trained, later, is_refused, table, read):
    old, new = (table(rate=[*map(form.format, (12, 25, 17))]) for form in (trained, later))
    result = read(old)
    source = files.read_unlabelled(new, result.encoder)
    if is_refused:
        with pytest.raises(DataError, match="100 times off"):
            result.encoder.encode(source)
    else:
        encoded = result.encoder.encode(source)
        np.testing.assert_allclose(encoded.x, result.x, atol=1e-6)
        assert "per cent" in " ".join(encoded.notes)


def test_parquet_keeps_its_types(tmp_path, read):
    rows = np.arange(40)
    columns = {
        "ward": pd.Categorical(np.array(["3", "10", "7"])[rows % 3]),
        "dose": np.array([1.125, 2.375, 1.625, 3.875, 1.125])[rows % 5],
        "y": np.array([*"aabb"])[rows % 4],
    }
    pd.DataFrame(columns).to_parquet(tmp_path / "typed.parquet")
    result = read(tmp_path / "typed.parquet", decimal=",")
    assert "Read as categories: 'ward'" in result.notes
    assert result.encoder.inputs.columns[1].mean == pytest.approx(columns["dose"][::2].mean())
