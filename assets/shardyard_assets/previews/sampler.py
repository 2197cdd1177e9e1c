"""Choose and read the samples of a preview: spread over a split, and the same every time."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardyard_assets.previews.arrow_ranges import ArrowRanges, TooLargeError
from shardyard_store.formats.records.arrow_file import RECORDS_FILE
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import Shard

T = TypeVar("T")

MAX_SAMPLE_BYTES = 32 << 20
"""The maximum number of bytes of samples that are read for one picture."""
_RUNS = 16


class SamplePosition(NamedTuple):
    shard: Shard
    row: int


def spread(count: int, total: int) -> list[int]:
    """Pick `count` evenly spaced indices from `range(total)`, or all if there are fewer."""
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

    def has_file(self, file: str) -> bool:
        """Whether every shard of the split has this file."""
        return all(file in shard.files for shard in self.shards)

    def positions(self, count: int) -> list[SamplePosition]:
        """Pick one sample from each of `count` equal parts of the split.

        The offset within a part is a hash, so that classes stored in rotation all get picked.
        """
        count = min(count, self.samples)
        parts = pairwise(part * self.samples // count for part in range(count + 1))
        indices = (low + zlib.crc32(b"%d" % low) % (high - low) for low, high in parts)
        return list(map(self._position, indices))

    def open(
        self, shard: Shard, file: str, budget: int = 1 << 20, fraction: Fraction | int = 0
    ) -> ArrowRanges:
        name = self.release.dataset.shard_file(shard, file)
        return ArrowRanges(self.folder, name, shard.files[file].size, budget, fraction)

    def read_runs(
        self, file: str, limit: int, read: Callable[[ArrowRanges, int, int], T]
    ) -> list[T]:
        """Call `read(rows, start, stop)` on several runs of consecutive rows of `file`.

        A run costs one request. The runs hold `limit` rows in all, or fewer if rows are large.
        """
        bytes_per_row = -(-sum(shard.files[file].size for shard in self.shards) // self.samples)
        total = max(1, min(limit, self.samples, MAX_SAMPLE_BYTES // 2 // bytes_per_row))
        count = min(_RUNS, total)
        starts = [part * self.samples // count for part in range(count)]
        runs = [(start, total // count) for start in starts]
        if total == self.samples and len(self.shards) <= _RUNS:
            runs = [(low, high - low) for low, high in pairwise(sorted({*starts, *self._starts}))]

        def read_run(run: tuple[int, int]) -> T:
            (shard, row), length = self._position(run[0]), run[1]
            budget = MAX_SAMPLE_BYTES * length // total + (256 << 10)
            rows = self.open(shard, file, budget, Fraction(row, shard.samples))
            return read(rows, rows.row_at_fraction, rows.row_at_fraction + length)

        return self.folder.map(read_run, runs)

    def records(self, names: Sequence[str], limit: int) -> list[dict[str, Any]]:
        """Read up to `limit` records with `key` and these fields. Too large a field is skipped."""

        def read(rows: ArrowRanges, start: int, stop: int) -> list[dict[str, Any]]:
            records = [{"key": key} for key in rows.column("key", start, stop)]
            for name in names:
                with suppress(TooLargeError):
                    for record, value in zip(records, rows.column(name, start, stop), strict=True):
                        record[name] = _as_array(value) if isinstance(value, dict) else value
            return records

        found = (record for run in self.read_runs(RECORDS_FILE, limit, read) for record in run)
        return list({record["key"]: record for record in found}.values())

    def _position(self, index: int) -> SamplePosition:
        shard = bisect_right(self._starts, index) - 1
        return SamplePosition(self.shards[shard], index - self._starts[shard])


def _as_array(value: dict[str, Any]) -> Any:
    return np.asarray(value["data"]).reshape(value["shape"])
