"""Export a `grid` release as one Zarr store for each split."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np

from shardyard_assets.export.context import ExportContext
from shardyard_assets.export.output_folder import draft_folder
from shardyard_store.errors import UsageError
from shardyard_store.formats.grids import packed
from shardyard_store.formats.grids.grid import Grid
from shardyard_store.formats.grids.statistics import Climatology
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.grid_reader import ReleasedStates

_RELEASE_ATTRIBUTE = "shardyard_release"


def export_zarr(export: ExportContext) -> list[str]:
    release = export.release
    targets = {split: export.folder / f"{split}.zarr" for split in release.manifest.splits}
    for target in targets.values():
        if os.path.lexists(target) and not _is_an_export(target):
            raise UsageError(
                f"{target} exists, and is no export of a release. Export to another folder."
            )
    tables = ArrayFiles.of_releases(release.dataset).load(release.manifest.tables)
    grid = Grid.from_tables(tables)
    extra_arrays: dict[str, packed.Described] = {"mask": (packed.DIMENSIONS[1:], grid.mask)}
    for each in Climatology.from_tables(tables):
        extra_arrays["dayofyear"] = (["dayofyear"], np.array(each.days, np.int64))
        extra_arrays[f"{each.name}_climatology"] = (["dayofyear", "lat", "lon"], each.means)
    with draft_folder(export.folder, targets) as drafts:
        for split in targets:
            draft, count = drafts / f"{split}.zarr", 0
            for shard in release.split(split).shards:
                for index in range(shard.samples):
                    export.copy(
                        shard, packed.chunk_name(index), packed.chunk_to_write(draft, count)
                    )
                    count += 1
                export.advance(1)
            times = ReleasedStates(release, split).times
            packed.write_description(
                draft, grid, times, extra_arrays, {_RELEASE_ATTRIBUTE: release.ref}
            )
        for split, target in targets.items():
            if os.path.lexists(target):
                shutil.move(target, drafts / f"{split}.replaced")
            (drafts / target.name).rename(target)
    return [
        f"Open a split with xarray.open_zarr('{next(iter(targets.values()))}'). In the source's "
        f"units it is (ds['{packed.VARIABLE}'] * ds['std'] + ds['mean']).where(ds['mask'])."
    ]


def _is_an_export(path: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return _RELEASE_ATTRIBUTE in json.loads((path / "zarr.json").read_bytes())["attributes"]
    return False
