import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from studies.runner import Preset, cell
from studies.runner.cells import Cache
from studies.runner.execution import compute
from studies.runner.main import main, run
from studies.runner.repeats import mean_of

SUMS = "n,value,value (source)\n1,2,9.0\n2,5,9.0\n3,10,9.0\n"


def run_toy(toy, seed=0, **options):
    cache = Cache(toy.HERE / "cache")
    return run({"toy": toy}, Preset("smoke", seed), cache=cache, out=toy.HERE / "out", **options)


def read(toy, name):
    return (toy.HERE / name).read_text()


def test_the_page_has_our_value_the_source_and_how_it_was_made(toy):
    assert run_toy(toy)
    assert read(toy, "out/toy/sums.csv") == SUMS
    page = read(toy, "out/toy/README.md")
    for text in ("| 3 | 10 [9.0] |", "Preset `smoke`, seed 0.", "- A departure.", "3 of 3 cells"):
        assert text in page


def test_a_cell_is_computed_once_for_each_of_its_settings(toy):
    run_toy(toy)
    run_toy(toy)
    assert read(toy, "calls") == "1 2 3 "
    run_toy(toy, seed=1)
    assert read(toy, "calls") == "1 2 3 1 2 3 "
    assert "3,12,9.0" in read(toy, "out/toy/sums.csv")


def test_a_failed_cell_loses_only_those_that_need_it_and_is_tried_again(toy):
    (toy.HERE / "fail-2").touch()
    assert not run_toy(toy)
    assert read(toy, "out/toy/sums.csv") == SUMS.replace("2,5,", "2,not run,")
    assert "Failed: 2: RuntimeError: no square of 2" in read(toy, "out/toy/README.md")
    (toy.HERE / "fail-2").unlink()
    assert run_toy(toy)
    assert read(toy, "calls") == "1 2 3 2+ "
    assert read(toy, "out/toy/sums.csv") == SUMS


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_study_resumes_inside_the_cell_that_was_running(toy):
    (toy.HERE / "kill-2").touch()
    script = (
        "import toy_study as toy; from studies.runner.main import Cache, Preset, run\n"
        "run({'toy': toy}, Preset('smoke'), cache=Cache(toy.HERE / 'cache'), out=toy.HERE / 'out')"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert run_toy(toy, cached_only=True)
    assert read(toy, "out/toy/sums.csv").count("not run") == 2
    assert run_toy(toy)
    assert read(toy, "calls") == "1 2 2+ 3 "
    assert read(toy, "out/toy/sums.csv") == SUMS
    assert not list(toy.HERE.glob("cache/*.scratch"))


@pytest.mark.parametrize("suffix", ["json", "raw.bin"])
def test_a_cache_file_that_was_cut_short_is_computed_again(toy, suffix):
    cache, planned = Cache(toy.HERE / "cache"), toy.cells(Preset("smoke"))[3]
    compute([planned], cache)
    (cache.folder / f"{planned.key}.{suffix}").write_bytes(b"")
    assert planned not in cache
    compute([planned], cache)
    assert cache.load(planned) == {"value": 10, "raw": b"\x01\x03"}


def test_other_code_makes_a_cell_stale(toy, monkeypatch):
    run_toy(toy)
    (toy.HERE / "toy_study.py").write_text(read(toy, "toy_study.py") + "# An edit.")
    stale = Cache(toy.HERE / "cache", keep_stale=True)
    assert run({"toy": toy}, Preset("smoke"), cache=stale, out=toy.HERE / "out")
    assert read(toy, "calls") == "1 2 3 "
    assert "6 of the 6 cells behind them come from earlier code" in read(toy, "out/toy/README.md")
    run_toy(toy)
    monkeypatch.setattr("studies.runner.sources.checksum", lambda file: "another library")
    run_toy(toy)
    assert read(toy, "calls") == "1 2 3 " * 3
    assert "earlier code" not in read(toy, "out/toy/README.md")


def test_repeats_give_the_mean_and_the_standard_deviation():
    runs = {f"run {x}": {"x": x, "word": str(x)} for x in (1.0, 2.0, 6.0)}
    spread = {"x": pytest.approx(7**0.5)}
    assert mean_of(**runs) == {"x": 3.0, "word": "1.0", "runs": 3, "spread": spread}


def test_stages_order_the_work_and_do_not_change_the_key(toy):
    late, early, shared = (
        cell(toy.square, stage=stage, number=number, seed=0)
        for stage, number in [(2, 1), (1, 2), (3, 2)]
    )
    compute([late, shared, early], Cache(toy.HERE / "cache"))
    assert read(toy, "calls") == "2 1 "


def test_results_must_be_plain_data(tmp_path):
    def returns(*, kind):
        return {"value": np.array([1.5, np.inf]) if kind == "array" else object()}

    good, bad = (cell(returns, kind=kind) for kind in ("array", "object"))
    errors = compute([bad, good], Cache(tmp_path))
    assert list(errors) == [bad.key]
    assert "plain data" in errors[bad.key]
    assert Cache(tmp_path).load(good) == {"value": [1.5, np.inf]}


def test_a_broken_report_does_not_lose_the_other_studies(toy):
    broken = SimpleNamespace(cells=toy.cells, report=lambda preset, results: 1 / 0)
    studies, cache = {"broken": broken, "toy": toy}, Cache(toy.HERE / "cache")
    assert not run(studies, Preset("smoke"), cache=cache, out=toy.HERE / "out")
    assert read(toy, "out/toy/sums.csv") == SUMS


def test_an_empty_cache_does_not_overwrite_results(toy):
    run_toy(toy)
    run_toy(toy, seed=1, cached_only=True)
    assert read(toy, "out/toy/sums.csv") == SUMS


def test_an_unknown_study_lists_the_known_ones(capsys):
    with pytest.raises(SystemExit):
        main(["dept"])
    assert "unknown study 'dept': pass a FILE.py, or one of abstain, " in capsys.readouterr().err
