"""The parameter `select`: one value of a further dimension, or a range of latitude or longitude."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardyard_store.errors import SourceError, UsageError
from shardyard_store.formats.grids.grid import ALL_CELLS, Cells

Value = str | int | float
Select = Mapping[str, Value | list[float]]
NOTHING: Select = {}

_AXES = {"lat": "lat", "latitude": "lat", "lon": "lon", "longitude": "lon", "y": "y", "x": "x"}
_TOLERANCE = 1e-4
"""The degrees by which a coordinate may miss a bound, since coordinates are often float32."""


def parse_select(given: object) -> dict[str, Value | list[float]]:
    """Validate `select`, and return it as plain JSON, with its ranges under `lat` and `lon`."""
    if not isinstance(given, Mapping):
        raise UsageError("`select` is a mapping, such as {number: 0} or {lat: [30, 60]}")
    select: dict[str, Value | list[float]] = {}
    for name, value in given.items():
        value = [value.start, value.stop] if isinstance(value, slice) else value
        value = value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        if name in _AXES:
            ends = value if isinstance(value, list | tuple) else ()
            if len(ends) != 2 or not all(isinstance(each, Real) for each in ends):
                raise UsageError(f"`select` takes a range for '{name}', such as [30, 60]")
            select[_AXES[name]] = [float(each) for each in ends]
        elif isinstance(value, str | int | float):
            select[name] = value
        else:
            raise UsageError(f"`select` takes one value for '{name}', not {value!r}")
    return select


def chosen_values(select: Select) -> dict[str, Value]:
    return {name: value for name, value in select.items() if not isinstance(value, list)}


def position_of(wanted: Value, values: Sequence[Any]) -> int | None:
    """The index of a coordinate's value. The number 1 also finds the text '0001'."""
    for position, value in enumerate(values):
        with suppress(ValueError, TypeError):
            if value == wanted or math.isclose(float(value), float(wanted), rel_tol=1e-6):
                return position
    return None


@dataclass(frozen=True, eq=False)
class Region:
    """The rows and columns of a file's grid that are read."""

    rows: NDArray[np.intp]
    columns: NDArray[np.intp]
    """The region's columns. They wrap around if it crosses the first longitude of the file."""

    @classmethod
    def of(
        cls,
        select: Select,
        shape: tuple[int, int],
        coordinates: Mapping[str, NDArray[np.float64]],
        where: str,
    ) -> "Region":
        """The smallest region that holds the cells in the ranges of `select`.

        `coordinates` has `lat`, `lon`, `y` and `x` if the grid has them. They broadcast to it.
        """
        inside = np.ones(shape, bool)
        for name, ends in select.items():
            if not isinstance(ends, list):
                continue
            if (values := coordinates.get(name)) is None:
                raise SourceError(
                    f"`select` has a range of '{name}', and {where} has no such coordinate. It "
                    f"has: {', '.join(coordinates) or 'none'}."
                )
            low, high = ends if name == "lon" else sorted(ends)
            if name == "lon":  # eastward from the first to the second, in either convention
                width = high - low if high >= low else (high - low) % 360
                inside &= (values - low + _TOLERANCE) % 360 <= width + 2 * _TOLERANCE
            else:
                inside &= (values >= low - _TOLERANCE) & (values <= high + _TOLERANCE)
            if not inside.any():
                raise SourceError(
                    f"`select` leaves no cell of {where}, whose '{name}' runs from "
                    f"{np.nanmin(values):g} to {np.nanmax(values):g}. Correct the ranges."
                )
        rows, columns = (np.flatnonzero(inside.any(axis=axis)) for axis in (1, 0))
        first, last = columns[0], columns[-1]
        steps = np.diff(columns, prepend=last - shape[1])
        if (widest := int(steps.argmax())) and "lon" in select:
            first, last = columns[widest], columns[widest - 1] + shape[1]
        return cls(np.arange(rows[0], rows[-1] + 1), np.arange(first, last + 1) % shape[1])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def crop(self, cells: Cells) -> "Region":
        return self if cells == ALL_CELLS else Region(self.rows[cells[0]], self.columns[cells[1]])

    def cut(self, field: NDArray[Any]) -> NDArray[Any]:
        """This region of an array whose last two axes are the file's whole grid."""
        return field[..., indexer(self.rows), :][..., indexer(self.columns)]


def indexer(positions: NDArray[np.intp]) -> slice | NDArray[np.intp]:
    """A slice if the positions are consecutive, since every library reads those fastest."""
    first, last = int(positions[0]), int(positions[-1])
    return slice(first, last + 1) if last - first + 1 == len(positions) else positions
