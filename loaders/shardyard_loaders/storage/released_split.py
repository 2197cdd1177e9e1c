"""One split of a release, whatever its samples' format: its tables, and a view's rows."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import pyarrow as pa

from shardyard_loaders.cache import CachedFiles, in_parallel
from shardyard_loaders.cache.eviction import cache_limit
from shardyard_loaders.storage.open_shards import Opened
from shardyard_store.errors import ShardyardError, StoreError
from shardyard_store.formats.records.arrow_file import RECORDS_FILE
from shardyard_store.formats.records.index import RECORD_INDEX
from shardyard_store.formats.records.input_hashes import image_hashes, recorded_inputs
from shardyard_store.formats.tar.index import INDEX_FILE
from shardyard_store.io.arrow import map_table, table_to_bytes
from shardyard_store.io.network_disk import can_map
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.index_pages import IndexPages
from shardyard_store.releases.lineage import ancestors
from shardyard_store.releases.release import Release, open_release
from shardyard_store.releases.released_shards import ReleasedShard
from shardyard_store.releases.sample_table import join_shards, sample_rows
from shardyard_store.releases.shard_list import ShardList, starts_of, totals_of
from shardyard_store.releases.shards import ROWS_FILE, SAMPLE_TABLE, Shard
from shardyard_store.releases.tar_shards import holds_tars, tar_identity
from shardyard_store.releases.views import ROW

T = TypeVar("T")

_MAX_WHOLE_INDEX_BYTES = 128 << 20
"""Larger indexes are read in pages, unless they are mapped from a disk or from the cache."""
_CACHE_SHARE_OF_INDEXES = 50
_MAX_MAPPINGS = 16_384
"""Tables are copied if the process would have more. Linux allows 65,530, open shards included."""
_MAX_REMEMBERED = 4096


class ReleasedSplit:
    """A split, by default the only one or else `train`. Opening it reads no shard's entry or file.

    A storage holds all samples of the base shards: for a view, those that it selects rows of. The
    tables here describe these samples too, and `ViewRows` says what a view makes of them. Shards
    keep their numbers from the manifest, so some may be empty.
    """

    def __init__(self, release: Release, split: str | None) -> None:
        manifest, view = release.manifest, release.manifest.view
        if split is None:
            split = next(iter(manifest.splits)) if len(manifest.splits) == 1 else "train"
        found = release.split(split)
        self.name = split
        self.ref = release.ref
        self.version = manifest.version
        self.is_view = view is not None
        self.view_column_names: Sequence[str] = manifest.view_columns
        self.recipe = manifest.base_recipe
        self.params = {} if view else manifest.params
        """The parameters of `recipe`. A view does not record those of its base."""
        self.tables = manifest.tables
        self.source = view.splits[split].base_source if view else found.source
        self.totals = totals_of(found.shards)
        self.starts = starts_of(found.shards)
        stored = self._stored = release.dataset
        path = stored.folder.local(stored.prefix)
        self.remote = path is None
        self._mapped = path is not None and can_map(path)
        self._shards = found.shards
        self._base_dataset = view.base_dataset if view else None
        self._remembered: dict[int, Shard] = {}
        if self.remote:
            _ = self.files  # so that the workers share it, and a bad setting is reported here

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_remembered": {}}

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that open this split again."""
        return {"data": self.ref, "split": self.name}

    @cached_property
    def files(self) -> CachedFiles:
        shards = self._shards
        name = shards.head.lines.sha256 if isinstance(shards, ShardList) else ""
        return CachedFiles(_Identities(shards), self.ref, name)

    def shard(self, number: int) -> ReleasedShard:
        shards = self._shards
        if not isinstance(shards, ShardList):
            return self._released(shards[number])
        if (shard := self._remembered.get(number)) is None:
            if self.remote:
                place = self._stored.folder, shards.lines_file, shards.head.lines.sha256
                shard = shards.read_through(self.files.open(*place, len(shards)).read, number)
            else:
                shard = shards[number]
            remember(self._remembered, number, shard)
        return self._released(shard)

    def all_shards(self) -> Iterator[ReleasedShard]:
        return map(self._released, self._shards)

    def for_each(self, function: Callable[[int], T]) -> list[T]:
        """Call a function with the number of each shard that is not empty."""
        numbers = [n for n, (start, end) in enumerate(pairwise(self.starts.own)) if start < end]
        return self._map(function, numbers)

    def wants_pages(self, index_bytes: int) -> bool:
        """Whether indexes of this total size are better read in pages than whole."""
        if self._mapped or index_bytes <= _MAX_WHOLE_INDEX_BYTES:
            return False
        return not self.remote or index_bytes > cache_limit() // _CACHE_SHARE_OF_INDEXES

    def read_index(self, shard: ReleasedShard, name: str, page: int | None) -> Opened[pa.Table]:
        """Read one page of a shard's index if there is that page, and else all of it."""
        file = shard.file(name)
        if page is not None and (pages := IndexPages.of(shard.shard)):
            where = shard.stored.shard_file(shard.shard, pages.file)
            offset, size = page * pages.page_size, pages.page_size
            with suppress(StoreError):
                if self.remote:
                    cached = self.files.open(file.folder, where, _identity(pages), pages.count)
                    data = cached.read(page, offset, size, None)
                else:
                    data = file.folder.read_range(where, offset, size)
                if (table := pages.decode(page, data)) is not None:
                    return Opened(table, size, is_page=True)
        table = self.read_table(file)
        mapped = self.files.cache.whole(file.expected) is not None if self.remote else self._mapped
        return Opened(table, 0 if mapped else file.expected.size)

    def read_table(self, file: CheckedFile) -> pa.Table:
        if self.remote:
            return self.files.table(file.folder, file.name, file.expected)
        return map_table(file.folder.where(file.name), removable=True)

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        """Return `key` and those of `columns` that the sample table has; with None, all."""
        table = self._joined(lambda stored: with_key(sample_rows(stored), columns))
        if columns is not None and "split" not in columns:
            return table
        table = table.drop_columns([name for name in table.column_names if name == "split"])
        return table.add_column(1, "split", pa.repeat(self.name, len(table)))

    def image_hashes(self) -> pa.ChunkedArray:
        return self._hashes(lambda stored: {"image": image_hashes(stored)})["image"]

    def input_hashes(self) -> dict[str, pa.ChunkedArray]:
        """Return the hashes of the inputs from which the records were computed, by input."""
        return self._hashes(lambda stored: recorded_inputs(stored, self.tables))

    def view_columns(self) -> pa.Table:
        """Return the columns that a view adds or replaces, with a row for each of its samples."""
        return self._joined(lambda selection: selection, ROWS_FILE).drop_columns(ROW)

    def first_ancestor(self) -> str | None:
        """Follow `from` to a dataset that has a source. Return its name, or None if it is gone."""
        with suppress(ShardyardError):
            *_, first = ancestors(open_release(self.ref, self._stored.folder.address))
            if view := first.manifest.view:  # a copy of a view lacks its parent's manifest
                return next(iter(view.splits.values())).origin.dataset
            return None if first.manifest.parent else first.dataset.name
        return None

    def _released(self, shard: Shard) -> ReleasedShard:
        return ReleasedShard(self._stored, shard, self.source, self._base_dataset)

    def _hashes(
        self, find: Callable[[pa.Table], Mapping[str, pa.ChunkedArray | None]]
    ) -> dict[str, pa.ChunkedArray]:
        """Concatenate the shards' hashes, with nulls for a shard that has none."""

        def hashes(stored: pa.Table) -> pa.Table:
            nulls = pa.nulls(len(stored))
            found = {name: nulls if each is None else each for name, each in find(stored).items()}
            return pa.table(found | {ROW: nulls})  # this one keeps the number of rows

        table = self._joined(hashes).drop_columns(ROW)
        return {name: table[name].cast(pa.string()) for name in table.column_names}

    def _joined(self, part: Callable[[pa.Table], pa.Table], name: str = SAMPLE_TABLE) -> pa.Table:
        """Concatenate a part of one table of each shard that is not empty."""
        may_map = _mappings() + len(self._shards) <= _MAX_MAPPINGS

        def read(shard: ReleasedShard) -> pa.Table:
            table = part(self.read_table((shard if name == ROWS_FILE else shard.base).file(name)))
            if may_map:
                return table
            return pa.ipc.open_file(table_to_bytes(table)).read_all()  # a copy needs no mapping

        return join_shards(self._map(read, (s for s in self.all_shards() if s.shard.samples)))

    def _map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return in_parallel(function, items) if self.remote else list(map(function, items))


