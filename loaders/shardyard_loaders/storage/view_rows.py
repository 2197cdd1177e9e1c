"""The rows that a view selects and the columns that it adds, read a shard at a time."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardyard_loaders.sampling.order import Indices
from shardyard_loaders.storage.open_shards import Opened, Sharded
from shardyard_loaders.storage.released_split import ReleasedSplit
from shardyard_store.errors import StoreError
from shardyard_store.releases.index_pages import PAGE_ROWS
from shardyard_store.releases.sample_table import common_schema, conform
from shardyard_store.releases.shard_list import MAX_INLINE_SHARDS
from shardyard_store.releases.shards import ROWS_FILE
from shardyard_store.releases.views import ROW

_MAX_HELD_ROWS = 1 << 22
"""A view on a disk that is no larger holds its rows in one array, which is faster to index."""


class _Selection(NamedTuple):
    base_start: int
    rows: memoryview
    columns: dict[str, pa.ChunkedArray]


class ViewRows(Sharded[_Selection]):
    def __init__(self, split: ReleasedSplit) -> None:
        super().__init__(split.starts.own)
        self._split = split
        self.remote = split.remote
        self.paged = split.wants_pages(split.totals.size)
        self._all: npt.NDArray[np.integer[Any]] | None = None
        is_small = len(self) <= _MAX_HELD_ROWS and split.totals.shards <= MAX_INLINE_SHARDS
        if is_small and not self.remote:
            self._all = self.all_base_indices()

    def base_indices(self, indices: Indices) -> Indices:
        """Return the index of each of these samples among those of the base shards."""
        if self._all is not None:
            return self._all[indices].astype(np.int64)
        located = self._locate_all(indices.tolist())
        return np.array([each.base_start + each.rows[row] for each, row in located], np.int64)

    def all_base_indices(self) -> npt.NDArray[np.integer[Any]]:
        if self._all is not None:
            return self._all
        dtype = np.uint32 if self._split.starts.base[-1] < 1 << 32 else np.int64
        rows: npt.NDArray[Any] = np.empty(len(self), dtype)

        def fill(number: int) -> None:
            own = rows[self._starts[number] : self._starts[number + 1]]
            selection = self._open(number, None).reader
            own[:] = selection.rows
            own += selection.base_start

        self._split.for_each(fill)
        return rows

    def values(self, column: str, indices: Sequence[int]) -> list[Any]:
        return [each.columns[column][row].as_py() for each, row in self._locate_all(indices)]

    def has_nulls(self, column: str) -> bool:
        """Whether a column has a null anywhere in the split."""
        return column in self._types[1]

    @cached_property
    def _types(self) -> tuple[pa.Schema, set[str]]:
        """The types that hold every shard's values, and the columns that have nulls."""
        split = self._split
        tables = [split.read_table(split.shard(n).file(ROWS_FILE)) for n in split.totals.schemas]
        nulls = {name for each in tables for name in each.column_names if each[name].null_count}
        return common_schema(table.schema for table in tables), nulls

    def _open(self, shard: int, page: int | None) -> Opened[_Selection]:
        split, released = self._split, self._split.shard(shard)
        table, held, is_page = split.read_index(released, ROWS_FILE, page)
        count, (start, end) = released.shard.samples, split.starts.base[shard : shard + 2]
        if is_page and page is not None:
            count = min(PAGE_ROWS, count - page * PAGE_ROWS)
        rows = table[ROW].to_numpy()
        if len(rows) != count or rows.max() >= end - start:
            file = released.file(ROWS_FILE)
            raise StoreError(
                f"{file.folder.where(file.name)} is damaged. Delete it, and run `shardyard build`."
            )
        if len(split.totals.schemas) > 1:
            table = conform(table, self._types[0])
        columns = {name: table[name] for name in split.view_column_names}
        return Opened(_Selection(start, rows.data, columns), held, is_page)
