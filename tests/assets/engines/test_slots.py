"""Every engine numbers a machine's workers, so that each picks another GPU."""

import os
import pickle
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from shardyard_assets.engines import EngineSettings, run_tasks
from shardyard_assets.engines.slurm_job import JobFolder, run_job
from shardyard_assets.engines.worker_process import worker_slot


@dataclass(frozen=True)
class Meeting:
    """Ends only when a second process runs one too."""

    folder: Path

    def run(self, advance):
        (self.folder / f"{os.getpid()}.here").touch()
        deadline = time.monotonic() + 120
        while len(list(self.folder.glob("*.here"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return worker_slot()


@pytest.mark.parametrize("kind", ["local", "dask"])
def test_workers_of_one_machine(tmp_path, kind):
    settings = EngineSettings(kind=kind, workers=2)
    outcomes = run_tasks(settings, [Meeting(tmp_path)] * 2, lambda count: None)
    assert sorted(slot for _, slot in outcomes) == [0, 1]


def test_workers_of_one_slurm_job(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    files = JobFolder(tmp_path)
    for index in range(3):
        files.task(index).write_bytes(pickle.dumps(Meeting(tmp_path)))
    run_job(files, range(3), workers=2)
    assert {pickle.loads(files.outcome(index).read_bytes()) for index in range(3)} == {0, 1}
