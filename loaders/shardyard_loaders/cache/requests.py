"""Running many range requests at once, for little CPU time.

A thread for each request spends most of its CPU time on handing over the GIL. So one thread sends
the small requests and collects their replies. Whatever it cannot do without waiting, such as
connecting or retrying, goes to a pool of threads.
"""

import queue
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from shardyard_loaders.cache.pool import Pool
from shardyard_store.io.http_ranges import PendingRange
from shardyard_store.io.retry import read_timeout

_TICK_SECONDS = 0.004
"""How long to let replies gather. Waking up costs more than reading one."""


class RangeRequest(NamedTuple):
    start: Callable[[], PendingRange | None]
    """Sends the request, if that needs no waiting."""
    finish: Callable[[bytes], bool]
    """Takes the reply, and returns whether it is valid."""
    run: Callable[[], None]
    """Repeats the whole request if `start` or `finish` fails. It may wait, and must not raise."""


class RangeRequests:
    """Starts requests in the order submitted, up to `limit` at a time."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._queue: queue.SimpleQueue[RangeRequest | None] = queue.SimpleQueue()
        self._pool = Pool(limit, "shardyard-request")
        self._in_pool: deque[None] = deque()
        """One item for each request in the pool. Unlike a number, threads can change it safely."""
        self._sent: dict[int, tuple[PendingRange, RangeRequest, float]] = {}
        """The requests in flight by file descriptor, oldest first, with the time each was sent."""
        self._timeout = read_timeout()
        self._poll = select.poll()
        self._closed = False
        threading.Thread(target=self._work, name="shardyard-requests", daemon=True).start()

    def submit(self, request: RangeRequest) -> None:
        self._queue.put(request)

    def close(self) -> None:
        """Stop the threads, and drop the requests that have not started."""
        self._closed = True
        self._queue.put(None)
        self._pool.close()

    def _work(self) -> None:
        while not self._closed:
            while len(self._sent) + len(self._in_pool) < self._limit:
                if self._sent and self._queue.empty():
                    break
                if (request := self._queue.get()) is None or self._closed:
                    break
                self._start(request)
                del request  # it would keep the dataset's files alive while this thread is idle
            time.sleep(_TICK_SECONDS)
            self._collect()
        for pending, _, _ in self._sent.values():
            pending.close()

    def _start(self, request: RangeRequest) -> None:
        try:
            pending = request.start()
        except Exception:  # the pool meets it again, and reports it
            pending = None
        if pending is None:
            self._hand_over(request)
            return
        self._sent[pending.descriptor] = pending, request, time.monotonic()
        self._poll.register(pending.descriptor, select.POLLIN)

    def _collect(self) -> None:
        for descriptor, _ in self._poll.poll(0):
            pending, request, _ = self._sent[descriptor]
            try:
                if (data := pending.receive()) is not None:
                    self._end(descriptor, done=request.finish(data))
            except Exception:
                self._end(descriptor, done=False)
        oldest = time.monotonic() - self._timeout
        for descriptor in list(takewhile(lambda each: self._sent[each][2] < oldest, self._sent)):
            self._end(descriptor, done=False)

    def _end(self, descriptor: int, *, done: bool) -> None:
        pending, request, _ = self._sent.pop(descriptor)
        self._poll.unregister(descriptor)
        pending.close()
        if not done:
            self._hand_over(request)

    def _hand_over(self, request: RangeRequest) -> None:
        def run() -> None:
            request.run()
            self._in_pool.pop()

        self._in_pool.append(None)
        self._pool.submit(run)
