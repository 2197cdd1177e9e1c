"""One split of a release, whatever its samples' format: its tables, and a view's rows."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from shardyard_loaders.cache import CachedFiles, in_parallel
from shardyard_store.errors import ShardyardError, StoreError
from shardyard_store.formats.records.input_hashes import image_hashes, recorded_inputs
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.lineage import ancestors
from shardyard_store.releases.release import Release, open_release
from shardyard_store.releases.released_shards import ReleasedShard, shards_of
from shardyard_store.releases.sample_table import join_shards, sample_rows
from shardyard_store.releases.shards import SAMPLE_TABLE
from shardyard_store.releases.views import ROW, ROWS_FILE, base_release

T = TypeVar("T")


class ReleasedSplit:
    """A split, by default the only one or else `train`.

    A storage holds all samples of the base shards: for a view, those that it selects rows of. The
    tables here describe these samples too, and `view_rows` and `view_columns` say what a view
    makes of them.
    """

    def __init__(self, release: Release, split: str | None) -> None:
        manifest = release.manifest
        if split is None:
            split = next(iter(manifest.splits)) if len(manifest.splits) == 1 else "train"
        self.name = split
        self.ref = release.ref
        self.version = manifest.version
        self.is_view = manifest.view is not None
        self.view_column_names: Sequence[str] = manifest.view.columns if manifest.view else ()
        self._shards = [each for each in shards_of(release, split) if each.shard.samples]
        self.base_shards = [each.base for each in self._shards]
        base = base_release(release)
        self.recipe = base.manifest.recipe
        self.tables = base.manifest.tables
        self.remote = release.dataset.folder.local("") is None
        self._store = release.dataset.folder.address
        self._files = CachedFiles(self._table_hashes(), self.ref) if self.remote else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "view_columns"}

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that open this split again."""
        return {"data": self.ref, "split": self.name}

    def read_table(self, file: CheckedFile) -> pa.Table:
        if self._files:
            return self._files.table(file.folder, file.name, file.expected)
        return map_table(file.folder.where(file.name))

    def table(self, columns: Sequence[str] | None) -> pa.Table:
        """Return `key` and those of `columns` that the sample table has; with None, all."""

        def read(shard: ReleasedShard) -> pa.Table:
            return with_key(sample_rows(self._stored(shard)), columns)

        table = join_shards(self._each(read, self.base_shards))
        if columns is not None and "split" not in columns:
            return table
        table = table.drop_columns([name for name in table.column_names if name == "split"])
        return table.add_column(1, "split", pa.repeat(self.name, len(table)))

    def image_hashes(self) -> pa.ChunkedArray:
        return _joined([image_hashes(each) for each in self._stored_tables()], self.base_shards)

    def input_hashes(self) -> dict[str, pa.ChunkedArray]:
        """Return the hashes of the inputs from which the records were computed, by input."""
        found = [recorded_inputs(each, self.tables) for each in self._stored_tables()]
        names = dict.fromkeys(name for each in found for name in each)
        return {n: _joined([each.get(n) for each in found], self.base_shards) for n in names}

    def first_ancestor(self) -> str | None:
        """Follow `from` to a dataset that has a source. Return its name, or None if it is gone."""
        with suppress(ShardyardError):
            *_, first = ancestors(open_release(self.ref, self._store))
            if view := first.manifest.view:  # a copy of a view lacks its parent's manifest
                return next(iter(view.splits.values())).origin.dataset
            return None if first.manifest.parent else first.dataset.name
        return None

    def view_rows(self) -> npt.NDArray[np.integer[Any]]:
        """Return the index of each sample of a view among those of the base shards."""
        counts = [each.shard.samples for each in self.base_shards]
        starts = [0, *accumulate(counts)]
        dtype = np.uint32 if starts[-1] < 1 << 32 else np.int64
        parts = []
        for number, selection in enumerate(self._each(self._selection, self._shards)):
            rows, shard = selection[ROW].to_numpy(), self._shards[number]
            if len(rows) != shard.shard.samples or rows.max() >= counts[number]:
                file = shard.file(ROWS_FILE)
                raise StoreError(
                    f"{file.folder.where(file.name)} is damaged. Delete it, and run "
                    "`shardyard build`."
                )
            parts.append(rows.astype(dtype) + starts[number])
        return np.concatenate(parts)

    @cached_property
    def view_columns(self) -> pa.Table:
        """The columns that a view adds or replaces, with a row for each of its samples."""
        return join_shards(self._each(self._selection, self._shards)).drop_columns(ROW)

    def _selection(self, shard: ReleasedShard) -> pa.Table:
        return self.read_table(shard.file(ROWS_FILE))

    def _stored(self, shard: ReleasedShard) -> pa.Table:
        return self.read_table(shard.file(SAMPLE_TABLE))

    def _stored_tables(self) -> list[pa.Table]:
        return self._each(self._stored, self.base_shards)

    def _each(self, read: Callable[[ReleasedShard], T], shards: Sequence[ReleasedShard]) -> list[T]:
        return in_parallel(read, shards) if self.remote else list(map(read, shards))

    def _table_hashes(self) -> list[str]:
        files = [each.shard.files[SAMPLE_TABLE] for each in self.base_shards]
        files += [each.shard.files[ROWS_FILE] for each in self._shards if self.is_view]
        return [each.sha256 for each in files]


def with_key(table: pa.Table, columns: Sequence[str] | None) -> pa.Table:
    """Keep `key`, and those of `columns` that the table has; with None, all."""
    if columns is None:
        return table
    return table.select([name for name in table.column_names if name == "key" or name in columns])


def _joined(
    hashes: Sequence[pa.ChunkedArray | None], shards: Sequence[ReleasedShard]
) -> pa.ChunkedArray:
    """Concatenate the shards' hashes, with nulls for a shard that has none."""
    chunks: list[pa.Array] = []
    for column, each in zip(hashes, shards, strict=True):
        chunks += [pa.nulls(each.shard.samples)] if column is None else column.chunks
    return pa.chunked_array([chunk.cast(pa.string()) for chunk in chunks], pa.string())
