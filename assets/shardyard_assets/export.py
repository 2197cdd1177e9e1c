"""Laying a release out as other tools expect to find it."""

import errno
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from shardyard_assets.clip_layout import Description, drafting, require_outside
from shardyard_assets.dump_layout import write_dumps
from shardyard_assets.export_zarr import export_zarr
from shardyard_assets.progress import Advance, Progress
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.formats.tar_index import TAR_FILE
from shardyard_store.hashing import hash_file
from shardyard_store.release import Release
from shardyard_store.shards import Shard


@dataclass(frozen=True)
class Export:
    release: Release
    folder: Path
    link: bool
    advance: Advance

    def place(self, shard: Shard, name: str, target: Path) -> None:
        """`copy`, for a shard of which one file is wanted."""
        self.copy(shard, name, target)
        self.advance(1)

    def copy(self, shard: Shard, name: str, target: Path) -> None:
        """Copy or link one of a shard's files, which must still be what the manifest says."""
        stored, expected = self.release.dataset.shard_path(shard, name), shard.files[name]
        if not stored.is_file():
            raise self._damaged(stored, "is missing")
        if self.link:
            _link(stored, target)
        if (hash_file(target) if self.link else _copy(stored, target)) != expected.sha256:
            raise self._damaged(stored, "does not match its checksum")

    def verified(self, shard: Shard, name: str) -> Path:
        """For a layout that writes its files anew from one of a shard's."""
        stored = self.release.dataset.shard_path(shard, name)
        if not stored.is_file():
            raise self._damaged(stored, "is missing")
        if hash_file(stored) != shard.files[name].sha256:
            raise self._damaged(stored, "does not match its checksum")
        self.advance(1)
        return stored

    def _damaged(self, path: Path, fault: str) -> StoreError:
        name = self.release.dataset.name
        return StoreError(
            f"{path} {fault}, so nothing was exported. "
            f"Run `shardyard verify {name}`, then `shardyard build {name}`."
        )


def export_release(release: Release, folder: Path, progress: Progress, *, link: bool) -> list[str]:
    """Returns advice on reading the result."""
    manifest = release.manifest
    if manifest.recipe not in _LAYOUTS:
        raise UsageError(
            f"{release.ref} was built by the recipe '{manifest.recipe}', which has no layout to "
            f"export. Those that have one: {', '.join(_LAYOUTS)}."
        )
    _require_apart(release, folder)
    total = sum(len(split.shards) for split in manifest.splits.values())
    with progress.stage(f"exporting {release.ref}", total, "shards") as advance:
        return _LAYOUTS[manifest.recipe](Export(release, folder, link, advance))


def _require_apart(release: Release, folder: Path) -> None:
    """Neither a store nor a source is ever written to."""
    place, splits = folder.resolve(), release.manifest.splits
    if (store := release.dataset.folder.local("")) and place.is_relative_to(store.resolve()):
        raise UsageError(f"{folder} lies inside the store. Export to a folder outside it.")
    for split in splits.values():
        source = Path(split.source).resolve()
        if source == place or any(source.is_relative_to(place / name) for name in splits):
            raise UsageError(f"{folder} holds the source {split.source}. Export to another folder.")
        require_outside(folder, split.source)


def _clip_benchmark(export: Export) -> list[str]:
    manifest = export.release.manifest
    tables = manifest.tables
    description = Description(tables["task"], tables["classes"], tables["templates"])
    with drafting(export.folder, manifest.splits) as layout:
        layout.require_fit(description)
        for name, split in manifest.splits.items():
            for shard in split.shards:
                if shard.samples:  # readers refuse a tar whose samples were all rejected
                    export.place(shard, TAR_FILE, layout.next_shard(name))
        shards = layout.commit(description)
    if manifest.params.get("image_format") == "raw":
        return ["clip_benchmark cannot read `image_format: raw`. Build with another for it."]
    return description.advice(shards)


def _legacy_dump(export: Export) -> list[str]:
    if export.link:
        raise UsageError("A dump's files are written anew, and cannot be links. Leave out --link.")
    return write_dumps(export.release.manifest, export.folder, export.verified)


_LAYOUTS: dict[str, Callable[[Export], list[str]]] = {
    "images": _clip_benchmark,
    "grid": export_zarr,
    "posteriors": _legacy_dump,
}


def _copy(source: Path, target: Path) -> str:
    """Returns the hash of what was copied."""
    digest = hashlib.sha256()
    with open(source, "rb") as reader, open(target, "xb") as writer:
        while chunk := reader.read(1 << 20):
            digest.update(chunk)
            writer.write(chunk)
    return digest.hexdigest()


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno not in (errno.EXDEV, errno.EPERM, errno.ENOTSUP):
            raise
        raise UsageError(
            f"Cannot link to {source}: {error.strerror}. Export to the store's own file system, "
            "or leave out --link."
        ) from error
