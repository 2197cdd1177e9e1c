"""Fetching the bytes of a rank's coming batches, many requests at once, in bounded memory."""

import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from shardyard_loaders.cache.node_cache import Bytes, Cache, Stretch
from shardyard_loaders.cache.pool import Pool
from shardyard_loaders.cache.prefetched import Address, Prefetched
from shardyard_loaders.cache.remote_files import Range, not_cached, runs_of
from shardyard_loaders.sampling.shares import Share

_REQUESTS_AT_ONCE = 128
_PLANS_AT_ONCE = 8
"""Planning a batch may wait for the indexes of its shards."""
_GATHER_SECONDS = 0.01
"""Adding ten replies to the cache costs little more than adding one."""
_BYTES_AHEAD = 128 << 20
_MOST_BYTES_HELD = 1 << 30
"""Past this, a request no longer takes in the rest of a run."""


@dataclass(slots=True, eq=False)
class _Piece:
    """A range that some coming batch needs, and that the cache did not have."""

    range: Range
    users: int = 0
    requested: bool = False
    done: bool = False
    data: Bytes | None = None
    """None once it is done, if the cache got it meanwhile."""
    error: BaseException | None = None


@dataclass(slots=True, eq=False)
class _Batch:
    share: Share
    run_steps: int
    planned: bool = False
    pieces: list[_Piece] = field(default_factory=list)
    size: int = 0
    error: BaseException | None = None


_Outcome = tuple[list[_Piece], Stretch | BaseException | None]


