"""What all kinds of workers have in common, and the kind that has none."""

from collections.abc import Callable
from typing import Any, Protocol

from shardyard_loaders.workers.buffers import Buffers

Job = Callable[[Any, Buffers], Any]
"""Turns a task into its result, taking large tensors from the buffers."""


class Ticket(Protocol):
    """The part of `concurrent.futures.Future` that every kind of worker offers."""

    def done(self) -> bool: ...

    def result(self) -> Any: ...

    def cancel(self) -> object: ...


class Workers(Protocol):
    """Results must be taken in the order of their tasks, though any may be left out."""

    def submit(self, task: Any) -> Ticket: ...

    def close(self) -> None: ...


class Inline:
    """Does a task in the caller's thread, when its result is asked for."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._buffers = Buffers()

    def submit(self, task: Any) -> Ticket:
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
        """Nothing has begun."""
