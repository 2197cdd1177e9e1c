"""Worker processes. Each has one socket to its parent, and exits when that socket closes."""

import gc
import io
import math
import mmap
import multiprocessing
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import time
import traceback
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch

from shardyard_loaders.workers.attachments import AttachingPickler, AttachingUnpickler, Attachment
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

    def __init__(self, job: Job, count: int, method: str | None = None) -> None:
        if not can_have_processes():
            raise UsageError("A daemon process cannot start workers. Pass backend='threads'.")
        # With `allow_none`, this does not fix the start method, so the user can still set it.
        method = method or multiprocessing.get_start_method(allow_none=True)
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


def _pickled(job: Job, method: str) -> Attachment:
    """Pickle the job into a file. Sent through a pipe, it would block if the worker never reads."""
    try:
        data: bytes = cloudpickle.dumps(job)  # unlike pickle, it handles lambdas
    except Exception as error:
        raise UsageError(
            f"The start method '{method}' must pickle the dataset, its functions and collate_fn, "
            f"and cannot: {error}. Make them picklable, or pass workers=0."
        ) from error
    attachment = Attachment.new("shardyard-job")
    with open(attachment.descriptor, "wb", closefd=False) as file:
        file.write(data)
    return attachment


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

    def __init__(self, job: Job | Attachment, method: str) -> None:
        parent_end, child_end = socket.socketpair()
        self.channel = Channel(parent_end)
        self.received = 0
        self._sent = 0
        self._method = method
        self._started = False
        self._receiver = Receiver()
        context: Any = multiprocessing.get_context(method)
        inherited = None if isinstance(job, Attachment) else job
        self.process = context.Process(
            target=_worker_main, args=(inherited, child_end), name="shardyard-worker", daemon=True
        )
        with child_end:
            self.process.start()
        if isinstance(job, Attachment):
            with suppress(ConnectionError):
                self.channel.send(b"", [job.descriptor])

    def submit(self, task: Any) -> PendingResult:
        pickler = AttachingPickler(file := io.BytesIO())
        pickler.dump((task, self._receiver.released()))
        # If the worker has died, `receive` reports that after returning its earlier results.
        with suppress(ConnectionError):
            self.channel.send(file.getvalue(), [each.descriptor for each in pickler.attached])
        self._sent += 1
        return _Reply(self, self._sent)

    def wait(self, deadline: float) -> bool:
        """Wait for the next result until `time.monotonic()` is `deadline`. Return if it came.

        The worker's death counts as a result, which `receive` raises.
        """
        while True:
            left = deadline - time.monotonic()
            if self.channel.wait(min(max(left, 0), 1)):
                if self._started:
                    return True
                try:
                    self.channel.receive()  # the worker's first message says that it has started
                except (EOFError, ConnectionError):
                    return True
                self._started = True
            elif left <= 0:
                return False
            elif not self.process.is_alive() and not self.channel.wait(0):
                return True

    def receive(self) -> "_Outcome":
        """Take the next result, after `wait` has returned True."""
        try:
            if not self.channel.wait(0):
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
        if not self._started and self._method != "fork" and (status or 0) >= 0:
            return WorkerError(
                f"The start method '{self._method}' runs the main script again in each worker, and "
                "the script failed there. It must be a file, with its training code under "
                '`if __name__ == "__main__":`. Or pass workers=0.'
            )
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
    owner: _Worker
    number: int

    @property
    def worker(self) -> str:
        return f"worker {self.owner.process.pid}"

    def done(self) -> bool:
        return self.owner.received == self.number - 1 and self.owner.wait(0)

    def wait(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.owner.wait(deadline):
            if self.owner.received == self.number - 1:
                return True
            self.owner.receive()  # the result of a cancelled task
        return False

    def result(self) -> Any:
        self.wait(math.inf)
        value, error = self.owner.receive()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # else the traceback's cycle would keep the loader and workers alive

    def cancel(self) -> None:
        """Do nothing. The result is discarded when a later one is taken."""


def _worker_main(job: Job | None, end: socket.socket) -> None:
    """Run a worker. Without a `job`, it reads one from the file in its first message."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # drop a handler inherited from the trainer
    gc.freeze()  # a collection would write to, and so copy, every page shared with the parent
    torch.set_num_threads(1)
    channel, sender = Channel(end), Sender()
    inbox: _Inbox = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(channel, inbox), daemon=True).start()
    with suppress(ConnectionError):
        channel.send(b"")
    job_file = -1 if job else inbox.get()[1][0]
    while True:
        task, released = AttachingUnpickler(*inbox.get()).load()
        sender.release(released)
        try:
            if job is None:  # here, so that the parent gets the error of a job that cannot load
                with mmap.mmap(job_file, 0, access=mmap.ACCESS_READ) as pickled:
                    job = pickle.loads(pickled)
            message, descriptors = sender.pack((job(task, sender), None))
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
