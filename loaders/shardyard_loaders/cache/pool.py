"""Daemon threads for network requests. Unlike an executor's threads, they never block exit."""

import queue
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_PARALLEL = 32


class Pool:
    """A thread pool that grows only when no thread is idle. Work starts in the order submitted."""

    def __init__(self, max_threads: int, name: str) -> None:
        self._max_threads = max_threads
        self._name = name
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._started = 0
        self._unfinished = 0
        self._closed = False

    def submit(self, work: Callable[[], object]) -> None:
        """Queue `work`, which must not raise."""
        with self._lock:
            if self._closed:
                return
            self._unfinished += 1
            self._queue.put(work)
            if self._started == 0:
                self._start()
                self._started = 1

    def call(self, function: Callable[[], R]) -> Future[R]:
        """Queue a function that returns a result or may raise."""
        future: Future[R] = Future()
        self.submit(partial(_run_into, future, function))
        return future

    def close(self) -> None:
        """Stop the threads, and drop the work that has not started."""
        with self._lock:
            self._closed = True
            for _ in range(self._started):
                self._queue.put(None)

    def _start(self) -> None:
        threading.Thread(target=self._work, name=self._name, daemon=True).start()

    def _work(self) -> None:
        while (work := self._queue.get()) and not self._closed:
            # Each thread starts the next one, so that `submit` never waits for a thread to start.
            with self._lock:
                grow = (
                    self._started < min(self._max_threads, self._unfinished + 1)
                    and not self._closed
                )
                self._started += grow
            if grow:
                with suppress(RuntimeError):  # at the system's limit, fewer threads do the work
                    self._start()
            work()
            del work
            with self._lock:
                self._unfinished -= 1


def _run_into(future: Future[R], function: Callable[[], R]) -> None:
    try:
        future.set_result(function())
    except BaseException as error:
        future.set_exception(error)


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map `function` over `items` in threads. An error is raised without awaiting later items."""
    listed = list(items)
    if len(listed) < 2:
        return [function(each) for each in listed]
    pool = Pool(min(_MAX_PARALLEL, len(listed)), "shardyard-request")
    try:
        futures = [pool.call(partial(function, item)) for item in listed]
        return [future.result() for future in futures]
    finally:
        pool.close()
