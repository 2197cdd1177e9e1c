"""Finding a file's time, horizontal and vertical axes, by their CF attributes or their names."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import cftime
import xarray as xr
from cf_xarray.criteria import coordinate_criteria, regex

from shardyard_store.formats.grids.units import is_length, is_pressure

_Y_NAMES, _X_NAMES = ("y", "lat", "latitude"), ("x", "lon", "longitude")
_CF_ATTRIBUTES = sorted({name for criteria in coordinate_criteria.values() for name in criteria})
_LEVEL_NAMES = re.compile(r".*(lev|layer|depth|height|hybrid).*|k|nk|nz|p|s_rho|s_w|s[tw]_ocean")
_MEMBER_NAMES = re.compile(r"number|ens|run|.*(member|reali[sz]ation|ensemble).*")
_LEAD_NAMES = re.compile(r"expver|step|lead.*|.*(time|forecast).*")
_LEAD_UNITS = re.compile(r"(second|minute|hour|day)s?( since .*)?")

Marks = Mapping[str, list[str]]
"""The variables that cf_xarray finds for each of its keys, such as `T` and `latitude`."""


@dataclass(frozen=True)
class Axes:
    """The names of a file's dimensions and coordinates; "" for one that it lacks."""

    time: str
    y: str
    x: str
    dates: str
    """The variable with the times. It is a scalar if the file has no time dimension."""
    latitude: str
    longitude: str
    """The variables with the real latitudes and longitudes: both vectors, or both (y, x)."""
    levels: Mapping[str, str]
    """Each vertical dimension, and the variable with its levels."""
    scalar_levels: tuple[str, ...]

    @classmethod
    def of(cls, data: xr.Dataset) -> "Axes":
        bounds = {
            v.attrs.get(k) for v in data.variables.values() for k in ("bounds", "climatology")
        }
        variables = {str(n): v for n, v in sorted(data.variables.items()) if n not in bounds}
        marks = _cf_marks(tuple((name, _marking_attributes(v)) for name, v in variables.items()))
        latitudes, longitudes = (
            _geographic(variables, marks, k) for k in ("latitude", "longitude")
        )
        y, x = _horizontal(data, variables, marks, latitudes, longitudes)
        time, dates = _time(data, variables, marks, y, x)

        def on(names: list[str], *dimensions: str) -> str:
            fitting = (n for n in names if set(variables[n].dims) - {time} == set(dimensions))
            return next(fitting, "")

        pairs = [(on(latitudes, y, x), on(longitudes, y, x)), (on(latitudes, y), on(longitudes, x))]
        latitude, longitude = next(filter(all, pairs), ("", ""))
        levels = _levels(data, variables, marks, (time, y, x))
        scalars = tuple(
            name
            for name, variable in variables.items()
            # In a file of statistics, a scalar such as `z` is data.
            if not variable.ndim and variable.dtype.kind in "fiu" and (y or name in data.coords)
            if _is_vertical(name, variable, marks)
        )
        return cls(time, y, x, dates, latitude, longitude, levels, scalars)


def is_member(name: str, data: xr.Dataset) -> bool:
    """Whether a dimension or coordinate numbers the members of an ensemble."""
    attributes = data.variables[name].attrs if name in data.variables else {}
    is_marked = attributes.get("standard_name") == "realization" or attributes.get("axis") == "E"
    return is_marked or bool(_MEMBER_NAMES.fullmatch(name.lower()))


def is_version_or_lead(name: str, data: xr.Dataset) -> bool:
    """Whether it is ERA5's `expver` or a forecast's lead. Those may differ along one record."""
    units = data.variables[name].attrs.get("units", "") if name in data.variables else ""
    return bool(_LEAD_NAMES.fullmatch(name.lower()) or _LEAD_UNITS.fullmatch(str(units)))


def has_dates(variable: xr.Variable) -> bool:
    if variable.dtype.kind == "O":
        return bool(variable.size) and isinstance(variable.values.flat[0], cftime.datetime)
    return variable.dtype.kind == "M" or " since " in str(variable.attrs.get("units")).lower()


def _marking_attributes(variable: xr.Variable) -> tuple[tuple[str, str], ...]:
    texts = ((name, variable.attrs.get(name)) for name in _CF_ATTRIBUTES)
    return tuple(
        (name, text.lower() if name == "positive" else text)
        for name, text in texts
        if isinstance(text, str) and " since " not in text
    )


