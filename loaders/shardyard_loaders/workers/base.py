"""The interface of all kinds of workers, and `Inline`, which runs tasks without a worker."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from shardyard_loaders.workers.buffers import Buffers

Job = Callable[[Any, Buffers], Any]
"""Turns a task into its result, and allocates large tensors from the buffers."""


class PendingResult(Protocol):
    """The result of a task, which may not be ready yet."""

    @property
    def worker(self) -> str:
        """The name of the task's worker, for messages."""

    def done(self) -> bool: ...

    def wait(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether `result` can be called without waiting more."""

    def result(self) -> Any: ...

    def cancel(self) -> object: ...


class Workers(Protocol):
    """Runs tasks. Results must be taken in the order of their tasks, though any may be skipped."""

    def submit(self, task: Any) -> PendingResult: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class ThreadResult:
    """The pending result of another thread. `stalled` stays set if a wait for it is given up."""

    future: Future[Any]
    worker: str
    stalled: threading.Event | None = None

    def done(self) -> bool:
        return self.future.done()

    def wait(self, seconds: float) -> bool:
        done, deadline = False, time.monotonic() + seconds
        try:
            # Ctrl-C just before a wait is handled only after it, so each wait is short.
            while not (done := self.future.done()) and (left := deadline - time.monotonic()) > 0:
                with suppress(TimeoutError):
                    self.future.exception(min(left, 1))
        finally:
            if self.stalled:
                self.stalled.clear() if done else self.stalled.set()
        return done

    def result(self) -> Any:
        return self.future.result()

    def cancel(self) -> bool:
        return self.future.cancel()


class Inline:
    """Runs each task in the caller's thread, when its result is requested."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._buffers = Buffers()

    def submit(self, task: Any) -> PendingResult:
        return _Deferred(lambda: self._job(task, self._buffers))

    def close(self) -> None:
        self._buffers = Buffers()


class _Deferred:
    worker = "training thread"

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work

    def done(self) -> bool:
        return False

    def wait(self, seconds: float) -> bool:
        return True

    def result(self) -> Any:
        return self._work()

    def cancel(self) -> None:
        """Do nothing, since the task has not started."""
