"""Opening one Zarr store or NetCDF file through xarray, and reading its coordinates."""

import os
import pickle
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import cftime
import cloudpickle
import netCDF4
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import NetCDF4DataStore

from shardyard_store.errors import ShardyardError, SourceError, UsageError
from shardyard_store.formats.grids.axes import Axes, has_dates
from shardyard_store.formats.grids.decoding import MissingData, unpack
from shardyard_store.formats.grids.file_types import is_netcdf, is_zarr, not_a_grid_error
from shardyard_store.formats.grids.selection import NOTHING, Select, chosen_values, position_of
from shardyard_store.formats.grids.times import NO_CALENDAR, Times

# The NetCDF library is not thread-safe, and xarray locks only some of its calls.
_netcdf_lock = threading.RLock()
os.register_at_fork(
    before=_netcdf_lock.acquire,
    after_in_parent=_netcdf_lock.release,
    after_in_child=_netcdf_lock._at_fork_reinit,  # type: ignore[attr-defined]
)
_OPEN_OPTIONS: dict[str, Any] = {
    "mask_and_scale": False,
    "decode_times": False,
    "decode_timedelta": False,
    "cache": False,
}


class RemoteZarr(Protocol):
    """A Zarr store at a URL. `str` gives the URL without credentials."""

    can_list: bool
    """Whether the server lists objects. If not, the store's metadata must be consolidated."""

    def store(self) -> Any:
        """The store as the Zarr library reads it."""

    def probe(self, array: str, keys: Iterable[str], total: int) -> None:
        """Ask for the stamps of these chunks at once. The array has `total` chunks."""

    def stamp(self, key: str) -> str | None:
        """Text that changes with the object's content, or None if there is no such object."""

    def keep(self, keys: Iterable[str]) -> None:
        """Note that these chunks will be read again."""


Openable = Path | xr.Dataset | RemoteZarr


class Coordinates(NamedTuple):
    """A file's horizontal coordinates. Each is None if the file lacks it."""

    y: NDArray[np.float64] | None
    x: NDArray[np.float64] | None
    latitudes: NDArray[np.float64] | None
    longitudes: NDArray[np.float64] | None
    """Latitudes and longitudes are both vectors, or both (y, x)."""


