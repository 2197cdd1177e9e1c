"""Telling Zarr stores and NetCDF files by their content, without xarray."""

from contextlib import suppress
from pathlib import Path


def is_zarr(path: Path) -> bool:
    return (path / "zarr.json").is_file() or (path / ".zgroup").is_file()


def is_netcdf(path: Path) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4) in (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF")
    return False
