import signal
import subprocess
import sys

import pytest

from studies import binary
from studies.runner import Preset
from studies.runner.cells import Cache
from studies.runner.main import run

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster(toy, tmp_path):
    """A scheduler on loopback and two worker processes, which nothing restarts."""
    with distributed.LocalCluster(
        n_workers=0, host="127.0.0.1", protocol="tcp", dashboard_address="127.0.0.1:0"
    ) as scheduler:
        command = [sys.executable, "-m", "dask", "worker", scheduler.scheduler_address]
        command += ["--host=127.0.0.1", "--no-nanny", "--no-dashboard", "--nthreads=1"]
        command += ["--dashboard-address=127.0.0.1:0", f"--local-directory={tmp_path}"]
        workers = [subprocess.Popen(command) for _ in range(2)]
        try:
            scheduler.wait_for_workers(2, timeout=120)
            yield scheduler.scheduler_address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_a_cluster_that_loses_a_worker_writes_the_same_tables(toy, cluster, tmp_path):
    address, workers = cluster

    def tables(name, scheduler):
        studies, out = {"binary": binary, "toy": toy}, tmp_path / name
        run(studies, Preset("smoke"), cache=Cache(out / "cache"), out=out, scheduler=scheduler)
        return {path.relative_to(out): path.read_text() for path in out.glob("*/*.csv")}

    (tmp_path / "fail-3").touch()
    alone = tables("alone", None)
    (tmp_path / "kill-2").touch()
    assert tables("cluster", address) == alone
    assert len(alone) == 4
    assert {worker.poll() for worker in workers} == {None, -signal.SIGKILL}
    assert "Failed" not in (tmp_path / "cluster/binary/README.md").read_text()
    assert "no square of 3" in (tmp_path / "cluster/toy/README.md").read_text()
