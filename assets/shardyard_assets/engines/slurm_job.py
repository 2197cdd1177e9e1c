"""The code that one job of a Slurm array runs, and the files it shares with the parent."""

import pickle
import signal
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

    def task(self, index: int) -> Path:
        return self.path / f"{index}.task"

    def outcome(self, index: int) -> Path:
        return self.path / f"{index}.outcome"

    def progress(self, first_index: int) -> Path:
        return self.path / f"{first_index}.progress"


def run_job(files: JobFolder, assigned: range, workers: int = 1) -> None:
    """Run the tasks whose indices are in `assigned`, `workers` at once, and write the outcomes."""
    # submitit ignores SIGTERM in order to checkpoint. We need not: finished shards are kept.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    done, lock = 0, threading.Lock()
    # A requeued job skips what it has finished.
    pending = iter([index for index in assigned if not files.outcome(index).exists()])

    def count(more: int) -> None:
        nonlocal done
        with lock:
            done += more
            _write_atomically(files.progress(assigned[0]), b"%d" % done)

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
