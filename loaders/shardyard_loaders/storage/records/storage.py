"""Reading records by index, from a release (local or remote) or from Arrow files in place.

In place, a `RecordShard` opens each file of a `RecordStorage`. `scenes` and `posteriors` add shards
of their own for legacy files.
"""

import glob
import math
import os
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardyard_loaders.cache import CachedFile, Range, in_parallel
from shardyard_loaders.cache.remote_files import fetch_now, use_prefetched
from shardyard_loaders.sampling.order import Indices
from shardyard_loaders.storage.base import SampleOrigin
from shardyard_loaders.storage.data_file import DataFile
from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_loaders.storage.open_shards import Opened, Sharded
from shardyard_loaders.storage.opening import Location, url_error
from shardyard_loaders.storage.released_split import ReleasedSplit, records_identity
from shardyard_loaders.storage.view_rows import ViewRows
from shardyard_store.errors import SourceError, StoreError, UsageError
from shardyard_store.formats.records.arrow_file import RECORDS_FILE, RecordColumns, RecordFile
from shardyard_store.formats.records.fields import (
    BYTES,
    TEXT,
    Field,
    Fields,
    fields_from_json,
    fields_to_json,
    join_fields,
    released_fields,
)
from shardyard_store.formats.records.index import (
    RECORD_INDEX,
    IndexedRecords,
    ReadRange,
    count_ranges,
)
from shardyard_store.hashing import hash_json
from shardyard_store.io.network_disk import can_map
from shardyard_store.releases.manifest import VERSION_LENGTH
from shardyard_store.releases.release import Release, wrong_class_error
from shardyard_store.releases.shards import SAMPLE_TABLE


class RecordShard(Protocol):
    """A small, picklable handle that opens one shard's records."""

    def open(self) -> RecordColumns: ...

    def check(self) -> None:
        """Raise if the file has changed. Reading a mapped file that shrank would kill the process.

        It is called before each read.
        """

    def sources(self, rows: range) -> list[str]:
        """The source file of each of these records."""


class Row(NamedTuple):
    """One record: its file, and its row number there."""

    file: RecordColumns
    number: int

    @property
    def key(self) -> str:
        return str(self.get("key"))

    @property
    def shard(self) -> str:
        return self.file.path

    def get(self, name: str) -> Any:
        return self.file.get(name, self.number)


class RecordStorage(Sharded[RecordColumns]):
    """A dataset's records, by index.

    Args:
        title: The pinned REF or the path, for messages.
        arguments: The arguments, as plain JSON, that open this storage again.
        size: The total size of the records in bytes; infinite if it is unknown.
    """

    split: ReleasedSplit | None = None
    """Set for a release. If that is a view, the storage holds all records of its base shards."""

    def __init__(
        self,
        title: str,
        version: str,
        arguments: dict[str, Any],
        fields: Fields,
        shards: Sequence[RecordShard],
        starts: Sequence[int],
        size: float = math.inf,
    ) -> None:
        super().__init__(starts)
        self.title, self.version, self.arguments = title, version, arguments
        self.fields, self.size = fields, size
        self._shards = shards
        if not len(self):
            raise SourceError(f"{title} holds no records.")

    def row(self, index: int) -> Row:
        if self._shards:
            self._shards[self._position(index)[0]].check()
        return Row(*self._locate(index))

    def rows(self, indices: Indices) -> list[Row]:
        if self._shards:
            return list(map(self.row, indices.tolist()))
        return list(map(Row._make, self._locate_all(indices.tolist())))

    def ranges(self, indices: Indices, names: Collection[str]) -> list[Range]:
        """The remote byte ranges that are needed to read these fields of these records."""
        return [
            each
            for file, row in self.rows(indices)
            if isinstance(file, RemoteRecords)
            for each in file.remote_ranges(row, names)
        ]

    def origin(self, index: int) -> SampleOrigin:
        row, (number, place) = self.row(index), self._position(index)
        [source] = self._sources(number, range(place, place + 1))
        return SampleOrigin(row.key, row.shard, source)

    def sources(self, count: int) -> list[str]:
        """The source files of the first `count` records, or of a view's first `count`."""
        if self.split and self.split.is_view:
            rows = ViewRows(self.split).base_indices(np.arange(count)).tolist()
            return [self.origin(row).source for row in rows]
        return [
            source
            for number, (start, end) in enumerate(pairwise(self._starts))
            if start < min(end, count)
            for source in self._sources(number, range(min(end, count) - start))
        ]

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        """Describe each record by `key`, and by those of `columns` that exist; None means all.

        The columns are a release's sample table, the numbers and texts among the fields, and as
        `text` the first of `captions`.
        """
        table = self.split.table(columns) if self.split else pa.table({"key": self._column("key")})
        found = dict(zip(table.column_names, table.columns, strict=True))
        for name, kind in self.fields.items():
            if not kind.shape and kind.dtype != BYTES and (columns is None or name in columns):
                found[name] = self._column(name)
        has_captions = self.fields.get("captions") == Field(TEXT, (None,))
        if has_captions and "text" not in found and (columns is None or "text" in columns):
            first = pc.list_slice(self._column("captions"), 0, 1, return_fixed_size_list=True)
            found["text"] = pc.list_element(first, 0)
        return pa.table(found)

    def _column(self, name: str) -> pa.ChunkedArray:
        def read(number: int) -> pa.ChunkedArray:
            if self._shards:
                self._shards[number].check()
            _, file = self._get(number)
            if not isinstance(file, RemoteRecords):
                return file.column(name)
            ranges = (each for row in range(len(file)) for each in file.remote_ranges(row, [name]))
            with use_prefetched(fetch_now(ranges)):
                return file.column(name)

        def copied(number: int) -> pa.Array:  # a view would keep every shard mapped
            return pa.concat_arrays(read(number).chunks)

        numbers = [n for n, (start, end) in enumerate(pairwise(self._starts)) if start < end]
        chunks = in_parallel(copied, numbers) if self.remote else list(map(copied, numbers))
        return pa.chunked_array(chunks)

    def _sources(self, shard: int, rows: range) -> list[str]:
        return self._shards[shard].sources(rows)

    def _open(self, shard: int, page: int | None) -> Opened[RecordColumns]:
        return Opened(self._counted(shard, self._shards[shard].open()))

    def _counted(self, shard: int, file: RecordColumns) -> RecordColumns:
        if len(file) != self._starts[shard + 1] - self._starts[shard]:
            raise StoreError(f"{file.path} is damaged. Delete it, and build it again.")
        return file


