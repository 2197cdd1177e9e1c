"""Running a rank's shares through the workers, and delivering their batches in order."""

import os
import warnings
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from shardyard_loaders.datasets.reader import Backend
from shardyard_loaders.pipeline.device import Moved, Mover
from shardyard_loaders.pipeline.read_ahead import ReadAhead, ReadPlan
from shardyard_loaders.pipeline.reading import ReadJob
from shardyard_loaders.pipeline.waiting import Waiter
from shardyard_loaders.sampling.schedule import Cursor
from shardyard_loaders.sampling.shares import Share
from shardyard_loaders.workers.base import Inline, PendingResult, Workers
from shardyard_loaders.workers.processes import Processes
from shardyard_loaders.workers.threads import Threads

# One task in progress and one queued, so that a worker never waits for the training loop.
_TASKS_PER_WORKER = 2


class Delivery(NamedTuple):
    batch: Any
    samples: int
    skipped: list[str]
    """The error of each sample that was replaced."""
    after: Cursor
    """The loader's cursor once this batch is delivered."""


@dataclass(frozen=True)
class PipelineSettings:
    """The loader's arguments that decide how batches are read, but not what they hold."""

    backend: Backend
    workers: int
    start_method: str | None
    timeout: float | None
    device: torch.device | None


class Pipeline:
    """The workers, read-ahead and device copies of one loader. They are reused across epochs."""

    def __init__(self, job: ReadJob, settings: PipelineSettings) -> None:
        self.owner_pid = os.getpid()
        workers, device = settings.workers, settings.device
        self._max_pending = _TASKS_PER_WORKER * workers
        self._waiter = Waiter(settings.timeout, job.describe)
        self._inline = Inline(job)
        self._workers: Workers = self._inline
        self._inline_sources: set[int] = set()
        start_process = None
        if workers and settings.backend == "processes":
            self._workers = Processes(job, workers, settings.start_method)
            start_process = partial(Processes, count=1, method=settings.start_method)
        elif workers:
            self._workers = Threads(job, workers)
            self._inline_sources = set(filter(job.uses_global_generators, range(len(job.readers))))
        if self._inline_sources:
            warnings.warn(
                "A transform draws from the global generators, as may any function or dataset of "
                "your own. Threads share those with training, so its dataset is read in the "
                "training thread, with no timeout. Use backend='processes' for speed.",
                stacklevel=2,
            )
        self._read_ahead: ReadAhead | None = None
        if any(each.info.remote for each in job.readers):
            self._read_ahead = ReadAhead(job.ranges, self._waiter, start_process, workers)
        self._mover = Mover(device) if device else None

    def run(self, plan: ReadPlan) -> Generator[Delivery, None, None]:
        """Yield the remaining batches of the plan's epoch."""
        pending: deque[tuple[PendingResult, Share, Cursor]] = deque()
        ready_steps = self._read_ahead.run(plan) if self._read_ahead else _NoPrefetch(plan)

        def fill(*, wait: bool = False) -> bool:
            """Submit the prefetched steps to the workers, and return whether any are pending."""
            while len(pending) < max(1, self._max_pending):
                if (step := ready_steps.take(wait=wait and not pending)) is None:
                    break
                share, prefetched, after = step
                workers = self._inline if self._is_read_inline(share) else self._workers
                pending.append((workers.submit((share, prefetched)), share, after))
            return bool(pending)

        def take() -> Delivery:
            ticket, share, after = pending.popleft()
            batch, skipped = self._waiter.result(ticket, share)
            fill()
            return Delivery(batch, 0 if share.empty else len(share.indices), skipped, after)

        def start_move(mover: Mover) -> tuple[Future[Moved], Delivery]:
            delivery = take()
            return mover.start(delivery.batch), delivery._replace(batch=None)

        try:
            if (mover := self._mover) is None:
                while fill(wait=True):
                    yield take()
                return
            moving: deque[tuple[Future[Moved], Delivery]] = deque()
            while moving or fill(wait=True):
                move, delivery = moving.popleft() if moving else start_move(mover)
                try:
                    # Start the next copy only if its batch is done. Waiting would delay the current
                    # batch.
                    if pending and pending[0][0].done():
                        moving.append(start_move(mover))
                except Exception:
                    # It precedes the failed batch.
                    yield delivery._replace(batch=mover.finish(move))
                    raise
                yield delivery._replace(batch=mover.finish(move))
        finally:
            for ticket, _, _ in pending:
                ticket.cancel()

    def close(self) -> None:
        if self._read_ahead:
            self._read_ahead.close()
        self._workers.close()
        if self._mover:
            self._mover.close()

    def _is_read_inline(self, share: Share) -> bool:
        # A mix per sample may read any of its sources for any share.
        return bool(self._inline_sources) and (
            share.sources is not None or share.source in self._inline_sources
        )


class _NoPrefetch(NamedTuple):
    """Replaces `PrefetchQueue` when all data is local, so that every step is ready at once."""

    plan: ReadPlan

    def take(self, *, wait: bool) -> tuple[Share, None, Cursor] | None:
        step = next(self.plan.rest_of_epoch, None)
        return None if step is None else (step[0], None, step[1])
