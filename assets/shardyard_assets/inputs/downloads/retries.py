"""Trying again, a bounded number of times, with a pause that grows."""

import random
import threading
from collections.abc import Callable
from typing import TypeVar

from shardyard_assets.inputs.remote_file import PassingError

R = TypeVar("R")

ATTEMPTS = 6
FIRST_PAUSE = 0.5
LONGEST_PAUSE = 300.0


def with_retries(
    attempt: Callable[[], R], stop: threading.Event | None = None, reached: Callable[[], int] = int
) -> R:
    """The count starts again whenever `reached` gives more than it ever did."""
    stop = stop or threading.Event()
    failures, furthest = 0, reached()
    while True:
        try:
            return attempt()
        except PassingError as error:
            failures = 1 if reached() > furthest else failures + 1
            furthest = max(furthest, reached())
            pause = max(error.wait, FIRST_PAUSE * 2 ** (failures - 1) * random.uniform(0.8, 1.2))
            if failures >= ATTEMPTS or pause > LONGEST_PAUSE or stop.wait(pause):
                raise PassingError(
                    f"{error} That was try {failures}. Run the same command again to go on."
                ) from None
