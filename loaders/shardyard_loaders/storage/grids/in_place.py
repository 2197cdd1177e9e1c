"""Reading Zarr or NetCDF in place: finding its files and statistics, and normalising it."""

import glob
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from shardyard_loaders.storage.opening import Location, url_error
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.errors.messages import one_line
from shardyard_store.formats.grids.file_types import only_fill_warning
from shardyard_store.formats.grids.grid import ALL_CELLS, Cells, Floats, Grid, Mask, Targets
from shardyard_store.formats.grids.metadata import ChannelInfo, Coordinate, static_table
from shardyard_store.formats.grids.source import GivenStatistics, GridSource, Indices, Normalizer
from shardyard_store.formats.grids.statistics import Climatology, DailyMeans, measure_tendency_std
from shardyard_store.formats.grids.times import Date, Period
from shardyard_store.hashing import hash_json
from shardyard_store.releases.arrays import hash_array, with_references
from shardyard_store.releases.manifest import VERSION_LENGTH

PathOrDataset = Path | xr.Dataset
DateRange = tuple[Date | None, Date | None]
_MASK_SAMPLE_TIMES = 8


def source_path(data: object, split: str | None) -> Path:
    """The absolute path or glob that a dataset's first argument names, with `{split}` filled in."""
    if not isinstance(data, str | os.PathLike):
        raise UsageError(f"A dataset's first argument is a REF or a path, not {data!r}.")
    given = os.fspath(data)
    if "://" in given:
        raise url_error(given)
    if split not in (None, "train") and "{split}" not in given:
        raise UsageError(f"{given} has no split '{split}'. Pass start= and end= instead.")
    return _absolute(given.replace("{split}", split or "train"))


def source_files(data: PathOrDataset) -> Sequence[PathOrDataset]:
    """A store, a file, an xarray dataset, or the files that a glob matches."""
    if not isinstance(data, Path) or data.exists() or not glob.has_magic(str(data)):
        return [data]
    if paths := sorted(map(Path, glob.glob(str(data), recursive=True))):
        return paths
    raise SourceError(f"Nothing matches {data}. Check the pattern.")


def find_statistics(
    given: Location | Mapping[Any, Any] | None, data: PathOrDataset, kind: str
) -> Any:
    """The `means` or `stds` that were given, or else the file beside the data.

    For OM4.zarr, these files are OM4_means.zarr and OM4_stds.zarr.
    """
    if given is not None:
        return given if isinstance(given, Mapping) else _absolute(given)
    options = f"{kind}="
    if isinstance(data, Path):
        for suffix in (data.suffix, ".zarr", ".nc"):
            if (path := data.with_name(f"{data.stem}_{kind}{suffix}")).exists():
                return path
        options += f", put {data.stem}_{kind}{data.suffix} beside {data}"
    raise UsageError(
        f"Data that is read in place needs its statistics. Pass {options}, or build a release "
        "with the recipe `grid`, which computes them."
    )


