"""Telling a fetcher which samples are coming, and handing on what it has fetched.

Beside worker processes the fetcher is a process too, since requests cost much Python, and so would
take the GIL from training or from decoding.
"""

import os
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from shardyard_loaders.cache.pool import Pool
from shardyard_loaders.cache.prefetched import Prefetched
from shardyard_loaders.cache.remote_files import Range
from shardyard_loaders.datasets.base import Dataset
from shardyard_loaders.pipeline.fetcher import Fetcher
from shardyard_loaders.sampling.schedule import Cursor, Schedule
from shardyard_loaders.sampling.shares import Share, shares
from shardyard_loaders.workers.base import Ticket, Workers
from shardyard_loaders.workers.processes import Processes

_SAMPLES_AHEAD = 2048
_FEWEST_STEPS_AHEAD, _MOST_STEPS_AHEAD = 8, 256
_PARCELS_READY = 4
# Another rank may be about to fetch the same samples for this epoch, and the job may end with it.
_PART_OF_NEXT_EPOCH = 16


class ReadPlan:
    """What a rank will read from `place` on, if nothing interrupts it."""

    def __init__(self, schedule: Schedule, place: Cursor, rank: int, world_size: int) -> None:
        self.rest_of_epoch = shares(schedule, place, rank, world_size)
        self.steps_in_data = sum(schedule.sizes) // schedule.global_batch
        self.run_steps = list(map(schedule.run_steps, range(len(schedule.sizes))))
        self._given = schedule, place, rank, world_size

    def later_epochs(self) -> Iterator[Share]:
        schedule, place, rank, world_size = self._given
        while True:
            place = schedule.start_of(place.epoch + 1, place)
            yield from (share for share, _ in shares(schedule, place, rank, world_size))


class _Order(NamedTuple):
    """Asks for the next parcel."""

    afresh: bool
    news: list[Share]
    allowed: int
    run_steps: list[int]


class _Job:
    def __init__(self, datasets: Sequence[Dataset]) -> None:
        self._datasets = datasets
        self._fetcher: Fetcher | None = None

    def __call__(self, order: _Order, buffers: object) -> Prefetched:
        fetcher = self.start()
        if order.afresh:
            fetcher.clear()
        fetcher.add(order.news, order.allowed, order.run_steps)
        return fetcher.take()

    def start(self) -> Fetcher:
        self._fetcher = self._fetcher or Fetcher(partial(_ranges, self._datasets))
        return self._fetcher


def _ranges(datasets: Sequence[Dataset], share: Share) -> Iterable[Range]:
    dataset = datasets[share.source]
    return dataset._ranges(share.indices, share.seeds) if dataset._remote else ()


class _InThread:
    """Unlike `Threads`, it does not hold up an exit while a store is not answering."""

    def __init__(self, job: _Job) -> None:
        self._job = job
        self._thread = Pool(1, "shardyard-fetcher")
        self._stop = weakref.finalize(self, _stop, job.start(), self._thread, os.getpid())

    def submit(self, task: _Order) -> Ticket:
        return self._thread.call(partial(self._job, task, None))

    def close(self) -> None:
        self._stop()


class Fetching(NamedTuple):
    share: Share
    after: Cursor
    parcel: Ticket


class ReadAhead:
    """It lasts from pass to pass, so that an epoch's first batches are there when it begins."""

    def __init__(self, datasets: Sequence[Dataset], *, apart: bool) -> None:
        job = _Job(datasets)
        self._told: deque[Share] = deque()
        """The shares that the fetcher knows of, and whose parcels are not yet ordered."""
        self._workers: Workers = Processes(job, 1) if apart else _InThread(job)

    def run(self, plan: ReadPlan) -> "Arrivals":
        return Arrivals(self._orders(plan))

    def close(self) -> None:
        self._workers.close()

    def _orders(self, plan: ReadPlan) -> Iterator[Fetching]:
        later = ((share, None) for share in plan.later_epochs())
        coming = chain(plan.rest_of_epoch, later)
        known = deque(islice(coming, len(self._told)))
        afresh = len(known) != len(self._told) or not all(
            _same(told, share) for told, (share, _) in zip(self._told, known, strict=True)
        )
        if afresh:
            self._told.clear()
        known.extend(islice(coming, 1))
        steps = _SAMPLES_AHEAD // len(known[0][0].indices)
        steps = min(max(_FEWEST_STEPS_AHEAD, steps), _MOST_STEPS_AHEAD)
        past_the_end = max(1, plan.steps_in_data // _PART_OF_NEXT_EPOCH)
        # In a mix, the other sources' steps lie between those of a run.
        sources = len(plan.run_steps)
        in_runs = (max(plan.run_steps) - 1) * (1 if sources == 1 else 4 * sources)
        # From a standing start, the first batches do not share the network with all the others.
        reach = steps if self._told else 1
        while (after := known[0][1]) is not None:
            known.extend(islice(coming, max(0, reach + in_runs + 1 - len(known))))
            allowed, reach = reach, min(steps, 2 * reach)
            if known[allowed - 1][1] is None:
                allowed = min(allowed, past_the_end + sum(each is not None for _, each in known))
            news = [share for share, _ in islice(known, len(self._told), None)]
            self._told.extend(news)
            ticket = self._workers.submit(_Order(afresh, news, allowed, plan.run_steps))
            afresh = False
            self._told.popleft()
            yield Fetching(known.popleft()[0], after, ticket)


class Arrivals:
    """The rest of an epoch's shares, with their parcels."""

    def __init__(self, orders: Iterator[Fetching]) -> None:
        self._orders = orders
        self._ordered = deque(islice(orders, _PARCELS_READY))
        self._failure: list[Exception] = []

    def take(self, *, wait: bool) -> tuple[Share, Prefetched, Cursor] | None:
        """None at the end of the epoch, or if it would have to wait and may not."""
        if self._failure:
            if wait:
                raise self._failure.pop()
            return None
        if not self._ordered or not (wait or self._ordered[0].parcel.done()):
            return None
        share, after, ticket = self._ordered.popleft()
        try:
            parcel = ticket.result()
        except Exception as error:
            if wait:
                raise
            self._failure.append(error)  # the batches before it are delivered first
            return None
        self._ordered.extend(islice(self._orders, 1))
        return share, parcel, after


def _same(one: Share, other: Share) -> bool:
    return (
        one.source == other.source
        and np.array_equal(one.indices, other.indices)
        and np.array_equal(one.seeds, other.seeds)
    )


def _stop(fetcher: Fetcher, thread: Pool, owner: int) -> None:
    if os.getpid() == owner:  # a forked child has a copy, but none of its threads
        thread.close()
        fetcher.close()
