"""Two processes under `torchrun`, over gloo, beside one."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from pyro_pacbnn.runs.verification import verify_run
from tests import processes_worker as worker

ROOT = Path(__file__).parent.parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1", "-m"]
CASES = ["without_noise", "counts", "noise", "resumed", "a_split_prior", "disagreement"]
CASES += ["hidden_differences", "one_bad_batch", "features"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="gloo needs more set-up elsewhere")


def start(folder, *arguments):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {"PYTHONPATH": paths, "PACBNN_DATA": str(folder), "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [*TORCHRUN, *arguments], cwd=folder, env=os.environ | environment, **pipes
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.terminate()
    assert process.returncode == 0, errors
    return output


def test_two_processes_do_the_work_of_one(tmp_path):
    """One test, as starting them takes longer than all of its parts."""
    finish(start(tmp_path, "tests.processes_worker", *CASES))
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in (0, 1))
    (tmp_path / "alone").mkdir()
    with chdir(tmp_path / "alone"):
        (loc, history), (certificates, batches) = worker.without_noise(), worker.counts()

    assert torch.equal(first["without_noise"][0], second["without_noise"][0])
    assert torch.allclose(first["without_noise"][0], loc, atol=1e-5)
    assert first["without_noise"][1] == pytest.approx(history, rel=1e-4)

    assert first["counts"][0] == second["counts"][0]
    assert sorted(first["counts"][1] + second["counts"][1]) == sorted(batches)
    for shared, alone in zip(first["counts"][0], certificates, strict=True):
        assert shared.pop("platform") == alone.pop("platform") + ", 2 processes"
        del shared["checksum"], alone["checksum"]
        if shared["predictor"] == "gibbs":
            assert all(shared[key] == alone[key] for key in ("n", "draws", "trivial_risk"))
            assert shared["empirical_risk"] == pytest.approx(alone["empirical_risk"], abs=0.06)
        else:
            assert shared == alone and shared["n"] + shared.get("set_aside", 0) == 2201

    assert not any(map(torch.equal, first["noise"], second["noise"]))
    (whole, again), other = first["resumed"], second["resumed"][1]
    assert all(torch.equal(whole[n], again[n]) and torch.equal(whole[n], other[n]) for n in whole)
    assert first["a_split_prior"] == second["a_split_prior"]
    assert (
        first["a_split_prior"]["n"] == 1101 and "2 processes" in first["a_split_prior"]["platform"]
    )

    assert (first["disagreement"][0], second["disagreement"][0]) == (100, 101)
    assert "differ in their data, " in first["disagreement"][1][0]
    differences = ["networks' outputs", "networks' outputs", "examples"]
    for name, message in zip(differences, first["hidden_differences"], strict=True):
        assert f"differ in their {name}, so" in message
    assert "not finite" in first["one_bad_batch"] == second["one_bad_batch"]
    assert first["features"] == ([1, 2, 3, 4, 5, 6, 7, 1], [*"1357"])
    assert second["features"] == (first["features"][0], [*"246"])


@pytest.mark.slow
def test_a_killed_command_resumes_and_one_process_writes(tmp_path):
    command = ["pyro_pacbnn", "run", "digits", "--net=mlp:8", "--prior-epochs=100", "--no-reports"]
    process = start(tmp_path, *command)
    while not [*tmp_path.glob("runs/digits/checkpoints/prior*")]:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    for children in Path(f"/proc/{process.pid}/task").glob("*/children"):
        for child in children.read_text().split():
            os.kill(int(child), signal.SIGKILL)
    process.communicate()
    output = finish(start(tmp_path, *command, "--resume"))
    assert output.count("Resuming") == output.count("With 95% confidence") == 1
    assert "matches the data" in " ".join(verify_run(tmp_path / "runs/digits").checks)
    certificate = json.loads((tmp_path / "runs/digits/certificate.json").read_text())
    assert certificate["platform"].endswith("2 processes") and certificate["bound"] < 0.3
