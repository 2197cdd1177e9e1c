"""Tasks that report where they ran. Workers import this module, so it imports little."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.engines.worker_process import worker_slot


@dataclass(frozen=True)
class Meeting:
    """Ends only when `size` processes have run one. Returns the GPUs in sight, and the slot."""

    folder: Path
    size: int = 2

    def run(self, advance):
        (self.folder / f"{os.getpid()}.here").touch()
        deadline = time.monotonic() + 120
        while len(list(self.folder.glob("*.here"))) < self.size:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return os.environ.get("CUDA_VISIBLE_DEVICES"), worker_slot()


@dataclass(frozen=True)
class Variable:
    name: str

    def run(self, advance):
        return os.environ.get(self.name)
