"""Where a source's cells lie: its latitudes and longitudes, in the region that `select` picks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardyard_store.formats.grids.grid import Cells, field_dimensions
from shardyard_store.formats.grids.grid_file import Coordinates, GridFile
from shardyard_store.formats.grids.metadata import Coordinate
from shardyard_store.formats.grids.selection import Region, Select

_RESERVED_NAMES = ("time", "lat", "lon", "y", "x")
_DROPPED_ATTRIBUTES = ("bounds", "edges", "coordinates", "grid_mapping", "cell_measures")


class Geometry:
    def __init__(self, file: GridFile, select: Select) -> None:
        self._file = file
        self.of_file = y, x, latitudes, longitudes = file.coordinates()
        """The coordinates of the file's whole grid."""
        self._names = file.axes.latitude, file.axes.longitude
        self.is_geographic = latitudes is not None or _are_degrees(file, self.of_file)
        """Whether `latitudes` and `longitudes` are degrees, and not y and x or cell indices."""
        if latitudes is None or longitudes is None or _are_a_mesh_of_the_axes(self.of_file):
            self._names = file.axes.y, file.axes.x
            latitudes, longitudes = (
                np.arange(size, dtype=np.float64) if axis is None else axis
                for axis, size in zip((y, x), file.shape, strict=True)
            )
        named = {} if y is None or x is None else {"y": y[:, None], "x": x}
        if self.is_geographic:
            named |= {"lat": _as_column(latitudes), "lon": longitudes}
        self.region = region = Region.of(select, file.shape, named, str(file))
        if latitudes.ndim == 1:
            self.latitudes, self.longitudes = latitudes[region.rows], longitudes[region.columns]
        else:
            self.latitudes, self.longitudes = region.cut(latitudes), region.cut(longitudes)

    def of_cells(self, cells: Cells) -> tuple[NDArray[Any], NDArray[Any]]:
        """The latitudes and longitudes of some cells, in shapes that broadcast to theirs."""
        if self.latitudes.ndim == 1:
            return self.latitudes[cells[0], None], self.longitudes[cells[1]]
        return self.latitudes[cells], self.longitudes[cells]

    def coordinates(self) -> dict[str, Coordinate]:
        """`lat`, `lon`, and the file's other coordinates that vary only in space."""
        file, axes = self._file, self._file.axes
        dimensions = field_dimensions(self.latitudes)
        renamed = dict(zip((axes.y, axes.x), dimensions, strict=True))
        is_regular = self.latitudes.ndim == 1
        found = {
            name: Coordinate((name,) if is_regular else dimensions, values, self._attributes(own))
            for name, own, values in zip(
                ("lat", "lon"), self._names, (self.latitudes, self.longitudes), strict=True
            )
        }
        for name, variable in sorted(file.data.coords.variables.items(), key=lambda c: str(c[0])):
            is_spatial = variable.ndim and set(variable.dims) <= {*renamed, *axes.levels}
            if name in renamed:
                is_wanted = not is_regular
            else:
                is_wanted = name not in (
                    *self._names,
                    axes.latitude,
                    axes.longitude,
                    *_RESERVED_NAMES,
                )
            if is_spatial and is_wanted and variable.dtype.kind in "fiub":
                cells = {axes.y: self.region.rows, axes.x: self.region.columns}
                values = file.values(str(name)).isel(cells, missing_dims="ignore")
                found[renamed.get(str(name), str(name))] = Coordinate(
                    tuple(renamed.get(str(each), str(each)) for each in values.dims),
                    np.ascontiguousarray(values.values, values.dtype.newbyteorder("=")),
                    self._attributes(str(name)),
                )
        return found

    def _attributes(self, name: str) -> dict[str, str]:
        variable = self._file.data.variables.get(name)
        return {
            key: value
            for key, value in ({} if variable is None else variable.attrs).items()
            if isinstance(value, str) and key not in _DROPPED_ATTRIBUTES and key[0] != "_"
        }


def _are_degrees(file: GridFile, coordinates: Coordinates) -> bool:
    """Whether axes that are named y and x, and not marked, hold latitudes and longitudes."""
    y, x, _, _ = coordinates
    if y is None or x is None or np.array_equal(y, np.arange(len(y))):
        return False
    attributes = file.data.variables[file.axes.y].attrs
    is_plain = "standard_name" not in attributes and file.axes.y.lower() != "rlat"
    has_degrees = str(attributes.get("units", "degrees")).startswith("deg")
    return bool(is_plain and has_degrees and np.abs(y).max() <= 90 and np.ptp(x) <= 400)


def _are_a_mesh_of_the_axes(coordinates: Coordinates) -> bool:
    """Whether 2-D latitudes and longitudes only repeat the y and x axes, as OM4's do."""
    y, x, latitudes, longitudes = coordinates
    if y is None or x is None or latitudes is None or longitudes is None or latitudes.ndim == 1:
        return False
    offsets = latitudes - y[:, None], (longitudes - x + 180) % 360 - 180
    return all(np.allclose(each, 0, atol=0.01) for each in offsets)


def _as_column(latitudes: NDArray[np.float64]) -> NDArray[np.float64]:
    return latitudes[:, None] if latitudes.ndim == 1 else latitudes
