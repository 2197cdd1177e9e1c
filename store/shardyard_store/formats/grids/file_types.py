"""Detecting Zarr stores and NetCDF files by their content, without importing xarray."""

import os
from contextlib import suppress
from pathlib import Path

NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf")


def is_zarr(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in ("zarr.json", ".zgroup"))


def is_netcdf(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4) in (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")
    return False