def is_ref(data: object) -> bool:
    """Whether a dataset's first argument is a REF and not a path. Raises if it is neither."""
    if not isinstance(data, str | os.PathLike):
        raise UsageError(f"A dataset's first argument is a REF or a path, not {data!r}.")
    if "://" in str(data):
        raise url_error(str(data))
    return isinstance(data, str) and "/" not in data


def released_records(release: Release, split: str | None) -> RecordStorage:
    """Open one split of a release: by default its only split, or else `train`."""
    return _ReleasedRecords(ReleasedSplit(release, split))


class _ReleasedRecords(RecordStorage):
    """A release's records. A store never truncates a file, so none is checked before a read."""

    split: ReleasedSplit

    def __init__(self, split: ReleasedSplit) -> None:
        sizes, starts = split.totals.contents.sizes, split.starts.base
        if "fields" not in split.tables or (starts[-1] and RECORD_INDEX not in sizes):
            raise wrong_class_error(split.ref, split.recipe, "records")
        first = split.shard(bisect_right(starts, 0) - 1).base.shard.id if starts[-1] else ""
        fields, size = released_fields(split.tables, first), sizes.get(RECORDS_FILE, 0)
        super().__init__(split.ref, split.version, split.arguments, fields, (), starts, size)
        self.split, self.remote = split, split.remote
        self.paged = split.wants_pages(sizes[RECORD_INDEX])

    def _sources(self, shard: int, rows: range) -> list[str]:
        table = self.split.read_table(self.split.shard(shard).base.file(SAMPLE_TABLE))
        return list(table["source"].slice(rows.start, len(rows)).to_pylist())

    def _open(self, shard: int, page: int | None) -> Opened[RecordColumns]:
        split, base = self.split, self.split.shard(shard).base
        file = base.file(RECORDS_FILE)
        path = file.folder.where(file.name)
        content = None if self.remote else self._content(path, file.expected.size)
        index, held, is_page = split.read_index(base, RECORD_INDEX, page)
        records: RecordColumns
        if content is None:
            identity, count = records_identity(base.shard), count_ranges(index)
            records = RemoteRecords(
                split.files.open(file.folder, file.name, identity, count), index
            )
        else:
            records = IndexedRecords(path, index, content)
        return Opened(records if is_page else self._counted(shard, records), held, is_page)

    def _content(self, path: str, size: int) -> memoryview | ReadRange:
        """Map a local file of records, or read it by range where a mapping is not safe."""
        (file := DataFile(path, size, release=self.title)).check()
        try:
            if not can_map(path):
                return lambda number, offset, size, checksum: file.read(offset, size)
            with pa.memory_map(path) as mapped:
                return memoryview(mapped.read_buffer())
        except OSError as error:
            raise StoreError(f"Cannot read {path}: {error}.") from error


