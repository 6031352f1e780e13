"""A table as people really save it gives the same arrays as the clean one."""

import csv
import gzip
import io
import subprocess
import sys
import unicodedata
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from pyro_pacbnn.data import files
from pyro_pacbnn.errors import DataError
from pyro_pacbnn.tables.read import limits

_rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": _rng.integers(18, 80, 30),
        "Body mass": _rng.uniform(50, 99, 30).round(3),
        "city": ["Köln", "New York", "São Paulo"] * 10,
        "income": _rng.uniform(500, 90_000, 30).round(2),
        "y": ["bénin"] * 15 + ["malin"] * 15,
    }
)
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, *LINES = CLEAN.splitlines(keepends=True)
BODY = "".join(LINES)
PARQUET = FRAME.to_parquet(compression=None)
EUROPEAN = FRAME.to_csv(index=False, sep=";", decimal=",")


def expected_inputs():
    numbers = FRAME[["age", "Body mass", "income"]]
    scaled = ((numbers - numbers[::2].mean()) / numbers[::2].std(ddof=0)).to_numpy()
    return np.column_stack([scaled[:, :2], pd.get_dummies(FRAME["city"]), scaled[:, 2]])


def assert_clean(result):
    np.testing.assert_allclose(result.x, expected_inputs(), atol=1e-6)
    assert result.encoder.classes == ("bénin", "malin")
    assert result.y.tolist() == [0] * 15 + [1] * 15


