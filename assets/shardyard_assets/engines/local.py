"""Runs tasks in worker processes on this machine.

`concurrent.futures` would fail every waiting task when one worker dies, cannot end a stalled one,
and runs the caller's main script again in each worker.
"""

import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Generator, Sequence
from multiprocessing.connection import Pipe, wait
from typing import Any, TypeVar

from shardyard_assets.engines.tasks import EngineSettings, Failure, Task
from shardyard_assets.progress import Advance

R = TypeVar("R")

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def run(
    settings: EngineSettings, tasks: Sequence[Task[R]], advance: Advance
) -> Generator[tuple[int, R | Failure], None, None]:
    count = min(settings.workers or usable_cpus(), len(tasks))
    waiting = deque(enumerate(tasks))
    workers: list[_Worker] = []
    try:
        while waiting or any(worker.index is not None for worker in workers):
            while waiting and len(workers) < count:
                workers.append(_Worker(threads=max(1, usable_cpus() // count)))
            ended = []
            ready = wait([worker.connection for worker in workers], timeout=0.5)
            for worker in workers:
                if worker.connection in ready:
                    outcome = worker.receive(advance)
                elif settings.time and worker.overdue(settings.time):
                    outcome = worker.end(f"ran past the engine's `time` of {settings.time} s")
                else:
                    continue
                if outcome is _WORKING:
                    continue
                if worker.index is not None:
                    ended.append((worker.index, outcome))
                elif isinstance(outcome, Failure) and waiting and not worker.started:
                    # It died on starting. Each such death costs a task, so that the loop ends.
                    ended.append((waiting.popleft()[0], outcome))
                worker.index = None
                if waiting and worker.alive:
                    worker.give(*waiting.popleft())
            workers = [worker for worker in workers if worker.alive]
            yield from ended
    finally:
        for worker in workers:
            worker.end("was cancelled")


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


_WORKING = object()


class _Worker:
    """One process. `engines.worker` is its other end."""

    def __init__(self, threads: int) -> None:
        self.connection, theirs = Pipe()
        self.index: int | None = None
        self.started = 0.0
        self.alive = True
        # -P keeps the working folder off the path until ours, which follows, decides about it.
        command = [sys.executable, "-P", "-m", "shardyard_assets.engines.worker"]
        with theirs:
            self._process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # what a recipe prints must not spoil `--json`
                env=dict.fromkeys(_THREAD_LIMITS, str(threads)) | dict(os.environ),
            )
        self._send(sys.path)

    def give(self, index: int, task: Task[Any]) -> None:
        self.index, self.started = index, time.monotonic()
        self._send(task)

    def overdue(self, limit: int) -> bool:
        return self.index is not None and time.monotonic() - self.started > limit

    def receive(self, advance: Advance) -> Any:
        """A task's outcome, or `_WORKING` if the worker only told of its progress."""
        try:
            kind, value = self.connection.recv()
        except (EOFError, OSError):
            return self.end(_cause_of_death(self._process.wait()))
        if kind == "progress":
            advance(value)
            return _WORKING
        return value

    def end(self, why: str) -> Failure:
        self._process.kill()
        self._process.wait()
        self.connection.close()
        self.alive = False
        return Failure(f"Its worker {why}.")

    def _send(self, value: object) -> None:
        try:
            self.connection.send(value)
        except OSError:
            self._process.kill()  # `receive` then finds out how it died


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL), perhaps for want of memory; try fewer --workers"
    if status < 0:
        return f"died of a signal: {signal.strsignal(-status)}"
    return f"exited with status {status}"
