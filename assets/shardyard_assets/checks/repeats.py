"""Finding the keys and the contents that a release holds more than once, in bounded memory."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardyard_assets.messages import MAX_LISTED
from shardyard_assets.recipes.sample_hashes import MEDIA_HASH
from shardyard_assets.recipes.split_tables import SplitTable
from shardyard_assets.spilling.partitions import Partitions, Scratch

_SCHEMA = pa.schema({"value": pa.large_string(), "split": pa.int32(), "row": pa.int64()})
_ROW_BYTES = 84
"""The estimated size of a row whose value is a hash. Most keys are shorter."""

Numbers = NDArray[np.int64]


@dataclass
class Groups:
    """The values that come several times in one split."""

    count: int = 0
    copies: int = 0
    """The number of their rows, without the first of each."""
    first: list[tuple[str, Numbers]] = field(default_factory=list)
    """The split and the rows of the first few, in the order of their first rows."""


@dataclass
class Leaks:
    """The samples of one split whose content another split has too."""

    count: int = 0
    first: list[tuple[int, int]] = field(default_factory=list)
    """The first few rows, each with the first row of the other split that equals it."""


@dataclass(frozen=True)
class Repeats:
    keys: Groups
    contents: Groups
    leaks: dict[tuple[str, str], Leaks]
    """For each pair of splits, the smaller one first."""


def find_repeats(splits: Mapping[str, SplitTable], scratch: Scratch, *, contents: bool) -> Repeats:
    """Read each shard once. Without `contents`, only keys are compared."""
    names = list(splits)
    pairs = combinations(sorted(names, key=lambda name: splits[name].samples), 2)
    found = Repeats(Groups(), Groups(), {pair: Leaks() for pair in pairs})
    size = _ROW_BYTES * sum(split.samples for split in splits.values())
    with (
        Partitions(_SCHEMA, "value", size, scratch) as by_key,
        Partitions(_SCHEMA, "value", size if contents else 0, scratch) as by_content,
    ):
        for table, place in _with_places(splits):
            by_key.add(pa.table([_text(table, "key"), *place], schema=_SCHEMA))
            if contents:
                by_content.add(pa.table([_compared_hash(table), *place], schema=_SCHEMA))
        for partition in by_key:
            _Repeated(partition, names).add_groups(found.keys)
        for partition in by_content:
            repeated = _Repeated(partition, names)
            repeated.add_groups(found.contents)
            for pair, leaks in found.leaks.items():
                repeated.add_leaks(leaks, *pair)
    return found


def _with_places(splits: Mapping[str, SplitTable]) -> Iterator[tuple[pa.Table, list[pa.Array]]]:
    """Yield each shard's table, with the number of its split and its rows in that split."""
    for number, split in enumerate(splits.values()):
        start = 0
        for table in split:
            rows = np.arange(start, start := start + len(table))
            yield table, [pa.array(np.full(len(rows), number, np.int32)), pa.array(rows)]


def _text(table: pa.Table, column: str) -> pa.ChunkedArray:
    return table[column].cast(pa.large_string())


def _compared_hash(table: pa.Table) -> pa.ChunkedArray:
    """A sample's media hash where it has one, and else its content hash."""
    if MEDIA_HASH not in table.column_names:
        return _text(table, "content_hash")
    media = _text(table, MEDIA_HASH)
    return pc.coalesce(media, _text(table, "content_hash")) if media.null_count else media


class _Repeated:
    """The rows of one partition whose value occurs more than once, in the release's order."""

    def __init__(self, partition: pa.Table, names: list[str]) -> None:
        self._names = names
        chunks = partition["value"].dictionary_encode().chunks
        codes = np.concatenate([np.arange(0), *(chunk.indices.to_numpy() for chunk in chunks)])
        repeated = np.bincount(codes)[codes] > 1
        self._splits = partition["split"].to_numpy()[repeated]
        self._rows = partition["row"].to_numpy()[repeated]
        self._groups = codes[repeated] * len(names) + self._splits
        """A number for each value in each split."""
        self._distinct, self._firsts, self._sizes = np.unique(
            self._groups, return_index=True, return_counts=True
        )

    def add_groups(self, groups: Groups) -> None:
        several = self._sizes > 1
        groups.count += int(several.sum())
        groups.copies += int((self._sizes - 1).sum())
        for first in np.sort(self._firsts[several])[:MAX_LISTED]:
            rows = self._rows[self._groups == self._groups[first]]
            groups.first.append((self._names[self._splits[first]], rows))
        groups.first.sort(key=lambda group: (self._names.index(group[0]), group[1][0]))
        del groups.first[MAX_LISTED:]

    def add_leaks(self, leaks: Leaks, split: str, other: str) -> None:
        ours, theirs = self._names.index(split), self._names.index(other)
        own = self._splits == ours
        wanted = self._groups[own] - ours + theirs
        shared = np.flatnonzero(np.isin(wanted, self._distinct))
        leaks.count += len(shared)
        shown = shared[:MAX_LISTED]
        matches = self._rows[self._firsts[self._distinct.searchsorted(wanted[shown])]]
        leaks.first += zip(self._rows[own][shown].tolist(), matches.tolist(), strict=True)
        leaks.first = sorted(leaks.first)[:MAX_LISTED]
