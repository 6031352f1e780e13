"""A table gives the same encoded rows as CSV, Parquet and a DataFrame, or a refusal."""

import datetime as dt
import io
import itertools
import json
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest

from pyro_pacbnn.data import files
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.encode.targets import unit_note
from pyro_pacbnn.tables.read.cells import NAN_IN_PANDAS
from pyro_pacbnn.tables.read.typed import frame_table
from pyro_pacbnn.tables.sources import new_examples
from tests.awkward_tables import TARGET, awkward_table

FORMS = ("csv", "parquet", "frame")


def through_csv(frame, **options):
    return pd.read_csv(io.StringIO(frame.to_csv(index=False)), **options)


@pytest.fixture
def source_of(save):
    """Read a DataFrame in one of the forms: for training, or else for an encoder."""

    def source_of(frame, form, encoder=None, **options):
        given = files.ReadOptions(**options)
        if form == "frame" and encoder:
            given = encoder.inputs.with_spellings(given)
            return new_examples(frame_table(frame, given), encoder.inputs, given)
        if form == "frame":
            table = frame_table(frame, given)
            lines = range(len(frame))
            return files.Source(inputs=table, target=table.find(TARGET), options=given, lines=lines)
        content = frame.to_csv(index=False) if form == "csv" else frame.to_parquet(index=False)
        path = save(content, f".{form}")
        if encoder:
            return files.read_unlabelled(path, encoder, given)
        return files.read_labelled(path, replace(given, target=TARGET))

    return source_of


