"""Worker threads. They cost less than processes, unless training holds the GIL."""

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import torch

from shardyard_loaders.workers.base import Job, PendingResult, ThreadResult
from shardyard_loaders.workers.buffers import Buffers

T = TypeVar("T")
_Tasks = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]

# How long to wait for a running task when closing. A thread that is still inside torch when the
# interpreter exits may abort it.
_CLOSE_SECONDS, _CLOSE_STALLED_SECONDS = 60, 0.5


class Threads:
    def __init__(self, job: Job, count: int) -> None:
        self._job = job
        self._buffers = Buffers()
        self._threads = TorchThreads(count, "shardyard-worker")

    def submit(self, task: Any) -> PendingResult:
        future = self._threads.submit(partial(self._job, task, self._buffers))
        return ThreadResult(future, "worker thread", self._threads.stalled)

    def close(self) -> None:
        self._threads.close()


class TorchThreads:
    """Threads in each of which torch uses a single thread.

    They are daemons. With an executor's threads, a task that hangs would block closing and exit.
    """

    def __init__(self, count: int, name: str) -> None:
        self.stalled = threading.Event()
        """Set while a wait for one of the tasks has been given up."""
        self._tasks: _Tasks = queue.SimpleQueue()
        threads: list[threading.Thread] = []
        self.close = weakref.finalize(self, _stop, self._tasks, threads, self.stalled, os.getpid())
        # OpenMP keeps a thread count for each thread. But torch also remembers the last count that
        # was set, and applies it on any thread's first torch call. So each thread calls torch
        # before it sets its count, and the caller's count is set again at the end.
        before = torch.get_num_threads()
        try:
            for _ in range(count):
                arguments = (self._tasks, prepared := threading.Event())
                thread = threading.Thread(target=_work, args=arguments, name=name, daemon=True)
                thread.start()
                threads.append(thread)
                prepared.wait()
        finally:
            if before != 1:
                torch.set_num_threads(before)

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, work))
        return future


def _work(tasks: _Tasks, prepared: threading.Event) -> None:
    if torch.get_num_threads() != 1:
        torch.set_num_threads(1)
    prepared.set()
    while task := tasks.get():
        _run(*task)
        del task  # it holds a batch, whose buffer could not be reused


def _run(future: Future[T], work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)
            del future  # else the traceback's cycle would keep the batch alive


def _stop(
    tasks: _Tasks, threads: list[threading.Thread], stalled: threading.Event, owner_pid: int
) -> None:
    if os.getpid() != owner_pid:  # a forked child has copies of these, but not their threads
        return
    for _ in threads:
        tasks.put(None)
    end = time.monotonic() + (_CLOSE_STALLED_SECONDS if stalled.is_set() else _CLOSE_SECONDS)
    for thread in threads:
        if thread is not threading.current_thread():  # a collection may run in any thread
            thread.join(max(0, end - time.monotonic()))
