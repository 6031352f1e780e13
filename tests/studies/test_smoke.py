import csv
import math
from importlib import import_module
from itertools import product
from pathlib import Path

import pytest

import pyro_pacbnn as pb
from studies import STUDIES, binary, classification, depth, ood, prior_scale, training_settings
from studies.common.data import Data, load
from studies.common.protocol import CHOSEN
from studies.common.published import published
from studies.runner import OwnPrior, Preset
from studies.runner.main import main

RESULTS = Path(__file__).parents[2] / "studies" / "results" / "cpu"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


def rows(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def trainings(study, preset, arm="paper-sgd"):
    def behind(planned):
        own = {planned.key} if planned.function.__name__ == "train" else set()
        return own.union(*map(behind, planned.needs.values()))

    return set().union(*map(behind, study.cells(Preset(preset, arm=arm)).values()))


@pytest.mark.usefixtures("few_draws")
@pytest.mark.parametrize("name", STUDIES)
def test_smoke_preset_writes_tables_of_numbers(name, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("PACBNN_DATA", str(tmp_path / "no-data"))
    assert main([name, "--preset=smoke", f"--cache={cache}", f"--out={tmp_path}"]) == 0
    assert not (tmp_path / "no-data").exists()
    page = (tmp_path / name / "README.md").read_text(encoding="utf-8")
    assert "Preset `smoke`, seed 0." in page
    assert all(f"({path.name})" in page for path in (tmp_path / name).glob("*.[cp][sn][vg]"))
    tables = [rows(path) for path in (tmp_path / name).glob("*.csv")]
    assert tables
    for table in tables:
        assert not any("nan" in row.values() for row in table)
        assert any("not run" not in row.values() for row in table)


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.parametrize("preset", ["cpu", "paper"])
def test_full_presets_plan_cells_that_depend_on_the_seed(name, preset):
    study = import_module(f"studies.{name.replace('-', '_')}")
    first, second = ({c.key for c in study.cells(Preset(preset, s)).values()} for s in (0, 1))
    assert first
    assert first != second


@pytest.mark.parametrize(
    ("study", "table"),
    [(prior_scale, "table1"), (binary, "table6"), (classification, "tables3and7")],
)
def test_paper_preset_scores_every_published_row(study, table):
    scores = {label[:-1] for label in study.cells(Preset("paper")) if label[-1] == "score"}
    ours = {label for label in scores if {"wide-bnn", "tempered-bnn"} & {*label}}
    assert len(scores - ours) == len(published(table))


def test_studies_share_their_trained_models():
    assert trainings(ood, "paper") <= trainings(classification, "paper")
    assert len(trainings(depth, "cpu") & trainings(prior_scale, "cpu")) == 2
    # Six dropout rates, each for softmax and MC dropout at once, two priors, and the wide BNN.
    assert len(trainings(classification, "paper")) == 3 * (6 + 2) + 1


def test_the_converged_arm_has_three_seeds_on_mnist_and_boston_and_no_model_of_the_other():
    converged = trainings(prior_scale, "cpu", "converged")
    assert len(converged) == 4 * (3 + 1) and not converged & trainings(prior_scale, "cpu")
    boston = depth.cells(Preset("cpu"))["boston", 2, "score"].needs.values()
    splits = {fold.settings["model"].data for seed in boston for fold in seed.needs.values()}
    assert {(data.seed, data.fold) for data in splits} == {*product(range(3), range(5))}


def test_the_papers_arm_runs_and_both_arms_have_the_same_columns(cache, tmp_path):
    options = ["--preset=smoke", "--arm=paper-sgd", f"--cache={cache}", f"--out={tmp_path}"]
    assert main(["depth", *options]) == 0
    assert "epochs of SGD" in (tmp_path / "depth" / "README.md").read_text(encoding="utf-8")
    folders = (tmp_path, RESULTS, RESULTS.with_name("cpu-paper-sgd"))
    assert len({(*rows(folder / "depth" / "bounds.csv")[0],) for folder in folders}) == 1


PRIOR = """
import pyro, pyro.distributions as dist
def mine(site):
    return dist.Normal(0.0, {})
"""


@pytest.mark.slow
def test_a_users_prior_stands_beside_the_papers_and_an_edit_is_noticed(cache, tmp_path):
    def kls(scale):
        (tmp_path / "p.py").write_text(PRIOR.format(scale))
        options = ["--preset=smoke", f"--cache={cache}", f"--out={tmp_path}"]
        options += [f"--prior={tmp_path / 'p.py'}:mine", "--prior=laplace:0.3"]
        assert main(["binary", *options]) == 0
        table = rows(tmp_path / "binary" / "bounds.csv")
        return {row["prior"]: row["KL"] for row in table if row["KL"] != "not run"}

    wide, latent = kls("1.0"), kls('pyro.sample("scale", dist.LogNormal(-2.0, 0.5))')
    assert wide.keys() == {"the study's", "p.py:mine", "laplace:0.3"}
    assert len([*(tmp_path / "binary").glob("*.nc")]) == 3
    assert wide["the study's"] == latent["the study's"]
    assert len({*wide.values(), *latent.values()}) == 4


def test_a_users_prior_reaches_each_study_that_has_one_and_spares_the_committed_results(
    tmp_path, capsys
):
    (tmp_path / "p.py").write_text(PRIOR.format(1.0))
    spec = f"{tmp_path / 'p.py'}:mine"
    own = Preset("cpu", priors=(OwnPrior.read(spec),), prior=OwnPrior.read(spec))
    assert own.folder == "cpu-own-p-mine"
    without = {
        "defaults",
        "logistic",
        "coverage",
        "monitor",
        "related-rows",
        "unfamiliar",
        "quantities",
        "tables",
        "table-settings",
        "cnn-settings",
        "training-settings",
        "guides",
    }
    for name in {*STUDIES} - without:
        study = import_module(f"studies.{name.replace('-', '_')}")
        usual, changed = ({c.key for c in study.cells(p).values()} for p in (Preset("cpu"), own))
        assert usual != changed
    for arguments, cause in [
        (["logistic", f"--prior={spec}"], "does not apply to logistic"),
        (["depth", f"--prior={spec}s"], "defines no 'mines'"),
    ]:
        with pytest.raises(SystemExit):
            main(arguments)
        assert cause in capsys.readouterr().err


def test_the_studies_use_what_the_settings_study_chose():
    chosen = {
        row["family"]: {name: float(row[name]) for name in CHOSEN[row["family"]]}
        for row in rows(RESULTS / "settings" / "settings.csv")
        if row["chosen"]
    }
    assert chosen == CHOSEN


@pytest.mark.parametrize("grid", ["resting", "memory", "horseshoe", "stages"])
def test_each_rival_of_a_training_default_trains_another_model(grid):
    cells = training_settings.cells(Preset("smoke"))
    planned = [cell for label, cell in cells.items() if label[0] == grid]
    losses = {cell.function(**cell.settings)["validation NLL"] for cell in planned}
    assert len(losses) == len(planned) > 1


def test_validation_holds_out_training_rows():
    whole, split = (load(Data(name="mnist", stand_in=True, validation=v)) for v in (False, True))
    everything, kept, held = (
        {tuple(image.flatten().tolist()) for image in pair[0]}
        for pair in (whole.train, split.train, split.test)
    )
    assert kept | held == everything
    assert len(held) == len(everything) // 6 == len(everything) - len(kept)


def test_boston_losses_return_to_the_units_of_the_target():
    splits = load(Data(name="boston", stand_in=True))
    raw = pb.load_dataset("diabetes").train[1]
    assert splits.train[1].var().item() == pytest.approx(1.0)
    assert math.sqrt(splits.loss_unit) == pytest.approx(raw.std().item(), rel=0.15)
