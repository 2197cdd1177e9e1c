"""The tars of one split of an `images` or a `tars` release, on disk or behind a URL."""

import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardyard_loaders.cache import CachedFiles
from shardyard_loaders.storage.base import StorageInfo
from shardyard_loaders.storage.data_file import DataFile
from shardyard_loaders.storage.index_cache import Stamp
from shardyard_loaders.storage.released_split import ReleasedSplit
from shardyard_loaders.storage.scanning import SIZE_COLUMNS
from shardyard_loaders.storage.tars.base import CachedTar, LocalTar, TarStorage
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.formats.tar.index import INDEX_FILE
from shardyard_store.formats.tar.reader import TarReader
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.release import Release
from shardyard_store.releases.shards import SAMPLE_TABLE
from shardyard_store.releases.tar_location import TarLocation
from shardyard_store.releases.tar_shards import TarContents, TarShard, holds_tars


class ReleasedTars(TarStorage):
    split: ReleasedSplit

    def __init__(self, release: Release, split: str | None) -> None:
        self.split = opened = ReleasedSplit(release, split)
        shards = [each.shard for each in opened.base_shards]
        if not holds_tars(shards):
            raise UsageError(
                f"{release.ref} was made by the recipe '{opened.recipe}', and holds no tars. "
                "Read it with the dataset class of that recipe."
            )
        self._ref = release.ref
        self._shards = [TarShard(s.stored, s.source, s.shard) for s in opened.base_shards]
        self._locations: dict[int, TarLocation] = {}
        # In a remote store, locating a tar costs a request, so it waits until the tar is read.
        self.remote = opened.remote
        if not self.remote:
            locations = [self._find_tar(shard) for shard in self._shards if not shard.holds_tar]
            self.remote = any(each.folder.local(each.name) is None for each in locations)
        self._files = CachedFiles(_identities(self._shards), release.ref) if self.remote else None
        contents = self._contents = TarContents.of(opened.tables, shards)
        description = StorageInfo(
            title=release.ref,
            version=opened.version,
            arguments=opened.arguments,
            roles=contents.roles,
            classes={contents.roles.get("label", ""): contents.classes},
            captions_by_line=contents.captions_by_line,
            passed_over=contents.skipped_members,
            tables=opened.tables,
            images_checked=opened.recipe == "images",
        )
        super().__init__(description, (shard.samples for shard in shards))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_locations": {}}

    @property
    def names(self) -> Sequence[str]:
        return self._contents.suffixes

    @property
    def lists_all_names(self) -> bool:
        return self._contents.lists_all_suffixes

    def image_name(self) -> None:
        if not self._contents.from_images_recipe:
            super().image_name()

    def source(self, index: int) -> str:
        number, row = self._position(index)
        return str(self._shards[number].sample_table(self._read_table)["source"][row].as_py())

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        table = self.split.table(columns)
        if self._contents.from_images_recipe:
            return table
        # The sample table of a `tars` release of format 1 lacks these.
        absent = {"text", *SIZE_COLUMNS}.intersection(columns or ()).difference(table.column_names)
        if absent:
            scanned = self._scanned_table(absent)
            for name in sorted(absent.intersection(scanned.column_names)):
                table = table.append_column(name, scanned[name])
        return table

    def stamps(self) -> Sequence[Stamp]:
        return [Stamp(each.identity, each.shard.size, 0, 0, 0) for each in self._shards]

    def _keys(self) -> pa.Table:
        return self.split.table(["key"])

    def _open(self, shard: int) -> TarReader:
        released = self._shards[shard]
        location = self._locations.get(shard) or self._find_tar(released)
        folder, name = location.folder, location.name
        if self._files and folder.local(name) is None:
            # Beyond the limit of open shards, a shard is opened again for each read.
            self._locations[shard] = location
            index = released.index(self._read_table)
            cached = self._files.open(folder, name, released.identity, index.member_count)
            return CachedTar(cached, index)
        file = DataFile(folder.where(name), location.expected.size, release=self._ref)
        try:
            return LocalTar(file, released.index(self._read_table), verify=not released.holds_tar)
        except StoreError:
            file.check()  # if the whole shard is gone, this raises the better error
            raise

    def _find_tar(self, shard: TarShard) -> TarLocation:
        """Locate a shard's tar. One in a local source must exist and have the recorded size."""
        location = shard.locate()
        if not location.in_store and (path := location.folder.local(location.name)):
            if not os.path.lexists(path):
                raise StoreError(
                    f"{self._ref} reads '{location.name}' from {shard.source}, where it is no "
                    "more. Put it back, or correct `source` in the catalog and run "
                    "`shardyard build`."
                )
            DataFile(str(path), location.expected.size, release=self._ref).check()
        return location

    def _read_table(self, file: CheckedFile) -> pa.Table:
        if self._files and file.folder.local(file.name) is None:
            return self._files.table(file.folder, file.name, file.expected)
        return map_table(file.folder.where(file.name))


def _identities(shards: Sequence[TarShard]) -> list[str]:
    """Return the cache identities of the shards' tars, indexes and sample tables."""
    names = (INDEX_FILE, SAMPLE_TABLE)
    tables = (each.shard.files[name].sha256 for each in shards for name in names)
    return [*(each.identity for each in shards), *tables]
