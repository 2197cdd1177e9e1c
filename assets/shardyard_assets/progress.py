"""Report the progress of long stages, with their rate and the time left."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from shardyard_store.errors.messages import one_line

Advance = Callable[[int], None]


class Progress:
    """The base class of progress displays. It shows nothing itself."""

    @contextmanager
    def stage(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        """Start a stage. Yield a thread-safe function to call with the number of units done."""
        yield lambda count: None


class LineProgress(Progress):
    """Writes a log line at most once in `every` seconds, so a short stage writes none."""

    def __init__(self, write: Callable[[str], object], every: float = 10.0) -> None:
        self._write = write
        self._every = every

    @contextmanager
    def stage(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        start = last_shown = time.monotonic()
        done = 0
        lock = threading.Lock()

        def advance(count: int) -> None:
            nonlocal done, last_shown
            with lock:
                done += count
                if (now := time.monotonic()) - last_shown >= self._every:
                    last_shown = now
                    self._write(f"{one_line(title)}: {describe(done, total, unit, now - start)}")

        yield advance


@contextmanager
def batched(advance: Advance, every: float) -> Iterator[Advance]:
    """Accumulate counts, and pass the sum to `advance` once in `every` seconds and at the end."""
    pending, last_sent = 0, time.monotonic()

    def add(count: int) -> None:
        nonlocal pending, last_sent
        pending += count
        if time.monotonic() - last_sent > every:
            advance(pending)
            pending, last_sent = 0, time.monotonic()

    yield add
    advance(pending)


def describe(done: float, total: float | None, unit: str, seconds: float) -> str:
    """Format progress, as in "500 of 2,000 samples, 50/s, 0:00:30 left"."""
    if unit == "bytes":
        done, total, unit = done / 1e6, total and total / 1e6, "MB"
    text = f"{done:,.0f} {unit}" if total is None else f"{done:,.0f} of {total:,.0f} {unit}"
    # An early rate misleads: the time has mostly gone into starting workers or queueing.
    if done <= 0 or seconds <= 0 or done < min((total or 0) / 10, 1000):
        return text
    rate = done / seconds
    text += f", {rate:,.0f}/s" if rate >= 10 else f", {rate:.2g}/s"
    if total is not None:
        text += f", {timedelta(seconds=round(max(0, total - done) / rate))} left"
    return text
