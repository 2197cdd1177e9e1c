"""Progress of long stages, with their rate and the time left."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

Advance = Callable[[int], None]


class Progress:
    """Shows nothing."""

    @contextmanager
    def stage(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        """Yields a function that any thread may call with the number of units just done."""
        yield lambda count: None


class LineProgress(Progress):
    """Writes a line now and then, for logs. A stage that ends quickly writes none."""

    def __init__(self, write: Callable[[str], object], every: float = 10.0) -> None:
        self._write = write
        self._every = every

    @contextmanager
    def stage(self, title: str, total: int | None, unit: str) -> Iterator[Advance]:
        start = shown = time.monotonic()
        done = 0
        lock = threading.Lock()

        def advance(count: int) -> None:
            nonlocal done, shown
            with lock:
                done += count
                if (now := time.monotonic()) - shown >= self._every:
                    shown = now
                    self._write(f"{title}: {describe(done, total, unit, now - start)}")

        yield advance


@contextmanager
def batched(advance: Advance, every: float) -> Iterator[Advance]:
    """Adds counts up, and passes them on once in `every` seconds, and at the end."""
    held, sent = 0, time.monotonic()

    def add(count: int) -> None:
        nonlocal held, sent
        held += count
        if time.monotonic() - sent > every:
            advance(held)
            held, sent = 0, time.monotonic()

    yield add
    advance(held)


def describe(done: float, total: float | None, unit: str, seconds: float) -> str:
    if unit == "bytes":
        done, total, unit = done / 1e6, total and total / 1e6, "MB"
    text = f"{done:,.0f} {unit}" if total is None else f"{done:,.0f} of {total:,.0f} {unit}"
    # Earlier, the time has mostly gone into starting workers or waiting in a queue.
    if done <= 0 or seconds <= 0 or done < min((total or 0) / 10, 1000):
        return text
    rate = done / seconds
    text += f", {rate:,.0f}/s" if rate >= 10 else f", {rate:.2g}/s"
    if total is not None:
        text += f", {timedelta(seconds=round(max(0, total - done) / rate))} left"
    return text
