"""A synthetic ocean: warm and cold patches drift east, and a seasonal heat flux warms the surface.

It has OM4's layout and names, but none of its physics. Each state follows from the one before it
and the forcing, so there is something for an emulator to learn.
"""

import shutil
from pathlib import Path

import numpy as np
import xarray as xr

_LATITUDES = np.linspace(-75, 75, 16)
_LONGITUDES = np.arange(32) * 360 / 32
_STEPS_PER_YEAR = 36
_YEARS = 3


def write_ocean(path: Path) -> None:
    """Write three years of ten-day steps in a 360-day calendar, unless `path` exists."""
    if path.exists():
        return
    draft = path.with_name(f".{path.name}")
    shutil.rmtree(draft, ignore_errors=True)
    ocean = _simulate()
    year = {
        name: {"chunks": (_STEPS_PER_YEAR, *ocean[name].shape[1:])} for name in ("thetao", "hfds")
    }
    ocean.to_zarr(draft, encoding=year, consolidated=False)
    draft.rename(path)


def _simulate() -> xr.Dataset:
    rng = np.random.default_rng(0)
    lat, lon = np.deg2rad(np.meshgrid(_LATITUDES, _LONGITUDES, indexing="ij"))

    def patches() -> np.ndarray:
        waves = zip(range(1, 5), *rng.uniform(0, 2 * np.pi, (2, 4)), strict=True)
        return np.asarray(sum(np.sin(k * lon + a) * np.cos(k * lat + b) for k, a, b in waves))

    anomaly = np.stack([patches(), patches()])
    states, fluxes = [], []
    for step in range(_YEARS * _STEPS_PER_YEAR):
        flux = 40 * np.sin(2 * np.pi * step / _STEPS_PER_YEAR) * np.sin(lat) + 30 * patches()
        states.append(anomaly + np.multiply.outer([12, 6], np.cos(lat)))
        fluxes.append(flux)
        surface, below = np.roll(anomaly, 1, axis=-1)
        anomaly = np.stack([0.9 * surface + flux / 50, 0.8 * below + 0.15 * surface])

    from_island = np.hypot(lat - 0.3, (lon - np.pi) / 1.5)
    water = np.stack([from_island > 0.35, from_island > 0.5])
    time = {"units": "days since 2000-01-01 12:00", "calendar": "360_day"}
    ocean = xr.Dataset(
        {
            "thetao": (("time", "lev", "y", "x"), np.where(water, states, np.nan).astype("f4")),
            "hfds": (("time", "y", "x"), np.where(water[0], fluxes, np.nan).astype("f4")),
            "wetmask": (("lev", "y", "x"), water),
        },
        coords={
            "time": ("time", 10 * np.arange(len(states)), time),
            "lev": [2.5, 10.0],
            "y": _LATITUDES,
            "x": _LONGITUDES,
        },
        attrs={"title": "A synthetic ocean, made by Shardyard's demo"},
    )
    ocean["thetao"].attrs["units"], ocean["hfds"].attrs["units"] = "degC", "W m-2"
    return ocean
