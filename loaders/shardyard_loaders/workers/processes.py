"""Worker processes. Each has one socket to its parent, and exits when that socket closes."""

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
from shardyard_loaders.workers.base import Job, PendingResult
from shardyard_loaders.workers.channel import Channel
from shardyard_loaders.workers.sharing import Receiver, Sender
from shardyard_store.errors import ShardyardError, UsageError


class WorkerError(ShardyardError):
    """A worker process has died."""


def can_have_processes() -> bool:
    return not multiprocessing.current_process().daemon


class Processes:
    """Worker processes that get tasks round-robin. Any multiprocessing start method works."""

    def __init__(self, job: Job, count: int) -> None:
        if not can_have_processes():
            raise UsageError("A daemon process cannot start workers. Pass backend='threads'.")
        # With `allow_none`, this does not fix the start method, so the user can still set it.
        method = multiprocessing.get_start_method(allow_none=True)
        method = method or multiprocessing.get_all_start_methods()[0]
        sent = job if method == "fork" else _pickled(job, method)
        self._workers: list[_Worker] = []
        self._submitted = 0
        self._finalizer = weakref.finalize(self, _stop, self._workers, os.getpid())
        for _ in range(count):
            self._workers.append(_Worker(sent, method))

    def submit(self, task: Any) -> PendingResult:
        self._submitted += 1
        return self._workers[self._submitted % len(self._workers)].submit(task)

    def close(self) -> None:
        self._finalizer()


def _pickled(job: Job, method: str) -> bytes:
    try:
        data: bytes = cloudpickle.dumps(job)  # unlike pickle, it handles lambdas
    except Exception as error:
        raise UsageError(
            f"The start method '{method}' must pickle the dataset and its transform, and cannot: "
            f"{error}. Make the transform picklable, or pass workers=0."
        ) from error
    return data


def _stop(workers: list["_Worker"], owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # the workers belong to the parent of this forked child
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
        parent_end, child_end = socket.socketpair()
        self.channel = Channel(parent_end)
        self.received = 0
        self._sent = 0
        self._receiver = Receiver()
        context: Any = multiprocessing.get_context(method)
        self.process = context.Process(
            target=_worker_main, args=(job, child_end), name="shardyard-worker", daemon=True
        )
        with child_end:
            self.process.start()

    def submit(self, task: Any) -> PendingResult:
        pickler = AttachingPickler(file := io.BytesIO())
        pickler.dump((task, self._receiver.released()))
        # If the worker has died, `receive` reports that after returning its earlier results.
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
            raise self._exit_error() from None
        self.received += 1
        outcome: _Outcome = self._receiver.unpack(*message)
        return outcome

    def _exit_error(self) -> WorkerError:
        self.process.join(5)
        status = self.process.exitcode
        cause, fix = f"ended with status {status}", "Pass workers=0 to see the cause here."
        if status is not None and status < 0:
            cause = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            cause = "was killed by SIGKILL"
            fix = "If memory ran out, lower `workers` or `batch_size`."
        return WorkerError(f"The loader's worker {self.process.pid} {cause}. {fix}")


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
            del error  # else the traceback's cycle would keep the loader and workers alive

    def cancel(self) -> None:
        """Do nothing. The result is discarded when a later one is taken."""


def _worker_main(job: Job | bytes, end: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # drop a handler inherited from the trainer
    gc.freeze()  # a collection would write to, and so copy, every page shared with the parent
    torch.set_num_threads(1)
    channel, sender = Channel(end), Sender()
    inbox: _Inbox = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    while True:
        task, released = AttachingUnpickler(*inbox.get()).load()
        sender.release(released)
        try:
            work: Job = pickle.loads(job) if isinstance(job, bytes) else job
            job = work
            message, descriptors = sender.pack((work(task, sender), None))
        except Exception as error:
            message, descriptors = sender.pack((None, _picklable(error)))
        with suppress(ConnectionError):  # the listener is about to end the process
            channel.send(message, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        del task  # this closes its attachments


def _listen(channel: Channel, inbox: _Inbox) -> None:
    """Receive tasks in a thread, so that the worker exits with its parent even if a task hangs."""
    try:
        with suppress(EOFError, OSError):
            while True:
                inbox.put(channel.receive())
        sys.stdout.flush()
    finally:
        os._exit(0)


def _picklable(error: Exception) -> Exception:
    """Copy an error for the parent to raise. An unexpected error gets its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not isinstance(error, ShardyardError):
        copy.add_note(f"In the loader's worker {os.getpid()}:\n{trace}")
    return copy
