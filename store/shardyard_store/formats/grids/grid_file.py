"""Opening one Zarr store or NetCDF file through xarray, and reading its coordinates."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cftime
import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import NetCDF4DataStore

from shardyard_store.errors import ShardyardError, SourceError
from shardyard_store.formats.grids.file_types import is_netcdf, is_zarr
from shardyard_store.formats.grids.layouts import Axes
from shardyard_store.formats.grids.times import Times

PathOrDataset = Path | xr.Dataset

# The NetCDF library is not thread-safe, and xarray locks only some of its calls.
_netcdf_lock = threading.RLock()
os.register_at_fork(
    before=_netcdf_lock.acquire,
    after_in_parent=_netcdf_lock.release,
    after_in_child=_netcdf_lock._at_fork_reinit,  # type: ignore[attr-defined]
)


@dataclass(frozen=True, eq=False)
class GridFile:
    """One Zarr store, NetCDF file or xarray dataset, opened lazily."""

    path: Path | None
    """None for an xarray dataset that the caller opened."""
    data: xr.Dataset
    axes: Axes
    is_zarr: bool = False
    netcdf: NetCDF4DataStore | None = None

    @classmethod
    def open(cls, source: PathOrDataset) -> "GridFile":
        if isinstance(source, xr.Dataset):
            return cls(None, source, Axes.of(source))
        if not source.exists():
            raise SourceError(f"{source} does not exist. Check the path.")
        zarr = is_zarr(source)
        if not zarr and not is_netcdf(source):
            raise SourceError(
                f"{source} is neither a Zarr store nor a NetCDF file. For the files in a folder, "
                "write a pattern, such as FOLDER/*.nc."
            )
        options: dict[str, Any] = {"decode_times": False, "decode_timedelta": False, "cache": False}
        with _read_errors(source):
            if zarr:
                # Consolidated metadata saves little on a local disk, and may be out of date.
                data = xr.open_dataset(source, engine="zarr", consolidated=False, **options)
                return cls(source, data, Axes.of(data), is_zarr=True)
            with _netcdf_lock, NetCDF4DataStore.open(str(source)) as netcdf:  # type: ignore[no-untyped-call]
                _require_not_truncated(source, netcdf.ds)
                data = xr.open_dataset(netcdf, **options)
            return cls(source, data, Axes.of(data), netcdf=netcdf)

    def __str__(self) -> str:
        return str(self.path or "The xarray dataset")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap every read of values in this, to get SourceError for any failure.

        A NetCDF file is locked during the block and closed after it, so that other programs can
        write to it.
        """
        with _read_errors(self):
            if self.netcdf is None:
                yield
                return
            with _netcdf_lock, self.netcdf:
                yield

    def times(self) -> Times:
        variable = self.data.variables.get(self.axes.time)
        if variable is None or not variable.size:
            raise SourceError(f"{self} has no times. It needs a coordinate `time`, with dates.")
        values = variable.values
        if values.dtype.kind in "fM" and np.isnan(values).any():
            raise SourceError(f"{self}: some of its times are missing. Restore its `time`.")
        try:
            if values.dtype.kind == "M":
                calendar = variable.encoding.get("calendar", "proleptic_gregorian")
                times = Times.of_dates(values.astype("datetime64[s]"), calendar)
            else:
                if values.dtype.kind != "O":
                    calendar = variable.attrs.get("calendar", "standard").lower()
                    values = cftime.num2date(values, variable.attrs.get("units", ""), calendar)
                times = Times.of_dates(values, values[0].calendar)
        except (ValueError, TypeError, AttributeError, OverflowError) as error:
            raise SourceError(
                f"{self}: its times are no dates ({error}). Give `{self.axes.time}` a calendar, "
                "and units such as 'days since 2000-01-01'."
            ) from error
        times.require_increasing(str(self))
        return times

    def coordinates(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The latitudes and longitudes, or the cells' indices if the file has no coordinates."""
        latitudes, longitudes = (self.data[name].values for name in self.axes[1:])
        return latitudes.astype(np.float64), longitudes.astype(np.float64)

    def require_same_grid(self, other: "GridFile") -> None:
        for name, ours, theirs in zip(
            self.axes[1:], self.coordinates(), other.coordinates(), strict=True
        ):
            if ours.shape != theirs.shape or (
                name in self.data.variables and not np.allclose(ours, theirs, atol=1e-4)
            ):
                raise SourceError(
                    f"{self} has another `{name}` than {other}. Nothing is regridded, so they "
                    "must share one grid."
                )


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