class Fetcher:
    """Takes shares in order, and gives their parcels in that order.

    Some threads plan each share: they ask the dataset for its ranges, and the cache which of those
    it lacks. Others make the requests. One writes the replies to the cache, many at a time.
    """

    def __init__(self, ranges: Callable[[Share], Iterable[Range]]) -> None:
        self._ranges = ranges
        self._changed = threading.Condition()
        self._batches: deque[_Batch] = deque()
        self._pieces: dict[Address, _Piece] = {}
        self._allowed = 0
        self._begun = 0
        """How many of the first batches have all their requests under way."""
        self._bytes_ahead = 0
        self._bytes_held = 0
        self._closed = False
        self._planners = Pool(_PLANS_AT_ONCE, "shardyard-plan")
        self._requests = Pool(_REQUESTS_AT_ONCE, "shardyard-request")
        self._outcomes: queue.SimpleQueue[_Outcome | None] = queue.SimpleQueue()
        threading.Thread(target=self._settle, name="shardyard-cache", daemon=True).start()

    def add(self, shares: Sequence[Share], allowed: int, run_steps: Sequence[int]) -> None:
        """Only the first `allowed` of all that wait are fetched. The others show how runs go on.

        `run_steps` says, for each source, over how many of its steps a run of neighbours is read.
        """
        with self._changed:
            for share in shares:
                self._batches.append(batch := _Batch(share, run_steps[share.source]))
                self._planners.submit(partial(self._plan, batch))
            self._allowed = allowed
            self._begin()

    def take(self) -> Prefetched:
        """Wait for the first share's bytes."""
        with self._changed:
            batch = self._batches[0]
            self._changed.wait_for(lambda: self._closed or self._begun)
            waiting = batch.pieces
            try:
                while not self._closed:
                    if error := batch.error or next((p.error for p in waiting if p.error), None):
                        raise error
                    if not (waiting := [piece for piece in waiting if not piece.done]):
                        break
                    self._changed.wait()
                return Prefetched(
                    {p.range.address: p.data for p in batch.pieces if p.data is not None}
                )
            finally:
                self._drop_first()
                self._begin()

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

    def _plan(self, batch: _Batch) -> None:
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
                if (piece := self._pieces.get(address := each.address)) is None:
                    piece = self._pieces[address] = _Piece(each)
                piece.users += 1
                batch.pieces.append(piece)
                batch.size += each.size
            batch.planned = True
            self._begin()

    def _begin(self) -> None:
        """Start the requests of as many batches as may be under way."""
        while self._begun < min(self._allowed, len(self._batches)):
            batch = self._batches[self._begun]
            if not batch.planned or (self._begun > 1 and self._bytes_ahead > _BYTES_AHEAD):
                return
            if wanted := [piece for piece in batch.pieces if not piece.requested]:
                later = islice(self._batches, self._begun + 1, None)
                own = (each for each in later if each.share.source == batch.share.source)
                in_runs = list(islice(own, batch.run_steps - 1))
                if not all(each.planned for each in in_runs) and not any(b.error for b in in_runs):
                    return
                self._request(wanted, {piece for each in in_runs for piece in each.pieces})
            self._bytes_ahead += batch.size
            self._begun += 1
            if self._begun == 1:
                self._changed.notify_all()

    def _request(self, wanted: list[_Piece], soon: set[_Piece]) -> None:
        """Request these, each with the ranges right after it that are needed `soon`."""
        for piece in wanted:
            piece.requested = True
            self._bytes_held += piece.range.size
        joined = []
        # An equal part for each, so that no place in the batch is left with a request per sample.
        part = (_MOST_BYTES_HELD - self._bytes_held) // len(wanted) if soon else 0
        for piece in wanted:
            (key, number), left = piece.range.address, part
            while (after := self._pieces.get((key, number := number + 1))) in soon:
                if after is None or after.requested or (left := left - after.range.size) < 0:
                    break
                after.requested = True
                self._bytes_held += after.range.size
                joined.append(after)
        for run in runs_of(piece.range for piece in wanted + joined):
            self._requests.submit(partial(self._fetch, [self._pieces[r.address] for r in run]))

    def _fetch(self, pieces: list[_Piece]) -> None:
        try:
            # Since the plan was made, another rank may have fetched them.
            missing = not_cached([[piece.range for piece in pieces]])
            if not missing or not any(piece.users for piece in pieces):
                self._outcomes.put((pieces, None))
                return
            start = pieces[0].range.number
            first, end = missing[0].number - start, missing[-1].number - start + 1
            stretch = missing[0].file.fetch([piece.range for piece in pieces[first:end]])
            self._outcomes.put((pieces[first:end], stretch))
            if others := pieces[:first] + pieces[end:]:
                self._outcomes.put((others, None))
        except BaseException as error:
            self._outcomes.put((pieces, error))

    def _settle(self) -> None:
        while not self._closed:
            arrived = [self._outcomes.get()]
            time.sleep(_GATHER_SECONDS)
            arrived += [self._outcomes.get() for _ in range(self._outcomes.qsize())]
            self._finish([each for each in arrived if each])

    def _finish(self, outcomes: list[_Outcome]) -> None:
        by_cache: defaultdict[Cache, list[Stretch]] = defaultdict(list)
        for pieces, outcome in outcomes:
            if isinstance(outcome, Stretch):
                by_cache[pieces[0].range.file.cache].append(outcome)
        try:
            for cache, stretches in by_cache.items():
                cache.keep(stretches)
        except Exception as error:  # or `take` would wait for ever
            outcomes = [(pieces, error) for pieces, _ in outcomes]
        with self._changed:
            for pieces, outcome in outcomes:
                for number, piece in enumerate(pieces):
                    piece.done = True
                    if isinstance(outcome, Stretch):
                        piece.data = outcome.contents[number]
                    else:
                        piece.error = outcome
            self._changed.notify_all()

    def _drop_first(self) -> None:
        batch = self._batches.popleft()
        batch.planned = True
        self._allowed -= 1
        if self._begun:
            self._begun -= 1
            self._bytes_ahead -= batch.size
        for piece in batch.pieces:
            piece.users -= 1
            if not piece.users:
                del self._pieces[piece.range.address]
                self._bytes_held -= piece.range.size * piece.requested
