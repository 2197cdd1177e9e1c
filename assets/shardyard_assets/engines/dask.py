"""Run tasks on a dask.distributed cluster: the one at `address`, or a new local one.

A Dask worker runs each task in a subprocess. Dask cannot stop a running thread, and its workers
outlive builds, so they would keep using modules that the user has since edited.
"""

import fcntl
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
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, BinaryIO, TypeVar

import distributed

from shardyard_assets.engines.tasks import EngineSettings, Failure, Task
from shardyard_assets.engines.worker_process import WorkerProcess
from shardyard_assets.progress import Advance, batched
from shardyard_store.errors import ShardyardError
from shardyard_store.hashing import hash_json
from shardyard_store.io.processes import available_cpus

R = TypeVar("R")

_CONNECT_SECONDS = 20
_MIN_SUBMITTED = 32
_processes: dict[tuple[str, int], tuple[WorkerProcess, BinaryIO]] = {}
"""On a Dask worker: each idle subprocess and its log file, by build and thread."""


def run(
    settings: EngineSettings, tasks: Sequence[Task[R]], advance: Advance
) -> Generator[tuple[int, R | Failure], None, None]:
    build = f"shardyard-{uuid.uuid4().hex[:12]}"
    with _client(settings, len(tasks)) as client:
        client.subscribe_topic(build, lambda event: advance(event[1]))
        running: dict[distributed.Future[Any], int] = {}
        finished: SimpleQueue[distributed.Future[Any]] = SimpleQueue()
        pending = iter(enumerate(tasks))
        threads: int | None = None
        try:
            for _ in tasks:
                done = None
                while done is None:  # top up now and then, as workers may have joined
                    before, threads = threads, _count_threads(client, settings)
                    if not threads and before != 0:
                        print(f"Waiting for a worker of {settings.address}", file=sys.stderr)
                    # The scheduler holds each task in memory. A backlog lets a cluster scale up.
                    limit = settings.max_parallel or max(_MIN_SUBMITTED, 4 * threads)
                    for index, task in itertools.islice(pending, max(0, limit - len(running))):
                        arguments = (build, pickle.dumps(task), settings.time)
                        future = client.submit(_run_task, *arguments, key=f"{build}-{index}")
                        running[future] = index
                        future.add_done_callback(finished.put)
                    with suppress(Empty):
                        done = finished.get(timeout=5)
                yield running.pop(done), _outcome(done)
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
        yield stack.enter_context(client)


def _count_threads(client: distributed.Client, settings: EngineSettings) -> int:
    try:
        return sum(client.nthreads().values())
    except Exception as error:  # of which type depends on how far the client has shut down
        raise ShardyardError(
            f"The Dask scheduler at {settings.address} stopped answering. Start it, and build "
            "again. Shards that are built are kept."
        ) from error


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
        slot, log = _claim_slot(build)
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
        raise distributed.Reschedule  # if only this worker is leaving, another takes over
    return outcome, worker.address, text


def _claim_slot(build: str) -> tuple[int, BinaryIO]:
    """Take the lowest number that no other worker with the same GPUs has, and open its log file.

    A machine may have several Dask workers, so the number is held by a lock on that file.
    """
    peers = hash_json([os.getuid(), os.environ.get("CUDA_VISIBLE_DEVICES")])[:8]
    slot = 0
    while True:
        path = Path(tempfile.gettempdir(), f"{build}-{peers}-{slot}.log")
        path.touch(0o600)
        log = path.open("a+b")
        with suppress(BlockingIOError):
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            log.truncate(0)
            return slot, log
        log.close()
        slot += 1


def _close_idle(build: str) -> None:
    for owner in [owner for owner in list(_processes) if owner[0] == build]:
        if found := _processes.pop(owner, None):
            process, log = found
            process.close()
            Path(log.name).unlink(missing_ok=True)
            log.close()
