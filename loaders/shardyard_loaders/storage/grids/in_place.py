"""The states of a Zarr or NetCDF source, normalised as they are read."""

from collections.abc import Mapping, Sequence

import numpy as np

from shardyard_store.formats.grids.grid import Floats, Grid, Mask, Targets
from shardyard_store.formats.grids.grid_file import Place
from shardyard_store.formats.grids.normalizing import Normalizer
from shardyard_store.formats.grids.source import GridSource
from shardyard_store.formats.grids.statistics import Climatology, DailyMeans
from shardyard_store.formats.grids.times import Date
from shardyard_store.hashing import hash_json
from shardyard_store.releases.arrays import hash_array, with_references
from shardyard_store.releases.manifest import VERSION_LENGTH

Range = tuple[Date | None, Date | None]
_TIMES_FOR_A_MASK = 8


class SourceStates:
    def __init__(
        self,
        source: GridSource,
        means: Place | Mapping[str, float],
        stds: Place | Mapping[str, float],
        dates: Range = (None, None),
        climatology: Range | None = None,
        mask: Mask | None = None,
    ) -> None:
        """Derived channels take their climatology from `dates`, unless another range is given."""
        self._source = source
        self.title = source.title
        part = source.times.between(*dates, self.title)
        source.require_every_channel(part)
        self.times, self._first = source.times[part], part.start
        mask = source.mask() if mask is None else mask
        mask = self._infer_mask() if mask is None else mask
        first = self._stored(range(source.shape[0]), part.start, None)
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
        shifted = {self._first + time: target for time, target in targets.items()}
        self._source.read(channels, shifted, self.grid.mask, self._normalize)

    def origin(self, time: int) -> tuple[str, str]:
        file = self._source.file_at(self._first + time)
        return file, file

    def _stored(self, channels: Sequence[int], time: int, mask: Mask | None) -> Floats:
        state = np.empty((len(channels), *self._source.shape[1:]), np.float32)
        self._source.read(channels, {time: state}, mask)
        return state

    def _infer_mask(self) -> Mask:
        """From the whole record, so that its splits agree; and from several of its times, so that
        a chunk that is missing at one is not taken for land."""
        times, shape = self._source.complete_times(), self._source.shape
        mask = np.zeros(shape, bool)
        for at in set(np.linspace(0, len(times) - 1, _TIMES_FOR_A_MASK, dtype=int).tolist()):
            mask |= ~np.isnan(self._stored(range(shape[0]), int(times[at]), None))
        return mask

    def _daily_means(self, channel: int, part: slice, mask: Mask) -> DailyMeans:
        daily = DailyMeans()
        for time, day in enumerate(self._source.times[part].days_of_year(), part.start):
            daily.add(day, self._stored([channel], time, mask)[0])
        return daily
