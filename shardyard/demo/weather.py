"""A synthetic atmosphere: waves travel east, and the sun warms the ground beneath them.

It has the names and the files of ERA5's downloads, but none of its physics. A wave's direction
shows only in two states together, so an emulator needs two inputs.
"""

from pathlib import Path

import numpy as np
import xarray as xr

_LATITUDES = np.linspace(75, -75, 12)
_LONGITUDES = np.arange(24) * 15.0
_LEVELS = np.array([850.0, 500.0, 250.0])
_HOURS = 3
_GRID = ("latitude", "longitude")


def write_weather(folder: Path) -> None:
    """Write January and February 2020, every three hours, as two files a month and a static one."""
    folder.mkdir(parents=True, exist_ok=True)
    record = _simulate()
    for month, times in record.groupby("valid_time.month"):
        # Downloads may order their levels differently.
        levels = times[["z"]].sortby("pressure_level", ascending=month == 2)
        levels.to_netcdf(folder / f"2020-{month:02}-levels.nc")
        times[["t2m"]].to_netcdf(folder / f"2020-{month:02}-surface.nc")
    record[["lsm"]].to_netcdf(folder / "static.nc")


def _simulate() -> xr.Dataset:
    step = np.timedelta64(_HOURS, "h")
    times = np.arange("2020-01-01", "2020-03-01", step, dtype="datetime64[ns]")
    days = np.arange(len(times))[:, None, None] * _HOURS / 24
    lat, lon = np.deg2rad(np.meshgrid(_LATITUDES, _LONGITUDES, indexing="ij"))
    rng = np.random.default_rng(0)

    def waves(speed: float) -> np.ndarray:
        """Some run east and some west, all with one period."""
        shapes = zip((2, -3, 4, -1), *rng.uniform(0, 2 * np.pi, (2, 4)), strict=True)
        parts = (np.sin(k * lon - speed * days + a) * np.cos(k * lat + b) for k, a, b in shapes)
        return np.asarray(sum(parts))

    heights = [13_800, 54_000, 101_000]
    z = np.stack([mean + 400 * waves(1.5) for mean in heights], axis=1)
    land = np.sin(2 * lon) * np.cos(3 * lat) > 0.3
    sun = np.maximum(-np.cos(2 * np.pi * days + lon), 0) * np.cos(lat)
    t2m = 283 + 3 * waves(1.5) + 2 * sun
    variables = {
        "z": (("valid_time", "pressure_level", *_GRID), z, {"units": "m**2 s**-2"}),
        "t2m": (("valid_time", *_GRID), t2m, {"units": "K"}),
        "lsm": (_GRID, land, {"units": "(0 - 1)"}),
    }
    coordinates = {
        "valid_time": ("valid_time", times, {"standard_name": "time"}),
        "pressure_level": ("pressure_level", _LEVELS, {"units": "hPa", "positive": "down"}),
        "latitude": ("latitude", _LATITUDES, {"units": "degrees_north"}),
        "longitude": ("longitude", _LONGITUDES, {"units": "degrees_east"}),
    }
    title = "A synthetic atmosphere, made by Shardyard's demo"
    return xr.Dataset(variables, coordinates, {"title": title}).astype("f4")
