"""Worker threads. They cost less than processes, unless training holds the GIL."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from shardyard_loaders.workers.base import Job, PendingResult
from shardyard_loaders.workers.buffers import Buffers


class Threads:
    def __init__(self, job: Job, count: int) -> None:
        self._job = job
        self._buffers = Buffers()
        self._executor = single_threaded_executor(count, "shardyard-worker")

    def submit(self, task: Any) -> PendingResult:
        return self._executor.submit(self._job, task, self._buffers)

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


def single_threaded_executor(count: int, name: str) -> ThreadPoolExecutor:
    """Start an executor of `count` threads, in each of which torch uses a single thread."""
    executor = ThreadPoolExecutor(count, name)
    # OpenMP keeps a thread count for each thread. But torch also remembers the last count that was
    # set, and applies it on any thread's first torch call. So each thread calls torch before it
    # sets its count, and the caller's count is set again at the end.
    before = torch.get_num_threads()
    all_started = threading.Barrier(count)

    def prepare() -> None:
        all_started.wait()
        if torch.get_num_threads() != 1:
            torch.set_num_threads(1)

    try:
        for prepared in [executor.submit(prepare) for _ in range(count)]:
            prepared.result()
    finally:
        all_started.abort()
        if before != 1:
            torch.set_num_threads(before)
    return executor
