"""Mapping the variables of Zarr or NetCDF files to channel names.

There are three layouts. The channel `thetao_0` is a variable of that name, a variable named by
depth such as `thetao_lev_2_5`, or the first level of a variable `thetao` with a level dimension.
Where the level's value is known, the channel is also named `thetao@2.5`.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shardyard_store.formats.grids.axes import is_member, is_version_or_lead
from shardyard_store.formats.grids.channels import OCEAN_VARIABLES, at_level
from shardyard_store.formats.grids.grid_file import GridFile

_BY_DEPTH = re.compile(r"(.+)_lev_(\d+)_(\d+)")
_BY_INDEX = re.compile(r"(.+)_(\d+)")
_OM4_DEPTHS = (
    *(2.5, 10, 22.5, 40, 65, 105, 165, 250, 375, 550),
    *(775, 1050, 1400, 1850, 2400, 3100, 4000, 5000, 6000),
)


class LevelAxis:
    """The union of the levels that files have along one axis, in the order in which they appear.

    A level's number is its place in that order, whatever its index in a file.
    """

    def __init__(self, name: str, units: str, values: Iterable[float]) -> None:
        self.name = name
        self.units = units
        self.values: list[float] = []
        self.add(values)

    def add(self, values: Iterable[float]) -> None:
        for value in values:
            if self.number(value) is None:
                self.values.append(value)

    def number(self, value: float) -> int | None:
        if value in self.values:
            return self.values.index(value)
        close = (n for n, v in enumerate(self.values) if math.isclose(v, value, rel_tol=1e-6))
        return next(close, None)

    def holds(self, other: "LevelAxis") -> bool:
        return all(self.number(value) is not None for value in other.values)


@dataclass(frozen=True, eq=False)
class Structure:
    """What a variable varies along, besides time, y and x."""

    dimension: str
    """The dimension that its channels are taken along, if there is one."""
    is_vertical: bool
    """Whether `dimension` is marked as levels. If not, its channels only have numbers."""
    coordinate: str
    """The variable with the levels, which may be a scalar."""
    levels: tuple[float, ...] | None
    further: tuple[str, ...]
    """The dimensions that need `select`."""
    single: tuple[str, ...]
    """The further dimensions of length one."""


class GridField(NamedTuple):
    """Where a file holds a channel, and which level it is."""

    variable: str
    base: str
    """The variable's name without a level."""
    structure: Structure
    position: int = 0
    """The index along `structure.dimension`."""
    axis: LevelAxis | None = None
    number: int | None = None
    level: float | None = None
    needs_level_mask: bool = False
    """Whether it surely is level `number` of a column, so that the surface's mask will not do."""
    may_be_surface: bool = False
    """Whether only a neighbour's name suggests a level, as `wave_2` does for `wave_1`."""

    def indexers(self) -> dict[str, Any]:
        along = {self.structure.dimension: self.position} if self.structure.dimension else {}
        return dict.fromkeys(self.structure.single, 0) | along


