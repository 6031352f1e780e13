"""A study is one file, whose cells depend only on the code that it can reach."""

import re
from pathlib import Path

import pandas as pd
import pytest

import studies
from studies.runner.main import main
from studies.runner.sources import reachable

CLONE = Path(studies.__file__).parents[1]


def reached(file):
    return {path.relative_to(CLONE).as_posix() for path in reachable(file) if CLONE in path.parents}


@pytest.mark.usefixtures("few_draws")
def test_the_manuals_study_runs_outside_the_clone(tmp_path):
    page = (CLONE / "docs/studies.md").read_text("utf-8")
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.S | re.M)
    assert len(code.splitlines()) <= 25
    (tmp_path / "widths.py").write_text(code)
    assert main([str(tmp_path / "widths.py"), "--preset=smoke", f"--cache={tmp_path}"]) == 0
    folder = tmp_path / "results/smoke/widths"
    assert pd.read_csv(folder / "widths.csv").notna().sum().tolist() == [4] * 5
    assert "`nox -s studies -- widths.py --preset smoke" in (folder / "README.md").read_text()


def test_a_study_reaches_what_it_imports_and_no_other_study():
    files = reached(CLONE / "studies/defaults.py")
    assert {"pyro_pacbnn/training/fast_step.py", "studies/common/tables.py"} <= files
    assert not files & {"studies/depth.py", "pyro_pacbnn/cli/app.py", "pyro_pacbnn/runs/stored.py"}


@pytest.mark.parametrize(
    "code",
    [
        "import pyro_pacbnn as p\np.load_run",
        "import pyro_pacbnn\ngetattr(pyro_pacbnn, 'load_run')",
        "import pyro_pacbnn.errors\npyro_pacbnn.load_run",
        "def late():\n    from pyro_pacbnn import load_run",
    ],
)
def test_each_way_to_a_public_name_is_followed_through_a_users_other_file(code, tmp_path):
    (tmp_path / "helper.py").write_text(code)
    (tmp_path / "mine.py").write_text("import helper")
    assert "pyro_pacbnn/runs/stored.py" in reached(tmp_path / "mine.py")


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("", [], "defines no 'cells'"),
        ("def cells(preset): ...", [], "defines no 'report'"),
        ("", ["--scheduler=localhost:1"], "move your file there"),
    ],
)
def test_a_file_that_cannot_run_as_a_study_is_refused(code, options, message, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(SystemExit):
        main([str(tmp_path / "mine.py"), *options])
    assert message in capsys.readouterr().err
