"""Run tasks in worker processes on this machine."""

import pickle
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from queue import SimpleQueue
from typing import TypeVar

from shardyard_assets.engines.tasks import EngineSettings, Failure, Task
from shardyard_assets.engines.worker_process import WorkerProcess
from shardyard_assets.progress import Advance
from shardyard_store.io.processes import available_cpus

R = TypeVar("R")


def run(
    settings: EngineSettings, tasks: Sequence[Task[R]], advance: Advance
) -> Generator[tuple[int, R | Failure], None, None]:
    count = max(1, min(settings.workers or available_cpus(), len(tasks)))
    threads = max(1, available_cpus() // count)
    workers = [WorkerProcess(threads, slot=slot) for slot in range(count)]
    idle: SimpleQueue[WorkerProcess] = SimpleQueue()
    for worker in workers:
        idle.put(worker)
    cancelled = threading.Event()

    def run_one(index: int) -> tuple[int, R | Failure]:
        worker = idle.get()
        try:
            task = pickle.dumps(tasks[index])
            return index, worker.run(task, advance, settings.time, cancelled.is_set)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(count)
    try:
        for done in as_completed(pool.submit(run_one, index) for index in range(len(tasks))):
            yield done.result()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
        for worker in workers:
            worker.close()
