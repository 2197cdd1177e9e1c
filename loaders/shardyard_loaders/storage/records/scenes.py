"""Opening scenes: from a release, from Arrow files in place, or from legacy pickled shards."""

import io
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from shardyard_loaders.storage.index_cache import IndexCache, Stamp, Summary, unchanged
from shardyard_loaders.storage.opening import Location
from shardyard_loaders.storage.records.storage import (
    RecordStorage,
    is_ref,
    list_paths,
    merge_summaries,
    records_in_place,
    released_records,
    storage_from_summary,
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
from shardyard_store.releases.lineage import ancestors
from shardyard_store.releases.release import Release, open_release


def open_scenes(
    data: Location, split: str | None, store: Location | None, cache_version: str | int | None
) -> RecordStorage:
    version = None if cache_version is None else parse_version(cache_version)
    if is_ref(data):
        storage = _open_release(open_release(str(data), store), split, version)
    else:
        storage = _open_in_place(os.path.abspath(os.path.expanduser(data)), split, version)
    if not STORED_FIELDS.issubset(storage.fields):
        raise UsageError(f"{storage.title} holds no scenes. Read it with Records.")
    for name in ("scene_xyz", "verts_gt"):
        if not storage.fields[name].stacks:
            raise SourceError(
                f"The length of '{name}' varies in {storage.title}, so its shards come from builds "
                "with different settings. Keep those of one build."
            )
    return storage


def _open_release(release: Release, split: str | None, version: str | None) -> RecordStorage:
    # A copy of a view lacks the manifest that says how its scenes were built.
    base = next((each for each in ancestors(release) if not each.manifest.view), None)
    built = base.manifest.params.get("cache_version", CACHE_VERSION) if base else version
    if version and (version == CHIMNEYS_REMOVED) != (built == CHIMNEYS_REMOVED):
        raise UsageError(
            f"{release.ref} was built as {built}, not {version}. "
            f"Pass cache_version='{built}', or build it with the other."
        )
    splits = release.manifest.splits
    if split and split not in splits:
        split = next((name for name in split_spellings(split) if name in splits), split)
    return released_records(release, split)


def _open_in_place(location: str, split: str | None, version: str | None) -> RecordStorage:
    given, split, version = location, split or "train", version or CACHE_VERSION
    location = given.replace("{split}", split)
    paths = list_paths(location)
    if not any(path.suffix == ".pkl" for path in paths):
        in_subfolder = list_paths(os.path.join(location, split))
        if any(path.suffix == ".arrow" for path in paths + in_subfolder):
            return records_in_place(given, split)
    shards = select_shards(paths, split, version, complete=os.path.isdir(location))
    if not shards:
        raise no_shards_error(location, paths, split, version)
    stamps = [Stamp.of(str(path)) for path in shards.values()]
    summary = IndexCache().summary(location, stamps, _summarise, partial(merge_summaries, stamps))
    arguments = {"data": location, "split": split, "cache_version": version}
    return storage_from_summary(
        summary, location, arguments, [_LegacyShard(stamp) for stamp in stamps]
    )


class _LegacyShard(NamedTuple):
    """A legacy pickled shard, converted to Arrow in the node's cache when it is first opened."""

    stamp: Stamp

    def open(self) -> RecordFile:
        cache = IndexCache()
        path = cache.path([self.stamp], "scenes")
        with suppress(StoreError):  # not cached yet, or evicted
            return RecordFile(path)
        with unchanged(self.stamp):
            packed = _pack(Path(self.stamp.path))
        cache.write(path, packed)
        return RecordFile(path)

    def check(self) -> None:
        """Nothing to check: the cache replaces its files, and never truncates one."""

    def sources(self, rows: range) -> list[str]:
        return [self.stamp.path] * len(rows)


def _summarise(stamp: Stamp) -> Summary:
    # Shards with different values can have the same keys and size, so hash the content too.
    file = _LegacyShard(stamp).open()
    return summarise_file(file) | {"content": hash_file(stamp.path)}


def _pack(path: Path) -> bytes:
    """Convert a legacy shard to the bytes of an Arrow file of records."""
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
