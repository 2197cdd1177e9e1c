"""Comparing two releases. Only the sample tables of shards that they do not share are read."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardyard_store.errors import StoreError
from shardyard_store.hashing import hash_bytes
from shardyard_store.releases.checked_files import CheckedFile
from shardyard_store.releases.manifest import Manifest
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import ReleasedShard, shards_of
from shardyard_store.releases.sample_table import join_shards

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
    was, now = _samples(old, split, shared), _samples(new, split, shared)
    old_keys, new_keys = (table["key"].combine_chunks() for table in (was, now))
    old_rows = pc.index_in(new_keys, value_set=old_keys)
    in_both = pc.is_valid(old_rows)
    differs = _rows_differ(was.take(old_rows.drop_null()), now.filter(in_both))
    added = _keys(new_keys.filter(pc.invert(in_both)), limit)
    removed = _keys(old_keys.filter(pc.invert(pc.is_in(old_keys, value_set=new_keys))), limit)
    changed = _keys(new_keys.filter(in_both).filter(pa.array(differs)), limit)
    unchanged = sum(shard.samples for shard in after) - added.count - changed.count
    kept = sum(shard.checksum in shared for shard in after)
    return SplitDiff(added, removed, changed, unchanged, len(after), kept)


def _samples(release: Release, split: str, shared: Collection[str]) -> pa.Table:
    """Read the sample table of the split's shards whose checksums are not `shared`."""

    def read(shard: ReleasedShard) -> pa.Table:
        table = shard.table(lambda file: _read_file(release, file), all_columns=True)
        # A plain string array holds only 2 GB, or 33 million hashes.
        wide = [
            f.with_type(pa.large_string()) if f.type == pa.string() else f for f in table.schema
        ]
        return table.cast(pa.schema(wide))

    shards = shards_of(release, split) if split in release.manifest.splits else []
    own = [each for each in shards if each.shard.samples and each.shard.checksum not in shared]
    empty = pa.table({"key": pa.array([], pa.large_string())})
    return join_shards([empty, *release.dataset.folder.map(read, own)])


def _read_file(release: Release, file: CheckedFile) -> pa.Table:
    for _ in range(file.folder.read_attempts):
        data = file.folder.read(file.name)
        if data and hash_bytes(data) == file.expected.sha256:
            return pa.ipc.open_file(data).read_all()
    raise StoreError(
        f"{file.folder.where(file.name)} is {'gone' if data is None else 'damaged'}. "
        f"`shardyard verify {release.ref}` shows how to repair it."
    )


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


def _keys(keys: pa.Array, limit: int | None) -> Keys:
    return Keys(len(keys), tuple(keys.take(pc.sort_indices(keys)[:limit]).to_pylist()))
