"""Prefetching the bytes of a rank's upcoming batches, with many requests in bounded memory."""

import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from shardyard_loaders.cache.node_cache import Bytes, Cache, FetchedRun
from shardyard_loaders.cache.pool import Pool
from shardyard_loaders.cache.prefetched import Address, Prefetched
from shardyard_loaders.cache.remote_files import Range, not_cached, runs_of
from shardyard_loaders.cache.requests import RangeRequest, RangeRequests
from shardyard_loaders.sampling.shares import Share
from shardyard_store.io.http_ranges import PendingRange

_MAX_REQUESTS = 128
_MAX_PLANNERS = 8
"""Batches are planned in parallel, because planning one may wait for its shards' indexes."""
_WRITE_DELAY_SECONDS = 0.01
"""How long to collect replies: adding ten to the cache costs little more than adding one."""
_MAX_BYTES_AHEAD = 128 << 20
_MAX_BYTES_HELD = 1 << 30
"""While this many bytes are held, no request is extended to the rest of its run."""


@dataclass(slots=True, eq=False)
class _Download:
    """A range that an upcoming batch needs, and that was not in the cache."""

    range: Range
    users: int = 0
    """How many queued batches need it."""
    requested: bool = False
    done: bool = False
    data: Bytes | None = None
    """The downloaded bytes; None if the range reached the cache before it was requested."""
    error: BaseException | None = None


@dataclass(slots=True, eq=False)
class _QueuedBatch:
    share: Share
    run_steps: int
    planned: bool = False
    downloads: list[_Download] = field(default_factory=list)
    size: int = 0
    error: BaseException | None = None


_Outcome = tuple[list[_Download], FetchedRun | BaseException | None]


