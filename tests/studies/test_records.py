import json
import math

import numpy as np
import pytest
from scipy import optimize, special, stats

from pyro_pacbnn.cli import main as pacbnn
from pyro_pacbnn.workflow.recipes import RECIPES
from pyro_pacbnn.workflow.settings import Settings, Training
from studies import records


@pytest.fixture(scope="module")
def results():
    return json.loads(records.RESULTS.read_text())


def kl_inverse(risk, budget):
    def excess(p):
        return special.rel_entr(risk, p) + special.rel_entr(1 - risk, 1 - p) - budget

    return optimize.brentq(excess, risk, 1 - 1e-12, xtol=1e-14)


def kl_bound(risk, cost, n):
    return kl_inverse(risk, (cost + math.log(2 * math.sqrt(n))) / n)


def catoni_bound(risk, cost, n):
    rates = np.geomspace(1 / 256, 16, 25)
    return min((1 - np.exp(-rates * risk - (cost + math.log(25)) / n)) / (1 - np.exp(-rates)))


@pytest.mark.parametrize("row", records.ROWS)
def test_each_record_is_of_the_present_recipe_and_follows_from_its_parts(row, results):
    assert Settings.from_dict(results[row]["settings"]) == records.settings_of(row)
    c = results[row]["certificate"]
    assert results[row]["test"]["risk"] < c["bound"]
    if c["predictor"] == "ensemble":
        errors = round(c["empirical_risk"] * c["n"])
        exact = stats.beta.isf(0.035 / c["choices"], errors + 1, c["n"] - errors)
        assert c["bound"] == pytest.approx(exact, rel=1e-6)
        return
    risk = kl_inverse(c["empirical_risk"], -math.log(c["delta_mc"]) / c["draws"])
    cost = c["kl"] + math.log(c["choices"] / (0.035 - c["delta_mc"]))
    expected = {"kl": kl_bound, "catoni": catoni_bound}[c["inequality"]](risk, cost, c["n"])
    assert c["bound"] == pytest.approx(expected, rel=1e-6)


def test_the_manual_shows_the_stored_results(results):
    assert records.table(results) in records.PAGE.read_text(encoding="utf-8")


def test_a_row_is_run_once_verified_and_tabulated(tmp_path, monkeypatch):
    tiny = Settings(net="linear", prior="gaussian", training=Training(epochs=1), passes=1)
    monkeypatch.setattr(records, "RECIPES", RECIPES | {"digits": {"tiny": tiny}})
    monkeypatch.setitem(RECIPES, "digits", {"tiny": tiny})
    monkeypatch.setattr(records, "ROWS", ["digits/tiny", "mnist/data-free"])
    monkeypatch.setitem(records.PUBLISHED, "digits/tiny", "none")
    commands = []

    def in_process(*arguments):
        commands.append(arguments[0])
        with pytest.raises(SystemExit) as stop:
            pacbnn(arguments)
        assert not stop.value.code

    monkeypatch.setattr(records, "pacbnn", in_process)
    page, stored = tmp_path / "page.md", tmp_path / "results.json"
    page.write_text(f"before\n{records.START}\nold\n{records.END}\nafter\n")
    arguments = ["digits/tiny", f"--cache={tmp_path}", f"--results={stored}", f"--page={page}"]
    records.main(arguments)
    first = stored.read_text()
    records.main(arguments)

    assert commands == ["run", "verify"] * 2
    assert stored.read_text() == first
    text = page.read_text()
    assert text.startswith("before") and text.endswith("after\n") and "\nold\n" not in text
    shown = float(text.split("**")[1])
    assert 0 <= shown - json.loads(first)["digits/tiny"]["certificate"]["bound"] < 1e-4
    assert "| mnist | `data-free` | not run |" in text
