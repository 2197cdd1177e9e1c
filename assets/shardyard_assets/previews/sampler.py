"""Choose and read the samples of a preview: spread over a split, and the same every time."""

import zlib
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardyard_assets.previews.arrow_ranges import ArrowRanges, RowsTooLargeError
from shardyard_assets.releases.querying import Matches
from shardyard_store.errors import StoreError
from shardyard_store.formats.records.arrow_file import BFLOAT16_METADATA, RECORDS_FILE
from shardyard_store.formats.records.fields import BFloat16
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import ReleasedShard, read_mapped, shards_of
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard
from shardyard_store.releases.views import ROW

T = TypeVar("T")

MAX_SAMPLE_BYTES = 32 << 20
"""The maximum number of bytes of samples that are read for one picture."""
_RUNS = 16
_MAX_SCATTERED_ROWS = 256
"""The most rows that are read one by one, as those of a view or a search are."""


class SamplePosition(NamedTuple):
    """Where a sample is stored. For a view, that is in a shard of its base."""

    shard: Shard
    row: int


def spread(count: int, total: int) -> list[int]:
    """Pick `count` evenly spaced indices from `range(total)`, or all if there are fewer."""
    count = min(count, total)
    return [(2 * part + 1) * total // (2 * count) for part in range(count)]


@dataclass(frozen=True)
class _Part:
    """The samples that one shard contributes: all of its own, or those that match."""

    split: str
    released: ReleasedShard
    matches: npt.NDArray[np.int64] | None

    def __len__(self) -> int:
        return self.released.shard.samples if self.matches is None else len(self.matches)

    @cached_property
    def base(self) -> ReleasedShard:
        return self.released.base

    @cached_property
    def selection(self) -> pa.Table | None:
        return self.released.selection()

    def row(self, index: int) -> int:
        """Return a sample's row in `released`."""
        return index if self.matches is None else int(self.matches[index])

    def sample(self, index: int) -> tuple[int, dict[str, Any]]:
        """Return a sample's row in `base`, and the values that a view gives it."""
        row = self.row(index)
        if self.selection is None:
            return row, {}
        [values] = self.selection[row : row + 1].to_pylist()
        return values.pop(ROW), values


class Sampler:
    """Reads a few samples of one split, or of the `matches` of a search through all splits."""

    def __init__(self, release: Release, split: str, matches: Matches | None = None) -> None:
        self.release, self.split = release, split
        self.folder = release.dataset.folder
        self.tables = release.manifest.tables
        self.view_columns = release.manifest.view_columns
        self.is_search = matches is not None
        self.is_subset = self.is_search or release.manifest.view is not None
        """Whether some rows of `shards` are not among the samples."""
        if matches is None:
            parts = [_Part(split, shard, None) for shard in shards_of(release, split)]
        else:
            by_split = {name: shards_of(release, name) for name in release.manifest.splits}
            parts = [_Part(name, by_split[name][n], rows) for (name, n), rows in matches.items()]
        self._parts = list(filter(len, parts))
        self.shards = [part.base.shard for part in self._parts]
        """The shards whose files hold the samples."""
        self._bases = {part.base.shard.mark: part.base for part in self._parts}
        self._replaced: dict[tuple[str, int], Mapping[str, Any]] = {}
        self._starts = [0, *accumulate(map(len, self._parts))]
        self.samples = self._starts[-1]

    def subtitle(self, shown: int, noun: str = "samples") -> str:
        among = "that match" if self.is_search else f"in {self.split}"
        return f"{shown:,} of {self.samples:,} {noun} {among}"

    def has_file(self, file: str) -> bool:
        """Whether every shard of the split has this file."""
        return all(file in shard.files for shard in self.shards)

    def released(self, shard: Shard) -> ReleasedShard:
        """Return one of `shards`, with the dataset and the source that hold its files."""
        return self._bases[shard.mark]

    def replaced(self, position: SamplePosition) -> Mapping[str, Any]:
        """Return the columns that a view gives one of the samples that `positions` picked."""
        return self._replaced.get((position.shard.mark, position.row), {})

    def positions(self, count: int) -> list[SamplePosition]:
        """Pick one sample from each of `count` equal parts of the split.

        The offset within a part is a hash, so that classes stored in rotation all get picked.
        """
        count = min(count, self.samples)
        parts = pairwise(part * self.samples // count for part in range(count + 1))
        indices = (low + zlib.crc32(b"%d" % low) % (high - low) for low, high in parts)
        return list(map(self._position, indices))

    def table_rows(self, count: int) -> list[dict[str, Any]]:
        """Read the sample table's rows for `count` evenly spaced samples."""
        rows = []
        for index in spread(count, self.samples):
            number = bisect_right(self._starts, index) - 1
            part = self._parts[number]
            [row] = part.released.table().take([part.row(index - self._starts[number])]).to_pylist()
            rows.append(row | {"split": part.split})
        return rows

    def open(
        self, shard: Shard, file: str, budget: int = 1 << 20, fraction: Fraction | int = 0
    ) -> ArrowRanges:
        name = self.released(shard).file(file).name
        return ArrowRanges(self.folder, name, shard.files[file].size, budget, fraction)

    def read_runs(
        self, file: str, limit: int, read: Callable[[ArrowRanges, int, int], T]
    ) -> list[T]:
        """Call `read(rows, start, stop)` on several runs of consecutive rows of `file`.

        A run costs one request. The runs hold `limit` rows in all, or fewer if rows are large.
        Of a subset, each sample is a run of its own.
        """
        size = sum(shard.files[file].size for shard in self.shards)
        bytes_per_row = -(-size // sum(shard.samples for shard in self.shards))
        limit = min(limit, _MAX_SCATTERED_ROWS) if self.is_subset else limit
        total = max(1, min(limit, self.samples, MAX_SAMPLE_BYTES // 2 // bytes_per_row))
        count = min(_RUNS, total)
        starts = [part * self.samples // count for part in range(count)]
        runs = [(start, total // count) for start in starts]
        if total == self.samples and (len(self.shards) <= _RUNS or self.is_subset):
            runs = [(low, high - low) for low, high in pairwise(sorted({*starts, *self._starts}))]

        def read_run(run: tuple[int, int]) -> list[T]:
            (shard, row), length = self._position(run[0]), run[1]
            budget = MAX_SAMPLE_BYTES * length // total + (256 << 10)
            if not self.is_subset:
                rows = self.open(shard, file, budget, Fraction(row, shard.samples))
                return [read(rows, rows.row_at_fraction, rows.row_at_fraction + length)]
            found = []
            positions = map(self._position, range(run[0], run[0] + length))
            for shard, group in groupby(positions, lambda each: each.shard):
                finder = _RowFinder(self, shard, file, budget)
                for rows, row in (finder.find(each.row) for each in group):
                    found.append(read(rows, row, row + 1))
            return found

        return [each for run in self.folder.map(read_run, runs) for each in run]

    def records(self, names: Sequence[str], limit: int) -> list[dict[str, Any]]:
        """Read up to `limit` records with `key` and these fields. Too large a field is skipped.

        They also have a view's columns, except where those are null.
        """
        stored = [name for name in names if name not in self.view_columns]

        def read(rows: ArrowRanges, start: int, stop: int) -> list[dict[str, Any]]:
            records = [{"key": key} for key in rows.column("key", start, stop)]
            for name in (name for name in stored if name in rows.schema.names):
                is_bfloat16 = rows.schema.field(name).metadata == BFLOAT16_METADATA
                with suppress(RowsTooLargeError):
                    for record, value in zip(records, rows.column(name, start, stop), strict=True):
                        is_array = isinstance(value, dict)
                        record[name] = _as_array(value, is_bfloat16) if is_array else value
            if isinstance(rows, _FoundRows):
                replaced = self.replaced(SamplePosition(rows.shard, rows.first + start))
                records[0] |= {n: drawable(v) for n, v in replaced.items() if v is not None}
            return records

        found = [record for run in self.read_runs(RECORDS_FILE, limit, read) for record in run]
        return found if self.is_subset else list({each["key"]: each for each in found}.values())

    def _position(self, index: int) -> SamplePosition:
        number = bisect_right(self._starts, index) - 1
        row, replaced = self._parts[number].sample(index - self._starts[number])
        if replaced:
            self._replaced[self.shards[number].mark, row] = replaced
        return SamplePosition(self.shards[number], row)


class _FoundRows(ArrowRanges):
    """A record batch whose place in its shard is known."""

    shard: Shard
    first: int
    """The row of the shard at which the batch starts."""


class _RowFinder:
    """Finds the record batch of a shard's file that holds a given row.

    A file does not say at which row a batch starts, so its first key is looked up in the sample
    table, and the batches are bisected.
    """

    def __init__(self, sampler: Sampler, shard: Shard, file: str, budget: int) -> None:
        self._shard, self._budget = shard, budget
        self._file, self._table = map(sampler.released(shard).file, (file, SAMPLE_TABLE))
        self._last: _FoundRows | None = None

    @cached_property
    def _keys(self) -> pa.ChunkedArray:
        return read_mapped(self._table)["key"]

    def find(self, row: int) -> tuple[ArrowRanges, int]:
        """Return the batch, and the row within it."""
        low, high = Fraction(0), Fraction(1)
        rows = self._last
        if rows is None or not 0 <= row - rows.first < len(rows):
            rows = self._open(Fraction(row, self._shard.samples))
        while not 0 <= row - rows.first < len(rows):
            start, end = rows.span
            low, high = (low, start) if row < rows.first else (end, high)
            if low >= high or rows.first < 0:
                where = self._file.folder.where(self._file.name)
                raise StoreError(f"{where} is damaged. Run `shardyard verify`.")
            rows = self._open((low + high) / 2)
        self._last = rows
        return rows, row - rows.first

    def _open(self, fraction: Fraction) -> _FoundRows:
        file = self._file
        rows = _FoundRows(file.folder, file.name, file.expected.size, self._budget, fraction)
        is_first = rows.span[0] == 0
        rows.first = 0 if is_first else self._keys.index(rows.column("key", 0, 1)[0]).as_py()
        rows.shard = self._shard
        return rows


def _as_array(value: dict[str, Any], is_bfloat16: bool) -> Any:
    array = np.asarray(value["data"]).reshape(value["shape"])
    return BFloat16(array.astype(np.uint16)).widened() if is_bfloat16 else array


def drawable(value: Any) -> Any:
    """Return a view's value as one that has a chart. A date, for example, becomes text."""
    return value if isinstance(value, int | float | str | bytes) else str(value)
