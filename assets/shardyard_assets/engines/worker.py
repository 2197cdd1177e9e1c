"""The program of a worker process."""

import faulthandler
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from shardyard_assets.engines.tasks import Pickled, attempt
from shardyard_assets.progress import batched


def serve(connection: Connection) -> None:
    sys.path[:] = connection.recv()
    while True:
        task = Pickled(connection.recv_bytes())
        connection.send(("progress", 0))  # the parent starts its clock
        with batched(lambda count: connection.send(("progress", count)), every=0.2) as advance:
            outcome = attempt(task, advance)
        connection.send(("done", outcome))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    _end()


def _end() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)  # with whatever a task has started


if __name__ == "__main__":
    faulthandler.enable()
    threading.Thread(target=_exit_with, args=[int(sys.argv[2])], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    _end()
