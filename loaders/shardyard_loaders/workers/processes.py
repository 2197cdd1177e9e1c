"""Workers as processes. Each has one socket to its parent, and ends when that closes."""

import gc
import io
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import traceback
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

from shardyard_loaders.workers.attachments import AttachingPickler, AttachingUnpickler
from shardyard_loaders.workers.base import Job, Ticket
from shardyard_loaders.workers.channel import Channel
from shardyard_loaders.workers.sharing import Receiver, Sender
from shardyard_store.errors import ShardyardError, UsageError


class WorkerError(ShardyardError):
    """A worker process has died."""


def can_have_processes() -> bool:
    return not multiprocessing.current_process().daemon


class Processes:
    """Started by multiprocessing's start method, whichever that is. Tasks go to them by turns."""

    def __init__(self, job: Job, count: int) -> None:
        if not can_have_processes():
            raise UsageError("A daemon process cannot start workers. Pass backend='threads'.")
        # Asked in this way, the start method stays open for the user to set.
        method = multiprocessing.get_start_method(allow_none=True)
        method = method or multiprocessing.get_all_start_methods()[0]
        sent = job if method == "fork" else _pickled(job, method)
        self._workers: list[_Worker] = []
        self._turn = 0
        self._finalizer = weakref.finalize(self, _stop, self._workers, os.getpid())
        for _ in range(count):
            self._workers.append(_Worker(sent, method))

    def submit(self, task: Any) -> Ticket:
        self._turn += 1
        return self._workers[self._turn % len(self._workers)].submit(task)

    def close(self) -> None:
        self._finalizer()


def _pickled(job: Job, method: str) -> bytes:
    try:
        data: bytes = cloudpickle.dumps(job)  # unlike pickle, it takes lambdas
    except Exception as error:
        raise UsageError(
            f"The start method '{method}' must pickle the dataset and its transform, and cannot: "
            f"{error}. Make the transform picklable, or pass workers=0."
        ) from error
    return data


def _stop(workers: list["_Worker"], owner: int) -> None:
    if os.getpid() != owner:  # a forked child has only a copy
        return
    for worker in workers:
        worker.channel.close()
    for worker in workers:
        worker.process.join(0.5)
        worker.process.kill()
        worker.process.join()
    workers.clear()


class _Worker:
    """The parent's handle on one process."""

    def __init__(self, job: Job | bytes, method: str) -> None:
        near, far = socket.socketpair()
        self.channel = Channel(near)
        self.received = 0
        self._sent = 0
        self._receiver = Receiver()
        context: Any = multiprocessing.get_context(method)
        self.process = context.Process(
            target=_serve, args=(job, far), name="shardyard-worker", daemon=True
        )
        with far:
            self.process.start()

    def submit(self, task: Any) -> Ticket:
        pickler = AttachingPickler(file := io.BytesIO())
        pickler.dump((task, self._receiver.released()))
        # A death is reported in its turn, after the results that came before it.
        with suppress(ConnectionError):
            self.channel.send(file.getvalue(), [each.descriptor for each in pickler.attached])
        self._sent += 1
        return _Reply(self, self._sent)

    def receive(self) -> "_Outcome":
        try:
            while not self.channel.wait(1):
                if not self.process.is_alive() and not self.channel.wait(0):
                    raise EOFError
            message = self.channel.receive()
        except (EOFError, ConnectionError):
            raise self._death() from None
        self.received += 1
        outcome: _Outcome = self._receiver.unpack(*message)
        return outcome

    def _death(self) -> WorkerError:
        self.process.join(5)
        status = self.process.exitcode
        cause, cure = f"ended with status {status}", "Pass workers=0 to see the cause here."
        if status is not None and status < 0:
            cause = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            cause = "was killed by SIGKILL"
            cure = "If memory ran out, lower `workers` or `batch_size`."
        return WorkerError(f"The loader's worker {self.process.pid} {cause}. {cure}")


_Outcome = tuple[Any, BaseException | None]
_Inbox = queue.SimpleQueue[tuple[bytes, list[int]]]


@dataclass(frozen=True)
class _Reply:
    worker: _Worker
    number: int

    def done(self) -> bool:
        return self.worker.received == self.number - 1 and self.worker.channel.wait(0)

    def result(self) -> Any:
        while self.worker.received < self.number - 1:
            self.worker.receive()
        value, error = self.worker.receive()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # or the traceback's cycle would keep the loader and its workers alive

    def cancel(self) -> None:
        """The result is dropped when a later one is taken."""


def _serve(job: Job | bytes, end: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a trainer's handler does not belong here
    gc.freeze()  # a collection would write to, and so copy, every page shared with the parent
    torch.set_num_threads(1)
    channel, sender = Channel(end), Sender()
    inbox: _Inbox = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    while True:
        task, released = AttachingUnpickler(*inbox.get()).load()
        sender.take_back(released)
        try:
            work: Job = pickle.loads(job) if isinstance(job, bytes) else job
            job = work
            message, descriptors = sender.pack((work(task, sender), None))
        except Exception as error:
            message, descriptors = sender.pack((None, _portable(error)))
        with suppress(ConnectionError):  # the listener is about to end the process
            channel.send(message, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        del task  # and with it, what was attached


def _listen(channel: Channel, inbox: _Inbox) -> None:
    """In a thread of its own, so that the worker ends with its parent even if a task is stuck."""
    try:
        with suppress(EOFError, OSError):
            while True:
                inbox.put(channel.receive())
        sys.stdout.flush()
    finally:
        os._exit(0)


def _portable(error: Exception) -> Exception:
    """The error as the parent can raise it. A fault in code comes with its traceback."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, ShardyardError):
        copy.add_note(f"In the loader's worker {os.getpid()}:\n{trace}")
    return copy
