"""What one task of a Slurm array runs, and the files through which it talks to the parent."""

import faulthandler
import pickle
import signal
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.engines.tasks import Pickled, attempt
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
    faulthandler.enable()
    # submitit ignores SIGTERM, to make a checkpoint. Our finished shards are the checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    done = 0

    def count(more: int) -> None:
        nonlocal done
        done += more
        _replace(exchange.progress(share[0]), b"%d" % done)

    for index in share:
        if not exchange.outcome(index).exists():  # it does if the job was requeued
            with batched(count, every=5) as advance:
                outcome = attempt(Pickled(exchange.task(index).read_bytes()), advance)
            _replace(exchange.outcome(index), pickle.dumps(outcome))


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.draft")
    draft.write_bytes(data)
    draft.replace(path)
