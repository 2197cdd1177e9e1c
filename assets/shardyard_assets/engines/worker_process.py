"""The parent's handle on a worker process, which runs `engines.worker`.

`concurrent.futures` does not fit: it fails every pending task when one worker dies, cannot kill a
stalled worker, and runs the caller's main script again in each worker.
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
_SLOT_VARIABLE = "SHARDYARD_WORKER_SLOT"


class WorkerProcess:
    """A subprocess that runs one task at a time. It starts on demand, and restarts if it dies."""

    def __init__(self, threads: int, output: int = 2, *, slot: int = 0) -> None:
        """Tasks print to the file descriptor `output`, which keeps them out of `--json`."""
        self._threads = threads
        self._slot = slot
        self._output = output
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def run(
        self, task: bytes, advance: Advance, timeout: int | None, cancelled: Callable[[], bool]
    ) -> Any:
        """Run a pickled task for at most `timeout` seconds. Return its result or a `Failure`."""
        process, connection = self._running = self._running or self._start()
        started = None
        try:
            connection.send_bytes(task)
            while not cancelled():
                if timeout and started and time.monotonic() - started > timeout:
                    self.close()
                    return Failure(f"Its worker ran past the engine's `time` of {timeout} s.")
                if connection.poll(0.2):
                    kind, value = connection.recv()
                    if kind == "done":
                        return value
                    started = started or time.monotonic()
                    advance(value)
                elif process.poll() is not None:  # its forked children may keep the pipe open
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
        parent_end, child_end = Pipe()
        # -P keeps the working folder off the worker's `sys.path` until it receives the parent's.
        command = [sys.executable, "-P", "-u", "-m", "shardyard_assets.engines.worker"]
        limits = dict.fromkeys(_THREAD_LIMITS, str(self._threads))
        with child_end:
            process = subprocess.Popen(
                [*command, str(child_end.fileno()), str(os.getpid())],
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                env={**limits, **os.environ, _SLOT_VARIABLE: str(self._slot)},
                process_group=0,  # only the parent gets Ctrl-C, and it stops the workers
            )
        with suppress(ConnectionError):
            parent_end.send(sys.path)
        return process, parent_end


def worker_slot() -> int:
    """This worker's index among the workers of its machine, used to pick a GPU."""
    return int(os.environ.get(_SLOT_VARIABLE, 0))


def _cause_of_death(status: int) -> str:
    if status == -signal.SIGKILL:
        return "was killed (SIGKILL), perhaps because it ran out of memory"
    if status < 0:
        return f"died of a signal: {signal.strsignal(-status)}"
    return f"exited with status {status}"
