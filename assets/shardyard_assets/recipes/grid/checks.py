"""The pandera schemas of a span: of the values that go in, and of the store that comes out."""

from pathlib import Path

import numpy as np
import pandera.xarray as pandera
import xarray as xr
from pandera.config import ValidationDepth, config_context
from pandera.errors import SchemaError as PanderaError
from pandera.errors import SchemaErrors as PanderaErrors

from shardyard_assets.recipes.interface import SchemaError
from shardyard_store.formats.grids import packed
from shardyard_store.formats.grids.grid import Floats, Grid
from shardyard_store.formats.grids.times import Times

_ROUND = (1e20, 1e30, 1e34, 1e35, 1e36, 1e37, 1e38, np.inf)
_OF_TOOLS = (9.999e20, 9.99e33, 9.969209968386869e36, 3.4028234e38)  # GRIB, GrADS, NetCDF, GDAL
_USUAL_FILL_VALUES = np.array(sorted(_ROUND + _OF_TOOLS), np.float32)


def check_states(state: Floats, grid: Grid, where: str) -> None:
    """One time's stored values. Land may hold anything, and water may be NaN."""

    def faults(values: Floats) -> list[tuple[int, ...]]:
        huge = np.abs(values) >= _USUAL_FILL_VALUES[0]
        huge &= grid.mask
        huge[huge] = np.isin(np.abs(values[huge]), _USUAL_FILL_VALUES)
        return list(map(tuple, np.argwhere(huge)[:1])) if huge.any() else []

    check = pandera.Check(lambda array: not faults(array.values), name="no fill value on water")
    schema = pandera.DataArraySchema(
        dtype=np.float32,
        dims=packed.DIMENSIONS[1:],
        shape=grid.mask.shape,
        nullable=True,
        checks=check,
    )
    try:
        _validate(schema, xr.DataArray(state, dims=packed.DIMENSIONS[1:]), where)
    except SchemaError:
        for channel, lat, lon in faults(state):
            raise SchemaError(
                f"{where}: '{grid.channels.names[channel]}' is {state[channel, lat, lon]:g} on "
                f"water, at latitude {grid.latitudes[lat]:g} and longitude "
                f"{grid.longitudes[lon]:g}. If that means no value, declare it as the variable's "
                "`_FillValue`, or mask the cell."
            ) from None
        raise


def check_packed(folder: Path, grid: Grid) -> list[str]:
    """Read a packed span back through xarray, a time at once. Returns its times."""
    schema = pandera.DataArraySchema(
        dtype=np.float32,
        dims=packed.DIMENSIONS[1:],
        shape=grid.mask.shape,
        coords=list(packed.DIMENSIONS[1:]),
        nullable=False,
        checks=[
            pandera.Check(lambda array: bool(np.isfinite(array.values).all()), name="finite"),
            pandera.Check(lambda array: not ((array.values != 0) > grid.mask).any(), name="land"),
        ],
    )
    with xr.open_dataset(folder, engine="zarr", decode_times=False, cache=False) as store:
        keys = Times(store["time"].attrs["calendar"], store["time"].values).keys()
        for at, key in enumerate(keys):
            _validate(schema, store[packed.VARIABLE][at].load(), f"The normalised state at {key}")
    return keys


def _validate(schema: pandera.DataArraySchema, array: xr.DataArray, where: str) -> None:
    # By default pandera looks only at the metadata of lazy arrays, and its environment variables
    # can turn it off altogether.
    with config_context(validation_enabled=True, validation_depth=ValidationDepth.SCHEMA_AND_DATA):
        try:
            schema.validate(array)
        except (PanderaError, PanderaErrors) as error:
            raise SchemaError(f"{where} breaks its schema: {error}") from None
