"""Mapping the variables of a Zarr or NetCDF file to channel names.

There are three layouts. The channel `thetao_0` is a variable of that name, a variable named by
depth such as `thetao_lev_2_5`, or the first level of a variable `thetao` with a level dimension.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

_AXES = {
    "T": ("time",),
    "Y": ("y", "lat", "latitude"),
    "X": ("x", "lon", "longitude"),
}
_BY_DEPTH = re.compile(r"(.+)_lev_(\d+)_(\d+)")
_OM4_DEPTHS = (
    *(2.5, 10, 22.5, 40, 65, 105, 165, 250, 375, 550),
    *(775, 1050, 1400, 1850, 2400, 3100, 4000, 5000, 6000),
)


class Axes(NamedTuple):
    """The names of a file's time, latitude and longitude dimensions; "" for a missing one."""

    time: str
    lat: str
    lon: str

    @classmethod
    def of(cls, file: xr.Dataset) -> "Axes":
        return cls(*(_dimension(file, axis) for axis in _AXES))


class ChannelLocation(NamedTuple):
    """The variable that holds a channel, and the channel's level in it if it has levels."""

    variable: str
    level_dimension: str = ""
    position: int = 0
    """The index along `level_dimension`."""

    def select(self, file: xr.Dataset) -> xr.Variable:
        variable = file.variables[self.variable]
        return variable[{self.level_dimension: self.position}] if self.level_dimension else variable


@dataclass(frozen=True)
class Levels:
    """The depths that define a source's level numbers, also for its statistics and masks."""

    depths: Mapping[str, Sequence[float]]
    """The depths along each level dimension, by the dimension's name."""

    @classmethod
    def of(cls, files: Iterable[xr.Dataset]) -> "Levels":
        depths: dict[str, Sequence[float]] = {}
        named_depths: set[float] = set()
        for file in files:
            axes = Axes.of(file)
            for name, variable in file.variables.items():
                if match := _BY_DEPTH.fullmatch(str(name)):
                    named_depths.add(_depth(match))
                if variable.dims == (name,) and name not in axes and variable.dtype.kind in "fiu":
                    depths.setdefault(str(name), variable.values.tolist())
        if named_depths and any(
            _level_at(depths.get("lev", ()), each) is None for each in named_depths
        ):
            depths["lev"] = (
                _OM4_DEPTHS if named_depths <= set(_OM4_DEPTHS) else sorted(named_depths)
            )
        return cls(depths)

    def channel_locations(
        self, file: xr.Dataset, dimensions: Iterable[str]
    ) -> dict[str, ChannelLocation]:
        """Locate, by name, the channels of every variable that has all of `dimensions`."""
        axes, needed = Axes.of(file), set(dimensions)
        found: dict[str, ChannelLocation] = {}
        for name in sorted(map(str, file.variables)):
            variable = file.variables[name]
            others = [str(each) for each in variable.dims if each not in axes]
            if not needed <= set(variable.dims) or others[1:] or variable.dtype.kind not in "fiub":
                continue
            if others:
                for position, level in self._level_numbers(file, others[0]):
                    found.setdefault(f"{name}_{level}", ChannelLocation(name, others[0], position))
            elif match := _BY_DEPTH.fullmatch(name):
                number = _level_at(self.depths.get("lev", _OM4_DEPTHS), _depth(match))
                found[name if number is None else f"{match[1]}_{number}"] = ChannelLocation(name)
            else:
                found[name] = ChannelLocation(name)
        return found

    def _level_numbers(self, file: xr.Dataset, dimension: str) -> list[tuple[int, int]]:
        """Pairs of an index along `dimension` and its level number. Unknown depths are skipped."""
        if dimension not in self.depths or dimension not in file.variables:
            return [(index, index) for index in range(file.sizes[dimension])]
        numbers = (_level_at(self.depths[dimension], each) for each in file[dimension].values)
        return [(index, number) for index, number in enumerate(numbers) if number is not None]


def _depth(match: re.Match[str]) -> float:
    return float(f"{match[2]}.{match[3]}")


def _level_at(depths: Sequence[float], depth: float) -> int | None:
    close = np.flatnonzero(np.isclose(depths, depth, rtol=1e-6, atol=0))
    return int(close[0]) if len(close) else None


def _dimension(file: xr.Dataset, axis: str) -> str:
    """The dimension for the axis T, Y or X, by its name or else by CF attributes; "" if none."""
    dimensions = sorted(map(str, file.sizes))
    for standard in _AXES[axis]:
        if found := [name for name in dimensions if name.lower() == standard]:
            return found[0]
    for name in dimensions:
        attributes = file.variables[name].attrs if name in file.variables else {}
        if attributes.get("axis") == axis or attributes.get("standard_name") == _AXES[axis][-1]:
            return name
        if axis == "T" and " since " in str(attributes.get("units")):
            return name
    return ""
