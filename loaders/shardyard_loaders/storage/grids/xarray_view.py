"""A grid's states as a lazy xarray dataset, with the source's variables, levels and units."""

from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

from shardyard_loaders.cache.remote_files import fetch_now, use_prefetched
from shardyard_loaders.storage.grids.opening import ReopenableStates
from shardyard_loaders.storage.grids.released import RemoteStates
from shardyard_store.formats.grids.grid import States
from shardyard_store.formats.grids.metadata import ChannelInfo
from shardyard_store.formats.grids.times import NO_CALENDAR, UNITS

_ABSENT = -1
"""The channel number of a level that a variable was not built with."""


def coordinates(states: States) -> xr.Dataset:
    """The times as the datasets give them, and every coordinate that does not vary in time."""
    return xr.Dataset(coords={"time": states.times.dates()} | states.coordinates())


def lazy_dataset(opened: ReopenableStates) -> xr.Dataset:
    states = opened.states
    grid, times = states.grid, states.times
    dates = {} if times.calendar == NO_CALENDAR else {"units": UNITS, "calendar": times.calendar}
    data = xr.decode_cf(xr.Dataset(coords={"time": ("time", times.seconds, dates)}))
    data = data.assign_coords(states.coordinates())
    by_variable: dict[str, dict[float | None, int]] = {}
    levels: dict[str, dict[float, str]] = {}
    for channel, name in enumerate(grid.channels.names):
        info = states.info[name]
        if info.level is None or name == info.variable:
            by_variable[name] = {None: channel}
        else:
            # ERA5's `z` is both a surface field and one on levels.
            is_taken = info.variable in (*grid.channels.names, *states.static)
            variable = f"{info.variable}_on_levels" if is_taken else info.variable
            by_variable.setdefault(variable, {})[info.level] = channel
            levels.setdefault(info.level_name, {})[info.level] = info.level_units
    for name, units in levels.items():
        data = _with_levels(data, name, sorted(units), next(iter(units.values())))
    for variable, channels in by_variable.items():
        info = states.info[grid.channels.names[next(iter(channels.values()))]]
        if None in channels:
            along, numbers = [], np.array(channels[None])
        else:
            along = [info.level_name]
            numbers = np.array([channels.get(v, _ABSENT) for v in sorted(levels[info.level_name])])
        data[variable] = xr.Variable(
            ("time", *along, *grid.dimensions),
            indexing.LazilyIndexedArray(_Fields(opened, numbers)),
            _attributes(info, has_levels=bool(along)),
            {"preferred_chunks": {"time": 1}},
        )
    for name, field in states.static.items():
        data[name] = grid.dimensions, field, _attributes(states.info[name], has_levels=False)
    return data.assign_attrs(shardyard_release=opened.opening.data)


class _Fields(BackendArray):
    """One variable in the source's units, with NaN where it has no value."""

    def __init__(self, opened: ReopenableStates, channels: NDArray[np.intp]) -> None:
        """`channels` has the channel of each level, or no axis for a variable with no levels."""
        self._opened, self._channels = opened, channels
        self.shape = (len(opened.states.times), *channels.shape, *opened.states.grid.shape)
        self.dtype = np.dtype(np.float32)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> NDArray[np.float32]:
        states = self._opened.states
        times, channels = np.arange(self.shape[0])[key[0]], self._channels[key[1:-2]]
        rows, columns = (np.arange(n)[at] for n, at in zip(self.shape[-2:], key[-2:], strict=True))
        values = np.full((times.size, channels.size, rows.size, columns.size), np.nan, np.float32)
        present = np.flatnonzero(np.ravel(channels) != _ABSENT)
        if values.size and present.size:
            wanted = np.ravel(channels)[present].tolist()
            cells = np.s_[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
            inside = np.ix_(
                np.arange(len(wanted)),
                np.ravel(rows - rows.min()),
                np.ravel(columns - columns.min()),
            )
            state = np.empty((len(wanted), np.ptp(rows) + 1, np.ptp(columns) + 1), np.float32)
            mean, std = (each[wanted, None, None] for each in (states.grid.mean, states.grid.std))
            for row, time in enumerate(np.ravel(times).tolist()):
                ranges = states.ranges(wanted, [time]) if isinstance(states, RemoteStates) else None
                with use_prefetched(None if ranges is None else fetch_now(ranges)):
                    states.read(wanted, {time: state}, cells, keep_nan=True)
                values[row, present] = state[inside] * std + mean
        return values.reshape(*times.shape, *channels.shape, *rows.shape, *columns.shape)


def _with_levels(data: xr.Dataset, name: str, levels: list[float], units: str) -> xr.Dataset:
    """Keep only these levels of the source's vertical coordinate, and of what lies along it."""
    attributes = {"units": units} if units else {}
    if name in data.indexes:
        attributes |= data[name].attrs
        data = data.reindex(
            {name: levels}, method="nearest", tolerance=1e-6 * max(map(abs, levels))
        )
    elif name in data.variables:  # it is an auxiliary coordinate
        data = data.drop_dims(data[name].dims)
    return data.assign_coords({name: (name, levels, attributes)})


def _attributes(info: ChannelInfo, *, has_levels: bool) -> dict[str, Any]:
    attributes: dict[str, Any] = {"units": info.units}
    if info.level is not None and not has_levels:
        attributes |= {"level": info.level, "level_units": info.level_units}
    return {name: value for name, value in attributes.items() if value != ""}
