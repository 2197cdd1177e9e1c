"""One rank's share of each global batch."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shardyard_loaders.sampling.order import Indices, Seeds
from shardyard_loaders.sampling.schedule import Cursor, Schedule, Step
from shardyard_loaders.sampling.streams import Stream

# Look up this many samples at once, which costs NumPy little more than looking up a few.
_LOOKUP_SAMPLES = 4096


class Share(NamedTuple):
    """The samples that one rank reads at one step, from the source numbered `source`."""

    source: int
    indices: Indices
    seeds: Seeds
    empty: bool
    """Whether the rank gets no sample. It still reads one, to learn the shapes of its batch."""
    group: int = 0
    sources: Indices | None = None
    """In a mix per sample, the source of each sample. `source` is then 0."""

    def twice(self) -> "Share":
        sources = None if self.sources is None else np.tile(self.sources, 2)
        indices, seeds = np.tile(self.indices, 2), np.tile(self.seeds, 2)
        return self._replace(indices=indices, seeds=seeds, sources=sources)

    def by_source(self) -> Iterator[tuple["Share", list[int]]]:
        """Yield the part of each source that has one, and the rows that it fills."""
        if self.sources is None:
            yield self, list(range(len(self.indices)))
            return
        for source in np.unique(self.sources).tolist():
            rows = np.flatnonzero(self.sources == source)
            yield Share(source, self.indices[rows], self.seeds[rows], self.empty), rows.tolist()


def shares(
    schedule: Schedule, cursor: Cursor, rank: int, world_size: int
) -> Iterator[tuple[Share, Cursor]]:
    """For each step left in the epoch, yield the rank's share and the cursor after that step."""
    if schedule.per == "sample":
        windows = list(map(_Window, schedule.streams))
        for step in schedule.steps(cursor):
            yield _mix(windows, step, schedule.repeats, rank, world_size), step.after
        return
    ahead: list[deque[Share]] = [deque() for _ in schedule.names]
    for step in schedule.steps(cursor):
        if not (queue := ahead[step.source]):
            queue.extend(_look_up(schedule.streams[step.source], step, rank, world_size))
        yield queue.popleft(), step.after


def _own_rows(samples: Any, rank: int, world_size: int) -> tuple[Any, Any]:
    """Return the rank's first row and number of rows, for one global batch or an array of them.

    A rank without rows is given row 0 as its first.
    """
    each, extra = divmod(samples, world_size)
    count = each + (rank < extra)
    return (rank * each + np.minimum(rank, extra)) * (count > 0), count


def _look_up(stream: Stream, step: Step, rank: int, world_size: int) -> Iterator[Share]:
    """Yield the share of `step`, then those of the stream's later steps in the same pass."""
    limit = max(1, _LOOKUP_SAMPLES * world_size // max(stream.global_batch, world_size))
    sizes, groups = stream.batches(step.position, step.samples, limit)
    firsts, counts = _own_rows(sizes, rank, world_size)
    read = np.maximum(counts, 1)
    ends = np.cumsum(read)
    shifts = np.arange(len(sizes)) * stream.global_batch + firsts - (ends - read)
    indices, seeds = stream.at(step.position, np.arange(ends[-1]) + np.repeat(shifts, read))
    start = 0
    for end, count, group in zip(ends.tolist(), counts.tolist(), groups.tolist(), strict=True):
        yield Share(step.source, indices[start:end], seeds[start:end], not count, group)
        start = end


class _Window:
    """The samples of a stream from some position on, looked up ahead of their steps."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._start = 0
        self._indices: Indices = np.empty(0, np.int64)
        self._seeds: Seeds = np.empty(0, np.uint64)

    def take(self, position: int, count: int) -> tuple[Indices, Seeds]:
        if position + count > self._start + len(self._indices):
            ahead = np.arange(max(count, min(_LOOKUP_SAMPLES, self._stream.span)))
            self._start, (self._indices, self._seeds) = position, self._stream.at(position, ahead)
        rows = slice(position - self._start, position - self._start + count)
        return self._indices[rows], self._seeds[rows]


def _mix(windows: list[_Window], step: Step, repeats: int, rank: int, world_size: int) -> Share:
    """Spread each source evenly over the global batch, so that the ranks get like shares."""
    parts = []
    for source, (end, count) in enumerate(zip(step.after.positions, step.counts, strict=True)):
        if count:
            start = end - count
            draws = np.arange(start % repeats, start % repeats + count) // repeats
            spread = (draws + 0.5) / (int(draws[-1]) + 1)
            # Repeats that the batch's edge cuts stay at that edge, next to the rest of them.
            if end % repeats:
                spread[draws == draws[-1]] = 1
            if start % repeats:
                spread[draws == 0] = 0
            parts.append((spread, np.full(count, source), *windows[source].take(start, count)))
    spread, sources, indices, seeds = map(np.concatenate, zip(*parts, strict=True))
    first, count = _own_rows(step.samples, rank, world_size)
    own = np.argsort(spread, kind="stable")[first : first + max(count, 1)]
    return Share(0, indices[own], seeds[own], not count, sources=sources[own])
