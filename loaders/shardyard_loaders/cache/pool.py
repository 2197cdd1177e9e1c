"""Threads that wait on the network. Unlike an executor's, they never hold up an exit."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 32


class Pool:
    """Starts a thread only when none is idle. Work begins in order, and must not raise."""

    def __init__(self, most: int, name: str) -> None:
        self._most = most
        self._name = name
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0
        self._unfinished = 0
        self._closed = False

    def submit(self, work: Callable[[], object]) -> None:
        with self._lock:
            if self._closed:
                return
            self._unfinished += 1
            self._queue.put(work)
            if self._started == 0:
                self._start()
                self._started = 1

    def call(self, function: Callable[[], R]) -> Future[R]:
        """As `submit`, for work that has a result or may raise."""
        future: Future[R] = Future()
        self.submit(partial(_settle, future, function))
        return future

    def close(self) -> None:
        """Drop the work that has not begun."""
        with self._lock:
            self._closed = True
            for _ in range(self._started):
                self._queue.put(None)

    def _start(self) -> None:
        threading.Thread(target=self._serve, name=self._name, daemon=True).start()

    def _serve(self) -> None:
        while (work := self._queue.get()) and not self._closed:
            # A thread starts its successor, so that whoever submits never waits for a start.
            with self._lock:
                grow = self._started < min(self._most, self._unfinished + 1) and not self._closed
                self._started += grow
            if grow:
                with suppress(RuntimeError):  # at the system's limit, fewer threads do the work
                    self._start()
            work()
            del work
            with self._lock:
                self._unfinished -= 1


def _settle(future: Future[R], function: Callable[[], R]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results in order. An error is raised without waiting for the calls after it."""
    listed = list(items)
    if len(listed) < 2:
        return [function(each) for each in listed]
    pool = Pool(min(_AT_ONCE, len(listed)), "shardyard-request")
    try:
        futures = [pool.call(partial(function, item)) for item in listed]
        return [future.result() for future in futures]
    finally:
        pool.close()
