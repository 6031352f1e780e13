"""Numbers, dates, categories and missing values: each is read right, or refused."""

from datetime import UTC, datetime

import numpy as np
import pytest


def values_of(result, name):
    """Undo the scaling of a number column."""
    start = 0
    for column in result.encoder.inputs.columns:
        if column.name == name:
            return result.x[:, start].astype(float) * column.scale + column.mean
        start += column.width
    raise KeyError(name)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "-12", "1,000,000"], [1234.5, -12, 1e6]),
        (["1.234,5", "-12", "1.000"], [1234.5, -12, 1000]),
        (["1\xa0234,5", "\u221212", ",5"], [1234.5, -12, 0.5]),
        (["1'234.5", "+12", "12."], [1234.5, 12, 12]),
        (["1,23,456", "7", "8"], [123456, 7, 8]),
        (["1.5E+03", "2e-1", "\uff11\uff12"], [1500, 0.2, 12]),
        (["1,5E+03", "0,125", "1,250"], [1500, 0.125, 1.25]),
        (["$1,200.50", "($3.00)", "-$4"], [1200.5, -3, -4]),
        (["12,50 €", "3 €", "4"], [12.5, 3, 4]),
        (["12.5%", "0", "100 %"], [0.125, 0, 1]),
    ],
)
def test_spellings_of_numbers(cells, expected, table, read):
    result = read(table(";", x=cells))
    np.testing.assert_allclose(values_of(result, "x")[:3], expected, atol=1e-6 * max(expected))


def test_a_mark_that_could_be_either_needs_the_option(table, read, refusal):
    cells = ["1.234", "5.678", "9.000"]
    path = table(";", x=cells)
    assert "'1.234' at line 2" in refusal(path) and "--decimal" in refusal(path)
    assert values_of(read(path, decimal=","), "x")[0] == pytest.approx(1234)
    assert values_of(read(path, decimal="."), "x")[0] == pytest.approx(1.234)
    assert values_of(read(table(";", x=cells, z=["0,5"])), "x")[0] == pytest.approx(1234)
    assert values_of(read(table(",", x=cells)), "x")[0] == pytest.approx(1.234)
    assert "--decimal" in refusal(table(",", x=["1,234", "5,678", "9"]))


def test_a_wrong_decimal_option_does_not_make_categories(table, refusal):
    assert "'0.5' at line 2, which contradicts --decimal ," in refusal(table(), decimal=",")


@pytest.mark.parametrize("row", [6, 7], ids=["prior's row", "bound's row"])
@pytest.mark.parametrize("cell", ["about 3", "3,5", "<0.1", "1.2.3", "inf", "-Infinity", "1e999"])
def test_one_bad_cell_never_turns_numbers_into_categories(cell, row, table, refusal):
    cells = [f"{i}.25" for i in range(40)]
    cells[row] = cell
    message = refusal(table(x=cells))
    assert f"{cell!r} at line {row + 2}" in message and "--missing" in message


def test_options_settle_a_mixed_column(table, read, refusal):
    path = table(x=["1", "2", "3+", "5", "7"])
    assert "--categorical x" in refusal(path)
    assert read(path, categorical=["X"]).x.shape == (40, 5)
    for options in ({"numeric": ["x"]}, {"missing": ["3+"]}):
        result = read(path, **options)
        assert values_of(result, "x")[:5] == pytest.approx([1, 2, 3.75, 5, 7])
        assert "Filled 8 missing values" in result.notes


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([f"{i}.5 kg" for i in range(40)], "unit"),
        (["$1", "€2", "$3"], "mixes units"),
        (["10%", "0.2", "30%"], "mixes units"),
    ],
)
def test_numbers_with_units_are_refused(cells, cause, table, refusal):
    assert cause in refusal(table(x=cells))


@pytest.mark.parametrize(
    "spelling", ["", " ", "NA", "n/a", "NaN", "NULL", "None", "?", "-", ".", "#N/A", "#DIV/0!"]
)
def test_missing_numbers_get_the_mean_and_a_flag(spelling, table, read):
    result = read(table(x=[1, spelling, 2, 6, 7]))
    assert values_of(result, "x")[:5] == pytest.approx([1, 4, 2, 6, 7])
    assert result.x[:5, 1].tolist() == [0, 1, 0, 0, 0]


def test_a_missing_code_matches_as_a_number(table, read):
    result = read(table(x=[1, "-999.0", 2, 6, 7]), missing=["-999"])
    assert values_of(result, "x")[1] == pytest.approx(4)


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%m/%d/%y",
        "%d.%m.%Y",
        "%d %b %Y",
        "%d-%b-%y",
        "%B %d, %Y",
        "%Y-%m-%dT02:00:00+02:00",
        "%m/%d/%Y 12:00 AM",
    ],
)
def test_spellings_of_dates(form, table, read):
    days = [datetime(*day, tzinfo=UTC) for day in [(2024, 1, 31), (2024, 3, 2), (1999, 12, 5)]]
    result = read(table(x=[day.strftime(form) for day in days]))
    expected = [day.timestamp() / 86400 for day in days]
    np.testing.assert_allclose(values_of(result, "x")[:3], expected, atol=0.01)
    assert "Read as dates" in result.notes


