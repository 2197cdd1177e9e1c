"""Listing a split's times. This reads no field, and does not even open an unchanged source."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardyard_assets.inputs.listing import Input, Listing, SourceFile, SplitSource
from shardyard_assets.inputs.patterns import is_pattern
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.source_cache import wait_until_settled
from shardyard_assets.inputs.walking import normalize_name, source_file, visible
from shardyard_assets.recipes.grid.params import GridParams, GridSplit
from shardyard_store.errors import needs_extra
from shardyard_store.formats.grids.channels import Channels
from shardyard_store.formats.grids.file_types import NETCDF_SUFFIXES, is_zarr
from shardyard_store.formats.grids.times import Times
from shardyard_store.hashing import hash_json
from shardyard_store.releases.arrays import hash_array

_LISTING_ONLY = ("seconds", "stamps", "files", "extents")


@dataclass(frozen=True)
class ReadSettings:
    """The read settings that all times of a split share."""

    channels: Channels
    mask: str | None
    state_bytes: int


@dataclass(frozen=True)
class TimeLocation:
    """One time of the source, and the files to open to read it."""

    settings: ReadSettings
    seconds: int
    paths: list[str]
    stamp: str
    """A hash that changes whenever the time's values or the mask may have changed."""


def list_times(
    source: SplitSource, params: GridParams, access: SourceAccess, revision: int
) -> Listing:
    root, named = access.paths(source)
    paths = [each for path in named for each in grid_files(path)]
    extras = {
        name: access.paths(replace(source, source=given))[1][0]
        for name, given in (("means", params.means), ("stds", params.stds), ("mask", params.mask))
        if given and (name != "mask" or _is_a_file(given, source.base))
    }
    mask = str(extras["mask"]) if "mask" in extras else params.mask
    files = [file for path in (*paths, *extras.values()) for file in _files_of(path)]

    def describe() -> dict[str, Any]:
        wait_until_settled(files)
        return _describe_source(paths, params, extras, mask, source.base)

    options = [params.prognostic, params.boundary, mask, {k: str(v) for k, v in extras.items()}]
    description = access.summaries.remembered(["grid", revision, options, files], describe)
    assert isinstance(source.settings, GridSplit)
    warnings: list[str] = []
    times = Times(description["calendar"], description["seconds"])
    where = f"{source.location}, split '{source.split}'"
    part = times.between(source.settings.start, source.settings.end, where, warnings.append)

    channels = Channels(tuple(description["prognostic"]), tuple(description["boundary"]))
    cells = len(description["latitudes"]) * len(description["longitudes"])
    settings = ReadSettings(channels, mask, 4 * len(channels.names) * cells)
    seconds = times.seconds.tolist()
    files_by_time = _files_by_time(description["extents"], seconds)
    # A single store is recorded as ".", so that renaming it changes no fingerprint.
    is_single = paths == named and not paths[1:] and not is_pattern(source.source)
    root = named[0] if paths != named and not named[1:] else root
    inputs = [
        Input(
            key,
            "."
            if is_single
            else normalize_name(os.path.relpath(description["files"][index], root)),
            locator=TimeLocation(
                settings, seconds[index], files_by_time[index], description["stamps"][index]
            ),
        )
        for index, key in enumerate(times[part].keys(), part.start)
    ]
    facts = {name: value for name, value in description.items() if name not in _LISTING_ONLY}
    return Listing(inputs, facts=facts | {"where": where}, warnings=warnings)


def grid_files(path: Path) -> list[Path]:
    """The NetCDF files in `path` if it is a plain folder with some; otherwise just `path`."""
    entries = [] if is_zarr(path) else visible(path)
    return [each for each in entries if each.suffix.lower() in NETCDF_SUFFIXES] or [path]


def _describe_source(
    paths: Sequence[Path], params: GridParams, extras: dict[str, Path], mask: str | None, base: Path
) -> dict[str, Any]:
    """Open the source and describe it, in values that the store can cache."""
    with needs_extra("build", "The grid recipe"):
        from shardyard_store.formats.grids.source import GridSource

    source = GridSource(paths, params.prognostic, params.boundary)
    water = source.mask(mask, base)
    water_hash = None if water is None else hash_array(water)
    all_times = range(len(source.times))
    return {
        "prognostic": list(source.channels.prognostic),
        "boundary": list(source.channels.boundary),
        "derived": source.derived,
        "latitudes": source.latitudes,
        "longitudes": source.longitudes,
        "calendar": source.times.calendar,
        "units": source.units(),
        "mask": water,
        **{k: source.statistic(extras[k], k) if k in extras else None for k in ("means", "stds")},
        "seconds": np.asarray(source.times.seconds),
        "stamps": [hash_json([source.stamps_at(time), water_hash])[:32] for time in all_times],
        "files": [source.file_at(time) for time in all_times],
        "extents": source.extents(),
    }


def _files_by_time(extents: dict[str, list[int] | None], seconds: list[int]) -> list[list[str]]:
    """The files to open for each time, so that a worker need not open every file of a glob."""
    files_by_time: list[list[str]] = [[] for _ in seconds]
    for path, extent in extents.items():
        first, last = extent or (seconds[0], seconds[-1])
        for each in files_by_time[bisect_left(seconds, first) : bisect_right(seconds, last)]:
            each.append(path)
    return files_by_time


def _is_a_file(given: str, base: Path) -> bool:
    return "/" in given or (base / given).exists()


def _files_of(path: Path) -> Iterator[SourceFile]:
    """All files at `path`, including hidden ones, since Zarr v2 keeps its metadata in those."""
    if not path.is_dir():
        yield source_file(path)
    for folder, folders, names in os.walk(path, followlinks=True):
        folders.sort()
        yield from (source_file(Path(folder, name)) for name in sorted(names))
