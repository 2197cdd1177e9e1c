"""The boundary channels that are computed from the time and the place, and need no source."""

import math
from typing import Any, NamedTuple

import cftime
import numpy as np
from numpy.typing import NDArray

from shardyard_store.formats.grids.times import DAY, Times

_SOLAR_CONSTANT = 1361.0
_J2000 = 10_957.5
"""Noon on 2000-01-01, in days since 1970."""
_YEAR = 365.2422


class Forcing(NamedTuple):
    """A computed channel. Its statistics are fixed, so a time has one value in every dataset."""

    units: str = "1"
    mean: float = 0.0
    std: float = 1.0


FORCINGS = {
    "sin_hour": Forcing(),
    "cos_hour": Forcing(),
    "sin_day_of_year": Forcing(),
    "cos_day_of_year": Forcing(),
    "insolation": Forcing("W m-2", 340.0, 440.0),  # about the mean and deviation over the globe
}


def compute_forcing(
    name: str, time: Times, latitudes: NDArray[Any], longitudes: NDArray[Any]
) -> float | NDArray[np.float64]:
    """A forcing at the one time in `time`. The coordinates must broadcast to (y, x)."""
    seconds = int(time.seconds[0])
    day_fraction = seconds % DAY / DAY
    if name == "insolation":
        days = seconds / DAY - _J2000
        if time.calendar not in ("standard", "proleptic_gregorian"):
            days = _year_fraction(time) * _YEAR  # a model's year stands for the seasons' cycle
        return _insolation(days, day_fraction, latitudes, longitudes)
    angle = math.tau * (day_fraction if name.endswith("hour") else _year_fraction(time))
    return math.sin(angle) if name.startswith("sin") else math.cos(angle)


def _year_fraction(time: Times) -> float:
    [date] = time.dates()
    start = cftime.datetime(date.year, 1, 1, calendar=time.calendar)
    end = start.replace(year=date.year + 1 or int(not start.has_year_zero))
    return float((date - start) / (end - start))


def _insolation(
    days: float, day_fraction: float, latitudes: NDArray[Any], longitudes: NDArray[Any]
) -> NDArray[np.float64]:
    """The sunlight on a level surface at the top of the atmosphere, `days` after J2000.

    The sun's place is from the Astronomical Almanac's low-precision formulas.
    """
    mean_longitude = math.radians(280.460 + 0.9856474 * days)
    anomaly = math.radians(357.528 + 0.9856003 * days)
    centre = math.radians(1.915 * math.sin(anomaly) + 0.020 * math.sin(2 * anomaly))
    longitude, obliquity = mean_longitude + centre, math.radians(23.439 - 4e-7 * days)
    distance = 1.00014 - 0.01671 * math.cos(anomaly) - 0.00014 * math.cos(2 * anomaly)
    declination = math.asin(math.sin(obliquity) * math.sin(longitude))
    ascension = math.atan2(math.cos(obliquity) * math.sin(longitude), math.cos(longitude))
    equation_of_time = mean_longitude - ascension
    hour_angle = math.tau * (day_fraction - 0.5) + equation_of_time + np.radians(longitudes)
    latitude = np.radians(latitudes)
    cos_zenith = np.cos(latitude) * math.cos(declination) * np.cos(hour_angle)
    cos_zenith += np.sin(latitude) * math.sin(declination)
    flux: NDArray[np.float64] = _SOLAR_CONSTANT / distance**2 * np.maximum(cos_zenith, 0)
    return flux