class SourceStates:
    """The states of a source, normalised as they are read."""

    def __init__(
        self,
        source: GridSource,
        means: GivenStatistics,
        stds: GivenStatistics,
        period: Period,
        climatology: DateRange | None = None,
        mask: Mask | None = None,
    ) -> None:
        """Anomalies are derived with the climatology of `climatology`, or else of `period`."""
        self._source = source
        self.title = source.title
        for warning in source.warnings():
            warnings.warn(one_line(warning), stacklevel=2)
        self._indices, self.times = period.pick(
            source.times, self.title, complete=source.complete()
        )
        source.require_every_channel(self._indices)
        self.info: Mapping[str, ChannelInfo] = source.info()
        self.static: Mapping[str, Floats] = source.static(self.times)
        self._declared_mask = mask = source.mask() if mask is None else mask
        mask = self._infer_mask() if mask is None else mask
        first = self._read_raw(range(source.shape[0]), int(self._indices[0]), None)
        first[source.computed] = 0  # their last bits may differ from machine to machine
        mean, std = source.statistic(means, "means"), source.statistic(stds, "stds")
        indices = self._indices
        if climatology and source.derived:
            years = replace(period, start=climatology[0], end=climatology[1])
            where = f"{self.title} (`climatology`)"
            indices, _ = years.pick(source.times, where, complete=source.complete())
        climatologies = []
        for channel in source.derived:
            daily = self._daily_means(channel, indices, mask)
            climatologies.append(daily.climatology(source.channels.names[channel], self.title))
            mean[channel], std[channel] = daily.anomalies.mean, daily.anomalies.std
        geometry = source.geometry
        self.grid = Grid(source.channels, geometry.latitudes, geometry.longitudes, mask, mean, std)
        self.grid.check(self.title)
        self._normalize = Normalizer(source, self.grid, climatologies)
        tables = self.grid.to_tables() | Climatology.to_tables(climatologies)
        tables = with_references(tables | {static_table(n): v for n, v in self.static.items()})
        content = [tables, self.times.calendar, hash_array(self.times.seconds), hash_array(first)]
        self.version = hash_json(content)[:VERSION_LENGTH]

    def read(
        self,
        channels: Sequence[int],
        targets: Targets,
        cells: Cells = ALL_CELLS,
        *,
        keep_nan: bool = False,
    ) -> None:
        source, mask, is_whole = self._source, self.grid.mask, cells == ALL_CELLS
        without_value = []

        def normalize(field: Floats, time: int, channel: int) -> None:
            if is_whole and source.holds_only_fill(field, time, channel):
                name = self.grid.channels.names[channel]
                warning = only_fill_warning(name, [source.times.key(time)], self.title)
                warnings.warn(one_line(warning), stacklevel=2)
            valid = self._normalize(field, time, channel, cells)
            if keep_nan:
                field[~valid] = np.nan
            if not is_whole and not valid.any() and mask[channel][cells].any():
                without_value.append((time, channel))

        in_source = {int(self._indices[time]): target for time, target in targets.items()}
        source.read(channels, in_source, mask, normalize, cells, self._declared_mask)
        for time, channel in without_value:  # it is an error only if the whole field has none
            self._normalize(self._read_raw([channel], time, mask)[0], time, channel)

    def origin(self, time: int) -> tuple[str, str]:
        file = self._source.file_at(int(self._indices[time]))
        return file, file

    def coordinates(self) -> dict[str, Coordinate]:
        return self._source.geometry.coordinates()

    def tendency_std(self) -> Floats:
        return measure_tendency_std(self, range(len(self.grid.channels.names)))

    def _read_raw(self, channels: Sequence[int], time: int, mask: Mask | None) -> Floats:
        """Read the raw values of one time, by its index in the source."""
        state = np.empty((len(channels), *self._source.shape[1:]), np.float32)
        self._source.read(channels, {time: state}, mask, declared=self._declared_mask)
        return state

    def _infer_mask(self) -> Mask:
        """Infer a mask: water is where a channel has a value at any of several times.

        The times are spread over the whole source, so that all splits get the same mask. There are
        several, so that a chunk missing at one time is not mistaken for land.
        """
        times, shape = np.flatnonzero(self._source.complete()), self._source.shape
        mask = np.zeros(shape, bool)
        for i in set(np.linspace(0, len(times) - 1, _MASK_SAMPLE_TIMES, dtype=int).tolist()):
            mask |= ~np.isnan(self._read_raw(range(shape[0]), int(times[i]), None))
        return mask

    def _daily_means(self, channel: int, indices: Indices, mask: Mask) -> DailyMeans:
        daily, days = DailyMeans(), self._source.times[indices].days_of_year()
        for time, day in zip(indices.tolist(), days, strict=True):
            daily.add(day, self._read_raw([channel], time, mask)[0])
        return daily


def _absolute(path: Location) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
