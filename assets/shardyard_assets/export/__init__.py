"""Laying a release out as other tools expect to find it."""

from collections.abc import Callable
from pathlib import Path

from shardyard_assets.export.clip_layout import ClipMetadata, drafting, require_outside
from shardyard_assets.export.dump_layout import write_dumps
from shardyard_assets.export.job import Export
from shardyard_assets.export.zarr_layout import export_zarr
from shardyard_assets.progress import Progress
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.formats.tar.index import TAR_FILE
from shardyard_store.releases.checked_files import WrongBytesError
from shardyard_store.releases.release import Release


def export_release(release: Release, folder: Path, progress: Progress, *, link: bool) -> list[str]:
    """Returns advice on reading the result."""
    manifest = release.manifest
    if manifest.recipe not in _LAYOUTS:
        raise UsageError(
            f"{release.ref} was built by the recipe '{manifest.recipe}', which has no layout to "
            f"export. Those that have one: {', '.join(_LAYOUTS)}."
        )
    if link and not release.dataset.folder.local(""):
        raise UsageError(f"Nothing can be linked to {release.dataset.folder}. Leave out --link.")
    _require_apart(release, folder)
    total = sum(len(split.shards) for split in manifest.splits.values())
    try:
        with progress.stage(f"exporting {release.ref}", total, "shards") as advance:
            return _LAYOUTS[manifest.recipe](Export(release, folder, link, advance))
    except WrongBytesError as error:
        name = release.dataset.name
        raise StoreError(
            f"{error.fault}, so nothing was exported. "
            f"Run `shardyard verify {name}`, then `shardyard build {name}`."
        ) from None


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
    description = ClipMetadata(tables["task"], tables["classes"], tables["templates"])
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