@pytest.fixture
def train(source_of):
    """An encoder that has been through JSON. A column alone gets a target, and 60 rows."""

    def train(table, form, *, as_released=False, **options):
        if not isinstance(table, pd.DataFrame):
            column = pd.Series(table)
            table = pd.DataFrame({"x": column.iloc[np.arange(60) % len(column)].array})
            table[TARGET] = ["a", "b"] * 30
        source = source_of(table, form, **options)
        stored = files.fit_encoder(source, np.arange(len(table) // 2)).to_dict()
        for column in stored["inputs"]["columns"] if as_released else ():
            del column["kind"]
            column.pop("nan_share", None)
        return files.Encoder.from_dict(json.loads(json.dumps(stored)))

    return train


@pytest.fixture
def encode(source_of):
    def encode(encoder, table, form, **options):
        if not isinstance(table, pd.DataFrame):
            table = pd.DataFrame({"x": table, "other": 1})
        return encoder.encode(source_of(table, form, encoder, **options)).x

    return encode


def expected_inputs(table, encoder, not_missing):
    """The encoding of `awkward_table`, from its values and with pandas alone."""
    parts = []
    for column in encoder.inputs.columns:
        values = table[column.name]
        if hasattr(column, "labels"):
            values = values.astype(object)
            values = values if not_missing else values.mask(values.isin(["NA", "null"]))
            present = sorted(values.dropna().unique(), key=lambda value: str(value).lower())
            blank = [values.isna()] if values.isna().any() else []
            known = [values.isin([value]) for value in present]
            are_numbers = column.name in ("visits", "notice")
            parts += known + blank if are_numbers else blank + known
            continue
        if values.dtype.kind == "m":
            values = values.dt.total_seconds()
        elif column.name in ("admitted", "called", "born", "billed", "shift"):
            values = (pd.to_datetime(values, utc=True) - pd.Timestamp(0, tz="UTC")).dt
            values = values.total_seconds() / 86400
        values = values.astype(float)
        first = values[: len(values) // 2]
        parts.append(((values - first.mean()) / first.std(ddof=0)).fillna(0))
        parts += [values.isna()] if values.isna().any() else []
    return np.column_stack(parts).astype(float)


@pytest.mark.parametrize("seed", range(6))
def test_every_form_in_training_and_in_prediction_gives_the_same_rows(seed, train, encode):
    table = awkward_table(seed, 200)
    options = {
        "categorical": ["visits", "notice", "shift"] if seed % 2 else [],
        "not_missing": ["NA", "null"] if seed % 3 else [],
        "exact_labels": seed == 5,
    }
    rewritten = table.assign(
        wait=table["wait"].dt.as_unit("ns" if seed % 2 else "ms"),
        called=table["called"].dt.tz_convert("America/Lima"),
        admitted=table["admitted"].dt.date,
        billed=pd.to_datetime(table["billed"]),
        smokes=table["smokes"].astype(bool),
        ward=table["ward"].astype(object),
    )
    if not options["exact_labels"]:
        rewritten["urgent"] = table["urgent"].astype(int)
        rewritten["insured"] = table["insured"].astype("boolean").astype(float)
        rewritten["visits"] = table["visits"].astype(float).astype("category")
    for trained_on in FORMS:
        encoder = train(table, trained_on, **options)
        assert [column.name for column in encoder.inputs.columns] == list(table.columns[:-1])
        expected = expected_inputs(table, encoder, options["not_missing"])
        for new, form in itertools.product([table, rewritten], FORMS):
            np.testing.assert_allclose(encode(encoder, new, form), expected, atol=1e-5)
        as_text = through_csv(table, keep_default_na=False)
        np.testing.assert_allclose(encode(encoder, as_text, "frame"), expected, atol=1e-5)
        with pytest.raises(DataError, match="keep_default_na=False"):
            encode(encoder, through_csv(table), "frame")
        # A row alone is read as it is among the others.
        for row, form in zip(np.flatnonzero(table["complication"].notna()), FORMS, strict=False):
            alone = encode(encoder, table.iloc[[row]], form)
            np.testing.assert_allclose(alone, expected[[row]], atol=1e-5)


@pytest.mark.parametrize(
    "values",
    [
        [dt.time(1, 2), dt.time(3, 4, 5, 600), dt.time(23, 0)],
        pd.Series([dt.timedelta(hours=1), dt.timedelta(-2, 1.5), dt.timedelta(1)], dtype=object),
        pd.to_datetime(["2024-01-31 05:00", "2024-07-01 00:00", None]).tz_localize("Europe/Berlin"),
        pd.array([1234567890123456, 1234567890123457, None]),
        [True, False, None],
    ],
    ids=["times", "timedelta objects", "zoned", "long codes", "truth values"],
)
@pytest.mark.parametrize("exact_labels", [False, True])
def test_categories_match_by_value(values, exact_labels, train, encode):
    for trained_on in FORMS:
        encoder = train(values, trained_on, categorical="x", exact_labels=exact_labels)
        expected = encode(encoder, values, trained_on)
        assert sorted(expected.tolist()) == sorted(np.eye(3).tolist())
        for form in FORMS:
            np.testing.assert_array_equal(encode(encoder, values, form), expected)


@pytest.mark.parametrize("form", FORMS)
def test_long_codes_that_pandas_made_floats(form, train, encode):
    codes = [1234567890123456, 1234567890123457, 2**53 + 3]
    encoder = train(codes, "csv", categorical="x")
    np.testing.assert_array_equal(encode(encoder, np.array(codes[:2], float), form), np.eye(3)[:2])
    assert not encode(encoder, [2**53 + 4], form).any()
    with pytest.raises(DataError, match="may or may not be"):
        encode(encoder, np.array(codes, float), form)


HOURS = pd.to_timedelta([1, 30, 7], "h")
YEARS = pd.period_range("2020", periods=3, freq="Y")[[0, 2, 1]]
DATES = ["01/02/2024", "01/03/2024"]


@pytest.mark.parametrize(
    ("trained", "trained_on", "options", "new", "form", "cause"),
    [
        (HOURS, "parquet", {}, [1, 30], "csv", "a number without a unit"),
        (HOURS, "frame", {"numeric": "x"}, [1, 30], "frame", "a number without a unit"),
        (HOURS, "csv", {}, ["soon"], "csv", "not a duration"),
        ([1, 30, 7], "csv", {}, HOURS, "parquet", "did not in training"),
        ([1, 30, 7], "csv", {}, HOURS, "frame", "did not in training"),
        ([1, 30, 7], "csv", {"numeric": "x"}, [True, False], "frame", "not a number"),
        (YEARS, "frame", {}, YEARS, "parquet", "periods now"),
        (YEARS, "parquet", {}, YEARS, "csv", "periods in training"),
        (
            ["7", "007", "a"],
            "csv",
            {"categorical": "x", "exact_labels": True},
            [7],
            "frame",
            "'007'",
        ),
        (
            [1.0, 2.0],
            "csv",
            {"categorical": "x", "exact_labels": True},
            [1],
            "csv",
            "spelled '1.0'",
        ),
        (DATES, "csv", {"categorical": "x"}, pd.to_datetime(DATES), "frame", "written like"),
    ],
)
def test_what_cannot_be_compared_is_refused(
    trained, trained_on, options, new, form, cause, train, encode
):
    encoder = train(trained, trained_on, **options)
    with pytest.raises(DataError, match=cause):
        encode(encoder, new, form)


@pytest.mark.parametrize("dtype", [float, object, "category"])
def test_stored_numbers_of_any_dtype_ignore_the_decimal_mark(dtype, train):
    encoder = train(pd.Series([1.125, 2.375], dtype=dtype), "frame", numeric="x", decimal=",")
    assert encoder.inputs.columns[0].mean == 1.75


def test_a_float_among_texts_ignores_the_decimal_mark(train):
    assert train([1.125, "2,375"], "frame", decimal=",").inputs.columns[0].mean == 1.75


def test_a_date_that_means_missing(train, encode):
    dates = pd.to_datetime(["2024-01-01", "1900-01-01", "2024-01-03"])
    for trained_on, form in itertools.product(FORMS, FORMS):
        encoder = train(dates, trained_on, missing="1900-01-01")
        assert encode(encoder, dates, form).tolist() == [[-1, 0], [0, 1], [1, 0]]


def test_a_released_encoder_keeps_its_ticks(train, encode):
    hours = HOURS.as_unit("us")
    ticks = hours.astype("int64").to_numpy()
    encoder = train(ticks, "parquet", as_released=True)
    expected = (ticks - ticks.mean()) / ticks.std()
    np.testing.assert_allclose(encode(encoder, hours, "parquet")[:, 0], expected, rtol=1e-6)
    assert "kind" not in encoder.to_dict()["inputs"]["columns"][0]
    with pytest.raises(DataError, match="did not record the unit"):
        encode(encoder, hours, "frame")
    with pytest.raises(DataError, match="not a number"):
        encode(encoder, hours, "csv")


def test_a_released_encoder_keeps_a_rare_spelling_unseen(train, encode):
    encoder = train([False, True], "csv", as_released=True)
    assert encode(encoder, ["True", "1"], "csv").tolist() == [[0, 1], [0, 0]]
    assert encode(encoder, [0, 1], "frame").tolist() == [[1, 0], [0, 1]]
    with pytest.raises(DataError, match="training spelled 'False'"):
        encode(encoder, [0, 1], "csv")


def test_only_what_format_1_would_misread_is_format_2(train):
    train = partial(train, edition=1)
    dates = pd.to_datetime(["2024-01-01", "1900-01-01", "2024-01-03"])
    assert (
        train(awkward_table(0, 60).drop(columns=["wait", "notice"]), "csv").to_dict()["format"] == 1
    )
    assert train(HOURS, "parquet").to_dict()["format"] == 2
    assert train([True, False], "csv", numeric="x").to_dict()["format"] == 2
    assert train(dates, "parquet", missing="1900-01-01").to_dict()["format"] == 2


def test_a_duration_as_the_target_names_its_unit(source_of):
    table = pd.DataFrame({"x": HOURS.repeat(10), TARGET: HOURS.repeat(10).as_unit("ms")})
    assert "is read in seconds." in unit_note(source_of(table, "parquet").target)


def test_a_frames_cells_keep_the_users_spelling():
    table = frame_table(pd.DataFrame({"a": [True], "b": [b"red"]}), files.ReadOptions())
    assert [cells.strings() for cells in table.columns] == [["True"], ["red"]]


WORDS = ["None", "Minor", None]  # The inputs are in the order blank, Minor, None.


def test_the_words_are_those_that_pandas_reads_as_nan():
    assert pd._libs.parsers.STR_NA_VALUES - {""} == NAN_IN_PANDAS


@pytest.mark.parametrize("as_released", [False, True])
@pytest.mark.parametrize("trained_on", ["csv", "parquet"])
def test_nan_may_have_been_the_category_none(trained_on, as_released, train, encode):
    encoder = train(WORDS, trained_on, as_released=as_released)
    for new in ([np.nan], ["Minor", None], ["none", None], ["None", "", None]):
        with pytest.raises(DataError, match=r"'None'.*keep_default_na=False"):
            encode(encoder, new, "frame")
    declared = pd.Categorical([None], categories=["None", "Minor"])
    for new in ([""], [None, "None"], declared):
        assert encode(encoder, new, "frame")[0].tolist() == [1, 0, 0]


def test_nan_is_refused_only_beside_such_a_category(train, encode):
    assert encode(train(["none", "Minor", None], "csv"), [None], "frame").tolist() == [[1, 0, 0]]
    with pytest.raises(DataError, match="keep_default_na=False"):
        encode(train(["none", "none", "None", "Minor"], "csv"), ["none", None], "frame")


def test_a_model_of_a_frame_knows_nan_as_its_frame_had_it(train, encode):
    encoder = train(WORDS, "frame")
    assert encode(encoder, [None] * 3, "frame").tolist() == [[1, 0, 0]] * 3
    with pytest.raises(DataError, match="keep_default_na=False"):
        encode(encoder, [None] * 30, "frame")
    with pytest.raises(DataError, match="keep_default_na=False"):
        encode(train(["None", "Minor", ""], "frame"), [None], "frame")


@pytest.mark.parametrize("form", FORMS)
def test_a_model_of_a_frame_that_lost_the_word_reads_it_as_blank(form, train, encode):
    lost = through_csv(pd.DataFrame({"x": WORDS, "other": 1}))["x"]
    assert encode(train(lost, "frame"), WORDS, form).tolist() == [[1, 0], [0, 1], [1, 0]]
