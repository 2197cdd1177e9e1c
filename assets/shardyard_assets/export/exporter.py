"""Export a release: check the target folder, and call the writer for what it holds."""

from collections.abc import Callable
from pathlib import Path

from shardyard_assets.export.context import ExportContext
from shardyard_assets.export.dump_layout import export_dumps
from shardyard_assets.export.output_folder import require_outside
from shardyard_assets.export.parquet_layout import export_parquet
from shardyard_assets.export.tar_layout import export_tars
from shardyard_assets.export.zarr_layout import export_zarr
from shardyard_assets.progress import Progress
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.releases.checked_files import WrongBytesError
from shardyard_store.releases.release import Release
from shardyard_store.releases.released_shards import all_shards_of
from shardyard_store.releases.tar_shards import holds_tars


def export_release(release: Release, folder: Path, progress: Progress, *, link: bool) -> list[str]:
    """Write the release into `folder`. Return hints on reading the result."""
    manifest = release.manifest
    write = _writer(release)
    if link and not release.dataset.folder.local(""):
        raise UsageError(f"Nothing can be linked to {release.dataset.folder}. Leave out --link.")
    _require_safe_target(release, folder)
    total = sum(len(split.shards) for split in manifest.splits.values())
    total *= 2 if write is export_dumps else 1  # it reads each shard for two layouts
    try:
        with progress.stage(f"exporting {release.ref}", total, "shards") as advance:
            return write(ExportContext(release, folder, link, advance))
    except WrongBytesError as error:
        name = manifest.view.base_dataset if manifest.view else release.dataset.name
        raise StoreError(
            f"{error.problem}, so nothing was exported. "
            f"Run `shardyard verify {name}`, then `shardyard build {name}`."
        ) from None


def _writer(release: Release) -> Callable[[ExportContext], list[str]]:
    """Choose a layout. Its writer returns hints on reading what it wrote."""
    manifest = release.manifest
    if manifest.recipe == "grid":
        return export_zarr
    if manifest.base_recipe == "posteriors":
        return export_dumps
    shards = [shard.base.shard for shard in all_shards_of(release)]
    return export_tars if holds_tars(shards) else export_parquet


def _require_safe_target(release: Release, folder: Path) -> None:
    """Refuse a folder where the export would write into the store or a source."""
    target, splits = folder.resolve(), release.manifest.splits
    if (store := release.dataset.folder.local("")) and target.is_relative_to(store.resolve()):
        raise UsageError(f"{folder} is inside the store. Export to a folder outside it.")
    view = release.manifest.view
    for name, split in splits.items():
        location = view.splits[name].base_source if view else split.source
        source = Path(location).resolve()
        if source == target or any(source.is_relative_to(target / each) for each in splits):
            raise UsageError(f"{folder} holds the source {location}. Export to another folder.")
        require_outside(folder, location)
