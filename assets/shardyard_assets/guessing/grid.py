"""Guessing the catalog entry for a Zarr store or NetCDF files, for `shardyard init`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardyard_assets.inputs.patterns import match_local
from shardyard_assets.inputs.walking import is_image, visible
from shardyard_assets.recipes.grid.listing import grid_files
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.grids.channels import choose_channels
from shardyard_store.formats.grids.file_types import NETCDF_SUFFIXES, is_netcdf, is_zarr

_DEFAULT_FORCING = ("tauuo", "tauvo", "hfds")
_GRID_SUFFIXES = (".zarr", ".grib", ".grib2", ".grb", ".grb2", *NETCDF_SUFFIXES)
_OTHER_DATA = (".tar", ".parquet", ".arrow", ".pt", ".npy")
_MAX_DEPTH = 3


class GridGuess(NamedTuple):
    source: Path
    params: tuple[str, ...]
    """The lines under `params`."""
    to_fill_in: tuple[str, ...]
    """A comment on what the user must still choose."""


def guess_grid(path: Path) -> GridGuess | None:
    """Guess the entry if `path` is a grid or a folder with one.

    Raises UsageError for files that can only be meant as a grid, but are not one.
    """
    entries = _entries(path)
    if any(is_image(each.name) for each in entries):
        return None
    stores = [each for each in entries if each.suffix.lower() in _GRID_SUFFIXES]
    try:
        source = _source_in(path, entries, stores)
        files = [
            each for named in match_local(str(source), Path())[1] for each in grid_files(named)
        ]
        if not all(is_zarr(f) or is_netcdf(f) or f.suffix.lower() in _GRID_SUFFIXES for f in files):
            return None
        try:
            return _entry(source, files)
        except SourceError:
            if any(each.is_dir() or each.suffix in _OTHER_DATA for each in {*entries} - {*stores}):
                return None  # a stray file beside a dataset of another kind
            raise
    except SourceError as error:
        raise UsageError(str(error)) from error


def _entries(path: Path) -> list[Path]:
    with suppress(SourceError):  # the other recipes' guesses report an unreadable folder
        return [] if is_zarr(path) else visible(path)
    return []


def _source_in(path: Path, entries: list[Path], stores: list[Path]) -> Path:
    """The one store in a folder, or a pattern for its many, or else `path`."""
    data = [each for each in stores if not each.stem.endswith(("_means", "_stds"))]
    if len(data) == 1:
        return data[0]
    if data and not any(each.suffix.lower() in NETCDF_SUFFIXES for each in data):
        return path / f"*{data[0].suffix}"
    for _ in range(0 if stores else _MAX_DEPTH):  # as in a folder for each year
        entries = _entries(entries[0]) if entries and all(map(Path.is_dir, entries)) else []
        if entries and all(each.suffix.lower() in NETCDF_SUFFIXES for each in entries):
            return path / "**" / f"*{entries[0].suffix}"
    return path


def _entry(source: Path, files: list[Path]) -> GridGuess:
    from shardyard_store.formats.grids.inventory import Inventory

    inventory = Inventory(files)
    inventory.require_a_grid()
    present, static, further = inventory.suggestions()
    state = [name for name in present if name not in _DEFAULT_FORCING] or present
    forcing = [name for name in _DEFAULT_FORCING if name in present and name not in state]
    lines = [f"prognostic: {json.dumps(state)}", f"boundary: {json.dumps(forcing)}"]
    with suppress(UsageError):
        choose_channels(None, None, present, inventory.title, derive=False)
        lines = ["prognostic: thermo_dynamic_all", "boundary: tau_hfds"]
    lines += [f"# static: {json.dumps(static)}"] if static else []
    if not further:
        return GridGuess(source, tuple(lines), ())
    note = f"# Choose one value of {' and of '.join(further)} with `select`, below."
    return GridGuess(source, (*lines, f"# select: {json.dumps(further)}"), (note,))
