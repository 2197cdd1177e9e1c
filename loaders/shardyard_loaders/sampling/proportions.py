"""Dividing steps or samples among the sources of a mix, without going through earlier steps."""

import math
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from shardyard_loaders.sampling.order import Indices, draw_many

_MAX_CHUNK = 1 << 12


class Proportions:
    """Divides `per_step` units at each step in proportion to `weights`.

    At each step, a source gets its exact share rounded down or up. The roundings make up for each
    other, so its total stays within a unit of the exact one, or a few among very many sources.
    """

    def __init__(self, weights: Sequence[float], per_step: int) -> None:
        exact = [Fraction(weight) for weight in weights]
        scale = math.lcm(*(each.denominator for each in exact))
        whole = [int(each * scale) for each in exact]
        self._unit = sum(whole)
        self._bounds = [bound * per_step for bound in accumulate(whole, initial=0)]
        """The share of a step that precedes each source, in parts of which `_unit` make one."""

    def between(self, start: int, end: int) -> list[int]:
        """Return each source's units in the steps from `start` up to `end`."""
        sources = len(self._bounds) - 1
        before, after = (self._totals(0, sources, steps, 0) for steps in (start, end))
        return [late - early for early, late in zip(before, after, strict=True)]

    def _totals(self, first: int, end: int, steps: int, ups: int) -> list[int]:
        """Return the totals of some sources, whose joint share was rounded up in `ups` steps."""
        bounds, unit = self._bounds, self._unit
        if end - first == 1:
            return [(bounds[end] - bounds[first]) // unit * steps + ups]
        middle = (first + end) // 2
        left, right = (bounds[middle] - bounds[first]) % unit, (bounds[end] - bounds[middle]) % unit
        if left + right < unit:  # in each of those steps, one half is rounded up
            left_ups = _share(ups, left, right)
            right_ups = ups - left_ups
        else:  # in those steps both halves are, and in each other step one is rounded down
            left_downs = _share(steps - ups, unit - left, unit - right)
            left_ups, right_ups = steps - left_downs, ups + left_downs
        return [
            *self._totals(first, middle, steps, left_ups),
            *self._totals(middle, end, steps, right_ups),
        ]


def _share(count: int, own: int, other: int) -> int:
    """Round `count * own / (own + other)` to the nearest whole number."""
    return (2 * count * own + own + other) // (2 * (own + other)) if own else 0


def draw_without_replacement(
    left: Sequence[int], key: int | None, first: int, steps: int
) -> list[int]:
    """Count how many batches each source gives in `steps` steps, the first numbered `first`.

    The batches that are `left` are lined up by source. Each step removes the one at its random
    value modulo their number or, without a key, the first.
    """
    remaining = np.array(left)
    while steps:
        size = min(_MAX_CHUNK, 1 << steps.bit_length() - 1)
        total, numbers = int(remaining.sum()), np.arange(size)
        ranks = np.zeros(size, np.int64)
        if key is not None:
            totals = (total - numbers).astype(np.uint64)
            ranks = (draw_many(key, first + numbers) % totals).astype(np.int64)
        removed = np.searchsorted(_removed(ranks, total), np.cumsum(remaining))
        remaining -= np.diff(removed, prepend=0)
        first, steps = first + size, steps - size
    return [before - after for before, after in zip(left, remaining.tolist(), strict=True)]


def _removed(ranks: Indices, total: int) -> Indices:
    """Return, sorted, the values of `range(total)` that popping each of `ranks` in turn removes.

    This is a merge sort, so their number must be a power of two. Before two neighbouring rows are
    merged, the later one's values are shifted past those that the earlier one has removed.
    """
    rows = ranks[:, None]
    while len(rows) > 1:
        earlier, later = rows[0::2], rows[1::2]
        count, width = earlier.shape
        row = np.arange(count)[:, None]
        kept_before = earlier - np.arange(width) + row * total  # the offsets keep rows apart
        passed = np.searchsorted(kept_before.ravel(), later + row * total, side="right")
        rows = np.sort(np.concatenate([earlier, later + passed - row * width], axis=1))
    removed: Indices = rows[0]
    return removed
