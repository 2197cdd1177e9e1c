"""A worker process of the local engine."""

import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from shardyard_assets.engines.tasks import attempt
from shardyard_assets.progress import Advance


@dataclass(frozen=True)
class _Pickled:
    """Unpickling imports the task's code, so it can fail as the task can."""

    data: bytes

    def run(self, advance: Advance) -> object:
        return pickle.loads(self.data).run(advance)


def serve(connection: Connection) -> None:
    unreported, reported_at = 0, time.monotonic()

    def advance(count: int, *, at_once: bool = False) -> None:
        nonlocal unreported, reported_at
        unreported += count
        if at_once or time.monotonic() - reported_at > 0.2:
            connection.send(("progress", unreported))
            unreported, reported_at = 0, time.monotonic()

    sys.path[:] = connection.recv()
    connection.send(("ready", None))
    while True:
        outcome = attempt(_Pickled(connection.recv_bytes()), advance)
        advance(0, at_once=True)
        connection.send(("done", outcome))


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C for all
    threading.Thread(target=_exit_with, args=[int(sys.argv[2])], daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
