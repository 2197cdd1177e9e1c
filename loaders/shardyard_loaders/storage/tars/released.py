"""The tars of one split of an `images` or a `tars` release, on disk or behind a URL."""

import os
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from shardyard_loaders.storage.base import StorageInfo
from shardyard_loaders.storage.data_file import DataFile
from shardyard_loaders.storage.index_cache import Stamp
from shardyard_loaders.storage.open_shards import Opened
from shardyard_loaders.storage.released_split import ReleasedSplit, remember
from shardyard_loaders.storage.scanning import SIZE_COLUMNS
from shardyard_loaders.storage.tars.base import CachedTar, LocalTar, TarStorage
from shardyard_store.errors import StoreError
from shardyard_store.formats.tar.index import INDEX_FILE, TAR_FILE, TarIndex
from shardyard_store.formats.tar.reader import TarReader
from shardyard_store.releases.release import Release, wrong_class_error
from shardyard_store.releases.released_shards import ReleasedShard
from shardyard_store.releases.shards import SAMPLE_TABLE
from shardyard_store.releases.tar_location import TarLocation
from shardyard_store.releases.tar_shards import TarContents, tar_identity

_TARS_CHECKED_AT_OPENING = 64


class ReleasedTars(TarStorage):
    split: ReleasedSplit

    def __init__(self, release: Release, split: str | None) -> None:
        self.split = opened = ReleasedSplit(release, split)
        found = opened.totals.contents
        if not found.tars:
            raise wrong_class_error(release.ref, opened.recipe, "tars")
        self._ref = release.ref
        self._locations: dict[int, TarLocation] = {}
        # In a remote store, locating a tar costs a request, so it waits until the tar is read.
        self.remote = opened.remote or (TAR_FILE not in found.sizes and self._check_source())
        self.paged = opened.wants_pages(found.sizes.get(INDEX_FILE, 0))
        contents = self._contents = TarContents.of(opened.tables, found)
        # A manifest leaves out a parameter at its default, and a view's lacks those of its base.
        decoded_tars = (opened.recipe, opened.is_view) == ("tars", False) and bool(
            opened.params.get("decode", True)
        )
        description = StorageInfo(
            title=release.ref,
            version=opened.version,
            arguments=opened.arguments,
            roles=contents.roles,
            classes={contents.roles.get("label", ""): contents.classes},
            captions_by_line=contents.captions_by_line,
            passed_over=contents.skipped_members,
            tables=opened.tables,
            images_checked=opened.recipe == "images" or decoded_tars,
        )
        super().__init__(description, opened.starts.base)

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
        table = self.split.read_table(self.split.shard(number).base.file(SAMPLE_TABLE))
        return str(table["source"][row].as_py())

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
        shards = (each.base.shard for each in self.split.all_shards())
        return [Stamp(tar_identity(each), each.size, 0, 0, 0) for each in shards]

    def _keys(self) -> pa.Table:
        return self.split.table(["key"])

    def _open(self, shard: int, page: int | None) -> Opened[TarReader]:
        split, base = self.split, self.split.shard(shard).base
        location = self._locations.get(shard) or self._find_tar(base)
        folder, name = location.folder, location.name
        file = None
        if folder.local(name) is None:
            remember(self._locations, shard, location)
        else:
            file = DataFile(folder.where(name), location.expected.size, release=self._ref)
        try:
            table, held, is_page = split.read_index(base, INDEX_FILE, page)
            index = TarIndex(table) if is_page else base.tar_index(lambda _: table)
        except StoreError:
            if file:
                file.check()  # if the whole shard is gone, this raises the better error
            raise
        if file:
            # A tar that the shard only indexes may change without notice.
            verify = TAR_FILE not in base.shard.files
            return Opened(LocalTar(file, index, verify=verify), held, is_page)
        cached = split.files.open(folder, name, tar_identity(base.shard), index.member_count)
        return Opened(CachedTar(cached, index), held, is_page)

    def _check_source(self) -> bool:
        """Look for some of the tars that the release only indexes. Return whether one is remote."""
        split, remote = self.split, False
        count = split.totals.shards
        for number in range(0, count, -(-count // _TARS_CHECKED_AT_OPENING) or 1):
            if (shard := split.shard(number)).shard.samples:
                location = self._find_tar(shard)
                remote |= location.folder.local(location.name) is None
        return remote

    def _find_tar(self, shard: ReleasedShard) -> TarLocation:
        """Locate a shard's tar. One in a local source must exist and have the recorded size."""
        location = shard.locate_tar()
        if not location.in_store and (path := location.folder.local(location.name)):
            if not os.path.lexists(path):
                raise StoreError(
                    f"{self._ref} reads '{location.name}' from {shard.source}, where it is no "
                    "more. Put it back, or correct `source` in the catalog and run "
                    "`shardyard build`."
                )
            DataFile(str(path), location.expected.size, release=self._ref).check()
        return location
