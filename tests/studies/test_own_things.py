"""Studies with the user's priors, data, network and guide, and the files that they write."""

import re
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from pyro.infer.mcmc.util import initialize_model

import studies
from studies import guides, priors
from studies.runner import Preset
from studies.runner.main import main
from studies.runner.own import OwnData

CODE = """
import pyro.distributions as dist
from pyro.infer.autoguide import AutoNormal
from torch import nn

def narrow(site):
    return dist.Normal(0.0, 0.01)

def net(shape, outputs):
    return nn.Linear(shape[0], outputs)

def guide(model):
    return AutoNormal(model)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(CODE)
    x = np.random.default_rng(0).normal(size=(400, 2))
    pd.DataFrame({"kind": np.where(x[:, 0] > 0, "a", "b"), "u": x[:, 0], "v": x[:, 1]}).to_csv(
        "t.csv", index=False
    )
    return tmp_path


def run(name, *options):
    assert main([name, "--preset=smoke", "--cache=cache", "--out=out", *options]) == 0
    return Path("out", name)


@pytest.mark.usefixtures("few_draws", "folder")
@pytest.mark.parametrize(("name", "usual"), [("priors", 2), ("prior-scale", 1)])
def test_a_study_takes_them_all_and_its_page_opens_a_posterior(name, usual, monkeypatch):
    own = ["--prior=mine.py:narrow", "--prior=laplace:0.5", "--data=t.csv", "--target=kind"]
    out = run(name, *own, "--net=mine.py:net", "--guide=mine.py:guide")
    table = pd.read_csv(out / "data.csv", index_col="name")
    assert {"your mine.py:narrow", "your laplace:0.5"} < {*table.index}
    assert table[["test_error", "elbo", "certificate"]].notna().all(axis=None)
    assert table.elbo.nunique() == len(table) == len([*out.glob("*.nc")]) == usual + 2
    page = (out / "README.md").read_text("utf-8")
    assert "--data t.csv --target kind --net mine.py:net --guide mine.py:guide" in page
    monkeypatch.chdir(out)
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], names := {})
    assert names["idata"]["posterior"]["weight"].shape[2:] == (2, 2)


@pytest.mark.usefixtures("few_draws", "folder")
def test_related_rows_get_no_certificate():
    rng = np.random.default_rng(0)
    visits = rng.normal(size=(80, 6)).repeat(10, 0) + 0.01 * rng.normal(size=(800, 6))
    table = pd.DataFrame(visits, columns=[*"uvwxyz"])
    table.assign(kind=rng.choice(["a", "b"], 80).repeat(10)).to_csv("t.csv", index=False)
    out = run("prior-scale", "--data=t.csv", "--target=kind")
    assert "certificate" not in pd.read_csv(out / "data.csv")
    assert "No certificate, and the test figures are too good" in (out / "README.md").read_text()


@pytest.mark.usefixtures("folder")
def test_edited_data_is_another_setting():
    before = OwnData.read("t.csv", "kind")
    Path("t.csv").write_text(Path("t.csv").read_text() + "a,1,1\n")
    after = OwnData.read("t.csv", "kind")
    keys = ({c.key for c in priors.cells(Preset("cpu", data=d)).values()} for d in (before, after))
    assert set.isdisjoint(*keys)
    with pytest.raises(RuntimeError, match="edited during the run"):
        before.load()


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("depth --data digits", "--data does not apply to depth"),
        ("guides --net linear", "--net does not apply to guides"),
        ("depth --preset quick", "--preset quick does not apply to depth"),
        ("priors --guide wide", "Unknown --guide 'wide'"),
        ("priors --prior cauchy", "Unknown --prior"),
        ("priors --prior split", "is trained on the data"),
        ("priors --target kind", "names a column of --data"),
        ("priors --data t.csv --target sort", "sort"),
        ("priors --data absent.csv", "absent.csv"),
    ],
)
def test_an_option_that_cannot_be_heeded_is_refused(arguments, cause, capsys):
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert cause in capsys.readouterr().err


def test_the_quick_preset_runs_only_the_studies_that_have_one(monkeypatch):
    chosen = []
    monkeypatch.setattr("studies.runner.main.run", lambda found, *_, **__: chosen.extend(found))
    main(["--preset=quick"])
    assert sorted(chosen) == ["prior-scale", "priors"]
    assert {*chosen} < {*studies.STUDIES}


@pytest.mark.parametrize("net", guides.NETS)
def test_the_potential_that_nuts_follows_is_the_models(net):
    bnn = guides.model(net, 0)
    ours = guides.potential(bnn, guides.curve())
    stock = initialize_model(bnn.model, guides.curve())[1]
    points = torch.randn(3, 3 * guides.HIDDEN + 1, generator=torch.Generator().manual_seed(0)) / 10
    gaps = [float(stock(guides.weights_at(bnn)(z)) - ours({"z": z})) for z in points]
    assert gaps == pytest.approx([gaps[0]] * 3, abs=0.01)


@pytest.mark.usefixtures("few_draws", "folder")
def test_the_manuals_way_from_three_priors_to_a_study_and_a_plot(monkeypatch):
    monkeypatch.setattr(priors, "DATA", ("mnist",))
    page = (Path(__file__).parents[2] / "docs/comparing.md").read_text("utf-8")
    own_priors, plot = re.findall(r"```py\n(.*?)```", page, re.S)
    Path("my_priors.py").write_text(own_priors)
    options = re.findall(r"```sh\n.*? -- (.*?)```", page, re.S)[0].replace("\\\n", "").split()
    assert main(["priors", *options, "--preset=smoke", "--cache=cache"]) == 0
    matplotlib.use("agg")
    exec(plot, names := {})
    assert names["idata"]["posterior"]["layer_std"].shape[-1] == 4
