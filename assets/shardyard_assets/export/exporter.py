"""Export a release: check the target folder, and call the writer for the release's recipe."""

from collections.abc import Callable
from pathlib import Path

from shardyard_assets.export.clip_layout import export_clip
from shardyard_assets.export.context import ExportContext
from shardyard_assets.export.dump_layout import export_dumps
from shardyard_assets.export.output_folder import require_outside
from shardyard_assets.export.zarr_layout import export_zarr
from shardyard_assets.progress import Progress
from shardyard_store.errors import StoreError, UsageError
from shardyard_store.releases.checked_files import WrongBytesError
from shardyard_store.releases.release import Release

_LAYOUTS: dict[str, Callable[[ExportContext], list[str]]] = {
    "images": export_clip,
    "grid": export_zarr,
    "posteriors": export_dumps,
}
"""The writer for each recipe. It returns hints on reading what it wrote."""


def export_release(release: Release, folder: Path, progress: Progress, *, link: bool) -> list[str]:
    """Write the release into `folder`. Return hints on reading the result."""
    manifest = release.manifest
    if manifest.recipe not in _LAYOUTS:
        raise UsageError(
            f"{release.ref} was built by the recipe '{manifest.recipe}', which has no layout to "
            f"export. These recipes have one: {', '.join(_LAYOUTS)}."
        )
    if link and not release.dataset.folder.local(""):
        raise UsageError(f"Nothing can be linked to {release.dataset.folder}. Leave out --link.")
    _require_safe_target(release, folder)
    total = sum(len(split.shards) for split in manifest.splits.values())
    try:
        with progress.stage(f"exporting {release.ref}", total, "shards") as advance:
            return _LAYOUTS[manifest.recipe](ExportContext(release, folder, link, advance))
    except WrongBytesError as error:
        name = release.dataset.name
        raise StoreError(
            f"{error.problem}, so nothing was exported. "
            f"Run `shardyard verify {name}`, then `shardyard build {name}`."
        ) from None


def _require_safe_target(release: Release, folder: Path) -> None:
    """Refuse a folder where the export would write into the store or a source."""
    target, splits = folder.resolve(), release.manifest.splits
    if (store := release.dataset.folder.local("")) and target.is_relative_to(store.resolve()):
        raise UsageError(f"{folder} is inside the store. Export to a folder outside it.")
    for split in splits.values():
        source = Path(split.source).resolve()
        if source == target or any(source.is_relative_to(target / name) for name in splits):
            raise UsageError(f"{folder} holds the source {split.source}. Export to another folder.")
        require_outside(folder, split.source)
