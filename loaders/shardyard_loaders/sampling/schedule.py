"""Mapping each step to a source and a range of positions in that source's stream.

This depends on no rank or worker, and reads no data.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardyard_loaders.sampling.order import Shuffle, Stream, derive, draw, draw_many, run_length
from shardyard_store.errors import UsageError

_SKIP_CHUNK_STEPS = 1 << 16


class Cursor(NamedTuple):
    """How far a loader has come. Positions count samples, so they suit any global batch size."""

    epoch: int
    step: int
    """The number of steps delivered in this epoch."""
    over: bool
    """Whether the epoch's last batch has been delivered."""
    earlier_steps: int
    """The number of steps before this epoch. Only an endless schedule counts them."""
    starts: tuple[int, ...]
    """Each stream's position when this epoch began."""
    positions: tuple[int, ...]
    """Each stream's current position."""

    @classmethod
    def epoch_start(cls, epoch: int, positions: Sequence[int], earlier_steps: int = 0) -> "Cursor":
        return cls(epoch, 0, False, earlier_steps, tuple(positions), tuple(positions))


class Step(NamedTuple):
    """One global batch: `samples` samples of the stream `source`, starting at `position`."""

    source: int
    position: int
    samples: int
    after: Cursor


@dataclass(frozen=True)
class Schedule:
    """The sequence of global batches.

    An epoch is one pass over each stream or, if the schedule is `endless`, the next `length` full
    batches.
    """

    names: tuple[str, ...]
    sizes: tuple[int, ...]
    weights: tuple[float, ...] | None
    global_batch: int
    seed: int
    shuffle: Shuffle
    drop_last: bool
    steps_per_epoch: int | None

    def __post_init__(self) -> None:
        for name, size in zip(self.names, self.sizes, strict=True):
            if size < self.global_batch and (self.endless or self.drop_last):
                what = f"The source '{name}'" if name else "The dataset"
                fix = "" if self.endless else ", or pass drop_last=False"
                raise UsageError(
                    f"{what} has {size} samples, fewer than one global batch of "
                    f"{self.global_batch} (batch_size times world_size). Lower batch_size{fix}."
                )

    @property
    def endless(self) -> bool:
        return self.steps_per_epoch is not None or self.weights is not None

    @cached_property
    def length(self) -> int:
        """The number of steps in a whole epoch."""
        if self.steps_per_epoch is not None:
            return self.steps_per_epoch
        if self.weights is None:
            return sum(map(self._count_batches, self.sizes))
        total = sum(weight * size for weight, size in zip(self.weights, self.sizes, strict=True))
        # Round first: with weights such as 0.1, a whole number can come out slightly too small.
        return int(round(total / sum(self.weights), 4)) // self.global_batch

    def stream(self, source: int) -> Stream:
        name, size = self.names[source], self.sizes[source]
        return Stream(name, size, self.seed, self.shuffle, self.global_batch)

    def run_steps(self, source: int) -> int:
        """Return the maximum number of a source's steps that one run of neighbours spans."""
        return run_length(self.sizes[source], self.global_batch) if self.shuffle == "blocks" else 1

    def start_of(self, epoch: int, known: Cursor) -> Cursor:
        """Return the cursor at the start of `epoch`.

        Endless streams continue from the cursor `known`, whatever batch sizes led to it.
        """
        if not self.endless:
            return Cursor.epoch_start(epoch, [epoch * size for size in self.sizes])
        if epoch < known.epoch:
            known = Cursor.epoch_start(0, [0] * len(self.sizes))
        if epoch == known.epoch:
            return Cursor.epoch_start(epoch, known.starts, known.earlier_steps)
        taken = known.earlier_steps + known.step
        skipped = self.steps_left(known) + (epoch - known.epoch - 1) * self.length
        return Cursor.epoch_start(
            epoch, self._skip(known.positions, taken, skipped), taken + skipped
        )

    def steps_left(self, cursor: Cursor) -> int:
        if cursor.over:
            return 0
        if self.steps_per_epoch is not None:
            return max(0, self.steps_per_epoch - cursor.step)
        if self.weights is None:
            return sum(map(self._count_batches, self._left_in_pass(cursor.positions, cursor.epoch)))
        delivered = sum(cursor.positions) - sum(cursor.starts)
        return max(0, self.length - -(-delivered // self.global_batch))

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        """Yield the steps from `cursor` to the end of its epoch."""
        epoch, done, _, earlier, starts, _ = cursor
        positions = list(cursor.positions)
        last = done + self.steps_left(cursor)
        key = self._key if self.endless else derive(self._key, epoch)
        endless = self.endless
        for step in range(done, last):
            source = self._choose_source(key, earlier + step, positions, epoch)
            position, samples = positions[source], self.global_batch
            if not endless:
                samples = min(samples, (epoch + 1) * self.sizes[source] - position)
            positions[source] += samples
            after = Cursor(epoch, step + 1, step + 1 == last, earlier, starts, tuple(positions))
            yield Step(source, position, samples, after)

    def _choose_source(self, key: int, step: int, positions: Sequence[int], epoch: int) -> int:
        if len(positions) == 1:
            return 0
        if self.weights is not None:
            return bisect_right(self._thresholds, draw(key, step) >> 11)
        # Drawing in proportion to the batches that are left interleaves the sources uniformly,
        # and needs no memory of earlier draws.
        if self.endless:
            epoch = min(at // size for at, size in zip(positions, self.sizes, strict=True))
        bounds = list(accumulate(map(self._count_batches, self._left_in_pass(positions, epoch))))
        return bisect_right(bounds, draw(key, step) % bounds[-1] if self.shuffle else 0)

    def _skip(self, known: Sequence[int], taken: int, steps: int) -> list[int]:
        """Return the positions of endless streams after `steps` more steps."""
        positions = list(known)
        if len(positions) == 1:
            positions[0] += steps * self.global_batch
        elif self.weights is None:
            for step in range(taken, taken + steps):
                positions[self._choose_source(self._key, step, positions, 0)] += self.global_batch
        else:
            for first in range(taken, taken + steps, _SKIP_CHUNK_STEPS):
                numbers = np.arange(first, min(first + _SKIP_CHUNK_STEPS, taken + steps))
                draws = (draw_many(self._key, numbers) >> np.uint64(11)).astype(np.int64)
                sources = np.searchsorted(self._thresholds, draws, side="right")
                for source, count in enumerate(np.bincount(sources).tolist()):
                    positions[source] += count * self.global_batch
        return positions

    def _left_in_pass(self, positions: Sequence[int], number: int) -> list[int]:
        """Return how many samples each stream has left in its pass `number`."""
        ends = ((number + 1) * size for size in self.sizes)
        return [max(0, end - at) for end, at in zip(ends, positions, strict=True)]

    def _count_batches(self, samples: int) -> int:
        if self.drop_last and not self.endless:
            return samples // self.global_batch
        return -(-samples // self.global_batch)

    @cached_property
    def _key(self) -> int:
        return derive(self.seed, "source")

    @cached_property
    def _thresholds(self) -> list[int]:
        """Each source's cumulative weight, scaled to the range of a 53-bit draw."""
        bounds = list(accumulate(self.weights or ()))
        return [int(bound / bounds[-1] * (1 << 53)) for bound in bounds]
