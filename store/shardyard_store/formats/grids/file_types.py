"""Detecting Zarr stores and NetCDF files by their content, without importing xarray."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shardyard_store.errors import SourceError
from shardyard_store.io.lfs import refuse_pointer

NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf")
ZARR_MARKERS = ("zarr.json", ".zgroup")

_ADVICE = {
    b"PK\x03\x04": "It is a zip archive, whatever its name. Unzip it, and name the files inside.",
    b"GRIB": "It is GRIB. Convert it, as with cfgrib or grib_to_netcdf.",
    b"\x1f\x8b": "It is compressed with gzip. Decompress it.",
}


def is_zarr(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in ZARR_MARKERS)


def is_netcdf(path: Path) -> bool:
    return _signature(path) in (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")


def not_a_grid_error(path: Path) -> SourceError:
    advice = "For the files in a folder, write a pattern, such as FOLDER/*.nc."
    if os.path.isfile(path):
        refuse_pointer(path)
        known = (text for start, text in _ADVICE.items() if _signature(path).startswith(start))
        advice = next(known, "If it is a download that failed, fetch it again.")
    return SourceError(
        f"{path} is neither a Zarr store nor a NetCDF file, so it cannot be read as a grid. "
        f"{advice}"
    )


def only_fill_warning(channel: str, keys: Sequence[str], where: str) -> str:
    """The warning about times that Zarr would also give if they had never been written."""
    more = f" and {len(keys) - 5:,} more times" if keys[5:] else ""
    return (
        f"{where}: '{channel}' holds nothing but Zarr's fill value at {', '.join(keys[:5])}{more}. "
        "That is read as data. If those chunks were lost or never written, restore them."
    )


def _signature(path: Path) -> bytes:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read(4)
    return b""
