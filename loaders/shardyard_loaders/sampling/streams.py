"""The order of one dataset's samples and their seeds, as pure functions of a position.

Saved states rely on these exact values, so a change here needs a new `state.FORMAT`.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from shardyard_loaders.sampling.order import (
    Indices,
    Seeds,
    Shuffle,
    derive,
    draw,
    draw_many,
    permute,
    permute_each,
    permute_runs,
    run_length,
    uniform,
)
from shardyard_loaders.sampling.population import Population

# The counters of a pass's key that give the keys for each purpose.
_SEEDS, _ORDER, _BATCHES = range(3)
_MAX_GROUPS_AHEAD = 4


@dataclass(frozen=True)
class Stream:
    """An endless sequence of one dataset's samples: pass after pass, each in its own order.

    A pass makes one draw for each sample, and each draw fills `repeats` positions.
    """

    name: str
    population: Population
    seed: int
    shuffle: Shuffle
    global_batch: int = 1
    """The positions that one step takes. Only blocks and groups depend on it."""
    repeats: int = 1

    @cached_property
    def span(self) -> int:
        """The number of positions in one pass."""
        return self.population.size * self.repeats

    @property
    def run_steps(self) -> int:
        """The maximum number of this stream's steps that one run of neighbours spans."""
        if self.shuffle != "blocks":
            return 1
        steps_per_draw = self.repeats // math.gcd(self.repeats, self.global_batch)
        return run_length(self.population.size, self._slots) * steps_per_draw

    def at(self, position: int, offsets: Indices) -> tuple[Indices, Seeds]:
        """Return the sample index and the sample's seed at each of `position + offsets`."""
        first_pass, start = divmod(position, self.span)
        passes, indices = np.divmod(start + offsets, self.span)
        seeds = np.empty(len(offsets), np.uint64)
        for number in range(int(passes.max()) + 1):
            if (rows := passes == number).any():
                indices[rows], seeds[rows] = self._in_pass(first_pass + number, indices[rows])
        return indices, seeds

    def samples_at(self, position: int) -> int:
        """Return how many of the positions of the global batch at `position` hold a sample."""
        return self.global_batch

    def batches(self, position: int, samples: int, limit: int) -> tuple[Indices, Indices]:
        """Return the size and group of the batch of `samples` at `position`, and of later ones.

        The later ones, up to `limit` in all, are those that certainly follow it in its pass.
        """
        count = max(1, min(limit, (self.span - position % self.span) // self.global_batch))
        return np.full(count, samples), np.zeros(count, np.int64)

    def _key(self, number: int, purpose: int) -> int:
        return draw(derive(self.seed, self.name, number), purpose)

    @property
    def _slots(self) -> int:
        """The distance between two draws that begin in the same slot of the global batch."""
        return self.global_batch // math.gcd(self.repeats, self.global_batch)

    def _in_pass(self, number: int, positions: Indices) -> tuple[Indices, Seeds]:
        draws, size = positions // self.repeats, self.population.size
        members = self._members(0, draws, size, self._key(number, _ORDER))
        return self._samples(0, members, positions, self._key(number, _SEEDS))

    def _members(self, group: int, draws: Indices, count: int, key: int) -> Indices:
        """Return which member of a group each of `draws`, out of the pass's `count`, gives."""
        if self.shuffle == "blocks":
            draws = permute_runs(draws, count, self._slots, key)
            if not self.population.weighted:
                return draws
            # One draw from each equal slice of the total weight, so that neighbouring draws give
            # neighbouring samples.
            quantiles = (draws + uniform(draw_many(draw(key, 2), draws))) / count
            return self.population.members_at(group, quantiles)
        if self.population.weighted:
            return self.population.members_at(group, uniform(draw_many(key, draws)))
        return permute(draws, count, key) if self.shuffle else draws

    def _samples(
        self, groups: int | Indices, members: Indices, positions: Indices, keys: int | Seeds
    ) -> tuple[Indices, Seeds]:
        def seeds_of_draws() -> Seeds:  # all repeats of an excluded sample get one substitute
            return draw_many(keys, positions - positions % self.repeats)

        return self.population.indices(groups, members, seeds_of_draws), draw_many(keys, positions)


class _Batches(NamedTuple):
    """The global batches of one pass of a grouped stream."""

    groups: Indices
    earlier: Indices
    """How many batches of the same group come before each."""
    samples: Indices
    draws: Indices
    """The number of draws of each group."""


@dataclass(frozen=True)
class GroupedStream(Stream):
    """A stream in which each global batch holds one group.

    Every batch takes `global_batch` positions, of which a short one leaves the last unused.
    """

    remainder: Literal["drop", "short", "fill"] = "drop"
    """What becomes of a group's last, short batch. "fill" adds the group's first samples again."""
    _recent: dict[int, _Batches] = field(default_factory=dict, compare=False, repr=False)

    @cached_property
    def span(self) -> int:
        return int(self._batch_counts.sum()) * self.global_batch

    @property
    def run_steps(self) -> int:
        # Other groups' batches come in between. Looking further ahead costs more than it gains.
        between = min(len(self.population.group_sizes), _MAX_GROUPS_AHEAD)
        return super().run_steps * between if self.shuffle == "blocks" else 1

    def dropped_groups(self) -> Indices:
        """Return the groups that are too small to give any batch."""
        return np.flatnonzero((self._batch_counts == 0) & (not self.population.weighted))

    def samples_at(self, position: int) -> int:
        if self.remainder != "short":
            return self.global_batch
        number, start = divmod(position, self.span)
        return int(self._batches(number).samples[start // self.global_batch])

    def batches(self, position: int, samples: int, limit: int) -> tuple[Indices, Indices]:
        number, start = divmod(position, self.span)
        batches, first = self._batches(number), start // self.global_batch
        return batches.samples[first : first + limit], batches.groups[first : first + limit]

    def _in_pass(self, number: int, positions: Indices) -> tuple[Indices, Seeds]:
        batches = self._batches(number)
        batch, slot = np.divmod(positions, self.global_batch)
        groups, in_group = batches.groups[batch], batches.earlier[batch] * self.global_batch + slot
        counts = batches.draws[groups]
        draws, keys = (
            in_group // self.repeats % counts,
            draw_many(self._key(number, _ORDER), groups),
        )
        # One call serves all groups. A call for each would cost as much as reading small samples.
        if self.shuffle == "blocks":
            members = np.empty_like(draws)
            for group, row in zip(*np.unique(groups, return_index=True), strict=True):
                rows = groups == group
                members[rows] = self._members(group, draws[rows], int(counts[row]), int(keys[row]))
        elif self.population.weighted:
            members = self.population.members_at(groups, uniform(draw_many(keys, draws)))
        else:
            total = len(batches.draws)
            members = permute_each(draws, counts, keys, total) if self.shuffle else draws
        return self._samples(
            groups, members, in_group, draw_many(self._key(number, _SEEDS), groups)
        )

    @cached_property
    def _filled(self) -> Indices:
        """The positions that each group fills in a pass. With weights, only their sum is fixed."""
        population = self.population
        sizes = np.array([population.size]) if population.weighted else population.group_sizes
        return sizes * self.repeats

    @cached_property
    def _batch_counts(self) -> Indices:
        extra = 0 if self.remainder == "drop" else self.global_batch - 1
        return (self._filled + extra) // self.global_batch

    def _batches(self, number: int) -> _Batches:
        if number not in self._recent:
            if len(self._recent) > 1:  # read-ahead may be in the next pass already
                del self._recent[next(iter(self._recent))]
            self._recent[number] = self._plan_batches(self._key(number, _BATCHES))
        return self._recent[number]

    def _plan_batches(self, key: int) -> _Batches:
        population, size = self.population, self.global_batch
        numbers = np.arange(self.span // size)
        if population.weighted:
            groups = population.groups_at(uniform(draw_many(key, numbers)))
        else:
            groups = np.repeat(np.arange(len(self._batch_counts)), self._batch_counts)
            if self.shuffle:
                groups = groups[np.argsort(draw_many(key, numbers), kind="stable")]
        counts = np.bincount(groups, minlength=len(population.group_sizes))
        earlier = np.empty_like(numbers)
        starts = np.cumsum(counts) - counts
        earlier[np.argsort(groups, kind="stable")] = numbers - np.repeat(starts, counts)
        if population.weighted:
            left, draws = self._filled - numbers * size, -(-counts * size // self.repeats)
        else:
            left, draws = self._filled[groups] - earlier * size, population.group_sizes
        samples = np.minimum(left, size) if self.remainder == "short" else np.full_like(left, size)
        return _Batches(groups, earlier, samples, draws)
