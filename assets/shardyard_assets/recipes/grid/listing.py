"""Listing a split's times. It reads no field, and does not even open an unchanged local source."""

import os
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shardyard_assets.inputs.listing import Input, Listing, SourceFile, SplitSource
from shardyard_assets.inputs.source_access import SourceAccess
from shardyard_assets.inputs.source_cache import wait_until_settled
from shardyard_assets.inputs.walking import normalize_name, source_file, visible
from shardyard_assets.recipes.grid.params import GridParams, GridSplit
from shardyard_store.errors import needs_extra
from shardyard_store.formats.grids import metadata
from shardyard_store.formats.grids.channels import Channels
from shardyard_store.formats.grids.file_types import NETCDF_SUFFIXES, is_zarr
from shardyard_store.formats.grids.selection import Select
from shardyard_store.formats.grids.times import Period, Times
from shardyard_store.hashing import hash_json
from shardyard_store.io.braces import is_pattern
from shardyard_store.releases.arrays import hash_array

if TYPE_CHECKING:
    from shardyard_assets.recipes.grid.remote import RemoteStores, ZarrAddress
    from shardyard_store.formats.grids.source import GridSource

TRAIN = "train"
READER_REVISION = 2
"""Raise it when a source is read differently. Sources are then scanned again, and only the spans
whose values change are rebuilt."""

_LISTING_ONLY = ("seconds", "stamps", "files", "extents", "statistics", "warnings")


@dataclass(frozen=True)
class ReadSettings:
    """The read settings that all times of a split share."""

    channels: Channels
    select: Select
    mask: str | None
    state_bytes: int
    addresses: Mapping[str, "ZarrAddress"] = field(repr=False)
    """The stores at URLs, by their names in `TimeLocation.paths`."""


@dataclass(frozen=True)
class TimeLocation:
    """One time of the source, and the files to open to read it."""

    settings: ReadSettings
    seconds: int
    paths: list[str]
    stamp: str
    """A hash that changes whenever the time's values or the mask may have changed."""
    in_statistics: bool
    previous: "TimeLocation | None" = None
    """The time before it, if the change between the two counts for the tendency statistics."""


class Lister:
    """Lists the splits of one build or plan. Those that share a source open it once."""

    def __init__(self, params: GridParams, access: SourceAccess) -> None:
        self._params = params
        self._access = weakref.ref(access)  # a recipe may outlive its build
        self._opened: weakref.WeakKeyDictionary[SourceAccess, dict[str, GridSource]]
        self._opened = weakref.WeakKeyDictionary({access: {}})
        self._remote: RemoteStores | None = None

    def uses(self, access: SourceAccess) -> bool:
        return self._access() is access

    def list_times(self, split: SplitSource) -> Listing:
        params, access = self._params, self._access()
        assert access
        assert isinstance(split.settings, GridSplit)
        period = Period(split.settings.start, split.settings.end, params.frequency, params.gaps)
        where = f"{split.location}, split '{split.split}'"
        extras = {
            name: access.paths(replace(split, source=given))[1][0]
            for name, given in (
                ("means", params.means),
                ("stds", params.stds),
                ("mask", params.mask),
            )
            if given and (name != "mask" or _is_a_file(given, split.base))
        }
        mask = str(extras["mask"]) if "mask" in extras else params.mask

        def describe(sources: Sequence[Any]) -> dict[str, Any]:
            source = self._open(sources, access)
            return _describe(source, split, period, where, params, extras, mask)

        addresses: Mapping[str, ZarrAddress] = {}
        if stores := self._stores_at_url(split, access):
            # Its metadata and coordinates are cached, so opening it again downloads nothing.
            assert self._remote
            description = describe(stores)
            addresses = self._remote.addresses(split, access)
            name_of: Callable[[str], str] = {str(each): each.name for each in stores}.__getitem__
        else:
            paths, name_of = _local_files(split, access)
            files = [file for path in (*paths, *extras.values()) for file in _files_of(path)]

            def describe_files() -> dict[str, Any]:
                wait_until_settled(files)
                return describe(paths)

            options = [
                params.for_version() | {"max_count": 0},
                mask,
                list(map(str, extras.items())),
            ]
            identity = ["grid", READER_REVISION, options, where, vars(period), files]
            description = dict(access.summaries.remembered(identity, describe_files))

        channels = Channels(tuple(description["prognostic"]), tuple(description["boundary"]))
        cells = description["latitudes"].shape[0] * description["longitudes"].shape[-1]
        state_bytes = 4 * len(channels.names) * cells
        settings = ReadSettings(channels, params.select, mask, state_bytes, addresses)
        times = Times(description["calendar"], description["seconds"], description["step"])
        locations = _locations(settings, times, description)
        inputs = [
            Input(key, name_of(file), locator=location)
            for key, file, location in zip(
                times.keys(), description["files"], locations, strict=True
            )
        ]
        facts = {name: value for name, value in description.items() if name not in _LISTING_ONLY}
        return Listing(inputs, facts=facts | {"where": where}, warnings=description["warnings"])

    def discard_chunks(self) -> None:
        if self._remote:
            self._remote.discard_chunks()

    def _stores_at_url(self, split: SplitSource, access: SourceAccess) -> list[Any]:
        if "://" not in split.source or split.source.lower().endswith(NETCDF_SUFFIXES):
            return []
        with needs_extra("build", "The grid recipe"):
            from shardyard_assets.recipes.grid.remote import RemoteStores

        self._remote = self._remote or RemoteStores(access)
        return self._remote.find(split, access)

    def _open(self, sources: Sequence[Any], access: SourceAccess) -> "GridSource":
        with needs_extra("build", "The grid recipe"):
            from shardyard_store.formats.grids.source import GridSource

        params, opened = self._params, self._opened[access]
        if (
            key := hash_json([str(s) if isinstance(s, Path) else id(s) for s in sources])
        ) not in opened:
            channels = params.prognostic, params.boundary
            opened[key] = GridSource(sources, *channels, params.select, params.static)
        return opened[key]


