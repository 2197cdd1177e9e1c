"""Which stretch of which stream makes each global batch. No rank, worker or byte is known here."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardyard_loaders.sampling.order import Shuffle, Stream, derive, draw, draw_many, run_length
from shardyard_store.errors import UsageError

_SKIPPED_AT_ONCE = 1 << 16


class Cursor(NamedTuple):
    """How far delivery has come. It counts samples, so it holds for any global batch size."""

    epoch: int
    step: int
    """The steps delivered in this epoch."""
    over: bool
    """Whether the epoch's last batch is among them."""
    earlier_steps: int
    """The steps before this epoch, where epochs are cut from endless streams."""
    starts: tuple[int, ...]
    """Each stream's position when this epoch began."""
    positions: tuple[int, ...]

    @classmethod
    def opening(cls, epoch: int, positions: Sequence[int], earlier_steps: int = 0) -> "Cursor":
        return cls(epoch, 0, False, earlier_steps, tuple(positions), tuple(positions))


class Step(NamedTuple):
    """One global batch: `samples` samples from `position` on, in the stream number `source`."""

    source: int
    position: int
    samples: int
    after: Cursor


@dataclass(frozen=True)
class Schedule:
    """An epoch is one pass over each stream or, if `endless`, the next `length` full batches."""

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
                cure = "" if self.endless else ", or pass drop_last=False"
                raise UsageError(
                    f"{what} has {size} samples, fewer than one global batch of "
                    f"{self.global_batch} (batch_size times world_size). Lower batch_size{cure}."
                )

    @property
    def endless(self) -> bool:
        return self.steps_per_epoch is not None or self.weights is not None

    @cached_property
    def length(self) -> int:
        """The steps in a whole epoch."""
        if self.steps_per_epoch is not None:
            return self.steps_per_epoch
        if self.weights is None:
            return sum(map(self._batches, self.sizes))
        total = sum(weight * size for weight, size in zip(self.weights, self.sizes, strict=True))
        # Rounded first, so that weights such as 0.1 do not leave a whole number just short.
        return int(round(total / sum(self.weights), 4)) // self.global_batch

    def stream(self, source: int) -> Stream:
        name, size = self.names[source], self.sizes[source]
        return Stream(name, size, self.seed, self.shuffle, self.global_batch)

    def run_steps(self, source: int) -> int:
        """The most steps of a source over which a place in the batch reads neighbouring samples."""
        return run_length(self.sizes[source], self.global_batch) if self.shuffle == "blocks" else 1

    def start_of(self, epoch: int, known: Cursor) -> Cursor:
        """Where `epoch` begins. Endless streams go on from `known`, whatever batches led to it."""
        if not self.endless:
            return Cursor.opening(epoch, [epoch * size for size in self.sizes])
        if epoch < known.epoch:
            known = Cursor.opening(0, [0] * len(self.sizes))
        if epoch == known.epoch:
            return Cursor.opening(epoch, known.starts, known.earlier_steps)
        taken = known.earlier_steps + known.step
        skipped = self.steps_left(known) + (epoch - known.epoch - 1) * self.length
        return Cursor.opening(epoch, self._skip(known.positions, taken, skipped), taken + skipped)

    def steps_left(self, place: Cursor) -> int:
        if place.over:
            return 0
        if self.steps_per_epoch is not None:
            return max(0, self.steps_per_epoch - place.step)
        if self.weights is None:
            return sum(map(self._batches, self._left_in_pass(place.positions, place.epoch)))
        delivered = sum(place.positions) - sum(place.starts)
        return max(0, self.length - -(-delivered // self.global_batch))

    def steps(self, place: Cursor) -> Iterator[Step]:
        """The rest of the epoch."""
        epoch, done, _, earlier, starts, _ = place
        positions = list(place.positions)
        last = done + self.steps_left(place)
        key = self._key if self.endless else derive(self._key, epoch)
        endless = self.endless
        for step in range(done, last):
            source = self._choose(key, earlier + step, positions, epoch)
            position, samples = positions[source], self.global_batch
            if not endless:
                samples = min(samples, (epoch + 1) * self.sizes[source] - position)
            positions[source] += samples
            after = Cursor(epoch, step + 1, step + 1 == last, earlier, starts, tuple(positions))
            yield Step(source, position, samples, after)

    def _choose(self, key: int, step: int, positions: Sequence[int], epoch: int) -> int:
        if len(positions) == 1:
            return 0
        if self.weights is not None:
            return bisect_right(self._thresholds, draw(key, step) >> 11)
        # Drawing in proportion to the batches that are left interleaves the sources uniformly,
        # and needs no memory of earlier draws.
        if self.endless:
            epoch = min(at // size for at, size in zip(positions, self.sizes, strict=True))
        bounds = list(accumulate(map(self._batches, self._left_in_pass(positions, epoch))))
        return bisect_right(bounds, draw(key, step) % bounds[-1] if self.shuffle else 0)

    def _skip(self, known: Sequence[int], taken: int, steps: int) -> list[int]:
        """The endless streams' positions after `steps` more steps."""
        positions = list(known)
        if len(positions) == 1:
            positions[0] += steps * self.global_batch
        elif self.weights is None:
            for step in range(taken, taken + steps):
                positions[self._choose(self._key, step, positions, 0)] += self.global_batch
        else:
            for first in range(taken, taken + steps, _SKIPPED_AT_ONCE):
                numbers = np.arange(first, min(first + _SKIPPED_AT_ONCE, taken + steps))
                draws = (draw_many(self._key, numbers) >> np.uint64(11)).astype(np.int64)
                sources = np.searchsorted(self._thresholds, draws, side="right")
                for source, count in enumerate(np.bincount(sources).tolist()):
                    positions[source] += count * self.global_batch
        return positions

    def _left_in_pass(self, positions: Sequence[int], number: int) -> list[int]:
        ends = ((number + 1) * size for size in self.sizes)
        return [max(0, end - at) for end, at in zip(ends, positions, strict=True)]

    def _batches(self, samples: int) -> int:
        if self.drop_last and not self.endless:
            return samples // self.global_batch
        return -(-samples // self.global_batch)

    @cached_property
    def _key(self) -> int:
        return derive(self.seed, "source")

    @cached_property
    def _thresholds(self) -> list[int]:
        """Where each source's share of the 53-bit numbers ends."""
        bounds = list(accumulate(self.weights or ()))
        return [int(bound / bounds[-1] * (1 << 53)) for bound in bounds]
