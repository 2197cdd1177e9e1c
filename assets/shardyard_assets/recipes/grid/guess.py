"""Guessing the catalog entry for a Zarr store or NetCDF files, for `shardyard init`."""

import json
from contextlib import suppress
from pathlib import Path

from shardyard_assets.inputs.patterns import match_local
from shardyard_assets.inputs.walking import is_image, visible
from shardyard_assets.recipes.grid.listing import grid_files
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.grids.channels import choose_channels
from shardyard_store.formats.grids.file_types import NETCDF_SUFFIXES, is_netcdf, is_zarr

_DEFAULT_FORCING = ("tauuo", "tauvo", "hfds")


def guess_grid(path: Path) -> tuple[Path, tuple[str, ...]] | None:
    """If `path` is a grid or a folder with one, return its source and its `params` lines."""
    entries = []
    with suppress(SourceError):  # the other recipes' guesses report an unreadable folder
        entries = [] if is_zarr(path) else visible(path)
    if any(is_image(each.name) for each in entries):
        return None
    stores = [each for each in entries if each.suffix.lower() in (".zarr", *NETCDF_SUFFIXES)]
    data = [each for each in stores if not each.stem.endswith(("_means", "_stds"))]
    path = data[0] if len(data) == 1 else path
    if not (present := _channels(path)):
        return None
    with suppress(UsageError):
        choose_channels(None, None, present, str(path), derive=False)
        return path, ("prognostic: thermo_dynamic_all", "boundary: tau_hfds")
    state = [name for name in present if name not in _DEFAULT_FORCING] or present
    forcing = [name for name in _DEFAULT_FORCING if name in present and name not in state]
    return path, (f"prognostic: {json.dumps(state)}", f"boundary: {json.dumps(forcing)}")


def _channels(path: Path) -> list[str]:
    """The channels of the grid at `path`; empty if it is not a grid."""
    try:
        files = []
        for named in match_local(str(path), Path())[1]:
            files += grid_files(named)
            if not (is_zarr(files[-1]) or is_netcdf(files[-1])):
                return []
        from shardyard_store.formats.grids.source import channels_in

        return channels_in(files)
    except SourceError as error:
        raise UsageError(str(error)) from error