VARIANTS = {
    "clean": (CLEAN, ""),
    "tabs": (CLEAN.replace(",", "\t"), ""),
    "bars": (CLEAN.replace(",", "|"), ""),
    "spaces": (FRAME.to_csv(index=False, sep=" "), ""),
    "decimal commas": (EUROPEAN, "decimal commas"),
    "decimal commas and a comma in a name": (EUROPEAN.replace("age", "age, in, years"), ""),
    "quoted decimal commas": (FRAME.to_csv(index=False, decimal=","), "decimal commas"),
    "byte-order mark": (CLEAN.encode("utf-8-sig"), ""),
    "utf-16": (CLEAN.replace(",", "\t").encode("utf-16"), ""),
    "utf-16 without a mark": (CLEAN.encode("utf-16-le"), ""),
    "windows-1252": (CLEAN.encode("cp1252"), "Windows-1252"),
    "decomposed accents": (unicodedata.normalize("NFD", CLEAN), ""),
    "crlf": (CLEAN.replace("\n", "\r\n"), ""),
    "cr": (CLEAN.replace("\n", "\r"), ""),
    "no last line end": (CLEAN.rstrip(), ""),
    "all quoted": (FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL), ""),
    "spaces around fields": (CLEAN.replace(",", " , "), ""),
    "no-break spaces": (CLEAN.replace("New York", "New\xa0York", 3), ""),
    "header case": (HEADER.upper() + BODY, ""),
    "blank rows": (HEADER + "\n,,,,\n  \n" + BODY + "\n\n", "3 lines left blank"),
    "title": ("Patients, 2024\n\n" + CLEAN, "1 line above the header"),
    "padded title": ("Patients;;;;\n" + EUROPEAN, "1 line above the header"),
    "title that is the target's name": ("y\n" + CLEAN, "1 line above the header"),
    "export details": ("Exported,2024-01-01\nRows,30\n" + CLEAN, "2 lines above the header"),
    "group names": ("body,body,life,life,result\n" + CLEAN, "1 line above the header"),
    "excel's hint": ("sep=;\n" + EUROPEAN, ""),
    "index column": (FRAME.to_csv(), "row number"),
    "index saved twice": (FRAME.reset_index(names="Unnamed: 0").to_csv(), "row number"),
    "trailing delimiter": (CLEAN.replace("\n", ",\n"), ""),
    "trailing delimiter below the header": (HEADER + BODY.replace("\n", ",\n"), ""),
    "two files joined": (HEADER + "".join([*LINES[:9], HEADER, *LINES[9:]]), "repeating"),
    "comment": (HEADER + "# first batch\n" + BODY, "1 line of comment"),
    "units": (HEADER + "years,kg,,EUR,\n" + BODY, "Dropped 1 row"),
    "totals": (CLEAN + "Total,2000,,900000,30\n", "1 line of totals"),
    "code fence": ("```csv\n" + CLEAN + "```\n", "below the table"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_equals_the_clean_table(name, save, read):
    content, note = VARIANTS[name]
    result = read(save(content))
    assert_clean(result)
    assert note in result.notes


def test_no_header_is_explained_and_the_option_reads_it(save, read, refusal):
    assert "--header 0" in refusal(save(BODY))
    assert_clean(read(save(BODY), header=0, target="column5"))


def test_a_file_of_numbers_without_a_header_is_noticed_whatever_the_target(save, refusal):
    path = save("".join(f"{i * 7 % 31}.5,{i % 2}\n" for i in range(1, 41)))
    assert "--header 0" in refusal(path, target="1")


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_a_compressed_table_equals_the_clean_one(suffix, tmp_path, read):
    FRAME.to_csv(tmp_path / f"table.csv.{suffix}", index=False)
    assert_clean(read(tmp_path / f"table.csv.{suffix}"))


def test_a_file_in_two_encodings_is_not_read_in_silence(save, read):
    assert "not UTF-8" in read(save(CLEAN.encode() + b"1,2,K\xf6ln,3,malin\n")).notes


def test_colour_codes_in_every_cell_do_not_hide_that_it_is_text(save, read):
    lines = (",".join(f"\x1b[1m{cell}\x1b[0m" for cell in ("1.5", "aab"[i % 3])) for i in range(30))
    text = "x,y\n" + "\n".join(line.replace("1.5", f"{i}.5") for i, line in enumerate(lines))
    assert read(save(text)).encoder.classes == ("a", "b")


def test_header_option_counts_lines_of_the_file(save, read, refusal):
    path = save("y,y,y,y,y\n\n" + CLEAN)
    assert_clean(read(path, header=3))
    assert "blank or past the end" in refusal(path, header=2)


def test_another_alphabet_needs_its_encoding(save, read, refusal):
    path = save(CLEAN.replace("bénin", "здоров").encode("cp1251", "replace"))
    assert "--encoding" in read(path).notes
    named = save(CLEAN.replace(",y", ",исход").encode("cp1251", "replace"))
    assert "--encoding" in refusal(named, target="исход")
    assert "здоров" in read(path, encoding="cp1251").encoder.classes
    assert "not a known" in refusal(path, encoding="klingon")


@pytest.mark.parametrize(
    ("content", "suffix", "cause"),
    [
        ("", ".csv", "is empty"),
        ("\n \n", ".csv", "is empty"),
        (HEADER, ".csv", "no rows"),
        (HEADER + "".join(LINES[10:20]), ".csv", "10 examples"),
        (CLEAN[:-12], ".csv", "Line 31 (starting"),
        (CLEAN + "40,70,5,Köln,100,malin\n", ".csv", "has 6 fields, but the header has 5"),
        (HEADER + "stray\n" + BODY, ".csv", "Line 2"),
        (HEADER + BODY.replace("New York", '"New York', 1), ".csv", "Line 3 has a quote"),
        (CLEAN.replace("age", "income"), ".csv", "2 columns are named 'income'"),
        (CLEAN, ".csv.gz", "cannot be unpacked"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-40], ".csv.gz", "cannot be unpacked"),
        (bytes(range(256)) * 4, ".csv", "not text"),
        (CLEAN, ".xlsx", "not an Excel workbook"),
        (CLEAN, ".parquet", "not a Parquet file"),
        (PARQUET.replace("bénin".encode(), b"b\xe9\xe9nin"), ".parquet", "damaged"),
        (CLEAN, ".npz", "not an .npz"),
        (CLEAN, ".xls", "Save it as .xlsx"),
        (CLEAN, ".pkl", "can run code"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_file_is_refused_by_its_cause(content, suffix, cause, save, refusal):
    assert cause in refusal(save(content, suffix))


def test_absent_file_and_absent_target(tmp_path, save, refusal):
    assert "no file or folder" in refusal(tmp_path / "nothing.csv")
    assert "Did you mean 'income'?" in refusal(save(CLEAN), target="incme")
    assert "--target. The columns are 'age'" in refusal(save(CLEAN), target=None)


def test_line_numbers_count_blank_lines_and_line_breaks_in_a_field(save, refusal):
    content = HEADER + '\n1,2,"two\nlines",3,malin\n1,oops,Köln,3,malin\n' + BODY
    assert "'oops' at line 5" in refusal(save(content))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


ROWS = [list(FRAME.columns), *FRAME.to_numpy().tolist()]


def test_excel_with_a_title_a_margin_and_other_sheets(tmp_path, read):
    shifted = [["Patients"], [], *([None, *row] for row in ROWS)]
    result = read(workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=shifted))
    assert_clean(result)
    assert "sheet 'data'" in result.notes


def test_two_fitting_sheets_need_the_option(tmp_path, read, refusal):
    path = workbook(tmp_path / "a.xlsx", old=ROWS[:25], new=ROWS)
    assert "--sheet with one of 'old', 'new'" in refusal(path)
    assert "no sheet 'newer'" in refusal(path, sheet="newer")
    assert_clean(read(path, sheet="New"))


def test_stored_numbers_ignore_the_decimal_mark_of_text_cells(tmp_path, read):
    frame = FRAME.assign(income=[str(value).replace(".", ",") for value in FRAME["income"]])
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for name in ("a.xlsx", "a.parquet"):
        for options in ({}, {"decimal": ","}):
            result = read(tmp_path / name, **options)
            assert_clean(result)
            assert result.encoder.inputs.columns[1].mean < 100  # 71.234 is not 71234


def test_parquet_with_an_index_categories_and_a_nested_column(tmp_path, read):
    frame = FRAME.astype({"city": "category"}).assign(tags=[[1, 2]] * 30)
    frame.set_axis(_rng.permutation(900)[:30]).to_parquet(tmp_path / "a.parquet")
    result = read(tmp_path / "a.parquet")
    assert_clean(result)
    assert "Left out column 'tags'" in result.notes


def test_stored_dates_and_gaps_equal_written_ones(tmp_path, read):
    frame = FRAME.assign(day=pd.date_range("2024-01-01", periods=30, freq="31h"), ok=[True] * 30)
    frame.loc[4, ["day", "income"]] = None
    frame.loc[:9, "ok"] = False
    frame.to_csv(tmp_path / "a.csv")
    frame.to_excel(tmp_path / "a.xlsx")
    frame.assign(day=frame["day"].dt.tz_localize("UTC")).to_parquet(tmp_path / "a.parquet")
    written = read(tmp_path / "a.csv").x
    assert written.shape == (30, 11)
    for name in ("a.xlsx", "a.parquet"):
        np.testing.assert_allclose(read(tmp_path / name).x, written, atol=1e-6)


@pytest.mark.parametrize(
    "limit", ["MAX_BYTES", "MAX_CELLS", "MAX_COLUMNS", "MAX_WIDTH", "MAX_VALUES"]
)
def test_limits(limit, save, refusal, monkeypatch):
    monkeypatch.setattr(limits, limit, 4)
    assert "limit" in refusal(save(CLEAN))
    assert "limit" in refusal(save(PARQUET, ".parquet"))


@pytest.mark.parametrize("suffix", [".xlsx", ".npz"])
def test_an_archive_is_measured_unpacked(suffix, save, refusal, monkeypatch):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(100_000))
    monkeypatch.setattr(limits, "MAX_BYTES", 10_000)
    assert "unpacked" in refusal(save(packed.getvalue(), suffix))


@pytest.mark.parametrize(
    "options",
    [{"task": "ranking"}, {"decimal": ";"}, {"delimiter": ",,"}, {"header": -1}, {"image_size": 0}],
)
def test_bad_option_is_named(options):
    with pytest.raises(DataError, match="--" + next(iter(options)).replace("_", "-")):
        files.ReadOptions(**options)


def test_options_survive_json_and_each_has_help():
    options = files.ReadOptions(drop=["a", "b"], missing="-999", delimiter="tab")
    assert (options.drop, options.missing, options.delimiter) == (("a", "b"), ("-999",), "\t")
    assert files.ReadOptions.from_dict(options.to_dict()) == options
    assert set(files.OPTION_HELP) == set(options.to_dict()) - {"edition"}


def test_reading_does_not_import_torch():
    script = "import sys, pyro_pacbnn.data.files; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
