"""The code that one job of a Slurm array runs, and the files it shares with the parent."""

import pickle
import signal
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.engines.worker_process import WorkerProcess, usable_cpus
from shardyard_assets.progress import batched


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


def run_job(files: JobFolder, assigned: range) -> None:
    """Run the tasks whose indices are in `assigned`, and write their outcomes."""
    # submitit ignores SIGTERM in order to checkpoint. We need not: finished shards are kept.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    done = 0

    def count(more: int) -> None:
        nonlocal done
        done += more
        _write_atomically(files.progress(assigned[0]), b"%d" % done)

    # Tasks run in a subprocess, so that one that crashes does not take the others with it.
    with closing(WorkerProcess(threads=usable_cpus())) as worker:
        for index in assigned:
            if not files.outcome(index).exists():  # a requeued job skips what it has finished
                task = files.task(index).read_bytes()
                with batched(count, every=5) as advance:
                    outcome = worker.run(task, advance, None, lambda: False)
                _write_atomically(files.outcome(index), pickle.dumps(outcome))


def _write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(data)
    draft.replace(path)
