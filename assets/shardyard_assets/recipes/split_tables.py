"""The sample tables that a recipe's `check` and `finish` get, which are read a shard at a time.

Indexing `tables` by a split loads its whole table. The built-in recipes call `by_shard` instead.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from shardyard_store.errors import StoreError
from shardyard_store.hashing import hash_json
from shardyard_store.io.arrow import map_table
from shardyard_store.io.folder import Folder
from shardyard_store.io.local import work_folder
from shardyard_store.releases.checked_files import CheckedFile, WrongBytesError
from shardyard_store.releases.released_shards import ReleasedShard
from shardyard_store.releases.sample_table import common_schema, conform, join_shards

_MAX_MAPPED = 1000
"""Above this many shards, a whole table is copied into one file. Linux allows 65,530 mappings."""


class SplitTable:
    """One split's table. Iterating yields each shard's, and they may differ in their columns."""

    def __init__(self, sizes: Sequence[int], read: Callable[[int], pa.Table]) -> None:
        self._sizes, self._read = sizes, read
        self._schema: pa.Schema | None = None
        self.samples = sum(sizes)

    def __iter__(self) -> Iterator[pa.Table]:
        schema, latest = pa.schema([]), None
        for table in map(self._read, range(len(self._sizes))):
            if self._schema is None and (latest is None or table.schema != latest):
                schema = common_schema([schema, latest := table.schema])
            yield table
        if self._schema is None:
            self._schema = schema

    @property
    def schema(self) -> pa.Schema:
        """The schema of the whole table. It costs a pass over the shards, unless one was made."""
        if self._schema is None:
            for _ in self:
                pass
        return self._schema

    def values(self, column: str, rows: ArrayLike) -> list[Any]:
        """A column's values in some ascending rows. Only the shards that hold them are read."""
        ends, wanted = np.cumsum(self._sizes), np.asarray(rows)
        shards = ends.searchsorted(wanted, side="right")
        found: list[Any] = []
        for number, start, count in zip(
            *np.unique(shards, return_index=True, return_counts=True), strict=True
        ):
            own = wanted[start : start + count] - (ends[number] - self._sizes[number])
            found += self._read(number)[column].take(own).to_pylist()
        return found


class SplitTables(Mapping[str, pa.Table]):
    """The stored tables of a release's splits, for the duration of a `with` block.

    Each file is compared with its checksum when it is first read, since results are reused for as
    long as the checksums stay. A remote one is downloaded once.
    """

    def __init__(self, folder: Folder, shards: Mapping[str, Sequence[ReleasedShard]]) -> None:
        self._folder, self._shards = folder, shards
        self._splits = {
            split: SplitTable([each.shard.samples for each in own], partial(self._table, own))
            for split, own in shards.items()
        }
        self._whole: dict[str, pa.Table] = {}
        self._verified: set[str] = set()
        self._stack = ExitStack()
        self._writing = partial(work_folder(folder).translate_errors, "write to")
        self.uses = 0
        """How often tables were asked for, which tells whether a function depends on them."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[str]:
        return iter(self._splits)

    def __len__(self) -> int:
        return len(self._splits)

    def __contains__(self, split: object) -> bool:
        return split in self._splits

    def __getitem__(self, split: str) -> pa.Table:
        if split not in self._whole:
            self._whole[split] = self._join(self._splits[split])
        self.uses += 1
        return self._whole[split]

    def by_shard(self) -> dict[str, SplitTable]:
        self.uses += 1
        return self._splits

    def _join(self, table: SplitTable) -> pa.Table:
        if sum(map(len, self._shards.values())) <= _MAX_MAPPED:
            return join_shards(table)
        path = self._scratch / f"split-{len(self._whole)}"
        schema = table.schema
        with self._writing(), pa.ipc.new_stream(str(path), schema) as writer:
            for each in table:
                writer.write_table(conform(each, schema))
        with pa.memory_map(str(path)) as file:
            return pa.ipc.open_stream(file).read_all()

    @cached_property
    def _scratch(self) -> Path:
        return self._stack.enter_context(self._folder.scratch())

    @cached_property
    def _downloads(self) -> Path | None:
        """The folder of a remote store's tables, which are all downloaded at once, on threads."""
        if self._folder.local(""):
            return None
        read = partial(self._read, downloads=self._scratch)
        with self._writing():
            for shards in self._shards.values():  # in turn, since a view's splits share files
                self._folder.map(lambda shard: len(shard.stored_table(read)), shards)
        return self._scratch

    def _table(self, shards: Sequence[ReleasedShard], number: int) -> pa.Table:
        return shards[number].stored_table(partial(self._read, downloads=self._downloads))

    def _read(self, file: CheckedFile, downloads: Path | None) -> pa.Table:
        copy = downloads / hash_json(file.name) if downloads else None
        if file.name not in self._verified:
            try:
                file.copy_to(copy) if copy else file.check()
            except WrongBytesError as error:
                advice = "Delete it, and run `shardyard build`."
                raise StoreError(f"{error.problem}. {advice}") from None
            self._verified.add(file.name)
        return map_table(copy or file.folder.where(file.name))


def by_shard(tables: Mapping[str, pa.Table]) -> dict[str, SplitTable]:
    """Read each split a shard at a time. A user's recipe passes whole tables on to its base's."""
    if isinstance(tables, SplitTables):
        return tables.by_shard()
    return {split: _of_chunks(table) for split, table in tables.items()}


def all_shards(splits: Iterable[SplitTable]) -> Iterator[pa.Table]:
    """Yield the table of each shard that has samples."""
    return (table for split in splits for table in split if len(table))


def _of_chunks(table: pa.Table) -> SplitTable:
    chunks = [pa.Table.from_batches([batch]) for batch in table.to_batches()] or [table]
    return SplitTable(list(map(len, chunks)), chunks.__getitem__)
