"""What one task of a Slurm array runs, and the files through which it talks to the parent."""

import pickle
import signal
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.engines.process import WorkerProcess, usable_cpus
from shardyard_assets.progress import batched


@dataclass(frozen=True)
class Exchange:
    folder: Path

    def task(self, index: int) -> Path:
        return self.folder / f"{index}.task"

    def outcome(self, index: int) -> Path:
        return self.folder / f"{index}.outcome"

    def progress(self, first_index: int) -> Path:
        return self.folder / f"{first_index}.progress"


def run_job(exchange: Exchange, share: range) -> None:
    # submitit ignores SIGTERM, to make a checkpoint. Our finished shards are the checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    done = 0

    def count(more: int) -> None:
        nonlocal done
        done += more
        _replace(exchange.progress(share[0]), b"%d" % done)

    # In a process of its own, so that a task which crashes takes no other with it.
    with closing(WorkerProcess(threads=usable_cpus())) as worker:
        for index in share:
            if not exchange.outcome(index).exists():  # it does if the job was requeued
                task = exchange.task(index).read_bytes()
                with batched(count, every=5) as advance:
                    outcome = worker.run(task, advance, None, lambda: False)
                _replace(exchange.outcome(index), pickle.dumps(outcome))


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(data)
    draft.replace(path)
