"""A value means what the user meant, or the reading stops and names the options that settle it."""

import csv
import io
import json

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pyro_pacbnn.data import files
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.targets import certificate_note, quantities
from pyro_pacbnn.wording import Caution

ROWS = 60


@pytest.fixture
def stored(tmp_path):
    """Write a DataFrame in the format of a suffix."""

    def stored(frame, suffix="csv"):
        path = tmp_path / f"table.{suffix}"
        write = {"csv": frame.to_csv, "parquet": frame.to_parquet, "xlsx": frame.to_excel}
        write[suffix](path, index=False)
        return path

    return stored


def measurements(rows=ROWS):
    rng = np.random.default_rng(0)
    weight = rng.normal(70, 5, rows).round(2)
    return pd.DataFrame(
        {
            "ward": rng.choice(["north", "south"], rows),
            "weight": weight,
            "y": (weight + rng.normal(30, 1, rows)).round(2),
        }
    )


def encoded(encoder, path):
    return encoder.encode(files.read_unlabelled(path, encoder))


@pytest.mark.parametrize("column", ["x", "y"])
@pytest.mark.parametrize(
    "pair", [("AA", "Aa"), ("a", "A"), ("3.1", "3.10"), ("7", "007"), ("type B", "type b")]
)
def test_spellings_that_may_differ_need_an_option(column, pair, table, read, refusal):
    path = table(**{column: [pair[0], pair[1], "9", pair[0], pair[1]]})
    typed = {"categorical": "x"} if column == "x" else {"task": "classification"}
    message = refusal(path, **typed)
    assert all(part in message for part in (*map(repr, pair), "--exact-labels", "--merge-labels"))
    for option, count in {"exact_labels": 3, "merge_labels": 2}.items():
        result = read(path, **typed, **{option: True})
        assert (result.x.shape[1] if column == "x" else result.encoder.outputs) == count


@pytest.mark.parametrize(
    "pair", [("Yes", "yes"), ("No", "NO"), ("Type A", "type a"), ("1", "1.0"), (">50K", ">50K.")]
)
def test_spellings_of_one_value_stay_one_label(pair, table, read):
    assert read(table(y=[*pair, "5"]), task="classification").encoder.outputs == 2


def test_a_categorical_type_is_exact(stored, read):
    names = ["AA", "Aa", "NA", "3.1", "3.10"]
    codes = np.arange(ROWS) % len(names)
    column = pd.Categorical.from_codes(codes, names)
    frame = pd.DataFrame({"x": column, "y": column})
    result = read(stored(frame, "parquet"))
    assert [result.encoder.classes[index] for index in result.y] == list(column)
    assert len(np.unique(result.x, axis=0)) == len(names)
    again = encoded(result.encoder, stored(frame))
    np.testing.assert_array_equal(again.x, result.x)
    assert not again.is_declined.any()


def test_a_new_spelling_that_may_differ_is_unanswered(table, read, save):
    path = table(x=["3.1", "3.2", "3.9"])
    new = save("x\n3.1\n3.10\n")
    found = encoded(read(path, categorical="x").encoder, new)
    assert found.is_declined.tolist() == [False, True]
    assert not encoded(read(path, categorical="x", merge_labels=True).encoder, new).is_declined[1]


def test_a_target_spelled_na_needs_an_option_unless_it_cannot_be_a_class(table, read, refusal):
    message = refusal(table(y=["EU", "NA", "AS"]))
    assert "--not-missing NA" in message and "--missing NA" in message
    for others in (["0", "1"], ["TRUE", "FALSE"], ["1.5", "2.5"]):
        assert read(table(y=[*others, others[1], "NA"])).source.dropped == 10


@pytest.mark.parametrize(("blank", "is_said"), [(2, False), (3, True)])
def test_the_statement_counts_over_one_per_cent_of_dropped_rows(blank, is_said, stored, read):
    frame = measurements(200)
    frame.loc[: blank - 1, "y"] = np.nan
    note = certificate_note(read(stored(frame)).source, is_quantity=True)
    assert ("1.5% of the data (3 of 200 rows)" in note) if is_said else note == ""


def test_only_what_a_spreadsheet_would_run_is_escaped():
    kept = ["+", "-", "++", "+/-", "A+", "-5%", "-1,5", "="]
    escaped = ["=1+1", "-A1", "+ve", "@SUM(A1)", "-2+3"]
    _, *rows = csv.reader(io.StringIO(files.csv_text(pd.DataFrame({"c": kept + escaped}))))
    assert [text for (text,) in rows] == [*kept, *(f"'{text}" for text in escaped)]


