"""The pandera checks of a span: on the source's values, and on the Zarr store that is written."""

from pathlib import Path
from typing import Any

import numpy as np
import pandera.xarray as pandera
import xarray as xr
from numpy.typing import NDArray
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaError as PanderaError
from pandera.errors import SchemaErrors as PanderaErrors

from shardyard_assets.recipes.interface import SchemaError
from shardyard_store.formats.grids import packed
from shardyard_store.formats.grids.grid import Floats, Grid
from shardyard_store.formats.grids.times import NO_CALENDAR, Times

_ROUND_FILL_VALUES = (1e20, 1e30, 1e34, 1e35, 1e36, 1e37, 1e38, np.inf)
# The defaults of GRIB, GrADS, NetCDF and GDAL.
_TOOL_FILL_VALUES = (9.999e20, 9.99e33, 9.969209968386869e36, 3.4028234e38)
_FILL_VALUES = np.array(sorted(_ROUND_FILL_VALUES + _TOOL_FILL_VALUES), np.float32)


def check_state(state: Floats, grid: Grid, where: str) -> None:
    """Check one time's raw values for infinity and undeclared fill values on water.

    Land may hold anything, and water may be NaN.
    """

    def first_fill_value(values: Floats) -> list[tuple[int, ...]]:
        huge = np.abs(values) >= _FILL_VALUES[0]
        huge &= grid.mask
        huge[huge] = np.isin(np.abs(values[huge]), _FILL_VALUES)
        return list(map(tuple, np.argwhere(huge)[:1])) if huge.any() else []

    check = pandera.Check(
        lambda array: not first_fill_value(array.values), name="no fill value on water"
    )
    schema = pandera.DataArraySchema(
        dtype=np.float32,
        dims=packed.dimensions_of(grid),
        shape=grid.mask.shape,
        nullable=True,
        checks=check,
    )
    try:
        _validate(schema, xr.DataArray(state, dims=packed.dimensions_of(grid)), where)
    except SchemaError:
        for channel, lat, lon in first_fill_value(state):
            latitude, longitude = grid.place_of(lat, lon)
            raise SchemaError(
                f"{where}: '{grid.channels.names[channel]}' is {state[channel, lat, lon]:g} on "
                f"water, at latitude {latitude:g} and longitude {longitude:g}. If that means no "
                "value, declare it as the variable's `_FillValue`, or mask the cell."
            ) from None
        raise


def check_range(stored: NDArray[Any], grid: Grid, where: str) -> None:
    """Check that a normalised state has not overflowed its stored type."""
    for channel in np.flatnonzero(np.isinf(stored).any(axis=(1, 2)))[:1]:
        raise SchemaError(
            f"{where}: '{grid.channels.names[channel]}' has a value that is over "
            f"{np.finfo(stored.dtype).max:g} deviations from its mean, which {stored.dtype.name} "
            "cannot hold. Correct the value or the statistics, or leave `dtype` out."
        )


def check_packed(folder: Path, grid: Grid, dtype: np.dtype[Any]) -> list[str]:
    """Read a packed span back through xarray, one time at a time. Returns the times' keys."""
    schema = pandera.DataArraySchema(
        dtype=dtype.type,
        dims=packed.dimensions_of(grid),
        shape=grid.mask.shape,
        coords=["channel", "lat", "lon"],
        nullable=False,
        checks=[
            pandera.Check(lambda array: bool(np.isfinite(array.values).all()), name="finite"),
            pandera.Check(lambda array: not ((array.values != 0) > grid.mask).any(), name="land"),
        ],
    )
    with xr.open_dataset(folder, engine="zarr", decode_times=False, cache=False) as store:
        keys = Times(store["time"].attrs.get("calendar", NO_CALENDAR), store["time"].values).keys()
        for index, key in enumerate(keys):
            _validate(
                schema, store[packed.VARIABLE][index].load(), f"The normalised state at {key}"
            )
    return keys


def _validate(schema: pandera.DataArraySchema, array: xr.DataArray, where: str) -> None:
    # By default pandera checks only the metadata of lazy arrays, and environment variables can turn
    # it off altogether.
    with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        try:
            schema.validate(array)
        except (PanderaError, PanderaErrors) as error:
            raise SchemaError(f"{where} breaks its schema: {error}") from None