class RemoteRecords(IndexedRecords):
    """The records of a remote shard, read by byte range through the node's cache."""

    def __init__(self, file: CachedFile, index: pa.Table) -> None:
        super().__init__(file.path, index, file.read)
        self._file = file

    def remote_ranges(self, row: int, names: Iterable[str]) -> list[Range]:
        return [Range(self._file, *entry) for entry in self.ranges(row, names)]


def records_in_place(data: Location, split: str | None) -> RecordStorage:
    """Open an Arrow file of records, a glob of them, or a folder of them or of their splits."""
    location = os.path.abspath(os.path.expanduser(data))
    if "{split}" in location:
        location = location.replace("{split}", split or "train")
    elif os.path.isdir(subfolder := os.path.join(location, split or "train")):
        location = subfolder
    elif split not in (None, "train", os.path.basename(location)):
        raise UsageError(
            f"{location} has no subfolder '{split}'. To read its files, leave split out."
        )
    paths = [
        path
        for path in list_paths(location)
        if path.suffix == ".arrow" and path.name not in (SAMPLE_TABLE, RECORD_INDEX)
    ]
    if not paths:
        raise SourceError(f"There are no .arrow files at {location}. Check the path and the split.")
    stamps = [Stamp.of(str(path)) for path in paths]
    merge = partial(merge_summaries, stamps)
    summary = IndexCache().summary(location, stamps, _summarise_in_place, merge)
    shards = [_InPlaceShard(stamp) for stamp in stamps]
    return storage_from_summary(summary, location, {"data": location}, shards)


def list_paths(location: str) -> list[Path]:
    """List a file, a folder or a glob, with 2.arrow before 10.arrow."""
    if os.path.isfile(location):
        return [Path(location)]
    pattern = os.path.join(glob.escape(location), "*") if os.path.isdir(location) else location
    return [Path(path) for path in sorted(glob.glob(pattern), key=lambda path: (len(path), path))]


def summarise_file(file: RecordFile) -> Summary:
    return {"keys": file.keys(), "fields": fields_to_json(file.fields())}


def merge_summaries(stamps: Sequence[Stamp], summaries: list[Summary]) -> Summary:
    """Merge the files' summaries, checking that their fields agree and their keys are unique.

    No build has checked files that are read in place, and these two checks matter most.
    """
    fields: Fields = {}
    seen: dict[str, str] = {}
    for stamp, summary in zip(stamps, summaries, strict=True):
        if summary["keys"]:
            found, first = fields_from_json(summary["fields"]), next(iter(seen.values()), "")
            fields = join_fields(fields, found, first, stamp.path) if seen else found
        for key in summary["keys"]:
            if key in seen:
                raise SourceError(f"'{key}' is in {seen[key]} and in {stamp.path}. Remove one.")
            seen[key] = stamp.path
    files = [[os.path.basename(stamp.path), stamp.size] for stamp in stamps]
    return {
        "version": hash_json([files, summaries])[:VERSION_LENGTH],
        "fields": fields_to_json(fields),
        "counts": [len(summary["keys"]) for summary in summaries],
    }


def storage_from_summary(
    merged: Mapping[str, Any], title: str, arguments: dict[str, Any], shards: Sequence[RecordShard]
) -> RecordStorage:
    """Create the storage of files read in place, from the result of `merge_summaries`."""
    fields = fields_from_json(merged["fields"])
    starts = [0, *accumulate(merged["counts"])]
    return RecordStorage(title, merged["version"], arguments, fields, shards, starts)


class _InPlaceShard(NamedTuple):
    """An Arrow file of records that belongs to no release."""

    stamp: Stamp

    def open(self) -> RecordFile:
        return RecordFile(self.stamp.path)

    def check(self) -> None:
        DataFile(self.stamp.path, self.stamp.size, modified=self.stamp.modified).check()

    def sources(self, rows: range) -> list[str]:
        return [self.stamp.path] * len(rows)


def _summarise_in_place(stamp: Stamp) -> Summary:
    with unchanged(stamp):
        return summarise_file(RecordFile(stamp.path))
