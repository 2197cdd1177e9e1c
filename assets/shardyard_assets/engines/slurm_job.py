"""The main program of one job of a Slurm array, and the files it shares with the parent."""

import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.engines.worker_process import WorkerProcess
from shardyard_assets.progress import batched
from shardyard_store.io.processes import available_cpus


@dataclass(frozen=True)
class JobFolder:
    """The shared folder through which a build and its jobs pass tasks, outcomes and progress."""

    path: Path
    tasks: int
    jobs: int
    workers: int
    """The number of worker processes in each job."""

    def assigned(self, job: int) -> range:
        return range(job, self.tasks, self.jobs)

    def task(self, index: int) -> Path:
        return self.path / f"{index}.task"

    def outcome(self, index: int) -> Path:
        return self.path / f"{index}.outcome"

    def progress(self, job: int) -> Path:
        return self.path / f"{job}.progress"

    def log(self, job: int) -> Path:
        return self.path / f"{job}.out"


def run_job(files: JobFolder, job: int) -> None:
    """Run the job's share of the tasks, and write their outcomes."""
    done, lock, workers = 0, threading.Lock(), files.workers
    # A requeued job skips what it has finished.
    pending = iter([index for index in files.assigned(job) if not files.outcome(index).exists()])

    def count(more: int) -> None:
        nonlocal done
        with lock:
            done += more
            _write_atomically(files.progress(job), b"%d" % done)

    def work(slot: int) -> None:
        # Tasks run in a subprocess, so that one that crashes does not take the others with it.
        with closing(WorkerProcess(max(1, available_cpus() // workers), slot=slot)) as worker:
            for index in pending:
                task = files.task(index).read_bytes()
                with batched(count, every=5) as advance:
                    outcome = worker.run(task, advance, None, lambda: False)
                _write_atomically(files.outcome(index), pickle.dumps(outcome))

    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(work, range(workers)))


def _write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(data)
    draft.replace(path)


if __name__ == "__main__":
    folder = JobFolder(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    run_job(folder, int(os.environ["SLURM_ARRAY_TASK_ID"]))