class GridFile:
    """One Zarr store, NetCDF file or xarray dataset, opened lazily and not yet decoded."""

    def __init__(
        self,
        source: Openable,
        whole: xr.Dataset,
        select: Select,
        netcdf: NetCDF4DataStore | None = None,
    ) -> None:
        self.path = source if isinstance(source, Path) else None
        self.remote = None if isinstance(source, Path | xr.Dataset) else source
        self.is_zarr = netcdf is None and not isinstance(source, xr.Dataset)
        self.whole = whole
        self._netcdf = netcdf
        self._reopened = {os.getpid(): whole}
        self.selected: dict[str, int] = {}
        """The index that `select` picks along each of its dimensions."""
        self.choices: dict[str, list[Any]] = {}
        """The values that the file has for each name in `select`."""
        with self.reading():
            self.data = self._select(select)
            """The file after `select`."""
            self.axes = Axes.of(self.data)

    @classmethod
    def open(cls, source: Openable, select: Select = NOTHING) -> "GridFile":
        if isinstance(source, xr.Dataset):
            return cls(source, source, select)
        if not isinstance(source, Path):
            with _read_errors(source):
                return cls(source, _open_zarr(source.store(), not source.can_list), select)
        if not source.exists():
            raise SourceError(f"{source} does not exist. Check the path.")
        if not is_zarr(source) and not is_netcdf(source):
            raise not_a_grid_error(source)
        with _read_errors(source):
            if is_zarr(source):
                return cls(source, _open_zarr(source, consolidated=False), select)
            with _netcdf_lock, NetCDF4DataStore.open(str(source)) as netcdf:  # type: ignore[no-untyped-call]
                _require_not_truncated(source, netcdf.ds)
                return cls(source, xr.open_dataset(netcdf, **_OPEN_OPTIONS), select, netcdf)

    def __str__(self) -> str:
        return str(self.path or self.remote or "The xarray dataset")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap every read of values in this, to get SourceError for any failure.

        A NetCDF file is locked during the block and closed after it, so that other programs can
        write to it.
        """
        with _read_errors(self):
            if self._netcdf is None:
                yield
                return
            with _netcdf_lock, self._netcdf:
                yield

    def stored(self, name: str, indexers: Mapping[str, Any] = {}) -> xr.Variable:
        """Read a part of a variable as it is stored. Call it inside `reading()`."""
        variable = self.whole.variables[name]
        if not self.path and not self.remote and not variable._in_memory:
            variable = self._in_this_process().variables[name]
        part = variable.isel({**self.selected, **indexers}, missing_dims="ignore")
        # A pool of Dask's threads does not survive a fork either.
        return part.compute(scheduler="synchronous") if part.chunks else part.copy(False).load()

    def values(self, name: str, indexers: Mapping[str, Any] = {}) -> xr.Variable:
        """Read a small variable, such as a coordinate, as xarray decodes it."""
        with self.reading():
            stored = self.stored(name, indexers)
            return xr.Variable(stored.dims, unpack(stored, stored.values))

    def values_along(self, name: str) -> list[Any]:
        """The values that `select` may name for a dimension or a scalar. Durations are in hours."""
        if name not in self.whole.variables:
            return list(range(self.whole.sizes[name]))
        values = np.ravel(self.values(name).values)
        values = values / np.timedelta64(1, "h") if values.dtype.kind == "m" else values
        return [each.decode() if isinstance(each, bytes) else each for each in values.tolist()]

    def missing_data(self, name: str) -> MissingData:
        variable = self.whole.variables[name]
        kind = np.dtype(variable.encoding.get("dtype", variable.dtype)).str[1:]
        # NetCDF's backends note the source. Zarr has no default fill value besides its own.
        from_netcdf = "source" in variable.encoding and "chunks" not in variable.encoding
        has_default = from_netcdf and not self.is_zarr and kind not in ("i1", "u1")
        return MissingData(variable, netCDF4.default_fillvals.get(kind) if has_default else None)

    def groups(self) -> list[str]:
        """The names of a NetCDF file's groups."""
        with self.reading():
            return list(self._netcdf.ds.groups) if self._netcdf else []

    def units(self, name: str) -> str:
        return str(self.whole.variables[name].attrs.get("units", "")) if name else ""

    def has_time(self, name: str) -> bool:
        """Whether a variable lies along the time axis, or the file holds one dated time."""
        axes = self.axes
        return axes.time in self.data.variables[name].dims if axes.time else bool(axes.dates)

    def scalars_of(self, name: str, scalars: Iterable[str]) -> list[str]:
        """The scalar coordinates that describe the variable `name`."""
        found = []
        for scalar in scalars:
            dimensions = self.whole.variables[scalar].dims  # it has one if `select` picked it
            owners = self._owners.get(scalar, [name])
            if dimensions[0] in self.whole.variables[name].dims if dimensions else name in owners:
                found.append(scalar)
        return found

    @cached_property
    def times(self) -> Times:
        name = self.axes.dates
        if not name or not self.data.variables[name].size:
            raise SourceError(f"{self} has no times. It needs a coordinate `time`, with dates.")
        variable, values = self.data.variables[name], np.ravel(self.values(name).values)
        is_missing = values.dtype.kind in "fM" and np.isnan(values).any()
        if is_missing or self.missing_data(name).is_unwritten(values):
            raise SourceError(f"{self}: some of its times are missing. Restore its `{name}`.")
        try:
            times = _decode_times(variable, values)
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise SourceError(
                f"{self}: its times are no dates ({error}). Give `{name}` a calendar, "
                "and units such as 'days since 2000-01-01'."
            ) from error
        times.require_increasing(str(self))
        return times

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.sizes[self.axes.y], self.data.sizes[self.axes.x]

    def coordinates(self) -> Coordinates:
        axes = self.axes

        def read(name: str) -> NDArray[np.float64] | None:
            if name not in self.data.variables or self.data[name].dtype.kind not in "fiu":
                return None
            found = self.values(name, {axes.time: 0})
            return found.transpose(axes.y, axes.x, missing_dims="ignore").values.astype(np.float64)

        return Coordinates(*map(read, (axes.y, axes.x, axes.latitude, axes.longitude)))

    @cached_property
    def _owners(self) -> dict[str, list[str]]:
        """For each coordinate, the variables that list it in their `coordinates` attribute."""
        owners: dict[str, list[str]] = {}
        for name, variable in self.whole.variables.items():
            for coordinate in str(variable.encoding.get("coordinates") or "").split():
                owners.setdefault(coordinate, []).append(str(name))
        return owners

    def _select(self, select: Select) -> xr.Dataset:
        """Pick the values of `select`, and drop the variables that only have other values."""
        whole, dropped = self.whole, set()
        for name, wanted in chosen_values(select).items():
            coordinate = whole.variables.get(name)
            if name not in whole.dims and (coordinate is None or coordinate.ndim):
                continue
            if coordinate is not None and has_dates(coordinate):
                raise UsageError(f"`select` cannot pick a time of '{name}'. Use `start` and `end`.")
            self.choices[name] = self.values_along(name)
            position = position_of(wanted, self.choices[name])
            if name not in whole.dims:
                owners = (v for v in map(str, whole.data_vars) if self.scalars_of(v, [name]))
                dropped |= set(owners if position is None else ())
            elif position is None:
                dropped |= {str(v) for v, each in whole.variables.items() if name in each.dims}
            else:
                self.selected[name] = position
        return whole.drop_vars(dropped).isel(self.selected, missing_dims="ignore")

    def _in_this_process(self) -> xr.Dataset:
        """The user's lazy dataset, with connections of its own if this process was forked.

        A bucket's client is tied to its parent's event loop, and unpickling makes a new one. The
        parent's stays referenced, since closing it here would close its connections.
        """
        if (process := os.getpid()) not in self._reopened:
            lazy = [name for name, each in self.whole.variables.items() if not each._in_memory]
            self._reopened[process] = pickle.loads(cloudpickle.dumps(self.whole[lazy]))
        return self._reopened[process]


