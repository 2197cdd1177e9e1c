"""Read-ahead: announcing a rank's upcoming samples to a fetcher, and collecting their bytes.

When the workers are processes, the fetcher gets a process too. Requests run a lot of Python, which
would otherwise take the GIL from training or from decoding. One process cannot feed many workers,
so several take turns, step by step.
"""

import os
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from shardyard_loaders.cache.pool import Pool
from shardyard_loaders.cache.prefetched import Prefetched
from shardyard_loaders.cache.remote_files import Range
from shardyard_loaders.pipeline.fetcher import Fetcher
from shardyard_loaders.pipeline.waiting import Waiter
from shardyard_loaders.sampling.schedule import Cursor, Schedule
from shardyard_loaders.sampling.shares import Share, shares
from shardyard_loaders.workers.base import Job, PendingResult, ThreadResult, Workers

_SAMPLES_AHEAD = 2048
_MIN_STEPS_AHEAD, _MAX_STEPS_AHEAD = 8, 256
_QUEUED_STEPS = 4
_WORKERS_PER_FETCHER = 3
# Prefetch at most a sixteenth of the next epoch. Another rank may be about to fetch the same
# samples for this epoch, and the job may end with this epoch.
_NEXT_EPOCH_DIVISOR = 16


class ReadPlan:
    """The shares that a rank will read from `cursor` on, if nothing interrupts it."""

    def __init__(self, schedule: Schedule, cursor: Cursor, rank: int, world_size: int) -> None:
        self.rest_of_epoch = shares(schedule, cursor, rank, world_size)
        self.batch_size = -(-schedule.global_batch // world_size)
        self.steps_in_data = sum(schedule.spans) // schedule.global_batch
        self.run_steps = [stream.run_steps for stream in schedule.streams]
        if schedule.per == "sample":  # every step is of source 0, and holds all sources
            self.run_steps = [max(self.run_steps)]
        self._arguments = schedule, cursor, rank, world_size

    def later_epochs(self) -> Iterator[Share]:
        schedule, cursor, rank, world_size = self._arguments
        while True:
            cursor = schedule.start_of(cursor.epoch + 1, cursor)
            yield from (share for share, _ in shares(schedule, cursor, rank, world_size))


class _FetchTask(NamedTuple):
    """Announces new shares to the fetcher, and asks for the bytes of the oldest one."""

    restart: bool
    """Whether to drop the shares that were announced earlier. The rest goes to `Fetcher.add`."""
    new_shares: list[Share]
    allowed: int
    run_steps: list[int]


class _FetchJob:
    """Runs fetch tasks. The fetcher is created lazily, so that this can be sent to a process."""

    def __init__(self, ranges: Callable[[Share], Iterable[Range]], fetchers: int) -> None:
        self._arguments = ranges, fetchers
        self._fetcher: Fetcher | None = None

    def __call__(self, task: _FetchTask, buffers: object) -> Prefetched:
        fetcher = self.start()
        if task.restart:
            fetcher.clear()
        fetcher.add(task.new_shares, task.allowed, task.run_steps)
        return fetcher.take()

    def start(self) -> Fetcher:
        self._fetcher = self._fetcher or Fetcher(*self._arguments)
        return self._fetcher


class _FetchThread:
    """Runs the fetch job in a daemon thread. In `Threads`, a stalled store would block exit."""

    def __init__(self, job: _FetchJob) -> None:
        self._job = job
        self._thread = Pool(1, "shardyard-fetcher")
        self._stop = weakref.finalize(self, _stop, job.start(), self._thread, os.getpid())

    def submit(self, task: _FetchTask) -> PendingResult:
        return ThreadResult(self._thread.call(partial(self._job, task, None)), "download thread")

    def close(self) -> None:
        self._stop()


@dataclass
class _Lane:
    """One fetcher. Steps are dealt to the lanes round-robin."""

    workers: Workers
    announced: int = 0
    """How many shares it knows about, whose bytes no task has asked for yet."""
    restart: bool = False


class _PendingStep(NamedTuple):
    share: Share
    after: Cursor
    prefetched: PendingResult


class ReadAhead:
    """Prefetches across passes, so that an epoch's first batches are ready when it begins."""

    def __init__(
        self,
        ranges: Callable[[Share], Iterable[Range]],
        waiter: Waiter,
        start_process: Callable[[Job], Workers] | None,
        workers: int,
    ) -> None:
        self._ranges, self._start_process, self._workers = ranges, start_process, workers
        self._waiter = waiter
        self._announced: deque[Share] = deque()
        """The shares that a fetcher may know about, and whose bytes no task has asked for yet."""
        self._lanes: deque[_Lane] = deque()
        """The first one gets the next step."""

    def run(self, plan: ReadPlan) -> "PrefetchQueue":
        # A run spans several steps, so one fetcher must see them all. It then has few requests.
        several = self._start_process and max(plan.run_steps) == 1
        count = -(-self._workers // _WORKERS_PER_FETCHER) if several else 1
        while len(self._lanes) < count:
            job = _FetchJob(self._ranges, count)
            self._lanes.append(_Lane((self._start_process or _FetchThread)(job)))
        return PrefetchQueue(self._submit_steps(plan), _QUEUED_STEPS * count, self._waiter)

    def close(self) -> None:
        for lane in self._lanes:
            lane.workers.close()

    def _submit_steps(self, plan: ReadPlan) -> Iterator[_PendingStep]:
        """Submit one fetch task for each remaining step of the epoch, as the caller iterates."""
        # Each share comes with the cursor after it, or with None if it is in a later epoch.
        later = ((share, None) for share in plan.later_epochs())
        upcoming = chain(plan.rest_of_epoch, later)
        window = deque(islice(upcoming, len(self._announced)))
        restart = len(window) != len(self._announced) or not all(
            _same_share(announced, share)
            for announced, (share, _) in zip(self._announced, window, strict=True)
        )
        if restart:
            self._announced.clear()
            for lane in self._lanes:
                lane.announced, lane.restart = 0, True
        window.extend(islice(upcoming, 1))
        steps = _SAMPLES_AHEAD // plan.batch_size
        steps = min(max(_MIN_STEPS_AHEAD, 3 * len(self._lanes), steps), _MAX_STEPS_AHEAD)
        next_epoch_steps = max(1, plan.steps_in_data // _NEXT_EPOCH_DIVISOR)
        # A run spans several steps of its source. In a mix, other sources' steps come in between.
        sources = len(plan.run_steps)
        run_lookahead = (max(plan.run_steps) - 1) * (1 if sources == 1 else 4 * sources)
        # On a cold start the lookahead doubles with each step, so that the first batches do not
        # compete with later ones for the network.
        lookahead = steps if self._announced else 1
        while (after := window[0][1]) is not None:
            window.extend(islice(upcoming, max(0, lookahead + run_lookahead + 1 - len(window))))
            allowed, lookahead = lookahead, min(steps, 2 * lookahead)
            if window[allowed - 1][1] is None:
                left_in_epoch = sum(cursor is not None for _, cursor in window)
                allowed = min(allowed, left_in_epoch + next_epoch_steps)
            self._announced.extend(share for share, _ in islice(window, len(self._announced), None))
            ticket = self._submit(allowed, plan.run_steps)
            yield _PendingStep(window.popleft()[0], after, ticket)

    def _submit(self, allowed: int, run_steps: list[int]) -> PendingResult:
        """Ask the next lane for the first announced share, and tell it of its new ones."""
        lane, count = self._lanes[0], len(self._lanes)
        new_shares = list(islice(self._announced, lane.announced * count, None, count))
        task = _FetchTask(lane.restart, new_shares, -(-allowed // count), run_steps)
        ticket = lane.workers.submit(task)
        lane.announced, lane.restart = lane.announced + len(new_shares) - 1, False
        self._lanes.rotate(-1)
        self._announced.popleft()
        return ticket


class PrefetchQueue:
    """The remaining shares of an epoch, in order, each with its prefetched bytes."""

    def __init__(self, steps: Iterator[_PendingStep], queued: int, waiter: Waiter) -> None:
        self._waiter = waiter
        self._steps = steps
        self._pending = deque(islice(steps, queued))
        self._failure: list[Exception] = []

    def take(self, *, wait: bool) -> tuple[Share, Prefetched, Cursor] | None:
        """Return the next step. None means the epoch's end or, without `wait`, not ready yet."""
        if self._failure:
            if wait:
                raise self._failure.pop()
            return None
        if not self._pending or not (wait or self._pending[0].prefetched.done()):
            return None
        share, after, ticket = self._pending.popleft()
        try:
            prefetched = self._waiter.result(ticket, share)
        except Exception as error:
            if wait:
                raise
            self._failure.append(error)  # the batches before it are delivered first
            return None
        self._pending.extend(islice(self._steps, 1))
        return share, prefetched, after


def _same_share(one: Share, other: Share) -> bool:
    return (
        one.source == other.source
        and np.array_equal(one.indices, other.indices)
        and np.array_equal(one.seeds, other.seeds)
    )


def _stop(fetcher: Fetcher, thread: Pool, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child has copies of these, but not their threads
        thread.close()
        fetcher.close()
