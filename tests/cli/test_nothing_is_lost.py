import errno
import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from pyro_pacbnn.runs import reporting
from pyro_pacbnn.runs.folder import RunFolder

# It stops the run in the middle of the epoch after the first checkpoint of one stage.
FRAGILE_NET = """
import os, pathlib, signal
from torch import nn

class Fragile(nn.Linear):
    calls = 0

    def forward(self, x):
        if pathlib.Path(os.environ.get("STOP_AFTER", "never")).exists():
            Fragile.calls += 1
            if Fragile.calls == 2 and "KILL" in os.environ:
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            if Fragile.calls == 2:
                raise KeyboardInterrupt
        return super().forward(x)

def make(input_shape, outputs):
    return nn.Sequential(Fragile(input_shape[0], 4), nn.ReLU(), nn.Linear(4, outputs))
"""


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def numbers(folder):
    summary = json.loads(Path(folder, "summary.json").read_text())
    tensors = load_file(Path(folder, "model/model.safetensors"))
    return summary | {"seconds": None}, {name: value.tolist() for name, value in tensors.items()}


@pytest.fixture
def fragile(pacbnn):
    Path("net.py").write_text(FRAGILE_NET)
    return f"run fruit.csv --target fruit {pacbnn.quick} --net net.py:make"


def test_a_killed_run_resumes_to_the_numbers_of_an_unbroken_one(pacbnn, fragile):
    killed = subprocess.run(
        [sys.executable, "-m", "pyro_pacbnn", *fragile.split(), "--out", "broken"],
        env=os.environ | {"STOP_AFTER": "broken/checkpoints/posterior.safetensors", "KILL": "1"},
        capture_output=True,
    )
    assert killed.returncode not in (0, 1, 2, 130), killed.stderr
    assert "--resume" in pacbnn.error("verify broken")
    assert "--resume" in pacbnn.error(f"{fragile} --out broken")
    first_epoch = Path("broken/checkpoints/posterior.safetensors").read_bytes()

    pacbnn(f"{fragile} --out broken --resume")
    pacbnn(f"{fragile} --out unbroken")
    assert numbers("broken") == numbers("unbroken")
    assert not Path("broken/checkpoints").exists()
    # The killed process's own timing shows that its epoch was kept, and not trained again.
    seconds = Path("broken/history.csv").read_text().splitlines()[1].split(",")[-1]
    assert seconds.encode() in first_epoch


def test_a_second_run_on_a_folder_in_use_is_refused(pacbnn):
    command = f"run fruit.csv --target fruit {pacbnn.quick} --out busy"
    with RunFolder("busy").in_use():
        for option in ("", "--resume", "--overwrite"):
            assert "Another run is using busy" in pacbnn.error(f"{command} {option}")
    assert not Path("busy").exists()
    pacbnn(command)
    assert not [*Path("busy").rglob(".*")]


