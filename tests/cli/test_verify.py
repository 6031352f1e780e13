import json
from pathlib import Path

import pytest

from pyro_pacbnn.runs.folder import RunFolder

FILES = (
    *("run.json", "encoder.json", "certificate.json", "certificate-nll.json", "manifest.json"),
    *("model/model.json", "model/model.safetensors"),
)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", FILES)
def test_a_cut_altered_or_missing_file_is_refused_by_name(pacbnn, done, name):
    whole = (done / name).read_bytes()
    last_digit = max(whole.rfind(digit) for digit in b"12345678")
    altered = whole[:last_digit] + b"9" + whole[last_digit + 1 :]
    if name == "manifest.json":
        altered = whole.replace(b'"run.json": "', b'"run.json": "0')
    for damaged in (whole[: len(whole) // 2], altered, None):
        (done / name).unlink() if damaged is None else (done / name).write_bytes(damaged)
        for command in ("verify done", "predict done fruit.csv"):
            assert Path(name).name in pacbnn.error(command)


def test_an_edited_report_fails_verify_only_and_a_deleted_one_nothing(pacbnn, done):
    edit(done / "summary.json", data="other")
    assert "summary.json" in pacbnn.error("verify done")
    pacbnn("predict done fruit.csv")
    (done / "summary.json").unlink()
    pacbnn("verify done --no-data")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("certificate.json", {"bound": 0.001}),
        ("certificate.json", {"kl": 5.0}),
        ("certificate.json", {"n": 10_000}),
        ("certificate.json", {"delta": 0.001}),
        ("certificate.json", {"bound": "low"}),
        ("certificate-nll.json", {"bound": 0.001}),
    ],
)
def test_new_checksums_do_not_hide_an_edited_certificate(pacbnn, done, name, changes):
    edit(done / name, **changes)
    RunFolder(done).seal()
    assert name in pacbnn.error("verify done --no-data")


def test_new_checksums_do_not_hide_an_edited_encoder(pacbnn, done):
    encoder = json.loads((done / "encoder.json").read_text())
    encoder["inputs"]["columns"][0]["mean"] += 1
    edit(done / "encoder.json", **encoder)
    RunFolder(done).seal()
    assert "not the data" in pacbnn.error("verify done")


def test_data_that_moved_is_reported_and_data_that_changed_fails(pacbnn, done):
    Path("fruit.csv").rename("moved.csv")
    assert "not recomputed" in pacbnn("verify done").stdout
    assert "empirical risk matches" in pacbnn("verify done --data moved.csv").stdout
    Path("fruit.csv").write_text(Path("moved.csv").read_text().replace("melon", "=apple", 5))
    assert "not the data" in pacbnn.error("verify done")


def test_line_ends_may_change_and_a_later_format_asks_for_an_upgrade(pacbnn, done):
    for path in done.rglob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    pacbnn("verify done --no-data")
    edit(done / "manifest.json", format=99)
    assert "Upgrade" in pacbnn.error("verify done")
