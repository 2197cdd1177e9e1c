"""The retry policy for everything that crosses a network: stores, downloads and the webhook.

This module decides which failures are transient and how the pauses between attempts grow. Each
caller supplies only a `Budget`, which says when to give up.
"""

import math
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Self, TypeVar

from shardyard_store.errors import UsageError

R = TypeVar("R")

_DEFAULT_TIMEOUT = 60.0
_MAX_READ_TIMEOUT = 15.0
_MAX_PAUSE = 8.0
_PERMANENT_5XX = (501, 505, 507)  # not implemented, unsupported HTTP version, storage full

_precondition: ContextVar[Callable[[], None]] = ContextVar("precondition", default=lambda: None)
_jitter = random.SystemRandom()  # the global generator is seeded for the user's transform


class TransientError(Exception):
    """A failure that a retry may fix. The message is a clause, such as "HOST answers 503"."""

    def __init__(
        self, cause: str, retry_after: float = 0, *, answered: bool = False, fix: str = ""
    ) -> None:
        super().__init__(cause)
        self.fix = fix
        """Advice for when it persists, if that is not to check the network."""
        self.retry_after = retry_after
        """The pause that the server asked for, in seconds."""
        self.answered = answered
        """Whether the server responded, which shows that its address is right."""

    @classmethod
    def from_status(cls, shown: str, status: int, headers: Mapping[str, str]) -> Self:
        return cls(f"{shown} answers {status}", _retry_after(headers), answered=True)


class GaveUpError(Exception):
    """`retry` ran out of budget. The message gives the last failure and the number of attempts."""


@dataclass(frozen=True)
class Budget:
    """When to give up: after at least `attempts` failures, spread over at least `seconds`."""

    attempts: int
    seconds: float
    first_pause: float
    """Each later pause is twice as long as the one before it, up to `_MAX_PAUSE`."""
    max_retry_after: float
    """Give up at once if the server asks for a longer pause than this."""


def is_transient(status: int) -> bool:
    return status in (408, 425, 429) or (status >= 500 and status not in _PERMANENT_5XX)


def retry(
    attempt: Callable[[], R],
    budget_after: Callable[[TransientError], Budget],
    stop: threading.Event | None = None,
    progress: Callable[[], int] = lambda: 0,
) -> R:
    """Call `attempt` until it raises no TransientError, with exponential backoff and jitter.

    Raises GaveUpError when the budget is spent or `stop` is set. The budget starts afresh whenever
    `progress`, such as a count of downloaded bytes, reaches a new high.
    """
    failures, first_failure, most_progress = 0, 0.0, progress()
    while True:
        _precondition.get()()
        try:
            return attempt()
        except TransientError as failure:
            if (reached := progress()) > most_progress:
                failures, most_progress = 0, reached
            if not failures:
                first_failure = time.monotonic()
            failures += 1
            pause = _pause(failure, budget_after(failure), failures, first_failure)
            if pause is None or (stop or threading.Event()).wait(pause):
                raise GaveUpError(f"{failure}. Gave up after attempt {failures}.") from None


@contextmanager
def only_while(require: Callable[[], None]) -> Iterator[None]:
    """Call `require` now and before each attempt in this thread. It stops retries by raising."""
    require()
    token = _precondition.set(require)
    try:
        yield
    finally:
        _precondition.reset(token)


def store_timeout() -> float:
    """How long a remote store may be unreachable before that is an error, in seconds."""
    text = os.environ.get("SHARDYARD_TIMEOUT") or str(_DEFAULT_TIMEOUT)
    with suppress(ValueError):
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    raise UsageError(f"SHARDYARD_TIMEOUT is '{text}'. It should be a number of seconds.")


def read_timeout() -> float:
    """How long a connection to a store may stay silent before it is dropped, in seconds."""
    return min(_MAX_READ_TIMEOUT, store_timeout() / 4)


def _pause(failure: TransientError, budget: Budget, failures: int, since: float) -> float | None:
    """The seconds to wait before the next attempt, or None to give up."""
    time_left = (
        since + budget.seconds - time.monotonic() if failures >= budget.attempts else math.inf
    )
    if time_left <= 0 or failure.retry_after > budget.max_retry_after:
        return None
    backoff = min(_MAX_PAUSE, budget.first_pause * 2.0 ** min(failures - 1, 16))
    return max(failure.retry_after, min(backoff * _jitter.uniform(0.7, 1.3), time_left))


def _retry_after(headers: Mapping[str, str]) -> float:
    """The pause that a server asks for, in seconds.

    Retry-After holds a number or a date. The Hugging Face Hub sends RateLimit in its place, with
    the requests that remain and the seconds until that count is reset.
    """
    limits = (headers.get("RateLimit") or headers.get("ratelimit") or "").replace(" ", "")
    if used_up := re.findall(r";r=0;t=(\d+)", limits):
        return max(map(float, used_up))
    value = headers.get("Retry-After") or headers.get("retry-after") or ""
    with suppress(ValueError):
        if value.isdigit():
            return float(value)
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0