def grid_files(path: Path) -> list[Path]:
    """The NetCDF files in `path` if it is a plain folder with some; otherwise just `path`."""
    entries = [] if is_zarr(path) else visible(path)
    return [each for each in entries if each.suffix.lower() in NETCDF_SUFFIXES] or [path]


def _local_files(
    split: SplitSource, access: SourceAccess
) -> tuple[list[Path], Callable[[str], str]]:
    """The source's files, downloaded if need be, and what gives the name of each in the source."""
    root, named = access.paths(split)
    paths = [each for path in named for each in grid_files(path)]
    if paths == named and not paths[1:] and not is_pattern(split.source):
        return paths, lambda path: "."  # so that renaming a single store changes no fingerprint
    root = named[0] if paths != named and not named[1:] else root
    return paths, lambda path: normalize_name(os.path.relpath(path, root))


def _describe(
    source: "GridSource",
    split: SplitSource,
    period: Period,
    where: str,
    params: GridParams,
    extras: dict[str, Path],
    mask: str | None,
) -> dict[str, Any]:
    """Describe a split of the source, in values that the store can cache."""
    warnings = source.warnings()
    indices, times = period.pick(source.times, where, warnings.append, source.complete())
    source.require_every_channel(indices)
    statistics = slice(0, 0)
    if split.split == TRAIN:
        dates = params.statistics or GridSplit()
        statistics = times.between(
            dates.start, dates.end, f"{where}, `statistics`", warnings.append
        )
    water = source.mask(mask, split.base)
    water_hash = None if water is None else hash_array(water)
    info, geometry = source.info(), source.geometry
    tables, annotations = metadata.to_tables(info, source.static(times), geometry.coordinates())
    return tables | {
        "prognostic": list(source.channels.prognostic),
        "boundary": list(source.channels.boundary),
        "derived": source.derived,
        "computed": source.computed,
        "latitudes": geometry.latitudes,
        "longitudes": geometry.longitudes,
        "calendar": times.calendar,
        "step": times.step,
        "units": [info[name].units for name in source.channels.names],
        "annotations": annotations,
        "mask": water,
        **{k: source.statistic(extras[k], k) if k in extras else None for k in ("means", "stds")},
        "seconds": np.asarray(times.seconds),
        "statistics": [statistics.start, statistics.stop],
        "stamps": [hash_json([stamp, water_hash])[:32] for stamp in source.stamps(indices)],
        "files": [source.file_at(time) for time in indices.tolist()],
        "extents": source.extents(),
        "warnings": warnings,
    }


def _locations(
    settings: ReadSettings, times: Times, description: Mapping[str, Any]
) -> list[TimeLocation]:
    seconds, counted = times.seconds.tolist(), range(*description["statistics"])
    files = _files_by_time(description["extents"], seconds)
    plain = [
        TimeLocation(settings, seconds[index], files[index], stamp, index in counted)
        for index, stamp in enumerate(description["stamps"])
    ]
    run_starts = {run.start for run in times.runs()}
    return [
        replace(each, previous=plain[index - 1])
        if index in counted[1:] and index not in run_starts
        else each
        for index, each in enumerate(plain)
    ]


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
