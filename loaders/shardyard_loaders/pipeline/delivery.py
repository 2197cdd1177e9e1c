"""Running a rank's shares through the workers, and delivering their batches in order."""

import os
import warnings
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardyard_loaders.cache.prefetched import Prefetched
from shardyard_loaders.cache.remote_files import Range, use_prefetched
from shardyard_loaders.datasets.reader import (
    Backend,
    Batch,
    BatchReader,
    Request,
    index_batch,
    random_substitutes,
)
from shardyard_loaders.pipeline.device import Moved, Mover
from shardyard_loaders.pipeline.read_ahead import ReadAhead, ReadPlan
from shardyard_loaders.sampling.schedule import Cursor
from shardyard_loaders.sampling.shares import Share
from shardyard_loaders.workers.base import Inline, PendingResult, Workers
from shardyard_loaders.workers.buffers import Buffers
from shardyard_loaders.workers.processes import Processes
from shardyard_loaders.workers.threads import Threads
from shardyard_store.errors import UsageError

# One task in progress and one queued, so that a worker never waits for the training loop.
_TASKS_PER_WORKER = 2


class Delivery(NamedTuple):
    batch: Batch
    skipped: list[str]
    """The decoding error of each sample that was replaced."""
    after: Cursor
    """The loader's cursor once this batch is delivered."""


@dataclass(frozen=True)
class ReadJob:
    """Turns a rank's shares into calls of the sources' readers. Every worker runs this job."""

    names: tuple[str, ...]
    readers: tuple[BatchReader, ...]
    shuffled: bool
    skip_errors: bool

    def __call__(
        self, task: tuple[Share, Prefetched | None], buffers: Buffers
    ) -> tuple[Batch, list[str]]:
        """Return a share's batch, and the errors of the samples that were replaced in it."""
        share, prefetched = task
        request = self._request(share)
        with use_prefetched(prefetched):
            batch = self.readers[share.source].read(request, buffers)
        if share.empty:
            batch = index_batch(batch, slice(0))
        if name := self.names[share.source]:
            if "source" in batch:
                raise UsageError(
                    f"'{name}' has a column 'source', where a Mix puts its own. Rename the column."
                )
            batch["source"] = name
        return batch, [] if share.empty else request.skipped

    def ranges(self, share: Share) -> Iterable[Range]:
        """List the remote bytes to prefetch for a share."""
        reader = self.readers[share.source]
        return reader.ranges(self._request(share)) if reader.info.remote else ()

    def _request(self, share: Share) -> Request:
        substitutes = random_substitutes(self.readers[share.source].info.length)
        return Request(share.indices, share.seeds, substitutes, self.shuffled, self.skip_errors)


class Pipeline:
    """The workers, read-ahead and device copies of one loader. They are reused across epochs."""

    def __init__(
        self, job: ReadJob, backend: Backend, workers: int, device: torch.device | None
    ) -> None:
        self.owner_pid = os.getpid()
        self._max_pending = _TASKS_PER_WORKER * workers
        self._inline = Inline(job)
        self._workers: Workers = self._inline
        self._inline_sources: set[int] = set()
        if workers and backend == "processes":
            self._workers = Processes(job, workers)
        elif workers:
            self._workers = Threads(job, workers)
            self._inline_sources = {
                n for n, each in enumerate(job.readers) if each.info.uses_global_generators
            }
        if self._inline_sources:
            warnings.warn(
                "A transform draws from the global generators, which threads share with training, "
                "so its dataset is read in the training thread. Use backend='processes' for speed.",
                stacklevel=2,
            )
        self._read_ahead: ReadAhead | None = None
        if any(each.info.remote for each in job.readers):
            self._read_ahead = ReadAhead(
                job.ranges, own_process=isinstance(self._workers, Processes)
            )
        self._mover = Mover(device) if device else None

    def run(self, plan: ReadPlan) -> Generator[Delivery, None, None]:
        """Yield the remaining batches of the plan's epoch."""
        pending: deque[tuple[PendingResult, Cursor]] = deque()
        ready_steps = self._read_ahead.run(plan) if self._read_ahead else _NoPrefetch(plan)

        def fill(*, wait: bool = False) -> bool:
            """Submit the prefetched steps to the workers, and return whether any are pending."""
            while len(pending) < max(1, self._max_pending):
                if (step := ready_steps.take(wait=wait and not pending)) is None:
                    break
                share, prefetched, after = step
                workers = self._inline if share.source in self._inline_sources else self._workers
                pending.append((workers.submit((share, prefetched)), after))
            return bool(pending)

        def take() -> Delivery:
            ticket, after = pending.popleft()
            batch, skipped = ticket.result()
            fill()
            return Delivery(batch, skipped, after)

        def start_move(mover: Mover) -> tuple[Future[Moved], list[str], Cursor]:
            batch, skipped, after = take()
            return mover.start(batch), skipped, after

        try:
            if (mover := self._mover) is None:
                while fill(wait=True):
                    yield take()
                return
            moving: deque[tuple[Future[Moved], list[str], Cursor]] = deque()
            while moving or fill(wait=True):
                move, skipped, after = moving.popleft() if moving else start_move(mover)
                try:
                    # Start the next copy only if its batch is done. Waiting would delay the current
                    # batch.
                    if pending and pending[0][0].done():
                        moving.append(start_move(mover))
                except Exception:
                    # It precedes the failed batch.
                    yield Delivery(mover.finish(move), skipped, after)
                    raise
                yield Delivery(mover.finish(move), skipped, after)
        finally:
            for ticket, _ in pending:
                ticket.cancel()

    def close(self) -> None:
        if self._read_ahead:
            self._read_ahead.close()
        self._workers.close()
        if self._mover:
            self._mover.close()


class _NoPrefetch(NamedTuple):
    """Replaces `PrefetchQueue` when all data is local, so that every step is ready at once."""

    plan: ReadPlan

    def take(self, *, wait: bool) -> tuple[Share, None, Cursor] | None:
        step = next(self.plan.rest_of_epoch, None)
        return None if step is None else (step[0], None, step[1])
