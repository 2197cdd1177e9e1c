"""Run tasks on a dask.distributed cluster: the one at `address`, or a new local one.

A Dask worker runs each task in a subprocess. Dask cannot stop a running thread, and its workers
outlive builds, so they would keep using modules that the user has since edited.
"""

import itertools
import logging
import os
import pickle
import sys
import tempfile
import threading
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import distributed

from shardyard_assets.engines.tasks import EngineSettings, Failure, Task
from shardyard_assets.engines.worker_process import WorkerProcess
from shardyard_assets.progress import Advance, batched
from shardyard_store.errors import ShardyardError
from shardyard_store.io.processes import available_cpus

R = TypeVar("R")

_CONNECT_SECONDS = 20
_processes: dict[tuple[str, int], tuple[WorkerProcess, Any]] = {}
"""On a Dask worker: each idle subprocess and its log file, by build and thread."""
_slots: dict[str, Iterator[int]] = {}
"""On a Dask worker: the numbers for each build's subprocesses, by which they pick their GPUs."""


def run(
    settings: EngineSettings, tasks: Sequence[Task[R]], advance: Advance
) -> Generator[tuple[int, R | Failure], None, None]:
    build = f"shardyard-{uuid.uuid4().hex[:12]}"
    with _client(settings, len(tasks)) as client:
        client.subscribe_topic(build, lambda event: advance(event[1]))
        running: dict[distributed.Future[Any], int] = {}
        finished = distributed.as_completed(loop=client.loop)
        pending = iter(enumerate(tasks))

        def submit(count: int) -> None:
            for index, task in itertools.islice(pending, count):
                arguments = (build, pickle.dumps(task), settings.time)
                future = client.submit(_run_task, *arguments, key=f"{build}-{index}")
                running[future] = index
                finished.add(future)

        try:
            submit(settings.max_parallel or len(tasks))
            for future in finished:
                yield running.pop(future), _outcome(future)
                submit(1)
        finally:
            with suppress(Exception):  # the cluster may be gone, and then so are the tasks
                client.cancel(list(running))
                client.run(_close_idle, build, on_error="ignore", callback_timeout=10)


@contextmanager
def _client(settings: EngineSettings, tasks: int) -> Iterator[distributed.Client]:
    with ExitStack() as stack:
        cluster = settings.address or stack.enter_context(
            # The workers only wait for our subprocesses, so threads are enough.
            distributed.LocalCluster(
                n_workers=max(1, min(settings.workers or available_cpus(), tasks)),
                threads_per_worker=1,
                processes=False,
                host="127.0.0.1",
                protocol="tcp://",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=None,
                # On closing, Dask logs an interrupted heartbeat as an error with a traceback.
                silence_logs=logging.CRITICAL,
            )
        )
        try:
            client = distributed.Client(cluster, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise ShardyardError(
                f"No Dask scheduler answers at {settings.address}. "
                "Start one, or correct the engine's `address`."
            ) from error
        stack.enter_context(client)
        if not client.nthreads():
            print(f"Waiting for the first worker of {settings.address}", file=sys.stderr)
        yield client


def _outcome(future: "distributed.Future[Any]") -> Any:
    try:
        outcome, worker, log = future.result()
    except distributed.KilledWorker as error:
        return Failure(f"Its Dask worker {error.last_worker.address} died, as did earlier ones.")
    except Exception as error:
        return Failure(f"Dask could not run it: {type(error).__name__}: {error}")
    for line in log.splitlines()[-200:]:
        print(f"[{worker}] {line}", file=sys.stderr)
    return outcome


def _run_task(build: str, task: bytes, timeout: int | None) -> tuple[Any, str, str]:
    """Run a task on a Dask worker. Return its outcome, the worker's address and its output."""
    worker = distributed.get_worker()
    key = worker.get_current_task()
    owner = (build, threading.get_ident())
    if owner not in _processes:
        log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        slot = next(_slots.setdefault(build, itertools.count()))
        _processes[owner] = WorkerProcess(threads=1, output=log.fileno(), slot=slot), log
    process, log = _processes.pop(owner)

    def cancelled() -> bool:
        state = worker.state.tasks.get(key)
        return state is None or state.state == "cancelled" or "clos" in worker.status.name

    with batched(lambda count: worker.log_event(build, count), every=1) as advance:
        outcome = process.run(task, advance, timeout, cancelled)
    size = os.fstat(log.fileno()).st_size
    text = os.pread(log.fileno(), 1 << 16, max(0, size - (1 << 16))).decode(errors="replace")
    log.truncate(0)
    _processes[owner] = process, log
    if cancelled():
        _close_idle(build)
    return outcome, worker.address, text


def _close_idle(build: str) -> None:
    _slots.pop(build, None)
    for owner in [owner for owner in list(_processes) if owner[0] == build]:
        if found := _processes.pop(owner, None):
            found[0].close()
            found[1].close()