@lru_cache(64)  # the files of one source mostly have the same attributes
def _cf_marks(attributes: tuple[tuple[str, tuple[tuple[str, str], ...]], ...]) -> Marks:
    # cf_xarray searches only coordinates, and many files do not declare theirs as such.
    cf = xr.Dataset(coords={name: ((), 0, dict(each)) for name, each in attributes if each}).cf
    found = cf.axes | cf.coordinates
    return {key: sorted(found.get(key, ())) for key in coordinate_criteria}


def _geographic(variables: Mapping[str, xr.Variable], marks: Marks, key: str) -> list[str]:
    """The variables that may hold the latitudes or longitudes, the marked ones first."""
    named = (
        name
        for name, variable in variables.items()
        if variable.ndim <= 2 and regex[key].fullmatch(name.lower())
        if not str(variable.attrs.get("standard_name")).startswith(("grid_", "projection_"))
    )
    return [name for name in (*marks[key], *named) if variables[name].dtype.kind in "fiu"]


def _horizontal(
    data: xr.Dataset,
    variables: Mapping[str, xr.Variable],
    marks: Marks,
    latitudes: list[str],
    longitudes: list[str],
) -> tuple[str, str]:
    def dimensions(usual: tuple[str, ...], coordinates: list[str]) -> list[str]:
        named = [str(d) for name in usual for d in data.dims if str(d).lower() == name]
        vectors = (variables[name] for name in coordinates if variables[name].ndim == 1)
        return named + sorted(str(vector.dims[0]) for vector in vectors)

    ys, xs = (
        dimensions(_Y_NAMES, marks["Y"] + latitudes),
        dimensions(_X_NAMES, marks["X"] + longitudes),
    )
    pairs = list(product(ys, xs))
    for latitude, longitude in product(latitudes, longitudes):
        if len(shared := variables[latitude].dims) > 1 and shared == variables[longitude].dims:
            pairs.append((str(shared[-2]), str(shared[-1])))
    for min_dimensions in (3, 2):  # prefer the grid of a variable that varies in time
        fields = [set(each.dims) for each in variables.values() if each.ndim >= min_dimensions]
        for y, x in pairs:
            if y != x and any({y, x} <= each for each in fields):
                return y, x
    return "", ""


def _time(
    data: xr.Dataset, variables: Mapping[str, xr.Variable], marks: Marks, y: str, x: str
) -> tuple[str, str]:
    """The time dimension, and the variable with its dates."""

    def rank(name: str) -> tuple[bool, ...]:
        standard_name = variables[name].attrs.get("standard_name")
        return (
            standard_name == "forecast_reference_time",  # when a forecast began, not its time
            name not in data.dims,
            standard_name != "time",
            name not in marks["T"],
            name != "time",
        )

    dated = sorted((n for n, v in variables.items() if v.ndim <= 1 and has_dates(v)), key=rank)
    of_fields = {d for each in variables.values() if {y, x} <= set(each.dims) for d in each.dims}
    candidates = [d for d in data.dims if str(d).lower() == "time"]
    for name in (*dated, *marks["T"]):
        if len(along := variables[name].dims) == 1 and along[0] in of_fields - {y, x}:
            candidates.append(along[0])
    time = str(candidates[0]) if candidates else ""
    along_time = (name for name in dated if variables[name].dims == ((time,) if time else ()))
    return time, next(along_time, time if time in variables else "")


def _levels(
    data: xr.Dataset, variables: Mapping[str, xr.Variable], marks: Marks, others: Collection[str]
) -> dict[str, str]:
    levels = {}
    for dimension in map(str, data.dims):
        along = [
            n for n, v in variables.items() if v.dims == (dimension,) and v.dtype.kind in "fiu"
        ]
        marked = [name for name in along if name in marks["Z"] + marks["vertical"]]
        if dimension in others or is_member(dimension, data):
            continue
        if marked or _is_vertical(dimension, variables.get(dimension), marks):
            auxiliary = (name for name in marked if name in data.coords)
            levels[dimension] = dimension if dimension in along else next(auxiliary, "")
    return levels


def _is_vertical(name: str, variable: xr.Variable | None, marks: Marks) -> bool:
    units = "" if variable is None else str(variable.attrs.get("units", ""))
    has_units = is_pressure(units) or is_length(units)
    if variable is not None and not variable.ndim:
        has_units = False  # a scalar with these may be any constant of a model
    is_named = regex["Z"].fullmatch(name.lower()) or _LEVEL_NAMES.fullmatch(name.lower())
    return name in marks["Z"] + marks["vertical"] or has_units or bool(is_named)
