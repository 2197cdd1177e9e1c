"""A worker process that runs one task after another. `engines.worker` is its other end.

`concurrent.futures` would fail every waiting task when one worker dies, cannot end a stalled one,
and runs the caller's main script again in each worker.
"""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from shardyard_assets.engines.tasks import Failure
from shardyard_assets.progress import Advance

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_SLOT = "SHARDYARD_WORKER_SLOT"


class WorkerProcess:
    """Starts with its first task, and again after it has died."""

    def __init__(self, threads: int, output: int = 2, *, slot: int = 0) -> None:
        """What tasks print goes to the descriptor `output`, so that it cannot spoil `--json`."""
        self._threads = threads
        self._slot = slot
        self._output = output
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(
        self, task: bytes, advance: Advance, limit: int | None, cancelled: Callable[[], bool]
    ) -> Any:
        """The outcome of a pickled task, which may take `limit` seconds."""
        process, connection = self._running = self._running or self._start()
        started = None
        try:
            connection.send_bytes(task)
            while not cancelled():
                if limit and started and time.monotonic() - started > limit:
                    self.close()
                    return Failure(f"Its worker ran past the engine's `time` of {limit} s.")
                if connection.poll(0.2):
                    kind, value = connection.recv()
                    if kind == "done":
                        return value
                    started = started or time.monotonic()
                    advance(value)
                elif process.poll() is not None:  # children that it forked hold the pipe open
                    raise EOFError
        except (EOFError, ConnectionError):
            status = process.wait()
            self.close()
            return Failure(f"Its worker {_cause_of_death(status)}.")
        self.close()
        return Failure("It was cancelled.")

    def close(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            connection.close()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = Pipe()
        # -P keeps the working folder off the path until ours, which follows, decides about it.
        command = [sys.executable, "-P", "-u", "-m", "shardyard_assets.engines.worker"]
        limits = dict.fromkeys(_THREAD_LIMITS, str(self._threads))
        with theirs:
            process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env={**limits, **os.environ, _SLOT: str(self._slot)},
                process_group=0,  # Ctrl-C is for the parent, which answers it for all
            )
        with suppress(ConnectionError):
            ours.send(sys.path)
        return process, ours


def worker_slot() -> int:
    """This process's number among the workers of its machine, by which it can pick a GPU."""
    return int(os.environ.get(_SLOT, 0))


def usable_cpus() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL), perhaps for want of memory"
    if status < 0:
        return f"died of a signal: {signal.strsignal(-status)}"
    return f"exited with status {status}"
