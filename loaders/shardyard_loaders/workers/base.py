"""The interface of all kinds of workers, and `Inline`, which runs tasks without a worker."""

from collections.abc import Callable
from typing import Any, Protocol

from shardyard_loaders.workers.buffers import Buffers

Job = Callable[[Any, Buffers], Any]
"""Turns a task into its result, and allocates large tensors from the buffers."""


class PendingResult(Protocol):
    """A pending result: the part of `concurrent.futures.Future` that all workers support."""

    def done(self) -> bool: ...

    def result(self) -> Any: ...

    def cancel(self) -> object: ...


class Workers(Protocol):
    """Runs tasks. Results must be taken in the order of their tasks, though any may be skipped."""

    def submit(self, task: Any) -> PendingResult: ...

    def close(self) -> None: ...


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
    def __init__(self, work: Callable[[], Any]) -> None:
        self._work = work

    def done(self) -> bool:
        return False

    def result(self) -> Any:
        return self._work()

    def cancel(self) -> None:
        """Do nothing, since the task has not started."""
