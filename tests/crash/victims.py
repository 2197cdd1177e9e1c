"""Run one command in a fork of this process, and inject a fault at a chosen step or time."""

import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import psutil

from shardyard.cli import main
from tests.crash.judge import require
from tests.helpers import is_running, wait_for

_TARGETS = {"os.rename": 1, "os.link": 1, "os.remove": 0, "os.rmdir": 0, "os.mkdir": 0, "open": 0}
_TARGETS["sqlite3.connect"] = 0
_LONGEST = 300


@dataclass(frozen=True)
class Blow:
    """A fault to inject, and when to inject it."""

    harm: str
    """`kill`, `kill a worker`, or `fill` for a full disk."""
    counting: str
    """What `at` counts.

    `files`: changes to any file. `commits`: changes that add or remove a name in the store.
    `requests`: requests that change a bucket. `messages`: messages from workers. Or `seconds`.
    """
    at: float
    late: bool
    """Whether the fault comes just after the step, instead of just before it."""


@dataclass(frozen=True)
class Fate:
    """How the command ended."""

    struck: bool
    status: int
    out: str
    err: str
    steps: float
    """The number of steps counted, if the command ran to its end."""


def run_victim(arguments, blow, disk, proxy, folder):
    """Run the command. Its output is written to `folder`, which must not be on `disk`."""
    for name in ("out", "err", "notes"):
        (folder / name).write_text("")
    requests = _Requests(blow)
    if proxy:
        proxy.requests.clear()
        proxy.fault = requests.fault
    started = time.monotonic()
    if not (pid := os.fork()):
        _live(arguments, blow, disk, proxy, folder)
    requests.pid = pid
    status = _wait(pid, started + (blow.at if blow.counting == "seconds" else _LONGEST))
    seconds = time.monotonic() - started
    require(seconds < _LONGEST, "the command hangs")
    noted = dict(map(json.loads, (folder / "notes").read_text().splitlines()))
    for worker in noted.get("workers", ()):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(worker)
            wait_for(lambda process=process: not is_running(process))
    if proxy:
        # Requests that were already sent still arrive, unless the server closed the connection.
        with suppress(AssertionError):
            wait_for(lambda: all(s.status or s.fault == "drop" for s in proxy.requests), 5)
    disk.free()
    steps = {"seconds": seconds, "requests": requests.count}.get(blow.counting, noted.get("steps"))
    struck = status == -signal.SIGKILL or requests.struck or "struck" in noted
    return Fate(struck, status, *((folder / n).read_text() for n in ("out", "err")), steps)


def _wait(pid, deadline):
    try:
        while time.monotonic() < deadline:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return os.waitstatus_to_exitcode(status)
            time.sleep(min(0.01, max(0, deadline - time.monotonic())))
    except BaseException:
        _wait(pid, 0)
        raise
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class _Requests:
    """Counts requests and injects faults in the proxy, which sees every request."""

    def __init__(self, blow):
        self._blow = blow
        self.pid = None
        self.count = 0
        self.struck = False

    def fault(self, seen):
        blow = self._blow
        if blow.counting != "requests" or seen.method in ("GET", "HEAD"):
            return None
        self.count += 1
        if blow.harm == "fill" and self.count >= blow.at and seen.method != "DELETE":
            self.struck = True
            return "507"
        if blow.harm == "kill" and self.count == blow.at:
            os.kill(wait_for(lambda: self.pid), signal.SIGKILL)
            return "lose" if blow.late else "drop"
        return None


def _live(arguments, blow, disk, proxy, folder):
    gc.freeze()  # a garbage collection would copy every page of the parent
    status = 70
    try:
        for number, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(folder / name, os.O_WRONLY), number)
        sys.stdout, sys.stderr = (open(n, "w", closefd=False) for n in (1, 2))  # noqa: SIM115
        sys.argv = ["shardyard", *map(str, arguments)]
        if proxy:
            os.environ["AWS_ENDPOINT_URL"] = proxy.url
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # its thread pool does not survive a fork
        trap = _Trap(blow, disk, folder)
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
        trap.note("steps", trap.count)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


class _Trap:
    """Injects the fault in the forked process, through Python's audit events."""

    def __init__(self, blow, disk, folder):
        self._blow = blow
        self._disk = disk
        self._places = (str(disk.root), str(folder / "dagster"))
        self._notes = os.open(folder / "notes", os.O_WRONLY | os.O_APPEND)
        self._counting = threading.Lock()
        self.count = 0
        if blow.counting in ("files", "commits"):
            sys.addaudithook(self._audit)
        elif blow.counting == "messages":
            receive = Connection.recv
            Connection.recv = lambda connection: (receive(connection), self._step())[0]

    def note(self, name, value):
        os.write(self._notes, f"{json.dumps([name, value])}\n".encode())

    def _audit(self, event, arguments):
        if event not in _TARGETS:
            return
        path = str(arguments[_TARGETS[event]])
        reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if reads or not path.startswith(self._places) or path.endswith("/filler"):
            return
        prepares = event in ("os.mkdir", "os.rmdir") or "/scratch/" in path or "/leases/" in path
        if self._blow.counting == "files" or not prepares:
            self._step()
        if path.startswith(self._places[0]):
            self._disk.refuse_if_full(event, path)

    def _step(self):
        with self._counting:
            self.count += 1
            if self.count != self._blow.at:
                return
        if self._blow.harm == "fill":
            with suppress(OSError):  # another thread used some of the space
                self._disk.fill(pages_left=int(self._blow.late))
            self.note("struck", True)
        elif self._blow.counting == "messages":
            threading.Timer(0.01 * self._blow.late, self._kill_among_workers).start()
        elif self._blow.late:
            sys.setprofile(_die_once_a_call_returns)
        else:
            _die()

    def _kill_among_workers(self):
        workers = [each.pid for each in psutil.Process().children()]
        if self._blow.harm == "kill":
            self.note("workers", workers)
            _die()
        with suppress(IndexError, ProcessLookupError):
            os.kill(workers[0], signal.SIGKILL)
            self.note("struck", True)


def _die_once_a_call_returns(frame, event, function):
    if event in ("c_return", "c_exception") and frame.f_code.co_filename != __file__:
        _die()


def _die():
    os.kill(os.getpid(), signal.SIGKILL)