class GridLayout:
    """The levels of a source's files, which number its channels, statistics and masks alike."""

    def __init__(self, files: Sequence[GridFile]) -> None:
        self.structures = cache(_structures)
        """Gives the structure of each numeric variable of a file."""
        self._variables = {name for file in files for name in self.structures(file)}
        self._by_name: dict[str, LevelAxis] = {}
        self._by_variable: dict[str, LevelAxis] = {}
        for file in files:
            for coordinate in filter(None, file.axes.levels.values()):
                self._axis_named(file, coordinate, _levels(file, coordinate) or ())
        for scalars in (False, True):  # scalar levels come last, so that they renumber none
            for file in files:
                for name, each in self.structures(file).items():
                    if each.levels is not None and scalars != bool(each.dimension):
                        axis = self._axis_named(file, each.coordinate, each.levels)
                        self._by_variable.setdefault(name, axis).add(each.levels)
        depths = sorted({_depth(m) for name in self._variables if (m := _BY_DEPTH.fullmatch(name))})
        named, om4 = LevelAxis("lev", "m", depths), LevelAxis("lev", "m", _OM4_DEPTHS)
        self._flat_axis = self._by_name.get("lev")
        if depths and not (self._flat_axis and self._flat_axis.holds(named)):
            self._flat_axis = self._by_name["lev"] = om4 if om4.holds(named) else named
        self._depth_axis = self._flat_axis or om4

    def fields(self, file: GridFile, *, on_grid: bool = True) -> dict[str, GridField]:
        """Each channel that a file holds, under each of its names.

        The file need not be one of the source's. Without `on_grid`, a variable needs no y and x.
        """
        found: dict[str, GridField] = {}
        grid = {file.axes.y, file.axes.x} if on_grid else set()
        for variable, structure in self.structures(file).items():
            if grid <= set(file.data.variables[variable].dims) and not structure.further:
                for name, field in self._fields_of(file, variable, structure):
                    if name == variable or name not in found:
                        found[name] = field
        return found

    def _axis_named(self, file: GridFile, coordinate: str, levels: Iterable[float]) -> LevelAxis:
        if coordinate not in self._by_name:
            self._by_name[coordinate] = LevelAxis(coordinate, file.units(coordinate), levels)
        return self._by_name[coordinate]

    def _fields_of(
        self, file: GridFile, variable: str, structure: Structure
    ) -> Iterator[tuple[str, GridField]]:
        plain = GridField(variable, variable, structure)
        if structure.dimension:
            fields = list(self._by_level(file, plain))
            yield from ((name, field) for field in fields for name in _level_names(field))
            if file.data.sizes[structure.dimension] == 1:
                yield variable, fields[0] if fields else plain
        elif flat := self._by_suffix(plain):
            yield from ((name, flat) for name in _level_names(flat))
        elif structure.levels:
            field = next(self._by_level(file, plain), plain._replace(level=structure.levels[0]))
            yield from ((name, field) for name in (variable, *_level_names(field)))
        else:
            yield variable, plain
            if structure.single:
                yield f"{variable}_0", plain

    def _by_level(self, file: GridFile, plain: GridField) -> Iterator[GridField]:
        """A field for each of a variable's levels. Those that the source lacks are skipped."""
        structure = plain.structure
        axis = self._by_variable.get(plain.variable) or self._by_name.get(structure.coordinate)
        plain = plain._replace(needs_level_mask=bool(structure.dimension))
        if structure.levels is None:
            for index in range(file.data.sizes[structure.dimension]):
                level = axis.values[index] if axis and index < len(axis.values) else None
                yield plain._replace(position=index, number=index, axis=axis, level=level)
            return
        axis = axis or LevelAxis(
            structure.coordinate, file.units(structure.coordinate), structure.levels
        )
        for index, value in enumerate(structure.levels):
            if (number := axis.number(value)) is not None:
                level = axis.values[number] if structure.is_vertical else None
                yield plain._replace(position=index, axis=axis, number=number, level=level)

    def _by_suffix(self, plain: GridField) -> GridField | None:
        """The field of a variable whose name ends in a depth or in a level's number."""
        if match := _BY_DEPTH.fullmatch(plain.variable):
            axis = self._depth_axis
            if (number := axis.number(_depth(match))) is None:
                return None
            level = float(axis.values[number])
            return GridField(
                plain.variable, match[1], plain.structure, 0, axis, number, level, True
            )
        if not (match := _BY_INDEX.fullmatch(plain.variable)) or match[2] != str(int(match[2])):
            return None
        # A number may also be a height, as in `u_10`, or a pressure, as in `t_850`.
        base, number = match[1], int(match[2])
        from_zero = f"{base}_0" in self._variables
        plain = plain._replace(base=base, number=number, needs_level_mask=from_zero)
        if from_zero or base in OCEAN_VARIABLES:
            if (flat := self._flat_axis) and number < len(flat.values):
                return plain._replace(axis=flat, level=float(flat.values[number]))
            return plain
        has_neighbour = {f"{base}_{number + by}" for by in (-1, 1)} & self._variables
        return plain._replace(may_be_surface=True) if has_neighbour else None


def _level_names(field: GridField) -> list[str]:
    by_number = [] if field.number is None else [f"{field.base}_{field.number}"]
    return by_number + ([] if field.level is None else [at_level(field.base, field.level)])


def _structures(file: GridFile) -> dict[str, Structure]:
    data, axes, levels_of = file.data, file.axes, cache(_levels)
    coordinates = {axes.dates, axes.latitude, axes.longitude, *data.dims, *axes.scalar_levels}
    found = {}
    for name in sorted(set(map(str, data.variables)) - coordinates):
        variable = data.variables[name]
        if variable.dtype.kind not in "fiub":
            continue
        others = [str(each) for each in variable.dims if each not in (axes.time, axes.y, axes.x)]
        vertical = sorted((d for d in others if d in axes.levels), key=lambda d: data.sizes[d] == 1)
        dimension = vertical[0] if vertical else ""
        single = [each for each in others if each != dimension and data.sizes[each] == 1]
        further = [each for each in others if each != dimension and each not in single]
        if dimension:
            coordinate = axes.levels[dimension]
        elif len(further) == 1 and _may_be_levels(further[0], file):
            dimension = further.pop()
            coordinate = dimension if dimension in data.variables else ""
        else:
            coordinate = next(iter(file.scalars_of(name, axes.scalar_levels)), "")
        levels = levels_of(file, coordinate) if coordinate else None
        is_vertical = bool(vertical) or not dimension
        found[name] = Structure(
            dimension, is_vertical, coordinate, levels, tuple(further), tuple(single)
        )
    return found


def _may_be_levels(dimension: str, file: GridFile) -> bool:
    data = file.data
    is_numeric = dimension not in data.variables or data.variables[dimension].dtype.kind in "fiu"
    return is_numeric and not is_member(dimension, data) and not is_version_or_lead(dimension, data)


def _levels(file: GridFile, coordinate: str) -> tuple[float, ...] | None:
    """A coordinate's values. None if two are too close to tell apart, so only indices name them."""
    # Through text, so that the float32 0.1 becomes 0.1 and not 0.10000000149.
    levels = tuple(float(str(each)) for each in np.ravel(file.values(coordinate).values))
    names = {at_level("", each) for each in LevelAxis(coordinate, "", levels).values}
    return levels if len(names) == len(levels) else None


def _depth(match: re.Match[str]) -> float:
    return float(f"{match[2]}.{match[3]}")
