"""Guessing a catalog's entry for a Zarr store or NetCDF files."""

import json
from contextlib import suppress
from pathlib import Path

from shardyard_assets.files import visible
from shardyard_assets.patterns import match_local
from shardyard_assets.recipes.grid.listing import grid_files
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.grids.channels import choose_channels
from shardyard_store.grids.recognising import is_netcdf, is_zarr

_USUAL_FORCING = ("tauuo", "tauvo", "hfds")


def guess_grid(path: Path) -> tuple[Path, tuple[str, ...]] | None:
    """The source and the lines of its `params`, if `path` is a grid, or a folder with one."""
    try:
        paths = match_local(str(path), Path())[1]
        stores = [each for each in visible(path) if is_zarr(each) or is_netcdf(each)]
        data = [each for each in stores if not each.stem.endswith(("_means", "_stds"))]
        if len(data) == 1 and not is_zarr(path):
            path, paths = data[0], data
        files = [each for named in paths for each in grid_files(named)]
        if not all(is_zarr(each) or is_netcdf(each) for each in files):
            return None
        from shardyard_store.grids.source import channels_in

        present = channels_in(files)
    except SourceError as error:
        raise UsageError(str(error)) from error
    with suppress(UsageError):
        choose_channels(None, None, present, str(path), derive=False)
        return path, ("prognostic: thermo_dynamic_all", "boundary: tau_hfds")
    state = [name for name in present if name not in _USUAL_FORCING] or present
    forcing = [name for name in _USUAL_FORCING if name in present and name not in state]
    return path, (f"prognostic: {json.dumps(state)}", f"boundary: {json.dumps(forcing)}")