def test_unclear_and_impossible_dates(table, read, refusal):
    path = table(x=["01/02/2024", "01/03/2024", "01/01/2024"])
    assert "--date-order" in refusal(path)
    for order, gap in (("dmy", 29), ("mdy", 1)):
        first, second = values_of(read(path, date_order=order), "x")[:2]
        assert second - first == pytest.approx(gap)
    assert "'2024-02-30' at line 3" in refusal(table(x=["2024-01-01", "2024-02-30", "2024-03-01"]))


@pytest.mark.parametrize(
    ("name", "cells", "option"),
    [
        ("counter", list(range(1, 41)), "numeric"),
        ("PatientID", list(range(1000, 9000, 200)), "numeric"),
        ("name", [f"person {i}" for i in range(40)], "categorical"),
    ],
)
def test_identifiers_are_left_out_with_a_note(name, cells, option, table, read):
    path = table(**{name: cells})
    result = read(path)
    assert result.x.shape == (40, 1)
    assert f"Left out {name!r}" in result.notes and f"--{option}" in result.notes
    assert read(path, **{option: [name]}).x.shape[1] > 1


def test_columns_named_by_options(table, read, refusal):
    path = table(weight=[1, 2, 4], height=[5, 7, 8])
    assert read(path, drop=["Weight,height"]).x.shape == (40, 1)
    assert "Did you mean 'weight'?" in refusal(path, drop=["wieght"])
    assert "names the target" in refusal(path, drop=["y"])
    assert "Keep one" in refusal(path, drop=["x"], numeric=["x"])
    assert "No column is left" in refusal(table(x=[3]))


@pytest.mark.parametrize(
    ("cells", "classes"),
    [
        (["b", "c", "a"], ("a", "b", "c")),
        ([10, 2, -1], ("-1", "2", "10")),
        ([0.5, 0.5, 1.5], ("0.5", "1.5")),
        (["None", "Mild", "-"], ("-", "Mild", "None")),
        (["Yes", "Yes", "yes.", "No", "No"], ("No", "Yes")),
        (["1", "1", "1.0", "0", "0"], ("0", "1")),
        ([0.5, 1.5, 2.5], ()),
        (list(range(100, 140)), ()),
    ],
)
def test_task_and_classes(cells, classes, table, read):
    encoder = read(table(y=cells)).encoder
    assert encoder.classes == classes
    assert encoder.task == ("classification" if classes else "regression")


def test_task_option_and_the_way_back_to_the_users_units(table, read):
    result = read(table(y=[10, 20, 60]), task="regression")
    restored = result.y * result.encoder.target_scale + result.encoder.target_mean
    assert restored[:3] == pytest.approx([10, 20, 60])
    assert read(table(y=[0.5, 1.5, 2.5]), task="classification").encoder.outputs == 3


def test_merged_spellings_are_reported_and_can_be_kept_apart(table, read):
    path = table(y=["AA", "Aa", "aa", "b", "b"])
    assert "'AA', 'Aa', 'aa' as one label" in read(path, merge_labels=True).notes
    assert read(path, exact_labels=True).encoder.classes == ("AA", "Aa", "aa", "b")


def test_rows_without_a_target_are_counted(table, read):
    path = table(y=["EU", "NA", "AS", "", "EU"])
    result = read(path, missing=["NA"])
    assert (len(result.source), result.source.dropped) == (24, 16)
    assert result.source.lines[:4] == [2, 4, 6, 7]
    assert values_of(result, "x")[:3] == pytest.approx([0.5, 4, 7])
    assert "Dropped 16 rows of 40" in result.notes
    assert any("without a target" in sentence for sentence in result.encoder.assumptions)
    assert read(path, rows=range(20), not_missing=["NA"]).encoder.classes == ("AS", "EU", "NA")
    assert read(table(y=[1.5, "-", 2.5, 4, 5])).source.dropped == 8


@pytest.mark.parametrize(
    ("cells", "options", "cause"),
    [
        (["a"], {}, "only one value"),
        ([2.5], {"task": "regression"}, "only one value"),
        (["a", "b"], {}, "too rare"),
        ([""], {}, "has no values"),
        ([f"person {i}" for i in range(40)], {}, "Classes must repeat"),
        ([1.5, 2.5, "inf"], {}, "infinite"),
        ([1.5, 2.5, "high"], {}, "--task classification"),
        (["a", "b", "c"], {"task": "regression"}, "not a number"),
    ],
)
def test_bad_targets(cells, options, cause, table, refusal):
    assert cause in refusal(table(y=cells), **options)
