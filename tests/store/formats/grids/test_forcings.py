"""The computed forcings, against Spencer's series and published values."""

import cftime
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardyard_store.formats.grids.forcings import compute_forcing
from shardyard_store.formats.grids.times import Times


def forcing(name, date, latitude=0.0, longitude=0.0, calendar="standard"):
    time = Times.of_dates([date], calendar)
    return compute_forcing(name, time, np.array(latitude), np.array(longitude))


def spencer(day, hour, latitude, longitude):
    """Spencer's Fourier series (1971), as NOAA's solar calculator sheet has them."""
    angle = 2 * np.pi * (day + (hour - 12) / 24) / 365

    def series(constant, *terms):
        waves = [f(n * angle) for n in (1, 2, 3) for f in (np.cos, np.sin)]
        return constant + sum(a * b for a, b in zip(terms, waves, strict=False))

    declination = series(0.006918, -0.399912, 0.070257, -0.006758, 0.000907, -0.002697, 0.00148)
    minutes = 229.18 * series(0.000075, 0.001868, -0.032077, -0.014615, -0.040849)
    nearness = series(1.00011, 0.034221, 0.00128, 0.000719, 0.000077)
    hour_angle = np.radians(15 * (hour + minutes / 60 - 12) + longitude)
    latitude = np.radians(latitude)
    height = np.sin(latitude) * np.sin(declination)
    height += np.cos(latitude) * np.cos(declination) * np.cos(hour_angle)
    return 1361 * nearness * max(height, 0)


@given(
    st.sampled_from(["standard", "noleap"]),
    st.integers(0, 364),
    st.integers(0, 23),
    st.integers(-90, 90),
    st.integers(-180, 360),
)
def test_insolation_agrees_with_an_independent_formula(calendar, day, hour, latitude, longitude):
    date = cftime.num2date(24 * day + hour, "hours since 2022-01-01", calendar)
    found = forcing("insolation", date, latitude, longitude, calendar)
    assert found == pytest.approx(spencer(day, hour, latitude, longitude), abs=12)


def test_insolation_has_its_textbook_values():
    # The sun is 0.9833 AU away at perihelion, and 1.0167 AU at aphelion.
    overhead = np.arange(-90, 90, 0.25)[:, None], np.arange(-10, 10, 0.25)
    for date, distance in (("2020-01-05T12:00", 0.9833), ("2020-07-04T12:00", 1.0167)):
        strongest = forcing("insolation", date, *overhead).max()
        assert strongest == pytest.approx(1361 / distance**2, abs=0.5)
    poles = forcing("insolation", "2020-06-21T00:00", [90, -90], [0, 0])
    assert poles == pytest.approx([1361 / 1.0163**2 * np.sin(np.radians(23.44)), 0], abs=0.5)


@pytest.mark.parametrize(
    ("date", "calendar", "turns"),
    [
        ("2020-01-01T00:00", "standard", (0, 0)),
        ("2020-07-02T06:00", "standard", (0.25, 183.25 / 366)),
        ("0001-04-01T18:00", "360_day", (0.75, 90.75 / 360)),
    ],
)
def test_the_clock_and_the_year_each_turn_once(date, calendar, turns):
    for name, turn in zip(("hour", "day_of_year"), turns, strict=True):
        found = [forcing(f"{f}_{name}", date, calendar=calendar) for f in ("sin", "cos")]
        assert found == pytest.approx([np.sin(2 * np.pi * turn), np.cos(2 * np.pi * turn)])
