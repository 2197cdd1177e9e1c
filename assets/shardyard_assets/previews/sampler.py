"""Which samples a preview looks at: spread over a split, and the same every time."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardyard_assets.previews.ranges import ArrowRanges, TooLargeError
from shardyard_store.formats.records.arrow_file import RECORDS_FILE
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import Shard

T = TypeVar("T")

BUDGET = 32 << 20
"""The most bytes of samples that one picture reads."""
_RUNS = 16


class SamplePosition(NamedTuple):
    shard: Shard
    row: int


def spread(count: int, total: int) -> list[int]:
    """The middles of `count` equal parts of `range(total)`; or all of it, if it is shorter."""
    count = min(count, total)
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


class Sampler:
    """Reads a few samples of one split."""

    def __init__(self, release: Release, split: str) -> None:
        self.release, self.split = release, split
        self.folder = release.dataset.folder
        self.tables = release.manifest.tables
        self.shards = [shard for shard in release.split(split).shards if shard.samples]
        self._starts = [0, *accumulate(shard.samples for shard in self.shards)]
        self.samples = self._starts[-1]

    def subtitle(self, shown: int, noun: str = "samples") -> str:
        return f"{shown:,} of {self.samples:,} {noun} in {self.split}"

    def have(self, file: str) -> bool:
        return all(file in shard.files for shard in self.shards)

    def places(self, count: int) -> list[SamplePosition]:
        """One in each of `count` equal parts, but not in step with samples that come in cycles."""
        count = min(count, self.samples)
        ends = pairwise(part * self.samples // count for part in range(count + 1))
        return [self._place(low + zlib.crc32(b"%d" % low) % (high - low)) for low, high in ends]

    def open(
        self, shard: Shard, file: str, budget: int = 1 << 20, share: Fraction | int = 0
    ) -> ArrowRanges:
        name = self.release.dataset.shard_file(shard, file)
        return ArrowRanges(self.folder, name, shard.files[file].size, budget, share)

    def runs(self, file: str, most: int, read: Callable[[ArrowRanges, int, int], T]) -> list[T]:
        """`read(rows, start, stop)` for runs of neighbours: `most` rows in all, or fewer if large.

        Neighbours cost one request between them.
        """
        weight = -(-sum(shard.files[file].size for shard in self.shards) // self.samples)
        total = max(1, min(most, self.samples, BUDGET // 2 // weight))
        count = min(_RUNS, total)
        starts = [part * self.samples // count for part in range(count)]
        runs = [(start, total // count) for start in starts]
        if total == self.samples and len(self.shards) <= _RUNS:
            runs = [(low, high - low) for low, high in pairwise(sorted({*starts, *self._starts}))]

        def read_run(run: tuple[int, int]) -> T:
            (shard, row), length = self._place(run[0]), run[1]
            budget = BUDGET * length // total + (256 << 10)
            rows = self.open(shard, file, budget, Fraction(row, shard.samples))
            return read(rows, rows.row_at_share, rows.row_at_share + length)

        return self.folder.map(read_run, runs)

    def records(self, names: Sequence[str], most: int) -> list[dict[str, Any]]:
        """Records with `key` and these fields, less any field that is too large."""

        def read(rows: ArrowRanges, start: int, stop: int) -> list[dict[str, Any]]:
            records = [{"key": key} for key in rows.column("key", start, stop)]
            for name in names:
                with suppress(TooLargeError):
                    for record, value in zip(records, rows.column(name, start, stop), strict=True):
                        record[name] = _shaped(value) if isinstance(value, dict) else value
            return records

        found = (record for run in self.runs(RECORDS_FILE, most, read) for record in run)
        return list({record["key"]: record for record in found}.values())

    def _place(self, number: int) -> SamplePosition:
        at = bisect_right(self._starts, number) - 1
        return SamplePosition(self.shards[at], number - self._starts[at])


def _shaped(value: dict[str, Any]) -> Any:
    return np.asarray(value["data"]).reshape(value["shape"])