@pytest.mark.parametrize(("size", "file"), [(3000, "safetensors"), (40_000, "posterior.nc")])
@pytest.mark.usefixtures("few_draws")
def test_a_full_disk_gives_one_line_and_the_run_resumes(pacbnn, size, file):
    resource = pytest.importorskip("resource")
    command = "run fruit.csv --target fruit --net mlp:8 --prior-epochs 4 --out full"
    importlib.import_module("pyro_pacbnn.report.page")  # Its libraries write caches.
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, usual[1]))
    try:
        message = pacbnn.error(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert file in message and "Make room" in message
    assert not [*Path().rglob(".*")]
    pacbnn(f"{command} --resume")
    assert "Verified" in pacbnn("verify full").stdout and Path("full/report.html").exists()


def test_ctrl_c_while_overwriting_keeps_the_old_run_and_resumes(pacbnn, fragile, done, monkeypatch):
    before = contents(done)
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AFTER", "done/checkpoints/prior.safetensors")
        assert "--resume" in pacbnn(f"{fragile} --out done --overwrite", status=130).stderr
    assert before.items() < contents(done).items()
    pacbnn("verify done")

    assert "epochs was 3 and is now 9" in pacbnn.error(f"{fragile} --out done --resume --epochs 9")
    table = Path("fruit.csv").read_text()
    Path("fruit.csv").write_text(table.replace("melon", "=apple", 5))
    assert "the data differs" in pacbnn.error(f"{fragile} --out done --resume")
    Path("fruit.csv").write_text(table)

    Path("done/my notes.txt").write_text("mine")
    assert "Resuming" in pacbnn(f"{fragile} --out done --overwrite --resume").stdout
    pacbnn(f"{fragile} --out unbroken")
    assert numbers("done") == numbers("unbroken")
    assert Path("done/my notes.txt").exists() and not Path("done/certificate-nll.json").exists()
    pacbnn(f"{fragile} --out other --seed 1")
    assert numbers("other")[1] != numbers("done")[1]


def test_a_finished_run_is_only_replaced_with_the_flag(pacbnn, done):
    before, command = contents(done), f"run fruit.csv --target fruit {pacbnn.quick} --out done"
    assert "--overwrite" in pacbnn.error(command)
    assert "Cannot resume" in pacbnn.error(f"{command} --resume")
    assert "already finished" in pacbnn(f"{command} --prior-epochs 60 --nll --resume").stdout
    pacbnn.error(f"{command} --overwrite --net cnn")
    assert contents(done) == before


def test_ones_own_thresholds_beside_a_model_are_left_alone(pacbnn, done):
    mine = Path("done/thresholds.json")
    mine.write_text("mine")
    pacbnn("verify done")
    pacbnn(f"run fruit.csv --target fruit {pacbnn.quick} --out done --overwrite")
    assert mine.read_text() == "mine"


def test_a_folder_of_other_files_is_never_written_to(pacbnn):
    assert "no run folder" in pacbnn.error("run fruit.csv --target fruit --out . --overwrite")
    Path("theirs/checkpoints").mkdir(parents=True)
    for name in ("run.json", "manifest.json", "checkpoints/run.json"):
        Path("theirs", name).write_text("{}")
    assert "no run folder" in pacbnn.error("run fruit.csv --target fruit --out theirs --overwrite")


def test_the_certificate_is_safe_before_the_reports_begin(pacbnn, monkeypatch):
    def full_disk(*args):
        raise OSError("No space left on device")

    command = f"run fruit.csv --target fruit {pacbnn.quick}"
    monkeypatch.setattr(reporting, "summarise", full_disk)
    assert "No space" in pacbnn.error(command)
    assert "empirical risk matches" in pacbnn("verify runs/fruit").stdout


def test_a_loss_that_is_not_finite_stops_with_its_cause(pacbnn):
    command = f"run prices.csv --target price {pacbnn.quick} --objective elbo --lr 1e30"
    assert "learning rate" in pacbnn.error(command)
    assert Path("runs/prices/checkpoints/prior.safetensors").exists()


def command_of_done(pacbnn):
    return f"run fruit.csv --target fruit {pacbnn.quick} --prior-epochs 60 --nll --out done"


@pytest.mark.parametrize(
    ("removed", "cut"),
    [
        ("manifest.json", None),
        ("run.json", None),
        (None, "run.json"),
        ("manifest.json", "run.json"),
    ],
)
def test_the_advice_for_a_damaged_folder_repairs_it(pacbnn, done, removed, cut):
    if removed:
        (done / removed).unlink()
    if cut:
        (done / cut).write_text("{")
    (done / "notes.txt").write_text("mine")
    command = f"run fruit.csv --target fruit {pacbnn.quick} --out done"
    for line in ("verify done", command, f"{command} --resume"):
        assert "run again with --overwrite" in pacbnn.error(line)
    pacbnn(f"{command} --overwrite")
    pacbnn("verify done")
    assert (done / "notes.txt").read_text() == "mine"


def test_resuming_writes_a_missing_summary_again_from_the_stored_model(pacbnn, done):
    before = numbers(done)
    written = (done / "certificate.json").stat().st_mtime_ns
    (done / "summary.json").unlink()
    pacbnn(f"{command_of_done(pacbnn)} --resume")
    assert numbers(done) == before
    assert (done / "certificate.json").stat().st_mtime_ns == written
    pacbnn("verify done")


@pytest.mark.parametrize("is_finished", [False, True])
def test_resuming_removes_what_a_kill_left_and_nothing_else(pacbnn, done, is_finished):
    (done / "checkpoints").mkdir()
    if not is_finished:
        (done / "checkpoints/run.json").write_bytes((done / "run.json").read_bytes())
    left = [".posterior-0a1b2c3d.nc", "model/.model-0a1b2c3d.safetensors", "checkpoints/.prior"]
    mine = [".notes-0a1b2c3d.txt", ".run-mine.json"]
    for name in left + mine:
        (done / name).write_text("half")
    pacbnn(f"{command_of_done(pacbnn)} --resume")
    assert sorted(path.name for path in done.rglob(".*")) == mine


@pytest.mark.parametrize("step", ["filelock.FileLock.acquire", "pathlib.Path.write_bytes"])
def test_a_folder_without_permission_gives_one_plain_line(pacbnn, monkeypatch, step):
    def refuse(file, *arguments, **options):
        raise PermissionError(errno.EACCES, "Permission denied", getattr(file, "lock_file", file))

    monkeypatch.setattr(step, refuse)
    message = pacbnn.error(f"run fruit.csv --target fruit {pacbnn.quick} --out shut")
    assert re.fullmatch(
        r"Error: Cannot write shut(.checkpoints.run\.json)?: Permission denied\. "
        r"Change its permissions, or choose another --out\.",
        message,
    )
