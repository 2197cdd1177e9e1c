"""One rank's share of each global batch."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardyard_loaders.sampling.order import Indices, Seeds, Stream
from shardyard_loaders.sampling.schedule import Cursor, Schedule, Step

# Look up this many samples at once, which costs NumPy little more than looking up a few.
_LOOKUP_SAMPLES = 4096


class Share(NamedTuple):
    """The samples that one rank reads at one step, all from the source numbered `source`."""

    source: int
    indices: Indices
    seeds: Seeds
    empty: bool
    """Whether the rank gets no sample. It still reads one, to learn the shapes of its batch."""


def shares(
    schedule: Schedule, cursor: Cursor, rank: int, world_size: int
) -> Iterator[tuple[Share, Cursor]]:
    """For each step left in the epoch, yield the rank's share and the cursor after that step."""
    ahead: list[deque[Share]] = [deque() for _ in schedule.sizes]
    for step in schedule.steps(cursor):
        if not (queue := ahead[step.source]):
            queue.extend(_look_up(schedule.stream(step.source), step, rank, world_size))
        yield queue.popleft(), step.after


def _look_up(stream: Stream, step: Step, rank: int, world_size: int) -> Iterator[Share]:
    """Yield the share of `step`, then those of later steps of its size in the same pass."""
    each, extra = divmod(step.samples, world_size)
    count = each + (rank < extra)
    first = rank * each + min(rank, extra)
    own = np.arange(first, first + count) if count else np.arange(1)
    in_pass = (stream.size - step.position % stream.size) // step.samples
    steps = max(1, min(in_pass, _LOOKUP_SAMPLES // len(own)))
    offsets = np.arange(steps)[:, None] * step.samples + own
    indices, seeds = stream.at(step.position, offsets.ravel())
    for row in zip(indices.reshape(steps, -1), seeds.reshape(steps, -1), strict=True):
        yield Share(step.source, *row, empty=not count)
