"""The main program of a worker process. `engines.worker_process` starts it and sends it tasks."""

import faulthandler
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from shardyard_assets.engines.tasks import PickledTask, run_catching
from shardyard_assets.progress import batched


def serve(connection: Connection) -> None:
    sys.path[:] = connection.recv()
    while True:
        task = PickledTask(connection.recv_bytes())
        connection.send(("progress", 0))  # starts the task's timeout in the parent
        with batched(lambda count: connection.send(("progress", count)), every=0.2) as advance:
            outcome = run_catching(task, advance)
        connection.send(("done", outcome))


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    _kill_process_group()


def _kill_process_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)  # includes any process that a task started


if __name__ == "__main__":
    faulthandler.enable()
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[2])], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    _kill_process_group()