@pytest.mark.parametrize("is_sorted", [False, True])
def test_order_does_not_decide_what_is_a_row_number(is_sorted, stored, read):
    rng = np.random.default_rng(0)
    frame = measurements(1000).assign(
        income=rng.choice(10**6, 1000, replace=False),
        kept=rng.choice(4000, 1000, replace=False),
        tens=10 * rng.permutation(1000),
    )
    for name, is_input in {"income": True, "kept": False, "tens": False}.items():
        path = stored(frame.sort_values(name) if is_sorted else frame)
        encoder = read(path, rows=rng.permutation(1000)[:500]).encoder
        assert (name in [column.name for column in encoder.inputs.columns]) == is_input


def test_a_column_in_the_order_of_the_classes_needs_an_option(stored, read, refusal):
    serial = np.sort(np.random.default_rng(0).choice(10**6, ROWS, replace=False))
    path = stored(measurements().assign(serial=serial, y=np.arange(ROWS) < 25))
    assert "--drop serial" in refusal(path) and "--numeric serial" in refusal(path)
    assert read(path, numeric="serial").x.shape[1] == read(path, drop="serial").x.shape[1] + 1


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize(("label", "place"), [("Итого", ROWS), ("", ROWS), ("合計", 0), ("x", 30)])
def test_a_total_is_known_by_its_sums(suffix, label, place, stored, read):
    frame = measurements()
    clean = read(stored(frame, suffix))
    total = pd.DataFrame([{"ward": label, "weight": frame.weight.sum(), "y": frame.y.sum()}])
    result = read(stored(pd.concat([frame[:place], total.round(1), frame[place:]]), suffix))
    assert result.encoder == clean.encoder and "of totals" in result.notes
    np.testing.assert_array_equal(result.x, clean.x)


def test_a_total_of_one_column_beside_a_mean(stored, read):
    frame = measurements()
    frame.loc[ROWS] = ["", round(frame.weight.mean(), 1), frame.y.sum()]
    assert len(read(stored(frame)).source) == ROWS


@pytest.mark.parametrize("footer", [("sum", "mean"), ("mean", "max", "sum")])
def test_subtotals_and_footers_are_refused(footer, stored, refusal):
    frame = measurements()[["weight", "y"]]
    assert "Delete the lines of totals" in refusal(stored(pd.concat([frame, frame.agg(footer)])))
    parts = [frame[:20], frame[:20].agg(["sum"]), frame[20:], frame[20:].agg(["sum"])]
    assert "line 22" in refusal(stored(pd.concat(parts)))


def test_an_outlier_is_no_total(stored, read):
    frame = measurements()
    frame.loc[ROWS] = ["north", 0.9 * frame.weight.sum(), 1.1 * frame.y.sum()]
    assert len(read(stored(frame)).source) == ROWS + 1


@pytest.mark.parametrize("form", ["s", "ms", "ns", "csv", "xlsx"])
def test_a_duration_as_the_target_is_in_seconds(form, stored, read):
    hours = 7 * np.arange(ROWS)
    frame = measurements().assign(y=pd.to_timedelta(hours, "h"))
    if form == "xlsx":  # pandas would write fractions of a day, without their format.
        path = stored(frame, form)
        book = openpyxl.load_workbook(path)
        for row, duration in enumerate(frame.y, start=2):
            book.active.cell(row, 3, duration.to_pytimedelta()).number_format = "[h]:mm:ss"
        book.save(path)
    elif form == "csv":
        path = stored(frame)
    else:
        path = stored(frame.astype({"y": f"timedelta64[{form}]"}), "parquet")
    result = read(path)
    assert result.encoder.task == "regression"
    assert quantities(result.source.target).tolist() == (3600 * hours).tolist()
    assert "is read in seconds" in certificate_note(result.source, is_quantity=True)


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_a_date_as_the_target_is_in_days(suffix, stored, read):
    days = 20000 + np.arange(ROWS)
    source = read(stored(measurements().assign(y=pd.to_datetime(days, unit="D")), suffix)).source
    assert quantities(source.target).tolist() == days.tolist()
    assert "days since 1970-01-01" in certificate_note(source, is_quantity=True)


def test_true_and_one_match_within_a_column(table, read):
    cells = ["True", "0", "1", "false", "1.0"]
    result = read(table(x=cells, y=cells))
    assert result.y[:5].tolist() == [1, 0, 1, 0, 1] == (result.x[:5, 0] > 0).tolist()


