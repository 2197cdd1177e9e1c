"""How long a store behind a URL is tried before it counts as unreachable."""

import math
import os
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from typing import TypeVar

from shardyard_store.errors import StoreError, UsageError

R = TypeVar("R")

_DEFAULT_TIMEOUT = 60.0
_FIRST_CONTACT = 10.0
_LONGEST_SILENCE = 15.0
_LONGEST_PAUSE = 8.0
_FEWEST_TRIES = 3
TRANSIENT_STATUS = (408, 425, 429, 500, 502, 503, 504)

_reached: set[str] = set()
_condition: ContextVar[Callable[[], None]] = ContextVar("condition", default=lambda: None)
_jitter = random.SystemRandom()  # the global generator is seeded for the user's transform


class TransientError(Exception):
    """A failure that may pass. Its cause is fit to follow a URL and a colon."""

    def __init__(self, cause: str, wait: float = 0, *, answered: bool = False) -> None:
        super().__init__(cause)
        self.wait = wait
        self.answered = answered


def timeout() -> float:
    text = os.environ.get("SHARDYARD_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    with suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise UsageError(f"SHARDYARD_TIMEOUT is '{text}'. It should be a number of seconds.")


def read_timeout() -> float:
    """How long a connection may give nothing before it is dropped."""
    return min(_LONGEST_SILENCE, timeout() / 4)


@contextmanager
def only_while(require: Callable[[], None]) -> Iterator[None]:
    """`require` is called now and before each try in this thread, and ends them by raising."""
    require()
    token = _condition.set(require)
    try:
        yield
    finally:
        _condition.reset(token)


def retry(attempt: Callable[[], R], location: str, cure: str) -> R:
    """Call `attempt` until it raises no TryAgain, or until the timeout since it first did."""
    tries, first_failure = 0, 0.0
    while True:
        _condition.get()()
        try:
            result = attempt()
        except TransientError as failure:
            tries += 1
            first_failure = first_failure or time.monotonic()
            if failure.answered:
                _reached.add(location)
            # A server that never answered is more likely misspelt than busy.
            allowed = timeout() if location in _reached else min(timeout(), _FIRST_CONTACT)
            left = first_failure + allowed - time.monotonic()
            if (left <= 0 and tries >= _FEWEST_TRIES) or failure.wait > allowed:
                raise StoreError(
                    f"Cannot reach {location}: {failure}. It was tried {tries} times. {cure} "
                    "SHARDYARD_TIMEOUT sets how many seconds an outage may last."
                ) from None
            pause = min(_LONGEST_PAUSE, 0.025 * 2 ** min(tries, 16)) * _jitter.uniform(0.5, 1.5)
            time.sleep(max(failure.wait, min(pause, max(left, 0))))
        else:
            _reached.add(location)
            return result


def retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("Retry-After") or headers.get("retry-after") or ""
    with suppress(ValueError):
        return float(value if value.isdigit() else _until(value))
    return 0.0


def _until(date: str) -> float:
    return max(0.0, parsedate_to_datetime(date).timestamp() - time.time())
