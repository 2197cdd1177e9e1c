"""The shards of a release of records. On a disk or behind a URL, their index finds each value."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import pyarrow as pa

from shardyard_loaders.cache import CachedFile, CachedFiles, Range
from shardyard_loaders.storage.data_file import DataFile
from shardyard_store.errors import StoreError
from shardyard_store.formats.records.arrow_file import RECORDS_FILE
from shardyard_store.formats.records.index import RECORD_INDEX, IndexedRecords, count_ranges
from shardyard_store.io.arrow import map_table
from shardyard_store.io.folder import Folder
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard, StoredFile


class RemoteRecords(IndexedRecords):
    def __init__(self, file: CachedFile, index: pa.Table) -> None:
        super().__init__(file.path, index, file.read)
        self._file = file

    def remote_ranges(self, row: int, names: Iterable[str]) -> list[Range]:
        return [Range(self._file, *place) for place in self.ranges(row, names)]


class _Local(NamedTuple):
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
        """A store replaces its files, and never shortens one."""

    def sources(self, rows: range) -> list[str]:
        return _sources(map_table(self._path(SAMPLE_TABLE)), rows)

    def _path(self, name: str) -> str:
        return f"{self.root}/{self.folder}/{name}"


class _Remote(NamedTuple):
    files: CachedFiles
    store: Folder
    folder: str
    identity: str
    ranges: StoredFile
    samples: StoredFile

    def open(self) -> RemoteRecords:
        index = self.files.table(self.store, f"{self.folder}/{RECORD_INDEX}", self.ranges)
        name = f"{self.folder}/{RECORDS_FILE}"
        file = self.files.open(self.store, name, self.identity, count_ranges(index))
        return RemoteRecords(file, index)

    def check(self) -> None:
        """Each range is checked as it is read."""

    def sources(self, rows: range) -> list[str]:
        table = self.files.table(self.store, f"{self.folder}/{SAMPLE_TABLE}", self.samples)
        return _sources(table, rows)


def released_shards(release: Release, shards: Sequence[Shard]) -> Sequence[_Local | _Remote]:
    stored, ref = release.dataset, release.ref
    if stored.folder.local("") is not None:
        root = stored.folder.where(stored.prefix)
        return [_Local(ref, root, each.folder, each.files[RECORDS_FILE].size) for each in shards]
    indexes = [each.files[RECORD_INDEX].sha256 for each in shards]
    files = CachedFiles([*indexes, *map(_identity, shards)], ref)
    return [
        _Remote(
            files,
            stored.folder,
            f"{stored.prefix}/{each.folder}",
            _identity(each),
            each.files[RECORD_INDEX],
            each.files[SAMPLE_TABLE],
        )
        for each in shards
    ]


def _sources(samples: pa.Table, rows: range) -> list[str]:
    return list(samples["source"].slice(rows.start, len(rows)).to_pylist())


def _identity(shard: Shard) -> str:
    return shard.files[RECORDS_FILE].sha256 + shard.files[RECORD_INDEX].sha256
