"""One rank's share of each global batch."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardyard_loaders.sampling.order import Indices, Seeds, Stream
from shardyard_loaders.sampling.schedule import Cursor, Schedule, Step

# Looking up a few samples costs NumPy nearly as much as looking up this many.
_LOOKED_UP_AT_ONCE = 4096


class Share(NamedTuple):
    source: int
    indices: Indices
    seeds: Seeds
    empty: bool
    """The rank gets no sample. It reads one all the same, to learn the shapes of its batch."""


def shares(
    schedule: Schedule, place: Cursor, rank: int, world_size: int
) -> Iterator[tuple[Share, Cursor]]:
    """For each step left in the epoch, the rank's share and the place after that step."""
    ahead: list[deque[Share]] = [deque() for _ in schedule.sizes]
    for step in schedule.steps(place):
        if not (queue := ahead[step.source]):
            queue.extend(_look_up(schedule.stream(step.source), step, rank, world_size))
        yield queue.popleft(), step.after


def _look_up(stream: Stream, step: Step, rank: int, world_size: int) -> Iterator[Share]:
    """The share of `step`, and of further steps of its size in the same pass over its stream."""
    each, extra = divmod(step.samples, world_size)
    count = each + (rank < extra)
    first = rank * each + min(rank, extra)
    own = np.arange(first, first + count) if count else np.arange(1)
    in_pass = (stream.size - step.position % stream.size) // step.samples
    steps = max(1, min(in_pass, _LOOKED_UP_AT_ONCE // len(own)))
    offsets = np.arange(steps)[:, None] * step.samples + own
    indices, seeds = stream.at(step.position, offsets.ravel())
    for row in zip(indices.reshape(steps, -1), seeds.reshape(steps, -1), strict=True):
        yield Share(step.source, *row, empty=not count)
