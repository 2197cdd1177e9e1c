"""Waiting for a worker, without ever hanging in silence."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shardyard_loaders.sampling.shares import Share
from shardyard_loaders.workers.base import PendingResult
from shardyard_store.errors import ShardyardError
from shardyard_store.errors.messages import one_line

_SILENT_SECONDS = 60.0


class WorkerTimeoutError(ShardyardError, RuntimeError):
    """A worker took longer than `timeout`. It is a RuntimeError, as that of torch is."""


@dataclass(frozen=True)
class Waiter:
    timeout: float | None
    describe: Callable[[Share], str]

    def result(self, pending: PendingResult, share: Share) -> Any:
        """Return a result. Raise after `timeout` or, without one, warn of each silent minute."""
        started = time.monotonic()
        while not pending.wait(self.timeout or _SILENT_SECONDS):
            seconds = self.timeout or round(time.monotonic() - started, 1)
            silent = (
                f"The loader's {pending.worker} has been silent for {seconds:g} seconds, while "
                f"reading {self.describe(share)}. Pass workers=0 to see where it waits"
            )
            if self.timeout:
                raise WorkerTimeoutError(f"{silent}, or raise timeout={self.timeout:g}.")
            warnings.warn(one_line(f"{silent}, or timeout= to make this an error."), stacklevel=2)
        return pending.result()
