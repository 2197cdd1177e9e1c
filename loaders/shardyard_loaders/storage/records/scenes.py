"""Where scenes lie: in a release, or in legacy shards that are packed into the node's cache."""

import io
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_loaders.storage.opening import Location
from shardyard_loaders.storage.records.base import RecordStorage, is_ref, released_records
from shardyard_loaders.storage.records.in_place import (
    merge_summaries,
    paths_at,
    records_in_place,
    storage_from,
    summarise_file,
)
from shardyard_store.errors import SourceError, StoreError, UsageError
from shardyard_store.formats.hoho.legacy import (
    no_shards_error,
    read_legacy_shard,
    select_shards,
    stated_count,
)
from shardyard_store.formats.hoho.names import (
    CACHE_VERSION,
    CHIMNEYS_REMOVED,
    parse_version,
    split_spellings,
)
from shardyard_store.formats.hoho.scenes import STORED_FIELDS, scene_key, stored_scene
from shardyard_store.formats.records.arrow_file import RecordFile, RecordWriter
from shardyard_store.hashing import hash_file
from shardyard_store.releases.release import Release, open_release


def open_scenes(
    data: Location, split: str | None, store: Location | None, cache_version: str | int | None
) -> RecordStorage:
    version = None if cache_version is None else parse_version(cache_version)
    if is_ref(data):
        storage = _released(open_release(str(data), store), split, version)
    else:
        storage = _in_place(os.path.abspath(os.path.expanduser(data)), split, version)
    if not STORED_FIELDS.issubset(storage.fields):
        raise UsageError(f"{storage.title} holds no scenes. Read it with Records.")
    for name in ("scene_xyz", "verts_gt"):
        if not storage.fields[name].stacks:
            raise SourceError(
                f"The length of '{name}' varies in {storage.title}, so its shards come from builds "
                "with different settings. Keep those of one build."
            )
    return storage


def _released(release: Release, split: str | None, version: str | None) -> RecordStorage:
    built = release.manifest.params.get("cache_version", CACHE_VERSION)
    if version and (version == CHIMNEYS_REMOVED) != (built == CHIMNEYS_REMOVED):
        raise UsageError(
            f"{release.ref} was built as {built}, not {version}. "
            f"Pass cache_version='{built}', or build it with the other."
        )
    splits = release.manifest.splits
    if split and split not in splits:
        split = next((name for name in split_spellings(split) if name in splits), split)
    return released_records(release, split)


def _in_place(place: str, split: str | None, version: str | None) -> RecordStorage:
    given, split, version = place, split or "train", version or CACHE_VERSION
    place = given.replace("{split}", split)
    paths = paths_at(place)
    if not any(path.suffix == ".pkl" for path in paths):
        own_split = paths_at(os.path.join(place, split))
        if any(path.suffix == ".arrow" for path in paths + own_split):
            return records_in_place(given, split)
    shards = select_shards(paths, split, version, whole=os.path.isdir(place))
    if not shards:
        raise no_shards_error(place, paths, split, version)
    stamps = [Stamp.of(str(path)) for path in shards.values()]
    summary = IndexCache().summary(place, stamps, _summarise, partial(merge_summaries, stamps))
    arguments = {"data": place, "split": split, "cache_version": version}
    return storage_from(summary, place, arguments, [_Legacy(stamp) for stamp in stamps])


class _Legacy(NamedTuple):
    stamp: Stamp

    def open(self) -> RecordFile:
        cache = IndexCache()
        path = cache.path([self.stamp], "scenes")
        with suppress(StoreError):  # not there yet, or cleared away
            return RecordFile(path)
        with unchanged(self.stamp):
            packed = _pack(Path(self.stamp.path))
        cache.write(path, packed)
        return RecordFile(path)

    def check(self) -> None:
        """The cache replaces its files, and never shortens one."""

    def sources(self, rows: range) -> list[str]:
        return [self.stamp.path] * len(rows)


def _summarise(stamp: Stamp) -> Summary:
    # Shards of other values can have the same keys and size, so the content enters the version.
    file = _Legacy(stamp).open()
    return summarise_file(file) | {"content": hash_file(stamp.path)}


def _pack(path: Path) -> bytes:
    file = io.BytesIO()
    writer = RecordWriter(file)
    for number, record in enumerate(read_legacy_shard(path, stated_count(path))):
        try:
            scene = stored_scene(record)
        except ValueError as error:
            raise SourceError(
                f"{path}, scene '{record.get('order_id', f'#{number}')}': {error}. To go without "
                "it, build the folder with the `scenes` recipe, and set max_rejected."
            ) from None
        writer.add(scene_key(scene["order_id"]), scene)
    writer.finish()
    return file.getvalue()
