"""From the variables of a Zarr or NetCDF file to channels, in each of the three layouts."""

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
    """The names of a file's dimensions. One that it lacks is empty."""

    time: str
    lat: str
    lon: str

    @classmethod
    def of(cls, file: xr.Dataset) -> "Axes":
        return cls(*(_dimension(file, axis) for axis in _AXES))


class Slot(NamedTuple):
    """Where a file holds a channel."""

    variable: str
    level_dimension: str = ""
    position: int = 0
    """Along that dimension."""

    def select(self, file: xr.Dataset) -> xr.Variable:
        variable = file.variables[self.variable]
        return variable[{self.level_dimension: self.position}] if self.level_dimension else variable


@dataclass(frozen=True)
class Levels:
    """The depths by which a source numbers its levels. Its statistics and masks follow them."""

    depths: Mapping[str, Sequence[float]]
    """By the name of their dimension."""

    @classmethod
    def of(cls, files: Iterable[xr.Dataset]) -> "Levels":
        depths: dict[str, Sequence[float]] = {}
        named: set[float] = set()
        for file in files:
            axes = Axes.of(file)
            for name, variable in file.variables.items():
                if match := _BY_DEPTH.fullmatch(str(name)):
                    named.add(_depth(match))
                if variable.dims == (name,) and name not in axes and variable.dtype.kind in "fiu":
                    depths.setdefault(str(name), variable.values.tolist())
        if named and any(_position(depths.get("lev", ()), each) is None for each in named):
            depths["lev"] = _OM4_DEPTHS if named <= set(_OM4_DEPTHS) else sorted(named)
        return cls(depths)

    def slots(self, file: xr.Dataset, spanning: Iterable[str]) -> dict[str, Slot]:
        """The channels of those variables that have every dimension in `spanning`."""
        axes, needed = Axes.of(file), set(spanning)
        found: dict[str, Slot] = {}
        for name in sorted(map(str, file.variables)):
            variable = file.variables[name]
            others = [str(each) for each in variable.dims if each not in axes]
            if not needed <= set(variable.dims) or others[1:] or variable.dtype.kind not in "fiub":
                continue
            if others:
                for position, level in self._numbers(file, others[0]):
                    found.setdefault(f"{name}_{level}", Slot(name, others[0], position))
            elif match := _BY_DEPTH.fullmatch(name):
                number = _position(self.depths.get("lev", _OM4_DEPTHS), _depth(match))
                found[name if number is None else f"{match[1]}_{number}"] = Slot(name)
            else:
                found[name] = Slot(name)
        return found

    def _numbers(self, file: xr.Dataset, dimension: str) -> list[tuple[int, int]]:
        """Each position along a dimension, with the number of its level."""
        if dimension not in self.depths or dimension not in file.variables:
            return [(at, at) for at in range(file.sizes[dimension])]
        numbers = (_position(self.depths[dimension], each) for each in file[dimension].values)
        return [(at, number) for at, number in enumerate(numbers) if number is not None]


def _depth(match: re.Match[str]) -> float:
    return float(f"{match[2]}.{match[3]}")


def _position(depths: Sequence[float], depth: float) -> int | None:
    close = np.flatnonzero(np.isclose(depths, depth, rtol=1e-6, atol=0))
    return int(close[0]) if len(close) else None


def _dimension(file: xr.Dataset, axis: str) -> str:
    dimensions = sorted(map(str, file.sizes))
    for usual in _AXES[axis]:
        if found := [name for name in dimensions if name.lower() == usual]:
            return found[0]
    for name in dimensions:
        attributes = file.variables[name].attrs if name in file.variables else {}
        if attributes.get("axis") == axis or attributes.get("standard_name") == _AXES[axis][-1]:
            return name
        if axis == "T" and " since " in str(attributes.get("units")):
            return name
    return ""
