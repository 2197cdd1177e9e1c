"""Reading Zarr or NetCDF in place: finding its files and statistics, and normalising it."""

import glob
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardyard_loaders.storage.opening import Location, url_error
from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.grids.channels import Names
from shardyard_store.formats.grids.grid import Floats, Grid, Mask, Targets
from shardyard_store.formats.grids.grid_file import PathOrDataset
from shardyard_store.formats.grids.source import GridSource, Normalizer
from shardyard_store.formats.grids.statistics import Climatology, DailyMeans
from shardyard_store.formats.grids.times import Date
from shardyard_store.hashing import hash_json
from shardyard_store.releases.arrays import hash_array, with_references
from shardyard_store.releases.manifest import VERSION_LENGTH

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


def open_source(data: PathOrDataset, prognostic: Names, boundary: Names) -> GridSource:
    """Open a store, a file, the files that a glob matches, or an xarray dataset."""
    if not isinstance(data, Path) or data.exists() or not glob.has_magic(str(data)):
        return GridSource([data], prognostic, boundary)
    if paths := sorted(map(Path, glob.glob(str(data), recursive=True))):
        return GridSource(paths, prognostic, boundary)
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
        means: PathOrDataset | Mapping[str, float],
        stds: PathOrDataset | Mapping[str, float],
        dates: DateRange = (None, None),
        climatology: DateRange | None = None,
        mask: Mask | None = None,
    ) -> None:
        """Anomalies are derived with the climatology of `climatology`, or else of `dates`."""
        self._source = source
        self.title = source.title
        part = source.times.between(*dates, self.title)
        source.require_every_channel(part)
        self.times, self._first_time = source.times[part], part.start
        mask = source.mask() if mask is None else mask
        mask = self._infer_mask() if mask is None else mask
        first = self._read_raw(range(source.shape[0]), part.start, None)
        mean, std = source.statistic(means, "means"), source.statistic(stds, "stds")
        if climatology and source.derived:
            part = source.times.between(*climatology, f"{self.title} (`climatology`)")
        climatologies = []
        for channel in source.derived:
            daily = self._daily_means(channel, part, mask)
            climatologies.append(daily.climatology(source.channels.names[channel], self.title))
            mean[channel], std[channel] = daily.anomalies.mean, daily.anomalies.std
        self.grid = Grid(source.channels, source.latitudes, source.longitudes, mask, mean, std)
        self.grid.check(self.title)
        self._normalize = Normalizer(source, self.grid, climatologies)
        tables = with_references(self.grid.to_tables() | Climatology.to_tables(climatologies))
        content = [tables, self.times.calendar, hash_array(self.times.seconds), hash_array(first)]
        self.version = hash_json(content)[:VERSION_LENGTH]

    def read(self, channels: Sequence[int], targets: Targets) -> None:
        shifted = {self._first_time + time: target for time, target in targets.items()}
        self._source.read(channels, shifted, self.grid.mask, self._normalize)

    def origin(self, time: int) -> tuple[str, str]:
        file = self._source.file_at(self._first_time + time)
        return file, file

    def _read_raw(self, channels: Sequence[int], time: int, mask: Mask | None) -> Floats:
        """Read the raw values of one time, by its index in the source."""
        state = np.empty((len(channels), *self._source.shape[1:]), np.float32)
        self._source.read(channels, {time: state}, mask)
        return state

    def _infer_mask(self) -> Mask:
        """Infer a mask: water is where a channel has a value at any of several times.

        The times are spread over the whole source, so that all splits get the same mask. There are
        several, so that a chunk missing at one time is not mistaken for land.
        """
        times, shape = self._source.complete_times(), self._source.shape
        mask = np.zeros(shape, bool)
        for i in set(np.linspace(0, len(times) - 1, _MASK_SAMPLE_TIMES, dtype=int).tolist()):
            mask |= ~np.isnan(self._read_raw(range(shape[0]), int(times[i]), None))
        return mask

    def _daily_means(self, channel: int, part: slice, mask: Mask) -> DailyMeans:
        daily = DailyMeans()
        for time, day in enumerate(self._source.times[part].days_of_year(), part.start):
            daily.add(day, self._read_raw([channel], time, mask)[0])
        return daily


def _absolute(path: Location) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
