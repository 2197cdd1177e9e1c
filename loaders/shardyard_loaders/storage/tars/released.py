"""The tars of one split of an `images` or a `tars` release, on disk or behind a URL."""

import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardyard_loaders.cache import CachedFile, CachedFiles, in_parallel
from shardyard_loaders.storage.base import StorageInfo
from shardyard_loaders.storage.data_file import DataFile
from shardyard_loaders.storage.tars.base import Tar, TarStorage, usual_roles
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.formats.tar.index import INDEX_FILE, MOST_SUFFIXES, TAR_FILE, TarIndex
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import SAMPLE_TABLE, Shard
from shardyard_store.releases.tar_location import TarLocation, find_tar, indexed_tar

_MEMBER_OF_TASK = {"classification": ["cls"], "multilabel": ["npy"], "retrieval": ["txt"]}


class ReleasedTars(TarStorage):
    def __init__(self, release: Release, split: str | None) -> None:
        manifest = release.manifest
        if split is None:
            split = next(iter(manifest.splits)) if len(manifest.splits) == 1 else "train"
        shards = [shard for shard in release.split(split).shards if shard.samples]
        if not all(INDEX_FILE in shard.files for shard in shards):
            raise UsageError(
                f"{release.ref} was made by the recipe '{manifest.recipe}', and holds no tars. "
                "Read it with the dataset class of that recipe."
            )
        self._ref = release.ref
        self._stored = release.dataset
        self._source = release.split(split).source
        self._shards = shards
        self._places: dict[int, TarLocation] = {}
        # Behind a URL, looking for a tar costs a request, so that waits until it is read.
        self.remote = self._stored.folder.local("") is None
        if not self.remote:
            places = [self._find(shard) for shard in shards if indexed_tar(shard)]
            self.remote = any(place.folder.local(place.name) is None for place in places)
        self._files = CachedFiles(_identities(shards), release.ref) if self.remote else None
        self._own_writing = "task" in manifest.tables
        found = (suffix for shard in shards for suffix in shard.details.get("suffixes", ()))
        suffixes = self._names = list(dict.fromkeys(found))
        if self._own_writing:
            suffixes = _MEMBER_OF_TASK.get(manifest.tables["task"], [])
        roles = usual_roles(suffixes, multilabel=manifest.tables.get("task") == "multilabel")
        classes = manifest.tables.get("classes")
        description = StorageInfo(
            title=release.ref,
            version=manifest.version,
            arguments={"data": release.ref, "split": split},
            roles=roles,
            classes={roles["label"]: classes} if classes and "label" in roles else {},
            captions_by_line=self._own_writing,
            passed_over=sum(shard.details.get("passed_over", 0) for shard in shards),
            tables=manifest.tables,
        )
        super().__init__(description, (shard.samples for shard in shards))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_places": {}}

    @property
    def names(self) -> Sequence[str]:
        return self._names

    @property
    def lists_all_names(self) -> bool:
        return self._own_writing or len(self.names) < MOST_SUFFIXES

    def image_name(self) -> None:
        if not self._own_writing:  # else there is an image
            super().image_name()

    def source(self, index: int) -> str:
        tar, row = self._locate(index)
        return str(self._table(self._shards[tar.number], SAMPLE_TABLE)["source"][row].as_py())

    def table(self, columns: Sequence[str]) -> pa.Table:
        def read(shard: Shard) -> pa.Table:
            table = self._table(shard, SAMPLE_TABLE)
            if missing := [name for name in columns if name not in table.schema.names]:
                raise UsageError(f"{self._ref} has no column '{missing[0]}' in its sample table.")
            return table.select(columns)

        shards = self._shards
        return pa.concat_tables(in_parallel(read, shards) if self.remote else map(read, shards))

    def _open(self, shard: int) -> Tar:
        listed = self._shards[shard]
        place = self._places.get(shard) or self._find(listed)
        file: DataFile | CachedFile
        if self._files and place.folder.local(place.name) is None:
            self._places[shard] = place  # of very many shards, some are opened again and again
            index = self._index(listed)
            file = self._files.open(place.folder, place.name, _identity(listed), index.member_count)
            return Tar(shard, file, index)
        file = DataFile(place.folder.where(place.name), place.expected.size, release=self._ref)
        try:
            return Tar(shard, file, self._index(listed), checked=TAR_FILE not in listed.files)
        except StoreError:
            file.check()  # if the whole shard is gone, this tells why
            raise

    def _find(self, shard: Shard) -> TarLocation:
        place = find_tar(self._stored, self._source, shard)
        if not place.in_store and (path := place.folder.local(place.name)):
            if not os.path.lexists(path):
                raise StoreError(
                    f"{self._ref} reads '{place.name}' from {self._source}, where it is no more. "
                    "Put it back, or correct `source` in the catalog and run `shardyard build`."
                )
            DataFile(str(path), place.expected.size, release=self._ref).check()
        return place

    def _index(self, shard: Shard) -> TarIndex:
        if len(index := TarIndex(self._table(shard, INDEX_FILE))) != shard.samples:
            where = self._stored.folder.where(self._stored.shard_file(shard, INDEX_FILE))
            raise StoreError(f"{where} is damaged. Delete it, and run `shardyard build`.")
        return index

    def _table(self, shard: Shard, file: str) -> pa.Table:
        folder, name = self._stored.folder, self._stored.shard_file(shard, file)
        if self._files and folder.local(name) is None:
            return self._files.table(folder, name, shard.files[file])
        return map_table(folder.where(name))


def _identity(shard: Shard) -> str:
    """The index numbers the tar's members, and leaves out those of rejected samples."""
    tar = indexed_tar(shard) or shard.files[TAR_FILE]
    return tar.sha256 + shard.files[INDEX_FILE].sha256


def _identities(shards: Sequence[Shard]) -> list[str]:
    small = (shard.files[name].sha256 for shard in shards for name in (INDEX_FILE, SAMPLE_TABLE))
    return [*map(_identity, shards), *small]