@dataclass(frozen=True)
class _Identities:
    """The cache's identity of every file that a split's readers may fetch."""

    shards: Sequence[Shard]

    def __iter__(self) -> Iterator[str]:
        if isinstance(self.shards, ShardList):
            yield self.shards.head.lines.sha256
        for own in (each for each in self.shards if each.samples):
            for shard in filter(None, (own, own.base)):
                tables = shard.files.keys() & {SAMPLE_TABLE, INDEX_FILE, RECORD_INDEX, ROWS_FILE}
                yield from (shard.files[name].sha256 for name in tables)
                if pages := IndexPages.of(shard):
                    yield _identity(pages)
                if RECORD_INDEX in tables:
                    yield records_identity(shard)
                elif holds_tars([shard]):
                    yield tar_identity(shard)


def records_identity(shard: Shard) -> str:
    """The cache's identity of a shard's ranges, which depend on both its records and its index."""
    return shard.files[RECORDS_FILE].sha256 + shard.files[RECORD_INDEX].sha256


def _mappings() -> int:
    """The number of this process's memory mappings, where Linux lists them."""
    with suppress(OSError), open("/proc/self/maps", "rb") as listed:
        return listed.read().count(b"\n")
    return 0


def _identity(pages: IndexPages) -> str:
    return pages.sha256 + pages.file


def remember(known: dict[int, T], number: int, value: T) -> None:
    """Cache a value that cost a request, by shard number. A full cache is emptied."""
    if len(known) >= _MAX_REMEMBERED:
        known.clear()
    known[number] = value


def with_key(table: pa.Table, columns: Sequence[str] | None) -> pa.Table:
    """Keep `key`, and those of `columns` that the table has; with None, all."""
    if columns is None:
        return table
    return table.select([name for name in table.column_names if name == "key" or name in columns])