def test_only_a_gap_that_training_never_had_is_unanswered(table, read, save):
    encoder = read(table(z=[1, "", 2], c=["u", "v", "w"], d=["u", "v", ""])).encoder
    encoder = files.Encoder.from_dict(json.loads(json.dumps(encoder.to_dict())))
    found = encoded(encoder, save("x,z,c,d\n1,1,u,u\n1,,u,\nNA,1,u,u\n1,1,,u\n"))
    assert found.is_declined.tolist() == [False, False, True, True]
    (caution,) = (note for note in found.notes if "unanswered" in note)
    assert isinstance(caution, Caution) and "2 rows" in caution and "'x', 'c'" in caution


def test_a_new_gap_in_an_array_is_unanswered(tmp_path, read):
    x = np.random.default_rng(0).normal(size=(ROWS, 3))
    x[0, 1] = x[1, 1] = x[3, 2] = np.nan
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(ROWS) % 3)
    result = read(tmp_path / "a.npz")
    assert np.flatnonzero(result.encoder.encode(result.source).is_declined).tolist() == [3]


@pytest.mark.parametrize(
    ("encoding", "header", "towns", "classes"),
    [
        ("cp1251", "возраст,город", ["Москва", "Казань", "Омск"], ["да", "нет"]),
        ("koi8-r", "возраст,город", ["Москва", "Казань", "Омск"], ["да", "нет"]),
        ("cp1250", "długość,miasto", ["Łódź", "Kraków", "Gdańsk"], ["duży", "mały"]),
        ("cp932", "年齢,都市", ["東京", "大阪", "京都"], ["いいえ", "はい"]),
        ("gbk", "年龄,城市", ["北京", "上海", "广州"], ["否", "是"]),
        ("big5", "年齡,城市", ["台北", "高雄", "台中"], ["否", "是"]),
        ("cp949", "나이,도시", ["서울", "부산", "대구"], ["아니오", "예"]),
        ("cp1252", "Größe,Stadt", ["Köln", "München", "Düsseldorf"], ["groß", "klein"]),
    ],
)
def test_encodings_of_other_scripts(encoding, header, towns, classes, save, read):
    rows = [f"{row % 7},{towns[row % 3]},{classes[row // 2 % 2]}" for row in range(40)]
    result = read(save("\n".join([f"{header},y", *rows]).encode(encoding)))
    assert result.encoder.classes == tuple(classes) and "not UTF-8" in result.notes
    assert set(result.encoder.inputs.columns[1].labels.names) == set(towns)


def test_points_beside_decimal_commas_in_a_workbook_need_the_option(stored, read, refusal):
    path = stored(measurements().assign(income="12.345", change="0,5"), "xlsx")
    assert "--decimal" in refusal(path)
    assert read(path, decimal=",").source.inputs.find("income").numbers[0] == 12345


@pytest.mark.parametrize(
    ("suffix", "option"),
    [("csv", {"sheet": "A"}), ("xlsx", {"delimiter": ";"}), ("parquet", {"header": 1})],
)
def test_an_option_of_another_format_is_refused(suffix, option, stored, read, refusal):
    path = stored(measurements(), suffix)
    assert f"--{next(iter(option))} applies to" in refusal(path, **option)
    with pytest.raises(DataError, match="applies to"):
        files.read_unlabelled(path, read(path).encoder, files.ReadOptions(**option))


def test_stored_options_without_an_edition_keep_their_meaning(stored, table, read, save):
    options = files.ReadOptions.from_dict({"target": "y", "sheet": "A"})
    assert "edition" not in options.to_dict()
    path = table(x=["AA", "Aa", "b"], y=["EU", "NA", "AS", "AS", "EU"])
    source = files.read_labelled(path, options)
    encoder = files.fit_encoder(source, np.arange(len(source)))
    assert source.dropped == 8 and encoder.input_shape == (2,)
    assert encoder.to_dict()["format"] == 1
    found = encoded(files.Encoder.from_dict(encoder.to_dict()), save("x,z\nNA,1\naa,1\n"))
    assert not found.is_declined.any()

    frame = pd.DataFrame({"x": np.arange(ROWS) % 7, "y": np.arange(ROWS).astype("m8[ms]")})
    frame.loc[ROWS] = frame.sum()
    source = files.read_labelled(stored(frame.astype({"y": "m8[ms]"}), "parquet"), options)
    assert quantities(source.target).tolist() == [*range(ROWS), sum(range(ROWS))]
