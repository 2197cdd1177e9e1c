"""Export a `grid` release as one Zarr store for each split."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardyard_assets.export.context import ExportContext
from shardyard_assets.export.hub_config import remove_config, write_config
from shardyard_assets.export.output_folder import draft_folder
from shardyard_store.errors import UsageError
from shardyard_store.formats.grids import metadata, packed
from shardyard_store.formats.grids.grid import Grid
from shardyard_store.formats.grids.metadata import Coordinate
from shardyard_store.formats.grids.statistics import Climatology
from shardyard_store.io.nesting import parse_json
from shardyard_store.releases.arrays import ArrayFiles
from shardyard_store.releases.grid_reader import ReleasedStates

_RELEASE_ATTRIBUTE = "shardyard_release"
_OWN_NAMES = (packed.VARIABLE, "channel", "mask", "mean", "std", "tendency_std", "static")
Values = Mapping[str, Any]


def export_zarr(export: ExportContext) -> list[str]:
    release = export.release
    targets = {split: export.folder / f"{split}.zarr" for split in release.manifest.splits}
    for target in targets.values():
        if os.path.lexists(target) and not _is_an_export(target):
            raise UsageError(
                f"{target} exists, and is no export of a release. Export to another folder."
            )
    tables = ArrayFiles.of_releases(release.dataset).load(release.manifest.tables)
    grid, dtype = Grid.from_tables(tables), packed.stored_type(tables)
    coordinates = _coordinates(grid, tables, release.manifest.annotations)
    arrays = _data_arrays(grid, tables, release.manifest.annotations) | coordinates
    auxiliary = [name for name, each in coordinates.items() if each.dimensions != (name,)]
    # `datasets.load_dataset` reads no Zarr, so it gets a table of where each time lies.
    listings = {split: f"{target.name}.parquet" for split, target in targets.items()}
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
                draft, grid, times, dtype, arrays, auxiliary, {_RELEASE_ATTRIBUTE: release.ref}
            )
            listing = {"key": times.keys(), "store": [draft.name] * count, "index": range(count)}
            pq.write_table(pa.table(listing), drafts / listings[split])
        remove_config(export.folder)
        for split, target in targets.items():
            if os.path.lexists(target):
                shutil.move(target, drafts / f"{split}.replaced")
            (drafts / target.name).rename(target)
            os.replace(drafts / listings[split], export.folder / listings[split])
        write_config(export.folder, drafts, {split: [name] for split, name in listings.items()})
    return [
        f"Open a split with xarray.open_zarr('{next(iter(targets.values()))}'). In the source's "
        f"units it is (ds['{packed.VARIABLE}'] * ds['std'] + ds['mean']).where(ds['mask'])."
    ]


def _data_arrays(grid: Grid, tables: Values, annotations: Values) -> dict[str, Coordinate]:
    arrays = {"mask": Coordinate(packed.dimensions_of(grid), grid.mask)}
    for each in Climatology.from_tables(tables):
        arrays["dayofyear"] = Coordinate(("dayofyear",), np.array(each.days, np.int64))
        arrays[f"{each.name}_climatology"] = Coordinate(("dayofyear", *grid.dimensions), each.means)
    if recorded := annotations.get("tendency_std"):
        arrays["tendency_std"] = Coordinate(("channel",), np.array(recorded, np.float32))
    if names := tables.get("static"):
        fields = np.stack([tables[metadata.static_table(name)] for name in names])
        arrays["static"] = Coordinate(("static_channel", *grid.dimensions), fields)
        arrays["static_channel"] = Coordinate(("static_channel",), np.array(names, object))
    return arrays


def _coordinates(grid: Grid, tables: Values, annotations: Values) -> dict[str, Coordinate]:
    """What each channel is, and the source's own coordinates."""
    by_name = metadata.info_from_tables(tables, annotations)
    info = [by_name[name] for name in grid.channels.names]
    columns = {
        "variable": np.array([each.variable for each in info], object),
        "units": np.array([each.units for each in info], object),
        "level": np.array([each.level for each in info], np.float64),
        "level_units": np.array([each.level_units for each in info], object),
    }
    coordinates = {name: Coordinate(("channel",), values) for name, values in columns.items()}

    def free(name: str) -> str:
        return f"source_{name}" if name in columns or name in _OWN_NAMES else name

    for name, each in metadata.coordinates_from_tables(annotations, tables.__getitem__).items():
        coordinates[free(name)] = each._replace(dimensions=tuple(map(free, each.dimensions)))
    return coordinates


def _is_an_export(path: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return _RELEASE_ATTRIBUTE in parse_json((path / "zarr.json").read_bytes())["attributes"]
    return False