class Fetcher:
    """Takes shares in order, and returns their prefetched bytes in that order.

    Planner threads ask the dataset for each share's ranges, and the cache which of those it lacks.
    `RangeRequests` downloads them. One writer thread adds the replies to the cache, many at a time.
    """

    def __init__(self, ranges: Callable[[Share], Iterable[Range]], fetchers: int = 1) -> None:
        """`fetchers` is how many share the rank's memory for reading ahead."""
        self._ranges = ranges
        self._max_bytes_ahead = _MAX_BYTES_AHEAD // fetchers
        self._changed = threading.Condition()
        self._batches: deque[_QueuedBatch] = deque()
        self._downloads: dict[Address, _Download] = {}
        self._allowed = 0
        self._started = 0
        """How many batches at the front of the queue have all their requests started."""
        self._bytes_ahead = 0
        self._bytes_held = 0
        self._closed = False
        self._planners = Pool(_MAX_PLANNERS, "shardyard-plan")
        self._requests = RangeRequests(_MAX_REQUESTS)
        self._outcomes: queue.SimpleQueue[_Outcome | None] = queue.SimpleQueue()
        threading.Thread(target=self._write_replies, name="shardyard-cache", daemon=True).start()

    def add(self, shares: Sequence[Share], allowed: int, run_steps: Sequence[int]) -> None:
        """Queue more shares. Only the first `allowed` batches of the queue are fetched.

        The later ones show how runs of neighbouring samples continue. `run_steps` says, for each
        source, how many of its steps one run spans.
        """
        with self._changed:
            for share in shares:
                self._batches.append(batch := _QueuedBatch(share, run_steps[share.source]))
                self._planners.submit(partial(self._plan, batch))
            self._allowed = allowed
            self._start_requests()

    def take(self) -> Prefetched:
        """Wait for the bytes of the first queued share, and remove it from the queue."""
        with self._changed:
            batch = self._batches[0]
            self._changed.wait_for(lambda: self._closed or self._started)
            waiting = batch.downloads
            try:
                while not self._closed:
                    if error := batch.error or next((d.error for d in waiting if d.error), None):
                        raise error
                    if not (waiting := [download for download in waiting if not download.done]):
                        break
                    self._changed.wait()
                return Prefetched(
                    {d.range.address: d.data for d in batch.downloads if d.data is not None}
                )
            finally:
                self._drop_first()
                self._start_requests()

    def clear(self) -> None:
        with self._changed:
            while self._batches:
                self._drop_first()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._planners.close()
        self._requests.close()
        self._outcomes.put(None)

    def _plan(self, batch: _QueuedBatch) -> None:
        """Find the ranges of a batch that are not cached."""
        missing = []
        try:
            if not batch.planned:
                missing = not_cached(runs_of(self._ranges(batch.share)))
        except BaseException as error:
            batch.error = error
        with self._changed:
            if batch.planned:  # it was dropped
                return
            for each in missing:
                if (download := self._downloads.get(address := each.address)) is None:
                    download = self._downloads[address] = _Download(each)
                download.users += 1
                batch.downloads.append(download)
                batch.size += each.size
            batch.planned = True
            self._start_requests()

    def _start_requests(self) -> None:
        """Start the requests of as many planned batches as the limits allow."""
        while self._started < min(self._allowed, len(self._batches)):
            batch = self._batches[self._started]
            far_ahead = self._started > 1 and self._bytes_ahead > self._max_bytes_ahead
            if not batch.planned or far_ahead:
                return
            if wanted := [download for download in batch.downloads if not download.requested]:
                later = islice(self._batches, self._started + 1, None)
                own = (batch.share.source, batch.share.group)
                same_source = (e for e in later if (e.share.source, e.share.group) == own)
                run_batches = list(islice(same_source, batch.run_steps - 1))
                all_planned = all(each.planned for each in run_batches)
                if not all_planned and not any(each.error for each in run_batches):
                    return
                self._request(wanted, {d for each in run_batches for d in each.downloads})
            self._bytes_ahead += batch.size
            self._started += 1
            if self._started == 1:
                self._changed.notify_all()

    def _request(self, wanted: list[_Download], soon: set[_Download]) -> None:
        """Request the `wanted` ranges, each extended by the next ones if those are in `soon`."""
        for download in wanted:
            download.requested = True
            self._bytes_held += download.range.size
        joined = []
        # Split the memory equally, so that no slot of the batch is left with a request per sample.
        budget = (_MAX_BYTES_HELD - self._bytes_held) // len(wanted) if soon else 0
        for download in wanted:
            (key, number), remaining = download.range.address, budget
            while (following := self._downloads.get((key, number := number + 1))) in soon:
                if following is None or following.requested:
                    break
                if (remaining := remaining - following.range.size) < 0:
                    break
                following.requested = True
                self._bytes_held += following.range.size
                joined.append(following)
        for run in runs_of(download.range for download in wanted + joined):
            own = [self._downloads[each.address] for each in run]
            start, finish = partial(self._start, run, own), partial(self._finish, run, own)
            self._requests.submit(RangeRequest(start, finish, partial(self._fetch, own)))

    def _start(self, run: list[Range], downloads: list[_Download]) -> PendingRange | None:
        if any(download.users for download in downloads) and len(not_cached([run])) == len(run):
            return run[0].file.start(run)
        return None

    def _finish(self, run: list[Range], downloads: list[_Download], data: bytes) -> bool:
        if fetched := run[0].file.checked(run, data):
            self._outcomes.put((downloads, fetched))
        return fetched is not None

    def _fetch(self, downloads: list[_Download]) -> None:
        try:
            # Since the plan was made, another rank may have fetched them.
            missing = not_cached([[download.range for download in downloads]])
            if not missing or not any(download.users for download in downloads):
                self._outcomes.put((downloads, None))
                return
            start = downloads[0].range.number
            first, end = missing[0].number - start, missing[-1].number - start + 1
            fetched = missing[0].file.fetch([download.range for download in downloads[first:end]])
            self._outcomes.put((downloads[first:end], fetched))
            if others := downloads[:first] + downloads[end:]:
                self._outcomes.put((others, None))
        except BaseException as error:
            self._outcomes.put((downloads, error))

    def _write_replies(self) -> None:
        while not self._closed:
            arrived = [self._outcomes.get()]
            time.sleep(_WRITE_DELAY_SECONDS)
            arrived += [self._outcomes.get() for _ in range(self._outcomes.qsize())]
            self._store_outcomes([each for each in arrived if each])

    def _store_outcomes(self, outcomes: list[_Outcome]) -> None:
        by_cache: defaultdict[Cache, list[FetchedRun]] = defaultdict(list)
        for downloads, outcome in outcomes:
            if isinstance(outcome, FetchedRun):
                by_cache[downloads[0].range.file.cache].append(outcome)
        try:
            for cache, runs in by_cache.items():
                cache.add(runs)
        except Exception as error:  # otherwise `take` would wait for ever
            outcomes = [(downloads, error) for downloads, _ in outcomes]
        with self._changed:
            for downloads, outcome in outcomes:
                for number, download in enumerate(downloads):
                    download.done = True
                    if isinstance(outcome, FetchedRun):
                        download.data = outcome.contents[number]
                    else:
                        download.error = outcome
            self._changed.notify_all()

    def _drop_first(self) -> None:
        batch = self._batches.popleft()
        batch.planned = True
        self._allowed -= 1
        if self._started:
            self._started -= 1
            self._bytes_ahead -= batch.size
        for download in batch.downloads:
            download.users -= 1
            if not download.users:
                del self._downloads[download.range.address]
                self._bytes_held -= download.range.size * download.requested