def _open_zarr(store: Any, consolidated: bool) -> xr.Dataset:
    # Consolidated metadata may be out of date, so it is only for servers that cannot list.
    return xr.open_dataset(store, engine="zarr", consolidated=consolidated, **_OPEN_OPTIONS)


def _decode_times(variable: xr.Variable, values: NDArray[Any]) -> Times:
    if values.dtype.kind == "M":
        calendar = variable.encoding.get("calendar", "proleptic_gregorian")
        return Times.of_dates(values.astype("datetime64[s]"), calendar)
    is_number = values.dtype.kind in "fiu" and not has_dates(variable)
    if is_number and "calendar" not in variable.attrs and (values == np.rint(values)).all():
        return Times(NO_CALENDAR, values.astype(np.int64))
    if values.dtype.kind != "O":
        calendar = variable.attrs.get("calendar", "standard").lower()
        units = variable.attrs.get("units", "")
        if units.startswith("nanoseconds"):  # xarray writes them, and cftime has no such unit
            values, units = values // 1000, units.replace("nano", "micro")
        values = cftime.num2date(values, units, calendar)
    return Times.of_dates(values, values[0].calendar)


def _require_not_truncated(path: Path, netcdf: Any) -> None:
    """Refuse a truncated classic NetCDF file: the library would read zeros past its end."""
    if netcdf.data_model.startswith("NETCDF3"):
        needed = sum(int(each.size) * each.dtype.itemsize for each in netcdf.variables.values())
        if (found := path.stat().st_size) < needed:
            raise SourceError(
                f"{path} is cut short: it has {found:,} bytes, and its values alone take "
                f"{needed:,}. Restore it."
            )


@contextmanager
def _read_errors(what: object) -> Iterator[None]:
    """Turn a library's error in the block into a SourceError that names `what`."""
    try:
        yield
    except (ShardyardError, ImportError, MemoryError):
        raise
    except Exception as error:  # each codec and library has its own error types
        raise SourceError(f"Cannot read {what}: {error}. Restore it if it is damaged.") from error
