"""Mapping each step to ranges of positions in the sources' streams.

This depends on no rank or worker, and reads no data.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from shardyard_loaders.sampling.order import Shuffle, derive, draw, draw_many
from shardyard_loaders.sampling.population import Population
from shardyard_loaders.sampling.proportions import Proportions, draw_without_replacement
from shardyard_loaders.sampling.streams import GroupedStream, Stream
from shardyard_store.errors import UsageError

Per = Literal["batch", "sample"]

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
    counts: Sequence[int] = ()
    """In a mix per sample, in place of `source` and `position`: the samples of each stream.

    They are those just before `after.positions`.
    """


@dataclass(frozen=True)
class Schedule:
    """The sequence of global batches.

    An epoch is one pass over each stream or, if the schedule is `endless`, the next `length` full
    batches.
    """

    names: tuple[str, ...]
    populations: tuple[Population, ...]
    weights: tuple[float, ...] | None
    global_batch: int
    seed: int
    shuffle: Shuffle
    drop_last: bool
    steps_per_epoch: int | None
    repeats: int = 1
    per: Per = "batch"

    def __post_init__(self) -> None:
        if not (self.endless or self.drop_last):
            return
        if self.per == "sample":
            if not self.endless and (total := sum(self.spans)) < self.global_batch:
                raise self._too_small("The mix", total)
            return
        for name, stream in zip(self.names, self.streams, strict=True):
            what, population = f"The source '{name}'" if name else "The dataset", stream.population
            if stream.span >= self.global_batch:
                continue
            if population.grouped and not population.weighted:
                what, largest = f"{what}'s largest group", int(population.group_sizes.max())
                raise self._too_small(what, largest * self.repeats, grouped=True)
            raise self._too_small(what, population.size * self.repeats)

    @property
    def endless(self) -> bool:
        return self.steps_per_epoch is not None or self.weights is not None

    @cached_property
    def streams(self) -> tuple[Stream, ...]:
        return tuple(map(self._stream, range(len(self.names))))

    @cached_property
    def spans(self) -> tuple[int, ...]:
        """The number of positions in one pass over each stream."""
        return tuple(stream.span for stream in self.streams)

    @cached_property
    def length(self) -> int:
        """The number of steps in a whole epoch."""
        if self.steps_per_epoch is not None:
            return self.steps_per_epoch
        if self.weights is None:
            return self._count_steps(self.spans)
        total = sum(weight * span for weight, span in zip(self.weights, self.spans, strict=True))
        # Round first: with weights such as 0.1, a whole number can come out slightly too small.
        return max(1, int(round(total / sum(self.weights), 4)) // self.global_batch)

    def start_of(self, epoch: int, known: Cursor) -> Cursor:
        """Return the cursor at the start of `epoch`.

        Endless streams continue from the cursor `known`, whatever batch sizes led to it.
        """
        if not self.endless:
            return Cursor.epoch_start(epoch, [epoch * span for span in self.spans])
        if epoch < known.epoch:
            known = Cursor.epoch_start(0, [0] * len(self.names))
        if epoch == known.epoch:
            return Cursor.epoch_start(epoch, known.starts, known.earlier_steps)
        taken = known.earlier_steps + known.step
        skipped = self.steps_left(known) + (epoch - known.epoch - 1) * self.length
        positions = self._skip(known.positions, known.epoch, taken, skipped)
        return Cursor.epoch_start(epoch, positions, taken + skipped)

    def steps_left(self, cursor: Cursor) -> int:
        if cursor.over:
            return 0
        if self.steps_per_epoch is not None:
            return max(0, self.steps_per_epoch - cursor.step)
        if self.weights is None:
            return self._count_steps(self._left_in_pass(cursor.positions, cursor.epoch))
        delivered = sum(cursor.positions) - sum(cursor.starts)
        return max(0, self.length - -(-delivered // self.global_batch))

    def steps(self, cursor: Cursor) -> Iterator[Step]:
        """Yield the steps from `cursor` to the end of its epoch."""
        epoch, done, _, earlier, starts, _ = cursor
        positions = list(cursor.positions)
        last = done + self.steps_left(cursor)
        key, endless = self._source_key(epoch), self.endless
        for step in range(done, last):
            counts: Sequence[int] = ()
            if self.per == "sample":
                counts = self._count_samples(positions, epoch, earlier + step, 1)
                positions = [at + count for at, count in zip(positions, counts, strict=True)]
                source, position, samples = 0, 0, sum(counts)
            else:
                source = self._choose_source(key, earlier + step, positions, epoch)
                position, taken = positions[source], self.global_batch
                if not endless:
                    taken = min(taken, (epoch + 1) * self.spans[source] - position)
                positions[source] += taken
                samples = min(taken, self.streams[source].samples_at(position))
            after = Cursor(epoch, step + 1, step + 1 == last, earlier, starts, tuple(positions))
            yield Step(source, position, samples, after, counts)

    def advance(self, cursor: Cursor, steps: int) -> Cursor:
        """Return the cursor after `steps` more steps, which may lead into later epochs."""
        if not steps:
            return cursor
        if steps > (left := self.steps_left(cursor)):
            epochs, rest = divmod(steps - left - 1, self.length)
            cursor = self.start_of(cursor.epoch + 1 + epochs, cursor)
            steps, left = rest + 1, self.length
        taken = cursor.earlier_steps + cursor.step
        positions = tuple(self._skip(cursor.positions, cursor.epoch, taken, steps))
        return cursor._replace(step=cursor.step + steps, over=steps == left, positions=positions)

    def rewind(self, cursor: Cursor, steps: int) -> Cursor:
        """Return the cursor of `steps` steps earlier, by advancing from the start of its epoch."""
        epochs, step = divmod(cursor.step - steps, self.length)
        if steps <= cursor.step:
            epochs, step = 0, cursor.step - steps
        if cursor.epoch + epochs < 0:
            raise UsageError(
                f"There is no step {-steps}: only {cursor.epoch * self.length + cursor.step} steps "
                "come before this place."
            )
        earlier = self.advance(self.start_of(cursor.epoch + epochs, cursor), step)
        if self.advance(earlier, steps)._replace(over=cursor.over) != cursor:
            raise UsageError(
                f"Step {-steps} cannot be found, because this run once had another global batch "
                "size, other weights or another steps_per_epoch. Count forwards from a state "
                "that was saved before that step."
            )
        return earlier

    def _stream(self, source: int) -> Stream:
        name, population, batch = self.names[source], self.populations[source], self.global_batch
        if self.per == "sample":
            weights = self.weights or [each.size for each in self.populations]
            batch = max(1, round(batch * weights[source] / sum(weights)))
        arguments = (name, population, self.seed, self.shuffle, batch, self.repeats)
        if not population.grouped:
            return Stream(*arguments)
        if self.drop_last:
            return GroupedStream(*arguments, "drop")
        return GroupedStream(*arguments, "fill" if self.endless else "short")

    def _choose_source(self, key: int, step: int, positions: Sequence[int], epoch: int) -> int:
        if len(positions) == 1:
            return 0
        if self.weights is not None:
            return bisect_right(self._thresholds, draw(key, step) >> 11)
        # Drawing in proportion to the batches that are left interleaves the sources uniformly,
        # and needs no memory of earlier draws.
        number = self._current_pass(positions) if self.endless else epoch
        bounds = list(accumulate(self._batches_left(positions, number)))
        return bisect_right(bounds, draw(key, step) % bounds[-1] if self.shuffle else 0)

    def _skip(self, positions: Sequence[int], epoch: int, taken: int, steps: int) -> list[int]:
        """Return the positions after `steps` more steps. Only endless streams may leave `epoch`."""
        if self.per == "sample":
            counts = self._count_samples(positions, epoch, taken, steps)
            return [at + count for at, count in zip(positions, counts, strict=True)]
        if len(positions) == 1:
            return self._after_batches(positions, epoch, [steps])
        if self.weights is not None:
            return self._after_batches(positions, epoch, self._count_by_weight(taken, steps))
        number = epoch
        if self.endless:
            # In whatever order the sources take turns, they all end one pass before any goes on.
            first = self._current_pass(positions)
            number = first + bisect_right(
                range(first, first + steps),
                steps,
                key=lambda through: sum(self._batches_left(positions, through)),
            )
            whole = self._batches_left(positions, number - 1)
            positions = self._after_batches(positions, epoch, whole)
            taken, steps = taken + sum(whole), steps - sum(whole)
        key = self._source_key(epoch) if self.shuffle else None
        counts = draw_without_replacement(self._batches_left(positions, number), key, taken, steps)
        return self._after_batches(positions, epoch, counts)

    def _after_batches(self, positions: Sequence[int], epoch: int, counts: list[int]) -> list[int]:
        moved = [at + n * self.global_batch for at, n in zip(positions, counts, strict=True)]
        if self.endless:
            return moved
        return [min(at, (epoch + 1) * span) for at, span in zip(moved, self.spans, strict=True)]

    def _count_by_weight(self, taken: int, steps: int) -> list[int]:
        """Return how many of the next `steps` steps each source of a weighted mix gives."""
        counts = np.zeros(len(self.names), np.int64)
        for first in range(taken, taken + steps, _SKIP_CHUNK_STEPS):
            numbers = np.arange(first, min(first + _SKIP_CHUNK_STEPS, taken + steps))
            draws = (draw_many(self._source_key(0), numbers) >> np.uint64(11)).astype(np.int64)
            sources = np.searchsorted(self._thresholds, draws, side="right")
            counts += np.bincount(sources, minlength=len(counts))
        return [int(count) for count in counts]

    def _count_samples(
        self, positions: Sequence[int], epoch: int, taken: int, steps: int
    ) -> list[int]:
        """Return how many samples each source of a mix per sample gives in the next steps."""
        if self.weights is not None:
            # Divide the batch in units, which keep the repeats of a sample together.
            unit = math.gcd(self.repeats, self.global_batch)
            return [unit * count for count in self._proportions.between(taken, taken + steps)]
        # Without weights, one draw after another is divided by the sources' sizes, so that they
        # all end a pass together. The two ends of the range may cut a draw's repeats.
        start = sum(positions)
        end = start + steps * self.global_batch
        if not self.endless:
            end = min(end, (epoch + 1) * sum(self.spans))
        (first, before), (last, into) = divmod(start, self.repeats), divmod(end, self.repeats)
        counts = [self.repeats * count for count in self._proportions.between(first, last)]
        for cut, samples in ((first, -before), (last, into)):
            if samples:
                counts[self._proportions.between(cut, cut + 1).index(1)] += samples
        return counts

    def _current_pass(self, positions: Sequence[int]) -> int:
        return min(at // span for at, span in zip(positions, self.spans, strict=True))

    def _left_in_pass(self, positions: Sequence[int], number: int) -> list[int]:
        """Return how many positions each stream has left before the end of its pass `number`."""
        ends = ((number + 1) * span for span in self.spans)
        return [max(0, end - at) for end, at in zip(ends, positions, strict=True)]

    def _batches_left(self, positions: Sequence[int], number: int) -> list[int]:
        return list(map(self._count_batches, self._left_in_pass(positions, number)))

    def _count_steps(self, samples: Sequence[int]) -> int:
        """Return the number of steps that take so many samples of each stream."""
        return sum(map(self._count_batches, [sum(samples)] if self.per == "sample" else samples))

    def _count_batches(self, samples: int) -> int:
        if self.drop_last and not self.endless:
            return samples // self.global_batch
        return -(-samples // self.global_batch)

    def _too_small(self, what: str, samples: int, *, grouped: bool = False) -> UsageError:
        fix = "" if self.endless and not grouped else ", or pass drop_last=False"
        return UsageError(
            f"{what} has {samples} samples, fewer than one global batch of "
            f"{self.global_batch} (batch_size times world_size). Lower batch_size{fix}."
        )

    def _source_key(self, epoch: int) -> int:
        key = derive(self.seed, "source")
        return key if self.endless else derive(key, epoch)

    @cached_property
    def _proportions(self) -> Proportions:
        if self.weights is None:
            return Proportions(self.spans, 1)
        units = self.global_batch // math.gcd(self.repeats, self.global_batch)
        return Proportions(self.weights, units)

    @cached_property
    def _thresholds(self) -> list[int]:
        """Each source's cumulative weight, scaled to the range of a 53-bit draw."""
        bounds = list(accumulate(self.weights or ()))
        return [int(bound / bounds[-1] * (1 << 53)) for bound in bounds]
