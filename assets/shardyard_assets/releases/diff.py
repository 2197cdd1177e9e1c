"""Comparing two releases. Only the sample tables of shards that they do not share are read."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardyard_assets.spilling.partitions import Partitions, temporary_folder
from shardyard_store.errors import StoreError
from shardyard_store.hashing import hash_bytes
from shardyard_store.io.arrow import map_table
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.manifest import Manifest
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import ReleasedShard, shards_of
from shardyard_store.releases.sample_table import common_schema, conform

_BATCH_ROWS = 65536
_NOT_COMPARED = {"key", "source", "fields"}
"""A sample that moved to another file has not changed, and `fields` describes its whole shard."""


@dataclass(frozen=True)
class Keys:
    """A number of samples, with their keys."""

    count: int
    keys: tuple[str, ...]
    """The sorted keys; only the first few if a limit was given."""


@dataclass(frozen=True)
class SplitDiff:
    added: Keys
    removed: Keys
    changed: Keys
    """Samples in both releases whose content, or another column of the sample table, differs."""
    unchanged: int
    shards: int
    """The number of shards in the newer release."""
    shared_shards: int
    """The number of shards that are identical in both releases."""


@dataclass(frozen=True)
class ReleaseDiff:
    old: str
    new: str
    settings: dict[str, tuple[Any, Any]]
    """The old and new `recipe`, `revision`, `params.NAME` and parents. None means the default."""
    tables: tuple[str, ...]
    """The release-wide tables that differ."""
    splits: dict[str, SplitDiff]
    same: bool
    """Whether both releases have the same version."""


def diff_releases(old: Release, new: Release, *, limit: int | None = None) -> ReleaseDiff:
    """Compare two releases. `limit` caps each list of keys, but not the counts."""
    before, after = old.manifest, new.manifest
    splits = dict.fromkeys([*after.splits, *before.splits])
    return ReleaseDiff(
        old=old.ref,
        new=new.ref,
        settings=changed_values(_settings(before), _settings(after)),
        tables=tuple(changed_values(before.tables, after.tables)),
        splits={name: _diff_split(old, new, name, limit) for name in splits},
        same=before.version == after.version,
    )


def changed_values(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return the old and the new value for each name whose value differs."""
    pairs = {name: (old.get(name), new.get(name)) for name in sorted({*old, *new})}
    return {name: pair for name, pair in pairs.items() if not _equal(*pair)}


def _settings(manifest: Manifest) -> dict[str, Any]:
    params = {f"params.{name}": value for name, value in manifest.params.items()}
    own = manifest.model_dump(include={"recipe", "recipe_revision", "revision"})
    return own | params | manifest.parents


def _diff_split(old: Release, new: Release, split: str, limit: int | None) -> SplitDiff:
    before, after = (
        each.manifest.splits[split].shards if split in each.manifest.splits else []
        for each in (old, new)
    )
    shared = {shard.checksum for shard in before} & {shard.checksum for shard in after}
    added, removed, changed = (_KeyCollector(limit) for _ in range(3))
    with temporary_folder() as downloads:
        sides = [_Samples(each, split, shared, downloads) for each in (old, new)]
        for was, now in _in_partitions(*sides):
            old_keys, new_keys = (table["key"].combine_chunks() for table in (was, now))
            old_rows = pc.index_in(new_keys, value_set=old_keys)
            in_both = pc.is_valid(old_rows)
            differs = _rows_differ(was.take(old_rows.drop_null()), now.filter(in_both))
            added.add(new_keys.filter(pc.invert(in_both)))
            removed.add(old_keys.filter(pc.invert(pc.is_in(old_keys, value_set=new_keys))))
            changed.add(new_keys.filter(in_both).filter(pa.array(differs)))
    unchanged = sum(shard.samples for shard in after) - added.count - changed.count
    kept = sum(shard.checksum in shared for shard in after)
    return SplitDiff(added.keys(), removed.keys(), changed.keys(), unchanged, len(after), kept)


class _Samples:
    """The sample table of a split's shards whose checksums are not `shared`."""

    def __init__(
        self, release: Release, split: str, shared: Collection[str], downloads: Path
    ) -> None:
        self._release, self._downloads = release, downloads
        shards = shards_of(release, split) if split in release.manifest.splits else []
        self._shards = [s for s in shards if s.shard.samples and s.shard.checksum not in shared]
        schemas = {pa.schema({"key": pa.string()}): None}

        def measure(shard: ReleasedShard) -> int:
            table = shard.table(self._verify, all_columns=True)
            schemas[table.schema] = None
            return int(table.nbytes)

        self.size = sum(release.dataset.folder.map(measure, self._shards))
        self.schema = common_schema(schemas)

    def __iter__(self) -> Iterator[pa.Table]:
        return (shard.table(self._map, all_columns=True) for shard in self._shards)

    def _verify(self, file: CheckedFile) -> pa.Table:
        """Read a file against its checksum, and keep a remote one for `_map`."""
        for _ in range(file.folder.read_attempts):
            data = file.folder.read(file.name)
            if data and hash_bytes(data) == file.expected.sha256:
                if not file.folder.local(file.name):
                    (self._downloads / file.expected.sha256).write_bytes(data)
                return pa.ipc.open_file(data).read_all()
        raise StoreError(
            f"{file.folder.where(file.name)} is {'gone' if data is None else 'damaged'}. "
            f"`shardyard verify {self._release.ref}` shows how to repair it."
        )

    def _map(self, file: CheckedFile) -> pa.Table:
        return map_table(file.folder.local(file.name) or self._downloads / file.expected.sha256)


def _in_partitions(old: _Samples, new: _Samples) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Yield the compared columns in pairs of tables, so that a key is in only one pair."""
    names = {*old.schema.names} & {*new.schema.names} - _NOT_COMPARED | {"key"}
    with ExitStack() as stack:
        sides = []
        for samples in (old, new):
            schema = pa.schema(column for column in samples.schema if column.name in names)
            sides.append(Partitions(schema, "key", max(old.size, new.size), temporary_folder))
            stack.enter_context(sides[-1])
            for table in samples:
                sides[-1].add(conform(table, schema))
        yield from zip(*sides, strict=True)


def _rows_differ(was: pa.Table, now: pa.Table) -> NDArray[np.bool_]:
    differs = np.zeros(now.num_rows, bool)
    for name in {*was.column_names} & {*now.column_names} - _NOT_COMPARED:
        for start in range(0, now.num_rows, _BATCH_ROWS):
            old, new = (table[name].slice(start, _BATCH_ROWS) for table in (was, now))
            if not old.equals(new):
                pairs = zip(old.to_pylist(), new.to_pylist(), strict=True)
                differs[start : start + len(new)] |= [not _equal(*pair) for pair in pairs]
    return differs


def _equal(first: object, second: object) -> bool:
    return first == second or repr(first) == repr(second)  # NaN does not equal itself


class _KeyCollector:
    """Counts keys, and keeps the smallest `limit` of them."""

    def __init__(self, limit: int | None) -> None:
        self.count = 0
        self._limit = limit
        self._keys: list[str] = []

    def add(self, keys: pa.Array) -> None:
        self.count += len(keys)
        self._keys += keys.take(pc.sort_indices(keys)[: self._limit]).to_pylist()

    def keys(self) -> Keys:
        return Keys(self.count, tuple(sorted(self._keys)[: self._limit]))
