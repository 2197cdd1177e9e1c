"""Reading records by index, from a release (local or remote) or from Arrow files in place.

`RecordStorage` finds a record's shard, and a `RecordShard` opens it. `scenes` and `posteriors` add
shards of their own for legacy files.
"""

import glob
import math
import os
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
import pyarrow.compute as pc

from shardyard_loaders.cache import CachedFile, CachedFiles, Range, in_parallel
from shardyard_loaders.cache.remote_files import fetch_now, use_prefetched
from shardyard_loaders.sampling.order import Indices
from shardyard_loaders.storage.base import Origin
from shardyard_loaders.storage.data_file import DataFile
from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_loaders.storage.opening import Location, url_error
from shardyard_loaders.storage.released_split import ReleasedSplit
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
from shardyard_store.formats.records.index import RECORD_INDEX, IndexedRecords, count_ranges
from shardyard_store.hashing import hash_json
from shardyard_store.io.arrow import map_table
from shardyard_store.io.folder import Folder
from shardyard_store.releases.manifest import VERSION_LENGTH
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard, StoredFile

# Linux allows a process 65,530 memory mappings, and a mix has several datasets.
_MAX_OPEN_SHARDS = 8192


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


@dataclass
class RecordStorage:
    """A dataset's records, by index. Each process opens a shard when it first needs it."""

    title: str
    """The pinned REF or the path, for messages."""
    version: str
    arguments: dict[str, Any]
    """The arguments, as plain JSON, that open this storage again."""
    fields: Fields
    shards: Sequence[RecordShard]
    counts: Sequence[int]
    remote: bool = False
    size: float = math.inf
    """The total size of the records in bytes; infinite if it is unknown."""
    split: ReleasedSplit | None = None
    """Set for a release. If that is a view, the storage holds all records of its base shards."""
    _open_shards: dict[int, RecordColumns] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._starts = [0, *accumulate(self.counts)]
        if not len(self):
            raise SourceError(f"{self.title} holds no records.")

    def __len__(self) -> int:
        return self._starts[-1]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open_shards": {}}

    def row(self, index: int) -> Row:
        number = bisect_right(self._starts, index) - 1
        self.shards[number].check()
        file = self._open_shards.get(number)
        if file is None:
            file = self._open(number)
        return Row(file, index - self._starts[number])

    def rows(self, indices: Indices) -> list[Row]:
        if self.remote:  # fetch the shards' indexes in parallel, since each takes a request
            numbers = {bisect_right(self._starts, index) - 1 for index in indices.tolist()}
            in_parallel(self._open, numbers - self._open_shards.keys())
        return list(map(self.row, indices.tolist()))

    def ranges(self, indices: Indices, names: Collection[str]) -> list[Range]:
        """The remote byte ranges that are needed to read these fields of these records."""
        return [
            each
            for file, row in self.rows(indices)
            if isinstance(file, RemoteRecords)
            for each in file.remote_ranges(row, names)
        ]

    def origin(self, index: int) -> Origin:
        row, shard = self.row(index), self.shards[bisect_right(self._starts, index) - 1]
        [source] = shard.sources(range(row.number, row.number + 1))
        return Origin(row.key, row.shard, source)

    def sources(self, count: int) -> list[str]:
        """The source files of the first `count` records, or of a view's first `count`."""
        if self.split and self.split.is_view:
            return [self.origin(row).source for row in self.split.view_rows()[:count].tolist()]
        return [
            source
            for shard, (start, end) in zip(self.shards, pairwise(self._starts), strict=True)
            if start < count
            for source in shard.sources(range(min(end, count) - start))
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
            self.shards[number].check()
            file = self._open_shards.get(number) or self._open(number)
            if not isinstance(file, RemoteRecords):
                return file.column(name)
            ranges = (each for row in range(len(file)) for each in file.remote_ranges(row, [name]))
            with use_prefetched(fetch_now(ranges)):
                return file.column(name)

        numbers = [number for number, count in enumerate(self.counts) if count]
        columns = in_parallel(read, numbers) if self.remote else map(read, numbers)
        return pa.chunked_array([chunk for column in columns for chunk in column.chunks])

    def _open(self, number: int) -> RecordColumns:
        file = self.shards[number].open()
        if len(file) != self.counts[number]:
            raise StoreError(f"{file.path} is damaged. Delete it, and build it again.")
        if len(self._open_shards) < _MAX_OPEN_SHARDS:
            self._open_shards[number] = file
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
    opened = ReleasedSplit(release, split)
    shards = [each.shard for each in opened.base_shards]
    if "fields" not in opened.tables or not all(RECORD_INDEX in s.files for s in shards):
        raise UsageError(
            f"{release.ref} was made by the recipe '{opened.recipe}', and holds no records. "
            "Read it with the dataset class of that recipe."
        )
    return RecordStorage(
        title=release.ref,
        version=opened.version,
        arguments=opened.arguments,
        fields=released_fields(opened.tables, shards[0].id if shards else ""),
        shards=_released_shards(opened, shards) if shards else [],
        counts=[shard.samples for shard in shards],
        remote=opened.remote,
        size=sum(shard.files[RECORDS_FILE].size for shard in shards),
        split=opened,
    )


def _released_shards(split: ReleasedSplit, shards: Sequence[Shard]) -> Sequence[RecordShard]:
    stored, ref = split.base_shards[0].stored, split.ref
    if stored.folder.local("") is not None:
        root = stored.folder.where(stored.prefix)
        return [
            _LocalShard(ref, root, each.folder, each.files[RECORDS_FILE].size) for each in shards
        ]
    indexes = [each.files[RECORD_INDEX].sha256 for each in shards]
    files = CachedFiles([*indexes, *map(_cache_key, shards)], ref)
    return [
        _RemoteShard(
            files,
            stored.folder,
            f"{stored.prefix}/{each.folder}",
            _cache_key(each),
            each.files[RECORD_INDEX],
            each.files[SAMPLE_TABLE],
        )
        for each in shards
    ]


class RemoteRecords(IndexedRecords):
    """The records of a remote shard, read by byte range through the node's cache."""

    def __init__(self, file: CachedFile, index: pa.Table) -> None:
        super().__init__(file.path, index, file.read)
        self._file = file

    def remote_ranges(self, row: int, names: Iterable[str]) -> list[Range]:
        return [Range(self._file, *entry) for entry in self.ranges(row, names)]


class _LocalShard(NamedTuple):
    """A released shard on a disk. Its records file is memory-mapped."""

    ref: str
    root: str
    folder: str
    size: int

    def open(self) -> IndexedRecords:
        path = self._path(RECORDS_FILE)
        DataFile(path, self.size, release=self.ref).check()
        try:
            with pa.memory_map(path) as file:
                content = memoryview(file.read_buffer())
        except OSError as error:
            raise StoreError(f"Cannot read {path}: {error}.") from error
        index = map_table(self._path(RECORD_INDEX))
        return IndexedRecords(path, index, content)

    def check(self) -> None:
        """Nothing to check: a store replaces its files, and never truncates one."""

    def sources(self, rows: range) -> list[str]:
        return _sources(map_table(self._path(SAMPLE_TABLE)), rows)

    def _path(self, name: str) -> str:
        return f"{self.root}/{self.folder}/{name}"


class _RemoteShard(NamedTuple):
    """A released shard behind a URL."""

    files: CachedFiles
    store: Folder
    folder: str
    cache_key: str
    index_file: StoredFile
    samples: StoredFile

    def open(self) -> RemoteRecords:
        index = self.files.table(self.store, f"{self.folder}/{RECORD_INDEX}", self.index_file)
        name = f"{self.folder}/{RECORDS_FILE}"
        file = self.files.open(self.store, name, self.cache_key, count_ranges(index))
        return RemoteRecords(file, index)

    def check(self) -> None:
        """Nothing to check: each range's checksum is verified when it is read."""

    def sources(self, rows: range) -> list[str]:
        table = self.files.table(self.store, f"{self.folder}/{SAMPLE_TABLE}", self.samples)
        return _sources(table, rows)


def _sources(samples: pa.Table, rows: range) -> list[str]:
    return list(samples["source"].slice(rows.start, len(rows)).to_pylist())


def _cache_key(shard: Shard) -> str:
    """The cache key of a shard's ranges, which depend on both its records and its index."""
    return shard.files[RECORDS_FILE].sha256 + shard.files[RECORD_INDEX].sha256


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
    return RecordStorage(title, merged["version"], arguments, fields, shards, merged["counts"])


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
