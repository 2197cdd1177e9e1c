"""The samples of one dataset that can be drawn: their groups, weights and exclusions."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from shardyard_loaders.sampling.order import Floats, Indices, Seeds, derive, draw


class Population:
    """Lists a dataset's samples group after group, without those of weight zero.

    A sample's number in that list is its slot. Without `groups`, all samples are in group 0. With
    no array at all, a slot is the sample's index, and the population takes no memory.

    Args:
        groups: Each sample's group, as any integers. They are renumbered in order of appearance.
        excluded: The indices of the samples that get a substitute.
    """

    def __init__(
        self,
        size: int,
        weights: Floats | None = None,
        groups: Indices | None = None,
        excluded: Indices | None = None,
    ) -> None:
        self.size = size
        if weights is not None:
            weights = weights / weights.max() + 0.0  # no sum overflows, and no zero is negative
        members = None if weights is None or weights.all() else np.flatnonzero(weights)
        self.group_sizes: Indices = np.array([size if members is None else len(members)])
        if groups is not None:
            groups = _in_order_of_appearance(groups if members is None else groups[members])
            order = np.argsort(groups, kind="stable")
            members = order if members is None else members[order]
            self.group_sizes = np.bincount(groups)
        self._members = members
        self._bounds: Indices = np.concatenate([[0], np.cumsum(self.group_sizes)])
        self._cumulative: Floats | None = None
        """The total weight before each slot, and at the end that of all slots."""
        if weights is not None:
            listed = weights if members is None else weights[members]
            self._cumulative = np.concatenate([[0], np.cumsum(listed)])
        self._excluded: Indices = np.empty(0, np.int64)
        if excluded is not None and len(excluded):
            slots = excluded if members is None else np.flatnonzero(np.isin(members, excluded))
            self._excluded = np.unique(slots)
        self._allowed_before = self._excluded - np.arange(len(self._excluded))
        """How many slots that are not excluded precede each excluded one."""
        self.weights_digest = _digest(weights)
        self.groups_digest = _digest(groups)
        self.excluded_digest = _digest(self._excluded if len(self._excluded) else None)

    @property
    def weighted(self) -> bool:
        return self.weights_digest is not None

    @property
    def grouped(self) -> bool:
        return self.groups_digest is not None

    def first_of(self, group: int) -> int:
        """Return the index of a group's first sample."""
        return self._index(int(self._bounds[group]))

    def wholly_excluded(self) -> Indices:
        """Return the groups that have no sample left to serve as a substitute."""
        excluded = np.diff(np.searchsorted(self._excluded, self._bounds))
        return np.flatnonzero(excluded == self.group_sizes)

    def groups_at(self, quantiles: Floats) -> Indices:
        """Return the group at each quantile of the total weight."""
        assert self._cumulative is not None
        bounds = self._cumulative[self._bounds]
        found: Indices = np.searchsorted(bounds[1:-1], quantiles * bounds[-1], side="right")
        return found

    def members_at(self, groups: int | Indices, quantiles: Floats) -> Indices:
        """Return the number, within its group, of the sample at each quantile of its weight."""
        assert self._cumulative is not None
        first, end = self._bounds[groups], self._bounds[groups + 1]
        low, high = self._cumulative[first], self._cumulative[end]
        targets, slots = low + quantiles * (high - low), np.empty(len(quantiles), np.int64)
        order = np.argsort(targets)  # ascending searches miss the CPU's caches far less often
        slots[order] = np.searchsorted(self._cumulative, targets[order], side="right") - 1
        members: Indices = np.clip(slots, first, end - 1) - first  # rounding may cross a bound
        return members

    def indices(
        self, groups: int | Indices, members: Indices, seeds: Callable[[], Seeds]
    ) -> Indices:
        """Return the dataset's index of each member of a group, or its substitute's if excluded."""
        slots = self._bounds[groups] + members
        if len(self._excluded) and len(rows := np.flatnonzero(self._is_excluded(slots))):
            own = np.broadcast_to(groups, slots.shape)[rows].tolist()
            pairs = zip(own, seeds()[rows].tolist(), strict=True)
            slots[rows] = [self._draw_slot(group, derive(seed, "exclude")) for group, seed in pairs]
        indices: Indices = slots if self._members is None else self._members[slots]
        return indices

    def substitute(self, group: int, seed: int, attempt: int) -> int:
        """Draw the index of a sample of `group` that replaces one that cannot be used."""
        return self._index(self._draw_slot(group, derive(seed, "substitute", attempt)))

    def _draw_slot(self, group: int, value: int) -> int:
        """Pick uniformly among a group's slots that are not excluded."""
        first, end = self._bounds[group : group + 2].tolist()
        slot: int = first + value % (end - first)
        # Try all slots first, so that an exclusion changes no other sample's substitute.
        if not len(self._excluded) or not self._is_excluded(slot):
            return slot
        before, through = np.searchsorted(self._excluded, [first, end]).tolist()
        allowed: int = first - before + draw(value, 0) % (end - first - (through - before))
        return allowed + int(np.searchsorted(self._allowed_before, allowed, side="right"))

    def _is_excluded(self, slots: int | Indices) -> Any:
        return self._excluded.take(np.searchsorted(self._excluded, slots), mode="clip") == slots

    def _index(self, slot: int) -> int:
        return slot if self._members is None else int(self._members[slot])


def _in_order_of_appearance(ids: Indices) -> Indices:
    _, first, which = np.unique(ids, return_index=True, return_inverse=True)
    numbers: Indices = np.argsort(np.argsort(first))[which]
    return numbers


def _digest(values: npt.NDArray[Any] | None) -> str | None:
    return None if values is None else hashlib.blake2b(values.data, digest_size=8).hexdigest()
