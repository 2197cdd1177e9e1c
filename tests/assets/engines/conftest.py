import os
import subprocess
import sys

import pytest

from tests.helpers import REPOSITORY, free_port


@pytest.fixture
def slurm():
    if not os.environ.get("SHARDYARD_TEST_SLURM"):
        pytest.skip("there is no Slurm for tests; .ci/with-slurm starts one")
    return {"kind": "slurm", "partition": "debug", "time": "10m", "workers": 2}


class DaskCluster:
    """A scheduler and workers on loopback, each in a process of its own."""

    def __init__(self, folder):
        self._folder, self.processes = folder, []
        self.address = f"tcp://127.0.0.1:{(port := free_port())}"
        self._start("dask_scheduler", "--port", str(port))

    def add_worker(self, *options, **variables):
        path = f"{os.environ['PYTHONPATH']}:{REPOSITORY}"  # for the tests' own tasks
        self._start(
            "dask_worker", self.address, "--no-nanny", *options, PYTHONPATH=path, **variables
        )

    def _start(self, name, *options, **variables):
        quiet = ["--no-dashboard", "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", f"distributed.cli.{name}", *options, *quiet]
        with open(self._folder / "dask.log", "a") as log:
            self.processes.append(
                subprocess.Popen(command, stderr=log, cwd=self._folder, env=os.environ | variables)
            )


@pytest.fixture
def dask_cluster(tmp_path):
    cluster = DaskCluster(tmp_path)
    yield cluster
    for process in reversed(cluster.processes):
        process.kill()
        process.wait()
